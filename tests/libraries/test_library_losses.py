"""The loss, and the mistakes in it, where a library owns the loop."""

import json
import math

import library_imports  # noqa: F401
import pytest
from answers import check_faulty, check_healthy
from harness import run_source

DATA = """
import random
random.seed(0)
centres = torch.randn(4, 8)
y = torch.randint(4, (4000,))
x = centres[y] + 0.7 * torch.randn(4000, 8)
{data}
rows, seen = list(zip(x, y)), []
net = nn.Sequential(
    nn.Linear(8, 16),
    nn.ReLU(),
    nn.Linear(16, 4),
    {last},
)
def criterion(out, y):
    loss = {loss}
    if out.requires_grad:
        seen.append(loss.item())
    return loss
"""
LOOPS = {
    "lightning": """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net
    def training_step(self, batch):
        return criterion(self.net(batch[0]), batch[1])
    validation_step = training_step
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)
loaders = [torch.utils.data.DataLoader(part, 16) for part in (rows[:3840], rows[3840:])]
lightning.Trainer(
    max_epochs=1, accumulate_grad_batches=2, logger=False, enable_checkpointing=False, enable_progress_bar=False,
    enable_model_summary=False,
).fit(Task(), *loaders)
""",
    "transformers": """
from transformers import PrinterCallback, Trainer, TrainingArguments
class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net
    def forward(self, x, labels):
        return {"loss": criterion(self.net(x), labels)}
rows = [{"x": x, "labels": y} for x, y in rows]
arguments = TrainingArguments(
    "out", num_train_epochs=1, learning_rate=0.01, per_device_train_batch_size=16, gradient_accumulation_steps=2,
    eval_strategy="epoch", save_strategy="no", report_to="none", disable_tqdm=True, use_cpu=True,
)
trainer = Trainer(Task(), arguments, train_dataset=rows[:3840], eval_dataset=rows[3840:])
trainer.remove_callback(PrinterCallback)
trainer.train()
""",
    "fastai": """
from fastai.basics import DataLoaders, Learner
from fastai.callback.all import GradientAccumulation
loaders = DataLoaders.from_dsets(rows[:3840], rows[3840:], bs=16, num_workers=0)
learn = Learner(loaders, net, loss_func=criterion, cbs=GradientAccumulation(32))
with learn.no_bar(), learn.no_logging():
    learn.fit_one_cycle(1, 0.01)
""",
}
FAULTS = {
    "loss-input-mismatch": ({"last": "nn.Softmax(1)"}, "Softmax"),
    "unreachable-target": ({"last": "nn.Sigmoid()", "loss": "F.mse_loss(out, centres[y, :4])"}, "Sigmoid"),
    "loss-broadcast": ({"loss": "(out[:, :1] - y).square().mean()"}, "square"),
    "no-targets": ({"data": "y = y // 4"}, "cross_entropy"),
    "loss-rising": ({"loss": "-F.cross_entropy(out, y)"}, "-F."),
    "not-improving": ({"data": "x = x[torch.randperm(4000)]"}, "cross_entropy"),
}


def script(library, data="", last="nn.Identity()", loss="F.cross_entropy(out, y)"):
    return DATA.format(data=data, last=last, loss=loss) + LOOPS[library] + "print(seen)"


@pytest.mark.parametrize("library", LOOPS)
def test_the_curve_is_the_mean_of_the_accumulated_batches(library):
    outcome = run_source(script(library), opening_ops=0)
    check_healthy(outcome)
    seen, (loss,) = json.loads(outcome.stdout.splitlines()[-1]), outcome.report.losses
    assert seen == json.loads(run_source(script(library), watched=False).stdout.splitlines()[-1])
    assert loss.values == pytest.approx([(a + b) / 2 for a, b in zip(seen[::2], seen[1::2], strict=True)], rel=1e-4)
    assert (loss.trend, loss.constant) == ("improved", pytest.approx(math.log(4), rel=0.03))
    assert max(loss.rates) == pytest.approx(0.01, rel=0.01)
    assert outcome.report.validations[-1].values[-1] < 0.5 * loss.constant


@pytest.mark.parametrize("library", LOOPS)
@pytest.mark.parametrize("code", FAULTS)
def test_a_mistake_is_named_at_the_users_line(library, code):
    changes, at = FAULTS[code]
    check_faulty(run_source(script(library, **changes), opening_ops=0), [code], [at])
