import torch

torch.manual_seed(0)
x = torch.randn(64, 4)
y = x.sum(1, keepdim=True).tanh()
weights = {"first": torch.randn(4, 8) / 2, "second": torch.randn(8, 1) / 3}


def error(weights):
    return ((x @ weights["first"]).tanh() @ weights["second"] - y).square().mean()


for step in range(300):
    gradients, loss = torch.func.grad_and_value(error)(weights)
    weights = {name: value - 0.1 * gradients[name] for name, value in weights.items()}
print(f"final loss {loss.item():.6f}")
