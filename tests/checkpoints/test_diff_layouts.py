"""`gradwhy diff` tells weights from training state, and calls nothing identical that it has not read."""

import argparse
import copy
import datetime
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from diffing import WRITERS, _in_empty_folder, diff, model, refusal, save  # noqa: F401
from safetensors.torch import save_file

from gradwhy.cli import main


def moved():
    net = model()
    net[0].weight.data += 1
    return net


def changed(rows):
    return [name for name, row in rows.items() if row["status"] == "changed"]


def as_bytes(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("key", ["history_encoder", "optimizer", "metrics", "loss", "scheduler", "rng", "callbacks"])
@pytest.mark.parametrize("container", [copy.copy, dict, lambda state: list(state.values())])
def test_a_model_is_weights_under_any_key(key, container):
    sides = ({"policy": model().state_dict(), key: container(net.state_dict())} for net in (model(), moved()))
    _, result, rows = diff(*sides)
    assert result["verdict"] == "weights-changed"
    assert [name.partition(".")[0] for name in changed(rows)] == [key]


STATE = {
    "accuracy": lambda n: torch.tensor(70.0 + n),
    "metrics": lambda n: {"top1": torch.tensor(n / 2), "all": [torch.tensor(0.5)] * (n + 1)},
    "loss": lambda n: torch.tensor(n / 2, requires_grad=True) * 2,
    "torch.optim": lambda n: {"state": {0: {"exp_avg": torch.full((3, 4), n / 2)}}, "param_groups": []},
    "flattened": lambda n: {"state.0.weight.exp_avg": torch.full((3, 4), n / 2), "param_groups.0.weight.lr": 1},
    "fastai": lambda n: {"state": [{"grad_avg": torch.full((3, 4), n / 2)}], "hypers": [{"lr": 0.0}]},
    "generators": lambda n: (torch.Generator().manual_seed(n).get_state(), np.random.RandomState(n).get_state()),
}


@pytest.mark.parametrize("kind", STATE)
def test_training_state_is_compared_but_is_not_weights(kind):
    key = "val_loss" if kind == "loss" else "x"
    text, result, _ = diff(*({"app": {"net": model().state_dict(), key: STATE[kind](n)}} for n in (0, 1)))
    assert (result["verdict"], result["new"]["skipped"]) == ("identical", [f"app.{key}"])
    assert "changed" in {row["status"] for row in result["training_state"]}
    assert f"not weights changed: app.{key}\n" in text
    assert "the training state differs" in text


def tagged(value):
    tensor = torch.zeros(())
    tensor.extra = value
    return tensor


WEIGHTS = {
    "temperature": lambda n: torch.tensor(n / 2, requires_grad=True),
    "frozen scalar": lambda n: torch.nn.Parameter(torch.tensor(n / 2), requires_grad=False),
    "vector": lambda n: torch.full((3,), n / 2),
    "codes": lambda n: torch.full((10_000,), n, dtype=torch.uint8),
    "object": lambda n: argparse.Namespace(shadow=[torch.full((3,), n / 2)]),
    "set": lambda n: {torch.full((3,), n / 2)},
    "attribute": lambda n: tagged(torch.full((3,), n / 2)),
    "numpy": lambda n: np.full((2, 2), n / 2),
    "object array": lambda n: np.array([None, np.full(2, n / 2)], dtype=object),
    "file in a file": lambda n: as_bytes(torch.full((3,), n / 2)),
    "stream": lambda n: io.BytesIO(as_bytes(torch.full((3,), n / 2))),
}


@pytest.mark.parametrize("format", ["zip", "legacy", "protocol5"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_weights_are_found_wherever_they_are(kind, format):
    old, new = (save({"net": model().state_dict(), "x": WEIGHTS[kind](n)}, format, str(n)) for n in (0, 1))
    assert diff(old, new)[1]["verdict"] == "weights-changed"
    assert diff(old, old)[1]["verdict"] == "identical"


def test_a_counter_is_not_a_weight():
    _, result, rows = diff(*(model().state_dict() | {"ema.updates": torch.tensor(n)} for n in (0, 1)))
    assert (result["verdict"], changed(rows)) == ("only-statistics-changed", ["ema.updates"])


UNREADABLE = {
    "key": lambda: {torch.ones(3): 1},
    "storage": lambda: torch.ones(3).untyped_storage(),
    "unknown type": lambda: torch.zeros(2, dtype=torch.uint8).view(torch.bits8),
    "records": lambda: np.zeros(2, dtype=[("w", "f4")]),
    "long bytes": lambda: np.array(as_bytes(torch.ones(3))),
    "in an optimizer": lambda: {"state": {0: torch.eye(2).to_sparse()}, "param_groups": []},
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_anything_unread_prevents_identical(kind):
    path = save({"net": model().state_dict(), "x": UNREADABLE[kind]()})
    text, result, _ = diff(path, path)
    assert result["verdict"] == "incomplete"
    assert "1 unread" in text


def test_what_else_an_npz_holds_is_unread():
    np.savez("a.npz", w=np.ones(2), title=b"text", blob=as_bytes(torch.ones(3)))
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("more.pt", as_bytes(torch.ones(3)))
    statuses = {name: row["status"] for name, row in diff("a.npz", "a.npz")[2].items()}
    assert statuses == {"w": "unchanged", "blob": "unread", "more.pt": "unread"}


@pytest.mark.parametrize("format", WRITERS)
def test_two_saves_in_one_file(format):
    path = Path(save(model().state_dict(), format))
    path.write_bytes(path.read_bytes() * 2)
    if format in ("legacy", "safetensors"):
        assert diff(str(path), str(path))[1]["verdict"] == "incomplete"
    else:
        assert "more than one archive" in refusal(str(path))


def folders(*names):
    for folder in ("a", "b"):
        for name in ("model.safetensors", *names):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        save_file(model().state_dict(), f"{folder}/model.safetensors")


@pytest.mark.parametrize("name", ["model_1.safetensors", "pytorch_model.bin", "2_Dense/model.safetensors", "head"])
def test_every_model_in_a_folder_is_compared(name):
    folders(name)
    for folder, net in (("a", model()), ("b", moved())):
        (save_file if name.endswith("safetensors") else torch.save)(net.state_dict(), f"{folder}/{name}")
    assert changed(diff("a", "b")[2]) == [f"{name}:0.weight"]


@pytest.mark.parametrize(
    ("name", "data", "verdict"),
    [
        ("config.json", b"{}", "identical"),
        ("loss.png", b"\x89PNG\0", "identical"),
        ("head.any", pickle.dumps(np.ones(3)), "incomplete"),
        ("head.any", np.ones(3).tobytes(), "incomplete"),
        ("head.pt", b"", "incomplete"),
        ("head.pt", b"version https://git-lfs.github.com/spec/v1", "incomplete"),
    ],
)
def test_other_files_in_a_folder(name, data, verdict):
    folders()
    Path("b", name).write_bytes(data)
    assert diff("a", "b")[1]["verdict"] == verdict


def test_deepspeed_files_beside_a_model_match_across_steps():
    folders()
    for subfolder in (Path("a/global_step1"), Path("b/global_step2")):
        subfolder.mkdir()
        torch.save({"module": model().state_dict()}, subfolder / "mp_rank_00_model_states.pt")
    _, result, rows = diff("a", "b")
    assert (result["verdict"], len(rows)) == ("identical", 18)


def test_json_on_stdout(capfd):
    assert main(["diff", save(model().state_dict()), save(moved().state_dict(), name="new"), "--json", "-"]) == 0
    out, errors = capfd.readouterr()
    assert json.loads(out)["comparison"]["verdict"] == "weights-changed"
    assert "1 of 6 weights changed" in errors
    assert not Path("-").exists()


def test_a_date_among_the_weights_is_not_one():
    _, result, _ = diff(*(model().state_dict() | {"saved": datetime.date(2020, 1, day)} for day in (1, 2)))
    assert (result["verdict"], result["new"]["skipped"]) == ("identical", ["saved"])


def test_a_pickled_optimizer_and_scheduler_are_not_weights():
    net = model()
    optimizer = torch.optim.Adam(net.parameters(), lr=0)
    objects = {"a": optimizer, "b": torch.optim.lr_scheduler.StepLR(optimizer, 1), "c": torch.nn.MSELoss()}
    net(torch.randn(4, 4)).sum().backward()
    old = save({"net": net.state_dict(), **objects})
    optimizer.step()
    _, result, _ = diff(old, {"net": net.state_dict(), **objects})
    assert (result["verdict"], result["new"]["skipped"]) == ("identical", ["a", "b"])
