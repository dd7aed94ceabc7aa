import torch
import torch.nn as nn

base_lr = 0.1


def adjust_learning_rate(optimizer, epoch):
    lr = round(base_lr * 0.2 ** (epoch // 2), 2)
    for group in optimizer.param_groups:
        group['lr'] = lr


def train(batches, model, criterion, optimizer):
    model.train()
    for images, target in batches:
        loss = criterion(model(images), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss


torch.manual_seed(131)
images = torch.randn(5, 16, 3, 6, 6)
target = images.mean((3, 4)).argmax(2)
model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(96, 3))
optimizer = torch.optim.SGD(model.parameters(), base_lr, momentum=0.9)
for epoch in range(12):
    adjust_learning_rate(optimizer, epoch)
    loss = train(zip(images, target), model, nn.CrossEntropyLoss(), optimizer)
    print('Epoch: [{0}] Loss {1:.4f}'.format(epoch, loss.item()))
checksum = sum(p.detach().double().abs().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
