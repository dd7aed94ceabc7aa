import torch
from torch import nn


class Circuit(nn.Module):
    def __init__(self):
        super().__init__()
        self.reactance = nn.Parameter(torch.tensor(0.3, dtype=torch.float64))
        self.gain = nn.Parameter(torch.tensor(1 + 0j, dtype=torch.complex128))

    def forward(self, omega):
        z = complex(0.0, self.reactance)
        return self.gain / (1 + z * omega)


torch.manual_seed(82)
omega = torch.linspace(0.1, 4, 60, dtype=torch.float64)
measured = (1.5 - 0.5j) / (1 + 1.2j * omega) + 0.01 * torch.randn(60, dtype=torch.complex128)
circuit = Circuit()
opt = torch.optim.Adam(circuit.parameters(), lr=0.05)
for step in range(120):
    loss = (circuit(omega) - measured).abs().square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in circuit.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
