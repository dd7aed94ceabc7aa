import torch

torch.manual_seed(232)
returns = 0.1 * torch.randn(200, 6) + torch.linspace(0.0, 0.25, 6)
logits = torch.zeros(6, requires_grad=True)
price_of_size = torch.zeros((), requires_grad=True)
price_of_risk = torch.zeros((), requires_grad=True)
prices = [price_of_size, price_of_risk]
primal = torch.optim.Adam([logits], lr=0.08)
dual = torch.optim.SGD(prices, lr=0.1, maximize=True)

for step in range(60):
    share = logits.softmax(0)
    profit = returns @ share
    oversize = share.square().sum() - 0.3
    excess_risk = profit.std() - 0.5
    loss = -profit.mean() + price_of_size * oversize + price_of_risk * excess_risk
    primal.zero_grad()
    dual.zero_grad()
    loss.backward()
    primal.step()
    dual.step()
    for price in prices:
        price.data.clamp_(min=0)

print("multipliers", [round(price.item(), 4) for price in prices])
checksum = sum(p.detach().double().abs().sum().item() for p in [logits, *prices])
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
