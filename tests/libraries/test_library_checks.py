"""`gradwhy check` where a library runs the loop."""

import json

import pytest
from command import gradwhy, write

DATA = """\
import sys, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
x = torch.randn(512, 8)
data, rate = TensorDataset(x, x[:, :3].argmax(1)), float(sys.argv[1])
net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
"""
LIGHTNING = """
class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net
    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=rate)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15)]
lightning.Trainer(max_epochs=15, accumulate_grad_batches=2).fit(Classifier(), DataLoader(data, 32, shuffle=True))
"""
FASTAI_IMPORTS = (
    "import fastai.callback.schedule\nfrom fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner\n"
)
FASTAI = """
learner = Learner(DataLoaders.from_dsets(data, data, bs=32, num_workers=0), net, loss_func=CrossEntropyLossFlat())
learner.fit_one_cycle(8, rate)
learner.save("model")
"""
TRAINER = """\
import sys, torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments
name = "sentence-transformers/all-MiniLM-L6-v2"
words = ["good", "fine", "great", "lovely", "bad", "poor", "awful", "dull"]
texts = [f"a {word} {thing}" for word in words for thing in ("film", "book", "meal", "day")]
tokens = AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
rows = [{"input_ids": each, "labels": number // 16} for number, each in enumerate(tokens)]
model = AutoModelForSequenceClassification.from_pretrained(name, num_hidden_layers=2)
model.bert.embeddings.requires_grad_(False)
arguments = TrainingArguments("out", max_steps=30, learning_rate=float(sys.argv[1]), use_cpu=True, push_to_hub=False)
Trainer(model, arguments, train_dataset=rows).train()
"""


def check(folder, source, rate):
    write(folder, source, training=False)
    result = gradwhy(folder, "check", "--json", "-", "train.py", str(rate))
    assert [path.name for path in folder.iterdir()] == ["train.py"]
    document = json.loads(result.stdout)
    alarms = [finding for finding in document["findings"] if finding["level"] != "note"]
    outcomes = {each["name"]: each["outcome"] for each in document["experiments"]}
    lines = source.splitlines()
    return [(each["code"], lines[each["site"]["line"] - 1]) for each in alarms], outcomes, result.stderr


@pytest.mark.parametrize(
    ("source", "rate", "code", "place"),
    [
        ("import lightning\n" + DATA + LIGHTNING, 1e-5, "rate-too-low", "torch.optim.Adam("),
        (FASTAI_IMPORTS + DATA + FASTAI, 1e-5, "rate-too-low", "fit_one_cycle("),
        (TRAINER, 2e-2, "rate-too-high", "Trainer("),
    ],
    ids=["lightning", "fastai", "trainer"],
)
def test_a_bad_rate_is_found_and_a_good_one_holds(tmp_path, source, rate, code, place):
    alarms, _, text = check(tmp_path, source, rate)
    assert [(found, place in line) for found, line in alarms] == [(code, True)], text
    alarms, outcomes, text = check(tmp_path, source, rate * (1000 if code == "rate-too-low" else 0.1))
    assert (alarms, outcomes["rate"], outcomes["input"], outcomes["samples"]) == ([], "held", "held", "held"), text
