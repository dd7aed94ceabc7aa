"""`gradwhy diff`, on files that torch, safetensors and numpy really wrote."""

import argparse
import io
import json
import os
import pickle
import random
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from command import python
from diffing import WRITERS, Trap, _in_empty_folder, diff, model, refusal, save, values  # noqa: F401
from safetensors.torch import save_file

from gradwhy.checkpoints.compare import compare
from gradwhy.checkpoints.dtypes import DTYPES
from gradwhy.errors import InputError
from gradwhy.present import diff as present
from gradwhy.present import diff_json


def with_pickle(data):
    with zipfile.ZipFile("made.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("made/data.pkl", data)
    return "made.pt"


def peak_memory(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("format", WRITERS)
def test_numbers_equal_torchs(format):
    old = {"big": torch.randn(500, 400), "still": torch.randn(3)}
    new = {**old, "big": old["big"].clone()}
    new["big"][::4] += torch.rand(125, 400) + 0.1
    _, result, rows = diff(old, save(new, format))
    gap = new["big"].double() - old["big"]
    relative = float(gap.norm() / old["big"].double().norm())
    expected = {"max_abs": float(gap.max()), "l2": float(gap.norm()), "relative": relative}
    assert rows["big"]["change"] == pytest.approx({**expected, "elements": 50_000, "share": 0.25}, rel=1e-12)
    assert (result["verdict"], rows["still"]["status"]) == ("weights-changed", "unchanged")


def test_the_page():
    old = {"fc.w": [3.0, 4.0], "fc.b": [0.0], "stem.w": [1.0], "head": [1.0], "gone": [1.0], "bad": [1.0, 2.0]}
    new = {"fc.w": [3.0, 4.5], "fc.b": [2.0], "stem.w": [1.0], "head": [1.0, 1], "more": [1.0], "bad": [np.nan, 2]}
    old, new = ({name: torch.tensor(value) for name, value in side.items()} for side in (old, new))
    text, _, _ = diff(old | {"cast": torch.tensor(0.1)}, new | {"cast": torch.tensor(0.1).bfloat16()})
    expected = """\
old         old.zip (torch)
new         new.zip (torch)

changed                  max abs  relative elements
  fc.w                       0.5       0.1      50%
  fc.b                         2    from 0     100%
  bad                          -         -      50%

unchanged   stem.w
rounded     cast: no more than the change of type explains
added       more
removed     gone
reshaped    head: [1] -> [2]
retyped     cast: float32 -> bfloat16
non-finite  bad: 1 value NaN or infinite

gradwhy: 3 of 5 weights changed; 1 added; 1 removed; 1 reshaped; 1 retyped; 1
  non-finite
"""
    assert text == expected


def test_only_statistics_moved():
    net = model()
    old = save(net.state_dict())
    assert "nothing changed in 9 tensors" in diff(old, old)[0]
    net(torch.randn(8, 4))
    text, result, rows = diff(old, net.state_dict())
    assert "only running statistics moved; 0 of 6 weights changed" in text
    assert (result["verdict"], rows["1.running_var"]["kind"]) == ("only-statistics-changed", "statistic")


@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:invalid value")
@pytest.mark.parametrize("name", DTYPES)
def test_every_type_decodes_as_in_torch(name):
    dtype = getattr(torch, name)
    tensor = torch.arange(256, dtype=torch.uint8).view(dtype) if name != "bool" else torch.tensor([True, False])
    expected = tensor.to(torch.complex128 if dtype.is_complex else torch.float64).numpy()
    for format in ("zip", "legacy", "safetensors"):
        if format != "safetensors" or name not in ("complex32", "complex128"):
            np.testing.assert_array_equal(values(save({"x": tensor}, format))["x"], expected)


@pytest.mark.parametrize("format", ["zip", "legacy"])
def test_views_and_parameters(format):
    base = torch.randn(600, 300)
    tagged = torch.nn.Parameter(base[3])
    tagged.tag = "x"
    state = {"all": base, "t": base.T, "slice": base[100:200:3, 5:], "row": base[599], "scalar": base[2, 2]}
    state |= {"wide": base[0].expand(4, 300), "empty": base[:0], "parameter": torch.nn.Parameter(base), "tag": tagged}
    state |= {"conj": torch.randn(3, dtype=torch.cfloat).conj(), "buffer": torch.nn.Buffer(base[1])}
    found = values(save(state, format))
    for name, tensor in state.items():
        np.testing.assert_array_equal(found[name], tensor.detach().resolve_conj().numpy())


def test_files_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        assert values(save({"x": torch.arange(3)}))["x"].tolist() == [0, 1, 2]
    finally:
        torch.serialization.set_crc32_options(True)


def test_numpy_layouts():
    array = np.arange(24.0).reshape(2, 3, 4)
    np.savez("a.npz", **{"a/f": np.asfortranarray(array), "a/big": array.astype(">f4"), "title": "text"})
    assert {k: v.tolist() for k, v in values("a.npz").items()} == dict.fromkeys(["a.f", "a.big"], array.tolist())


def test_extreme_values():
    old = {"int": [2**62], "huge": [1e200], "over": [-1.7e308], "nan": [np.nan, np.inf, 1.0]}
    np.savez("a.npz", **old)
    np.savez("b.npz", **old | {"int": [2**62 + 1], "huge": [3e200], "over": [1.7e308]})
    _, _, rows = diff("a.npz", "b.npz")
    assert rows["int"]["change"]["max_abs"] == 1
    assert rows["huge"]["change"]["relative"] == pytest.approx(2)
    assert rows["over"]["change"]["l2"] is None
    assert (rows["nan"]["status"], rows["nan"]["new"]["non_finite"]) == ("unchanged", 2)


def test_training_state_is_not_weights():
    state = model().state_dict()
    adam = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"params": [0]}]}
    extras = {"opt": adam, "args": argparse.Namespace(lr=1), "best": np.float64(1), "tags": {"a"}, "epoch": 3}
    extras |= {"loss": torch.tensor(0.5), "rng_state": torch.get_rng_state(), "hyper_parameters": {"net": model()}}
    _, result, _ = diff(state, {"state_dict": {f"module._orig_mod.{k}": v for k, v in state.items()}, **extras})
    assert (result["verdict"], result["new"]["root"]) == ("identical", "state_dict")
    assert result["new"]["skipped"] == ["opt", "loss", "rng_state", "hyper_parameters"]


def test_several_models():
    one, two = {"w": torch.ones(2)}, {"w": torch.zeros(2)}
    for old, new, expected in [
        ({"G": one, "D": one}, {"G": one, "D": two}, {"G.w": "unchanged", "D.w": "changed"}),
        (one, {"ema": two, "model": one}, {"ema.w": "added", "model.w": "unchanged"}),
        ({"state_dict": {"net.w": one["w"]}}, two, {"net.w": "changed"}),
        (one | {"module.w": one["w"]}, one | {"module.w": two["w"]}, {"w": "unchanged", "module.w": "changed"}),
    ]:
        assert {name: row["status"] for name, row in diff(old, new)[2].items()} == expected


def test_what_cannot_be_read_is_never_called_identical():
    state = {"w": torch.ones(2), "s": torch.eye(2).to_sparse(), "teacher": model()}
    text, result, _ = diff(state, state)
    assert (result["verdict"], result["counts"]["unread"]) == ("incomplete", 2)
    assert "s: a sparse tensor" in text


def test_shards():
    state, index = model().state_dict(), Path("m/model.safetensors.index.json")
    index.parent.mkdir()
    homes = {name: f"part-{name[0]}.safetensors" for name in state}
    for shard in set(homes.values()):
        save_file({name: state[name] for name in state if homes[name] == shard}, f"m/{shard}")
    assert diff(state, "m")[1]["verdict"] == "identical"
    index.write_text(json.dumps({"weight_map": homes}))
    assert diff("m", str(index))[1]["counts"]["unchanged"] == 9
    outside = save(state, "safetensors")
    for shard, cause in [
        (f"../{outside}", "outside the index's folder"),
        (os.path.abspath(outside), "outside the index's folder"),
        ("lost.safetensors", "lost.safetensors: No such file"),
        ("part-0.safetensors", "lists `x`"),
    ]:
        index.write_text(json.dumps({"weight_map": homes | {"x": shard}}))
        assert cause in refusal("m")


def test_a_thousand_tensors_fit_a_screen():
    old = {f"layers.{i}.part{j}.{kind}": torch.ones(1) for i in range(50) for j in range(10) for kind in "wb"}
    text, _, _ = diff(old, {name: value + (int(name.split(".")[1]) >= 40) for name, value in old.items()})
    assert len(text.splitlines()) <= 24
    assert "layers.{40-49}.part0.* (20)" in text
    text, _, _ = diff(*({f"w{i}": torch.tensor(1.0 + i * step) for i in range(100)} for step in (0, 1)))
    assert "w99" in text
    assert "and 85 more" in text


def test_thousands_of_unchanged_experts_fold_too():
    old = {f"experts.{i}.w{j}.weight": np.ones(1) for i in range(1100) for j in range(3)}
    for step in (0, 1):
        save_file({name: torch.tensor(value + step * ("w0" in name)) for name, value in old.items()}, f"{step}.st")
    assert "unchanged   experts.{0-1099}.w1.weight (1,100)," in diff("0.st", "1.st")[0]


def test_names_stay_text():
    names = ["\x1b[2Jx", "a\nb\u202e", "\ud800", "long" * 100, "<script>"]
    text, _, rows = diff(*({name: torch.tensor(value) for name in names} for value in (1.0, 2.0)))
    assert text.replace("\n", "").isprintable()
    assert list(rows) == names


def test_nothing_in_a_file_is_run():
    assert diff({"w": torch.ones(1), "trap": Trap()}, {"w": torch.ones(1)})[1]["verdict"] == "identical"
    assert "mkdir" in refusal(save(Trap()))
    assert not Path("sprung").exists()


@pytest.mark.filterwarnings("ignore")
def test_weights_that_need_code_are_refused():
    for format in ("zip", "legacy"):
        for saved in (model(), {"model": model(), "epoch": torch.tensor(3)}):
            assert "Sequential`), and loading that would run its code; save" in refusal(save(saved, format))
    torch.jit.script(torch.nn.Linear(1, 1)).save("script.pt")
    assert "TorchScript" in refusal("script.pt")
    np.savez("objects.npz", state={"w": np.ones(2)}, epoch=3)
    assert "`state` is a pickled object array" in refusal("objects.npz")


def test_foreign_files():
    for data, cause in [(b"", "empty"), (b"hello", "not a torch"), (pickle.dumps({}), "plain pickle")]:
        Path("x").write_bytes(data)
        assert cause in refusal("x")
    os.mkfifo("pipe")
    assert "not a regular file" in refusal("pipe")
    assert "No such file" in refusal("lost")
    assert "the folder has no" in refusal(".")
    assert "no weights" in refusal(save({"epoch": 1}))
    assert "will not overwrite x" in refusal("lost", "--json", "x")


def test_a_flipped_bit_in_an_archive_is_not_a_change():
    path = Path(save({"w": torch.full((8,), 65, dtype=torch.uint8)}))
    path.write_bytes(path.read_bytes().replace(b"A" * 8, b"AAAACAAA"))
    assert "Bad CRC" in refusal(str(path))


def test_bombs_and_lies():
    def refuse(path, cause):
        assert peak_memory(lambda: refusal(path)) < 20e6
        assert cause in refusal(path)

    refuse(save({"w": torch.ones(1).expand(10**6, 10**6)}), "tensors claim")
    refuse(with_pickle(b"\x80\x04\x8e" + (1 << 50).to_bytes(8, "little")), "pickle claims")
    refuse(with_pickle(b"\x80\x02Nr\xff\xff\xff\x7f."), "no weights")  # a huge memo index
    refuse(with_pickle(b"\x80\x02})" + b"\x85" * 20_000 + b"Ns."), "no weights")  # a deep tuple as a key
    refuse(with_pickle(b"\x80\x02)" + b"\x85" * 1000 + b"."), "nested too deeply")
    laughs = []
    laughs.append(laughs)
    for _ in range(30):
        laughs = [laughs] * 10
    refuse(save(laughs), "no weights")
    path = Path(save({"w": torch.ones(4)}, "safetensors"))
    data = path.read_bytes()
    path.write_bytes(data.replace(b"[4]", b"[9]"))
    refuse(str(path), "does not fit")
    path.write_bytes(b"\xff" * 8 + data[8:])
    refuse(str(path), "header claims")


def test_memory_does_not_grow_with_a_tensor():
    np.savez_compressed("zeros.npz", w=np.zeros(8_000_000))
    assert peak_memory(lambda: compare(Path("zeros.npz"), Path("zeros.npz"), lambda *_: None)) < 16e6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["zip", "legacy", "safetensors", "npz", "deflated.npz"])
def test_damage_gives_a_result_or_a_refusal(format):
    good, bad = Path(save(model()[:1].state_dict(), format)), Path("bad")
    data, chance = good.read_bytes(), random.Random(0)
    for _ in range(20):
        bad.write_bytes(data[: chance.randrange(len(data))])
        with pytest.raises(InputError):
            compare(good, bad, lambda *_: None)
    for _ in range(200):
        damaged = bytearray(data)
        for _ in range(chance.randint(1, 3)):
            damaged[chance.randrange(len(data))] = chance.randrange(256)
        bad.write_bytes(damaged)
        try:
            comparison = compare(good, bad, lambda *_: None)
        except InputError as error:
            assert str(error).isprintable()
        else:
            assert present.render(comparison) and diff_json.render(comparison)


def test_progress_is_shown_on_a_terminal_only(monkeypatch):
    monkeypatch.setattr(present, "LARGE", 1)
    path = Path(save(model().state_dict()))
    for terminal in (True, False):
        stream = io.StringIO()
        stream.isatty = lambda terminal=terminal: terminal
        with present.progress_bar(stream) as progress:
            compare(path, path, progress)
        assert "100%" in stream.getvalue() if terminal else not stream.getvalue()


def test_no_framework_is_imported(tmp_path):
    paths = [save(model().state_dict(), format) for format in ("zip", "safetensors")]
    block = "import sys; sys.modules.update(torch=None, safetensors=None); from gradwhy.cli import main; main()"
    assert "nothing changed" in python(tmp_path, "-c", block, "diff", *paths).stdout
