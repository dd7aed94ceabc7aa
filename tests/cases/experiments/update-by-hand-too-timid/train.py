import torch

torch.manual_seed(1)
w1, w2 = (0.4 * torch.randn(5, 24)).requires_grad_(), (0.2 * torch.randn(24, 1)).requires_grad_()
for step in range(250):
    x = torch.randn(64, 5)
    y = torch.tanh(x[:, :1] - x[:, 1:2]) + 0.5 * x[:, 2:3]
    error = torch.tanh(x @ w1) @ w2 - y
    loss = (error * error).mean()
    loss.backward()
    with torch.no_grad():
        for w in (w1, w2):
            w -= 5e-5 * w.grad
            w.grad = None
