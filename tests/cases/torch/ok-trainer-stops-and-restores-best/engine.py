import torch
import torch.nn.functional as F


class Trainer:
    def __init__(self, model, callback):
        self.model, self.callback = model, callback
        self.opt = torch.optim.Adam(model.parameters(), lr=0.01)

    def error(self, x, y):
        return F.mse_loss(self.model(x), y)

    def fit(self, train, held_out):
        self.error(*train).backward()
        assert all(p.grad is not None for p in self.model.parameters())
        for epoch in range(40):
            for _ in range(6):
                loss = self.error(*train)
                self.opt.zero_grad()
                loss.backward()
                self.opt.step()
            torch.set_grad_enabled(False)
            stop = self.callback(self, self.error(*held_out).item())
            torch.set_grad_enabled(True)
            if stop:
                break
        return loss
