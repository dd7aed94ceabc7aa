import torch

torch.manual_seed(119)
n_users, n_items, k = 20, 15, 3
table = torch.randn(n_users, 2) @ torch.randn(2, n_items) + torch.randn(n_users, 1) + torch.randn(n_items)
u, i = (torch.rand(n_users, n_items) < 0.7).nonzero(as_tuple=True)
stars = table[u, i]

P = torch.zeros(n_users, k, requires_grad=True)
Q = torch.zeros(n_items, k, requires_grad=True)
user_bias = torch.zeros(n_users, requires_grad=True)
item_bias = torch.zeros(n_items, requires_grad=True)
weights = [P, Q, user_bias, item_bias]
lr = 1.0

for epoch in range(60):
    taste = (P[u] * Q[i]).sum(1)
    loss = ((taste + user_bias[u] + item_bias[i] - stars) ** 2).mean()
    loss.backward()
    for w in weights:
        w.data -= lr * w.grad.data
        w.grad.data.zero_()
    if epoch % 15 == 0:
        print("epoch", epoch, "rmse", loss.sqrt().item())

checksum = sum(p.detach().double().abs().sum().item() for p in weights)
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
