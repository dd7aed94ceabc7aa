import torch
import torch.nn as nn
import torch.optim as optim

torch.manual_seed(106)
netG = nn.Sequential(nn.Linear(4, 24), nn.LeakyReLU(0.2), nn.Linear(24, 2))
netD = nn.Sequential(nn.Linear(2, 24), nn.LeakyReLU(0.2), nn.Linear(24, 1))
optimizerG = optim.Adam(netG.parameters(), lr=5e-3, betas=(0.5, 0.999))
optimizerD = optim.Adam(netD.parameters(), lr=5e-3, betas=(0.5, 0.999))
bce = nn.BCEWithLogitsLoss()
ones, zeros = torch.ones(64, 1), torch.zeros(64, 1)

for i in range(50):
    real = 0.4 * torch.randn(64, 2) + torch.tensor([1.5, -1.0])
    noise = torch.randn(64, 4)
    fake = netG(noise).detach()

    netD.zero_grad()
    errD_real = bce(netD(real), ones)
    errD_real.backward()
    errD_fake = bce(netD(fake), zeros)
    errD_fake.backward()
    optimizerD.step()

    netG.zero_grad()
    errG = bce(netD(fake), ones)
    errG.backward()
    optimizerG.step()

print("distance between means %.3f" % (fake.mean(0) - real.mean(0)).norm().item())
checksum = sum(p.detach().double().abs().sum().item() for m in (netG, netD) for p in m.parameters())
print("final loss %.6g checksum %.6f" % (errG.item(), checksum))
