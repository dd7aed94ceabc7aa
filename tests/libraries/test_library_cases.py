"""Unchanged fastai, Lightning, Transformers, PEFT and Accelerate scripts."""

import library_imports  # noqa: F401
import pytest
from answers import answer, check_healthy
from command import gradwhy, python, report, write
from harness import run_case
from live import check_live
from paths import ROOT, cases

CASES = cases("libraries")
LORA = ROOT / "benchmarks" / "lora.py"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_answer_twin_and_output(case):
    bare = run_case(case, watched=False)
    assert [watched.stdout for watched in check_live(case)] == [bare.stdout] * 2
    if not answer(case).get("healthy"):
        check_healthy(run_case(case, fixed=True), answer(case).get("idle", ()))


def test_encode_is_blamed_at_the_call_with_the_line_in_the_library():
    finding = run_case(CASES[0].with_name("seed-sentence-encode")).alarms[0]
    assert "encoder.encode(" in finding.site.source
    assert "sentence_transformers" in finding.related[0].site.file


def test_a_lora_fine_tune_of_distilgpt2_is_healthy_in_one_line(tmp_path):
    result = gradwhy(tmp_path, "run", LORA, "6")
    assert result.returncode == 0
    last_line = " ".join(result.stderr.rpartition("\ngradwhy: ")[2].split())
    assert last_line.startswith("learning; loss ")
    assert last_line.endswith("; 12 of 88 parameters learned in 6 steps (76 frozen)")
    assert result.stdout.split()[-1] == python(tmp_path, LORA, "6").stdout.split()[-1]


ACCELERATE = """
import torch
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
net = torch.nn.Linear(4, 1)
net, optimizer = accelerator.prepare(net, torch.optim.SGD([net.weight], lr=0.1))
for _ in range(12):
    optimizer.zero_grad()
    accelerator.backward(net(torch.randn(8, 4)).square().mean())
    optimizer.step()
accelerator.end_training()
"""
LIGHTNING = """
import lightning, torch
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 1)
    def training_step(self, x):
        return self.fc(x).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD([self.fc.weight], lr=0.1)
if __name__ == "__main__":
    net = Net()
    options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", devices=2, strategy="ddp", **options)
    trainer.fit(net, torch.utils.data.DataLoader(torch.randn(96, 4), batch_size=4))
"""


@pytest.mark.parametrize(
    "source, launcher",
    [
        (
            ACCELERATE,
            ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_port=29731"],
        ),
        (LIGHTNING, []),
    ],
    ids=["accelerate", "lightning"],
)
def test_their_own_launchers(tmp_path, source, launcher):
    write(tmp_path, source, training=False)
    result = gradwhy(tmp_path, "run", "--json", "report.json", *launcher, "train.py")
    (finding,) = report(tmp_path)["findings"]
    assert (finding["code"], finding["ranks"]) == ("not-in-optimizer", [0, 1]), result.stderr
    assert "torch.optim.SGD" in source.splitlines()[finding["site"]["line"] - 1]
