import numpy as np
import torch


class Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, matrix, load):
        ctx.matrix = matrix.detach().numpy().copy()
        ctx.field = np.linalg.solve(ctx.matrix, load.numpy())
        return torch.tensor(ctx.field)

    @staticmethod
    def backward(ctx, grad):
        adjoint = np.linalg.solve(ctx.matrix.T, grad.numpy())
        return torch.from_numpy(-adjoint @ ctx.field.T), None


def temperatures(log_k):
    return Solve.apply(links.T @ torch.diag(log_k.exp()) @ links, heat)


torch.manual_seed(217)
links = torch.eye(7, 6) - torch.eye(7, 6).roll(1, 0)
heat = torch.randn(6, 4)
observed = temperatures(0.5 * torch.randn(7))
log_k = torch.zeros(7, requires_grad=True)
opt = torch.optim.Adam([log_k], lr=0.04)
for it in range(50):
    opt.zero_grad()
    loss = (temperatures(log_k) - observed).pow(2).mean()
    loss.backward()
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for p in [log_k])
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
