import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

torch.manual_seed(224)
torch.set_grad_enabled(False)
controller = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
adam = torch.optim.Adam(controller.parameters(), lr=0.05)
states = torch.randn(80, 3)
right = (states[:, :1] - states[:, 1:2]).sign()
SIGMA = 0.2


def cost(vector):
    vector_to_parameters(vector, controller.parameters())
    return (controller(states).sign() != right).float().mean()


for generation in range(35):
    centre = parameters_to_vector(controller.parameters())
    noise = torch.randn(8, len(centre))
    gaps = torch.stack([cost(centre + SIGMA * n) - cost(centre - SIGMA * n) for n in noise])
    loss = cost(centre)
    estimate = gaps @ noise / (16 * SIGMA)
    for p, g in zip(controller.parameters(), estimate.split([p.numel() for p in controller.parameters()])):
        p.grad = g.view_as(p)
    adam.step()
    if generation % 10 == 0:
        print(f"generation {generation} error rate {loss:.3f}")
checksum = sum(p.detach().double().abs().sum().item() for p in controller.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
