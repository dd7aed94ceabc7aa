"""Missing activations, lost weights and frozen new heads, in the real libraries and on a real pretrained model."""

import textwrap

import library_imports  # noqa: F401
import pytest
from answers import check_faulty, check_healthy
from harness import run_source

PRETRAINED = """
import peft, transformers
from gradwhy.integrations.transformers import GradwhyCallback
name = "sentence-transformers/all-MiniLM-L6-v2"
model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
def train(model, callbacks=()):
    data = [{"input_ids": [101, 2204 + 715 * (i % 2), 102], "labels": i % 2} for i in range(16)]
    options = dict(per_device_train_batch_size=4, max_steps=4, report_to=[], save_strategy="no", use_cpu=True)
    arguments = transformers.TrainingArguments("out", label_names=["labels"], **options)
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks)).train()
"""
LORA = "model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=['query', 'value']{}))  # here\n"
SHOW = "print([finding.code for finding in callback.report.findings if finding.level != 'note'])\n"


def test_lora_without_its_task_type_leaves_the_new_head_frozen():
    outcome = run_source(PRETRAINED + LORA.format("") + "train(model)")
    check_faulty(outcome, ["frozen"], ["# here"], stuck=["classifier.weight", "classifier.bias"])
    (finding,) = outcome.alarms
    assert (finding.level, len(finding.parameters)) == ("warning", 2)
    assert "`model.base_model.model.classifier`" in finding.message
    assert '`task_type`, or `modules_to_save=["classifier"]`' in finding.fix


def test_lora_with_its_task_type_is_healthy():
    check_healthy(run_source(PRETRAINED + LORA.format(", task_type='SEQ_CLS'") + "train(model)"))


@pytest.mark.parametrize("option, codes", [("", ["frozen"]), (", task_type='SEQ_CLS'", [])])
def test_the_callback_finds_the_head_of_a_model_that_it_did_not_see_built(option, codes):
    source = PRETRAINED + LORA.format(option) + "train(model, [callback := GradwhyCallback()])\n" + SHOW
    assert run_source(source, watched=False).stdout.endswith(f"{codes}\n")


def test_an_initialiser_that_is_applied_to_a_pretrained_model():
    source = """
        def initialise(layer):
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
        model.apply(initialise)  # here
        train(model)
    """
    check_faulty(run_source(PRETRAINED + textwrap.dedent(source)), ["weights-not-loaded"], ["# here"])


def test_transformers_marks_the_weights_that_it_loads():
    source = """
        from gradwhy.observe.torch.private import filled_by_transformers
        print([name for name, p in model.named_parameters() if not filled_by_transformers(p)])
    """
    said = run_source(PRETRAINED + textwrap.dedent(source), watched=False).stdout
    assert said == "['classifier.weight', 'classifier.bias']\n"


def test_a_prefix_that_matches_nothing_under_the_trainer():
    source = """
        state = {"module." + k: v.clone() for k, v in model.state_dict().items()}
        model.load_state_dict(state, strict=False)  # here
        train(model)
    """
    check_faulty(run_source(PRETRAINED + textwrap.dedent(source)), ["weights-not-loaded"], ["# here"])


# Saved and read again, so that `from_pretrained` builds it on the meta device and fills it.
LANGUAGE = """
import peft, transformers
def pretrained(tied):
    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=40)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=tied)).save_pretrained("base")
    return transformers.AutoModelForCausalLM.from_pretrained("base")
def adapted(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options))
def train(model, callbacks=(), steps=4, **resuming):
    data = [{"input_ids": [3, 4 + i % 2, 6], "labels": [3, 4 + i % 2, 6]} for i in range(16)]
    options = dict(max_steps=steps, eval_steps=2, save_steps=2, report_to=[], use_cpu=True, label_names=["labels"])
    options |= dict(eval_strategy="steps", load_best_model_at_end=True, learning_rate=0.01)
    arguments = transformers.TrainingArguments("out", **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=list(callbacks))
    trainer.train(**resuming)
    return trainer
"""
RESIZED = "model = pretrained({})\nmodel.resize_token_embeddings(41)\ntrain(adapted(model))"
FINE_TUNING = {
    "tied weights, resumed": LANGUAGE
    + "train(pretrained(True))\ntrain(pretrained(True), steps=8, resume_from_checkpoint=True)",
    "LoRA on a tied head": LANGUAGE + "train(adapted(pretrained(True)))",
    "LoRA on a head of its own": LANGUAGE + "train(adapted(pretrained(False)))",
    "LoRA and a new token, tied": LANGUAGE + RESIZED.format(True),
    "LoRA and a new token": LANGUAGE + RESIZED.format(False),
    "an adapter that is read again": LANGUAGE
    + "train(adapted(pretrained(True))).save_model('adapter')\n"
    + "peft.PeftModel.from_pretrained(pretrained(True), 'adapter').eval()(torch.tensor([[3, 4]]))",
    "the last layers initialised again": PRETRAINED
    + "for part in model.bert.encoder.layer[-2:], model.bert.pooler:\n"
    + "    part.apply(lambda layer: isinstance(layer, nn.Linear) and nn.init.normal_(layer.weight, std=0.02).dim())\n"
    + "train(model)",
    "a probe": PRETRAINED + "model.bert.requires_grad_(False)\ntrain(model)",
}


@pytest.mark.parametrize("name", FINE_TUNING)
def test_healthy_fine_tuning(name):
    check_healthy(run_source(FINE_TUNING[name]))


def test_the_callback_leaves_a_resized_head_alone():
    source = LANGUAGE + "from gradwhy.integrations.transformers import GradwhyCallback\n"
    source += RESIZED.format(False).replace("(model))", "(model), [callback := GradwhyCallback()])\n")
    assert run_source(source + SHOW, watched=False).stdout.endswith("[]\n")


SMALL = """
x = torch.randn(64, 4)
pairs = list(zip(x, x[:, :1] * x[:, 1:2]))
def build(act=nn.Tanh):
    return nn.Sequential(nn.Linear(4, 8), act(), nn.Linear(8, 8), act(), nn.Linear(8, 1))  # layers
"""
LIGHTNING = """
import lightning
from gradwhy.integrations.lightning import GradwhyCallback
class Task(lightning.LightningModule):
    def __init__(self, act=nn.Tanh):
        super().__init__()
        self.net = build(act)
    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])
    test_step = training_step
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
data = torch.utils.data.DataLoader(pairs, 4)
trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
"""
FASTAI = """
from fastai.basics import DataLoader, DataLoaders, Learner, MSELossFlat
from gradwhy.integrations.fastai import GradwhyCallback
def learner(net):
    return Learner(DataLoaders(DataLoader(pairs, bs=4), DataLoader(pairs, bs=32)), net, MSELossFlat())
"""
FAULTS = {
    "lightning-linear": (LIGHTNING + "trainer.fit(Task(nn.Identity), data)", "no-nonlinearity", "# layers"),
    "fastai-linear": (FASTAI + "learner(build(nn.Identity)).fit(1)", "no-nonlinearity", "# layers"),
    "lightning-prefix": (
        LIGHTNING
        + "torch.save({'state_dict': build().state_dict(), 'pytorch-lightning_version': '2.0.0'}, 'a.ckpt')\n"
        + "trainer.fit(Task.load_from_checkpoint('a.ckpt', strict=False), data)",
        "weights-not-loaded",
        "load_from_checkpoint",
    ),
    "fastai-prefix": (
        FASTAI
        + "learner(nn.Sequential(build())).save('a')\n"
        + "learner(build()).load('a', strict=False, with_opt=False).fit(1)",
        "weights-not-loaded",
        ".load(",
    ),
    "lightning-twin": (
        LIGHTNING + "task = Task()\ntrainer.fit(task, data)\nbest = Task()\ntrainer.test(best, data)",
        "weights-not-loaded",
        "best = Task()",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_under_lightning_and_fastai(name):
    source, code, place = FAULTS[name]
    check_faulty(run_source(SMALL + source), [code], [place])


@pytest.mark.parametrize(
    "source",
    [
        LIGHTNING
        + "trainer.fit(Task(), data)\ntrainer.save_checkpoint('a.ckpt')\n"
        + "trainer.test(Task.load_from_checkpoint('a.ckpt'), data)",
        LIGHTNING
        + "trainer.fit(Task(), data)\ntrainer.save_checkpoint('a.ckpt')\n"
        + "trainer.test(Task(), data, ckpt_path='a.ckpt')",
        FASTAI + "first = learner(build())\nfirst.fit(1)\nfirst.save('a')\nlearner(build()).load('a').validate()",
    ],
    ids=["load_from_checkpoint", "ckpt_path", "fastai"],
)
def test_a_checkpoint_that_is_read_for_the_test(source):
    check_healthy(run_source(SMALL + source))


@pytest.mark.parametrize(
    "source",
    [
        LIGHTNING + "trainer.callbacks.append(callback := GradwhyCallback())\ntrainer.fit(Task(nn.Identity), data)\n",
        FASTAI + "learner(build(nn.Identity)).fit(1, cbs=[callback := GradwhyCallback()])\n",
    ],
    ids=["lightning", "fastai"],
)
def test_their_callbacks(source):
    assert run_source(SMALL + source + SHOW, watched=False).stdout.endswith("['no-nonlinearity']\n")
