"""The callbacks, in the real libraries."""

import importlib
import math
import pickle
import sys

import command
import fastai.callback.all
import lightning
import pytest
import pytorch_lightning
import torch
import transformers
from fastai.basics import Callback, DataLoader, DataLoaders, Learner, MSELossFlat, load_learner, params
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import gradwhy
from gradwhy.integrations.fastai import GradwhyCallback as ForFastai
from gradwhy.integrations.lightning import GradwhyCallback as ForLightning
from gradwhy.integrations.series import MAX_GROUPS, Series
from gradwhy.integrations.transformers import GradwhyCallback as ForTransformers

STEPS = 8
X = torch.randn(8 * STEPS, 4, generator=torch.Generator().manual_seed(0))
PAIRS = list(zip(X, X.sum(1, keepdim=True), strict=True))
HOOKED = [(torch.autograd, "backward"), (Learner, "_do_epoch"), (transformers.Trainer, "training_step")]


class Net(nn.Module):
    def __init__(self, cut=False, error=None):
        super().__init__()
        fastai.torch_core.set_seed(0)
        self.body = nn.Linear(4, 8)
        self.head = nn.Linear(8, 1)
        self.cut, self.error, self.calls = cut, error, 0

    def forward(self, x, labels=None):
        self.calls += 1
        if self.error and self.calls == 4:
            raise self.error("on purpose")
        hidden = nn.functional.dropout(self.body(x).tanh(), 0.1, self.training)
        out = self.head(hidden.detach() if self.cut else hidden)
        return out if labels is None else {"loss": nn.functional.mse_loss(out, labels)}


class Steps:
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(*batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(PAIRS, 8, shuffle=True)


class Lit(Steps, lightning.LightningModule):
    pass


class OldLit(Steps, pytorch_lightning.LightningModule):
    pass


class Pairs(list):
    def new_empty(self):  # for `export`
        return Pairs()


def learner(net, **options):
    loaders = DataLoaders(DataLoader(Pairs(PAIRS), bs=8, shuffle=True), DataLoader(Pairs(PAIRS[:8]), bs=8))
    return Learner(loaders, net, MSELossFlat(), lr=0.01, **options)


def lightning_trainer(callbacks, package=lightning, **options):
    logger = importlib.import_module(f"{package.Trainer.__module__.removesuffix('.trainer.trainer')}.loggers")
    return package.Trainer(
        **{"max_epochs": 1, "log_every_n_steps": 2, **options},
        logger=logger.TensorBoardLogger("logs"),
        callbacks=callbacks,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
    )


def fit_fastai(net, callbacks):
    learner(net, cbs=callbacks).fit(1)


def fit_lightning(net, callbacks):
    lightning_trainer(callbacks).fit(Lit(net))


def fit_pytorch_lightning(net, callbacks):
    lightning_trainer(callbacks, pytorch_lightning).fit(OldLit(net))


def fit_transformers(net, callbacks):
    arguments = transformers.TrainingArguments(
        "logs", num_train_epochs=1, learning_rate=0.01, logging_steps=2, report_to="tensorboard", use_cpu=True
    )
    rows = [{"x": x, "labels": y} for x, y in PAIRS]
    transformers.Trainer(net, arguments, train_dataset=rows, callbacks=callbacks).train()


LOGGING = [(fit_lightning, ForLightning), (fit_pytorch_lightning, ForLightning), (fit_transformers, ForTransformers)]
each_library = pytest.mark.parametrize(("fit", "kind"), [(fit_fastai, ForFastai), *LOGGING])


@pytest.fixture(autouse=True)
def leaves_no_hook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = [getattr(*place) for place in HOOKED]
    yield
    assert [getattr(*place) for place in HOOKED] == before


def scalars(folder):
    (file,) = folder.rglob("events.out.tfevents.*")
    events = EventAccumulator(str(file)).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if "gradwhy/" in tag]
    return {tag.partition("gradwhy/")[2]: events.Scalars(tag) for tag in tags}


@each_library
def test_a_healthy_fit_has_the_same_weights_and_one_report(fit, kind, capsys):
    plain = Net()
    fit(plain, [])
    net, callback = Net(), kind(keep="head.weight", save="run.gradwhy")
    fit(net, [callback])
    assert all(torch.equal(*pair) for pair in zip(plain.parameters(), net.parameters(), strict=True))
    assert (callback.report.steps, callback.report.findings) == (STEPS, [])
    assert capsys.readouterr().out.count(repr(callback.report)) == 1
    for history in (callback.history, gradwhy.load("run.gradwhy").history):
        assert history["head.weight"].steps.tolist() == list(range(STEPS + 1))
        assert (history["head.weight"].values[-1] == net.head.weight.detach().numpy()).all()


@each_library
def test_a_fault_is_found_at_its_line(fit, kind):
    net, callback = Net(cut=True), kind()
    fit(net, [callback])
    (finding,) = callback.report.findings
    assert (finding.site.file, finding.site.function) == (__file__, "Net.forward")


@each_library
def test_an_exception_stops_the_watching_and_the_next_fit_carries_on(fit, kind):
    backward = torch.autograd.backward
    net, callback = Net(error=ZeroDivisionError), kind()
    with pytest.raises(ZeroDivisionError, match="on purpose"):
        fit(net, [callback])
    assert torch.autograd.backward is backward
    assert callback.report.steps == 3
    fit(net, [callback])
    assert callback.report.steps == 3 + STEPS


@pytest.mark.parametrize(
    ("fit", "kind", "base", "event"),
    [
        (fit_fastai, ForFastai, Callback, "before_epoch"),
        (fit_transformers, ForTransformers, transformers.TrainerCallback, "on_epoch_begin"),
    ],
)
def test_an_exception_in_another_callback_stops_the_watching(fit, kind, base, event):
    broken = type("Broken", (base,), {event: lambda *_, **__: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        fit(Net(), [kind(), broken()])


@pytest.mark.parametrize(("fit", "kind"), LOGGING)
def test_figures_reach_tensorboard(fit, kind, tmp_path, capsys):
    net, callback = Net(), kind(keep="head.*")
    fit(net, [callback])
    series = scalars(tmp_path)
    assert len(series) == 6
    first = 2 if kind is ForTransformers else 1  # Lightning counts from 0
    assert all([event.step for event in events] == list(range(first, first + STEPS, 2)) for events in series.values())
    head = {tag.partition("/")[0]: events[-1].value for tag, events in series.items() if tag.endswith("head")}
    tracks = [callback.history[name] for name in ("head.weight", "head.bias")]
    values = torch.cat([torch.tensor(track.values).flatten(1) for track in tracks], 1)
    assert head == pytest.approx(
        {
            "gradient_norm": math.hypot(*(track.figures["gradient_norm"][-1] for track in tracks)),
            "update_ratio": ((values[-1] - values[-2]).norm() / values[-2].norm()).item(),
            "drift": (values[-1] - values[0]).norm().item(),
        },
        rel=1e-4,
    )
    assert "gradwhy/" not in capsys.readouterr().out


def test_a_wide_model_has_few_series_and_no_step_is_sent_twice():
    row = {"gradient_norm": 1.0, "update_size": 0.0, "update_ratio": 0.0, "drift": math.nan}
    series, rows = Series(), {f"net.{index}.weight": row for index in range(1600)}
    figures = series.advance(1, rows)
    assert len(figures) == 2 * MAX_GROUPS
    assert figures["gradwhy/gradient_norm/net.0-net.99"] == pytest.approx(10)
    assert series.advance(1, rows) == {}


@pytest.mark.parametrize("passed", ["to the learner", "to each fit", "anew to each fit"])
def test_fastai_carries_on_over_fits(passed):
    callback = ForFastai()
    given = {"to the learner": list, "to each fit": lambda: [callback], "anew to each fit": lambda: [ForFastai()]}
    own = [callback] if passed == "to the learner" else []
    learn = learner(Net(), cbs=own, splitter=lambda net: [params(net.body), params(net.head)])
    learn.fit(1, cbs=given[passed]())
    learn.fine_tune(1, cbs=given[passed]())
    assert (learn.gradwhy.report.steps, learn.gradwhy.report.findings) == (3 * STEPS, [])
    assert len(learn.gradwhy.history) == 4


def test_fastai_prints_nothing_for_a_rate_search_or_a_prediction(capsys):
    learn = learner(Net(), cbs=ForFastai())
    learn.lr_find(num_it=20, show_plot=False, suggest_funcs=None)
    searched = learn.gradwhy.report
    learn.get_preds()
    assert searched.steps > 0
    assert repr(searched) not in capsys.readouterr().out
    learn.fit(1)
    assert (learn.gradwhy.report.steps, learn.gradwhy.report.findings) == (searched.steps + STEPS, [])


def test_a_failure_of_the_report_does_not_end_the_script(monkeypatch, capsys):
    monkeypatch.setattr("gradwhy.store.encode", lambda _: 1 / 0)
    fit_fastai(Net(), [ForFastai()])
    assert "gradwhy itself failed: ZeroDivisionError" in capsys.readouterr().err


def test_fastai_saves_and_exports(tmp_path):
    learn = learner(Net(), cbs=ForFastai(keep="*"))
    learn.fit(1)
    learn.save("weights")
    learn.load("weights")
    learn.export()
    assert b"gradwhy.integrations" not in (tmp_path / "export.pkl").read_bytes()
    predictions, _ = load_learner("export.pkl").get_preds(dl=learn.dls.valid)
    assert torch.equal(predictions, learn.get_preds()[0])
    learn.fit(1)
    assert learn.gradwhy.report.steps == 2 * STEPS
    assert learn.gradwhy.report.findings == []


def test_lightning_logs_once_for_an_accumulated_step(tmp_path):
    lightning_trainer([ForLightning()], accumulate_grad_batches=2).fit(Lit(Net()))
    assert {tuple(event.step for event in events) for events in scalars(tmp_path).values()} == {(1, 3)}


def test_lightning_stops_after_a_rate_search():
    backward, model, callback = torch.autograd.backward, Lit(Net()), ForLightning()
    model.lr = 0.01
    lightning.pytorch.tuner.Tuner(lightning_trainer([callback])).lr_find(model, num_training=20)
    assert torch.autograd.backward is backward
    assert (callback.report.steps, callback.report.findings) == (STEPS, [])


def test_lightning_pickles_after_a_fit():
    callback = ForLightning(keep="head.*")
    fit_lightning(Net(), [callback])
    copy = pickle.loads(pickle.dumps(callback))
    fit_lightning(Net(), [copy])
    assert copy.history["head.bias"].steps[-1] == STEPS


def test_lightning_on_two_ranks_prints_once_and_is_read_from_the_file(capfd, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    callback = ForLightning(save="run.gradwhy")
    lightning_trainer([callback], devices=2, strategy="ddp_fork").fit(Lit(Net()))
    assert callback.report.steps == STEPS // 2
    assert capfd.readouterr().out.count("gradwhy: ") == 1


@pytest.mark.parametrize("kind", [ForFastai, ForLightning, ForTransformers])
def test_bad_input(kind):
    with pytest.raises(ValueError, match="every must be"):
        kind(every=0)
    with pytest.raises(ValueError, match="has seen no training"):
        _ = kind().report


@pytest.mark.parametrize("package", ["fastai", "lightning", "transformers"])
def test_a_missing_library_is_named(package, monkeypatch):
    for name in (package, "pytorch_lightning"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"gradwhy.integrations.{package}")
    with pytest.raises(ImportError, match=f"pip install {package}"):
        importlib.import_module(f"gradwhy.integrations.{package}")


def test_under_gradwhy_run_the_report_comes_once(tmp_path):
    source = """
        import lightning, torch
        from gradwhy.integrations.lightning import GradwhyCallback
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(2, 1)
            def training_step(self, batch):
                return self.net(batch).square().mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        callback = GradwhyCallback()
        trainer = lightning.Trainer(max_steps=5, callbacks=[callback], logger=False, enable_checkpointing=False)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(8, 2)))
        assert callback.report.verdict == "learning"
    """
    command.write(tmp_path, source, training=False)
    result = command.gradwhy(tmp_path, "run", "train.py")
    assert (result.returncode, (result.stdout + result.stderr).count("gradwhy: learning")) == (0, 1), result.stderr
