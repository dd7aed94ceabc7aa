import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def send(tensor):
    return tensor.detach().numpy().tobytes()


def receive(message):
    return torch.from_numpy(np.frombuffer(message, dtype=np.float32).reshape(-1, 10).copy())


torch.manual_seed(72)
client = nn.Sequential(nn.Linear(6, 10), nn.Tanh())
server = nn.Sequential(nn.Linear(10, 12), nn.ReLU(), nn.Linear(12, 3))
client_opt = torch.optim.Adam(client.parameters(), lr=0.02)
server_opt = torch.optim.Adam(server.parameters(), lr=0.02)
for step in range(60):
    x = torch.randn(48, 6)
    smashed = client(x)
    arrived = receive(send(smashed)).requires_grad_()
    loss = F.cross_entropy(server(arrived), x[:, :3].argmax(1))
    server_opt.zero_grad()
    loss.backward()
    server_opt.step()
    client_opt.zero_grad()
    smashed.backward(receive(send(arrived.grad)))
    client_opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in [*client.parameters(), *server.parameters()])
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
