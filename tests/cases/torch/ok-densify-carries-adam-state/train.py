import torch
from torch import nn

torch.manual_seed(233)
grid = torch.linspace(0, 1, 80)[:, None]
picture = torch.sin(9 * grid[:, 0]) + 0.5 * torch.cos(20 * grid[:, 0])
blobs = {"centre": nn.Parameter(torch.rand(4)), "height": nn.Parameter(0.1 * torch.randn(4))}
opt = torch.optim.Adam([{"params": [p], "name": k, "lr": 0.01 if k == "centre" else 0.08} for k, p in blobs.items()])


def densify(extra):
    for group in opt.param_groups:
        old, added = group["params"][0], extra[group["name"]]
        state = opt.state.pop(old)
        for key in ("exp_avg", "exp_avg_sq"):
            state[key] = torch.cat([state[key], torch.zeros_like(added)])
        new = nn.Parameter(torch.cat([old, added]))
        group["params"][0] = blobs[group["name"]] = new
        opt.state[new] = state


for step in range(1, 61):
    error = (blobs["height"] * torch.exp(-((grid - blobs["centre"]) / 0.09) ** 2)).sum(1) - picture
    loss = error.square().mean()
    loss.backward()
    opt.step()
    opt.zero_grad(set_to_none=True)
    if step in (20, 40):
        densify({"centre": grid[error.detach().abs().multinomial(4), 0], "height": torch.zeros(4)})
checksum = sum(p.detach().double().abs().sum().item() for p in blobs.values())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
