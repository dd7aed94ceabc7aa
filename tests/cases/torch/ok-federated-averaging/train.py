import torch
from torch import nn


def make():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))


def local_update(worker, weights, x, y):
    worker.load_state_dict(weights)
    optimizer = torch.optim.SGD(worker.parameters(), lr=0.2, momentum=0.5)
    for xb, yb in zip(x.split(16), y.split(16)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(worker(xb), yb).backward()
        optimizer.step()
    return {k: v.clone() for k, v in worker.state_dict().items()}


torch.manual_seed(209)
X = torch.randn(3, 64, 8) + 0.3 * torch.randn(3, 1, 8)
Y = (X[..., 0] > X[..., 1]).long()
server, worker = make(), make()
for rnd in range(5):
    uploads = [local_update(worker, server.state_dict(), x, y) for x, y in zip(X, Y)]
    server.load_state_dict({k: torch.stack([u[k] for u in uploads]).mean(0) for k in uploads[0]})
    with torch.no_grad():
        loss = nn.functional.cross_entropy(server(X.flatten(0, 1)), Y.flatten())
    print(f"round {rnd} loss {loss:.4f}")
checksum = sum(p.detach().double().abs().sum().item() for p in server.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
