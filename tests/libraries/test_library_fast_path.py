"""The trainers' own loops are cycles too."""

import pytest
from harness import run_source
from stretches import count_fast_steps, no_fast_path, summary

NET = """
X = torch.randn(64, 4)
class Net(nn.Sequential):
    def forward(self, x, labels):
        return {"loss": F.mse_loss(super().forward(x), labels)}
net = Net(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
"""
TRAINERS = {
    "lightning": """
import lightning
class Lit(lightning.LightningModule):
    def training_step(self, batch):
        return self.net(*batch)["loss"]
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
lit = Lit()
lit.net = net
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer = lightning.Trainer(max_steps=300, accumulate_grad_batches=2, accelerator="cpu", **quiet)
trainer.fit(lit, torch.utils.data.DataLoader([(x, x[:1].sin()) for x in X.repeat(80, 1)], 8))
""",
    "transformers": """
import tempfile, transformers
arguments = transformers.TrainingArguments(
    tempfile.mkdtemp(), max_steps=300, learning_rate=0.01, gradient_accumulation_steps=2, use_cpu=True,
    save_strategy="no",
)
trainer = transformers.Trainer(net, arguments, train_dataset=[{"x": x, "labels": x[:1].sin()} for x in X.repeat(80, 1)])
trainer.remove_callback(transformers.ProgressCallback)
trainer.train()
""",
}


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_takes_the_fast_path_and_gives_the_same_evidence(name):
    source = NET + TRAINERS[name]
    fast, slow = (run_source(source, opening_ops=0, sabotage=how) for how in (count_fast_steps, no_fast_path))
    assert fast.error is None and not fast.alarms
    assert sum(int(line) for line in fast.stdout.splitlines() if line.isdigit()) > fast.report.steps / 2
    assert summary(fast)[0] == summary(slow)[0]
