from fastai.basics import *
from fastai.callback.all import *


def make_dls(x, y):
    rows = list(zip(x, y))
    return DataLoaders.from_dsets(rows[:256], rows[256:], bs=32, num_workers=0)


class Net(Module):
    def __init__(self, n_out):
        self.body = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 16), nn.ReLU())
        self.head = nn.Linear(16, n_out)

    def forward(self, x):
        return self.head(self.body(x))


class ClipNorm(Callback):
    def __init__(self, max_norm):
        self.max_norm = max_norm

    def before_backward(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm)


set_seed(14, reproducible=True)
x = torch.randn(320, 10)
y = 3 * x @ torch.randn(10, 1)
model = Net(1)
learn = Learner(make_dls(x, y), model, loss_func=MSELossFlat(), cbs=ClipNorm(1.0))
with learn.no_bar(), learn.no_logging():
    learn.fit(6, 1e-2)

checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {learn.recorder.values[-1][0]:.6f} checksum {checksum:.6f}")
