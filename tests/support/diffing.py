"""Save checkpoints, and compare them in this process."""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from gradwhy.checkpoints import formats
from gradwhy.cli import main

WRITERS = {
    "zip": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "protocol5": lambda state, path: torch.save(state, path, pickle_protocol=5),
    "safetensors": save_file,
    "npz": lambda state, path: np.savez(path, **{name: value.numpy() for name, value in state.items()}),
    "deflated.npz": lambda state, path: np.savez_compressed(path, **{k: v.numpy() for k, v in state.items()}),
}


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    with redirect_stdout(io.StringIO()) as text, redirect_stderr(io.StringIO()) as errors:
        return main(["diff", *arguments]), text.getvalue(), errors.getvalue()


def diff(old, new):
    """The text, the JSON and its tensors by name. What is not a path is saved by torch first."""
    paths = [side if isinstance(side, str) else save(side, name=n) for n, side in (("old", old), ("new", new))]
    status, text, errors = run(*paths, "--json", "out.json")
    assert (status, errors) == (0, "")
    assert max(map(len, text.splitlines())) <= 80
    result = json.loads(Path("out.json").read_text(), parse_constant=pytest.fail)
    assert list(result) == ["schema", "comparison"]
    return text, result["comparison"], {row["name"]: row for row in result["comparison"]["tensors"]}


def refusal(path, *more):
    status, text, errors = run(path, path, *more)
    assert (status, text, errors.count("\n")) == (2, "", 1)
    return errors


def save(state, format="zip", name="file"):
    WRITERS[format](state, f"{name}.{format}")
    return f"{name}.{format}"


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2))


def values(path):
    entries = formats.read(Path(path)).entries
    return {name: np.concatenate([[], *t.chunks()]).reshape(t.shape) for name, t in entries.items()}


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)
