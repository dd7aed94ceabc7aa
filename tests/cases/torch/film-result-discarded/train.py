import torch
from torch import nn


class Enhancer(nn.Module):
    def __init__(self, speakers: int, width: int = 12) -> None:
        super().__init__()
        self.speaker = nn.Embedding(speakers, 6)
        self.film = nn.Linear(6, 2 * width)
        self.pre = nn.Conv1d(1, width, 5, padding=2)
        self.post = nn.Conv1d(width, 1, 5, padding=2)

    def forward(self, wave: torch.Tensor, who: torch.Tensor) -> torch.Tensor:
        h = self.pre(wave)
        gamma, beta = self.film(self.speaker(who)).unsqueeze(-1).chunk(2, dim=1)
        h.mul(1 + gamma).add(beta)
        return self.post(torch.tanh(h))


torch.manual_seed(101)
time = torch.linspace(0, 12, 48)
enhancer = Enhancer(speakers=4)
opt = torch.optim.NAdam(enhancer.parameters(), lr=0.01)
for it in range(50):
    who = torch.randint(4, (16,))
    clean = torch.sin(time + 6 * torch.rand(16, 1, 1))
    gain = (0.5 + 0.3 * who).view(-1, 1, 1)
    loss = (enhancer(clean + 0.2 * torch.randn_like(clean), who) - gain * clean).abs().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for p in enhancer.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
