"""`gradwhy diff`, on files that MXNet really wrote."""

import json
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from gradwhy.checkpoints import formats, params
from gradwhy.checkpoints.compare import compare
from gradwhy.cli import main
from gradwhy.errors import InputError


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def diff(old, new):
    assert main(["diff", old, new, "--json", "out.json"]) == 0
    result = json.loads(Path("out.json").read_text())["comparison"]
    return result, {row["name"]: row for row in result["tensors"]}


def values(path):
    entries = formats.read(Path(path)).entries
    return {name: np.concatenate([[], *t.chunks()]).reshape(t.shape).tolist() for name, t in entries.items()}


def model():
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(nn.Dense(3), nn.BatchNorm(), nn.Dense(2))
    net.initialize()
    net.hybridize()
    net(nd.ones((1, 4)))
    return net


def run_backward(net):
    with autograd.record():
        loss = (net(nd.random.normal(shape=(8, 4))) - 1).square()
    loss.backward()


def save_parameters(net, name):
    net.save_parameters(f"{name}.params")
    return f"{name}.params"


def export(net, name):
    net.export(name)
    return f"{name}-0000.params"


def parameter_dict(net, name):
    net.collect_params().save(f"{name}.params")
    return f"{name}.params"


@pytest.mark.parametrize("save", [save_parameters, export, parameter_dict])
def test_statistics_are_told_from_weights(save):
    net = model()
    old = save(net, "old")
    assert diff(old, old)[0]["verdict"] == "identical"
    run_backward(net)
    result, rows = diff(old, save(net, "new"))
    assert (result["verdict"], result["new"]["format"]) == ("only-statistics-changed", "mxnet")
    assert [row["kind"] for row in rows.values()].count("statistic") == 2
    before = net[2].weight.data().asnumpy().astype(float)
    gluon.Trainer(net[2].collect_params(), "sgd").step(8)
    result, rows = diff(old, save(net, "new"))
    change = rows["2.weight" if save is save_parameters else net[2].weight.name]["change"]
    assert (result["verdict"], result["counts"]["unchanged"]) == ("weights-changed", 4)
    assert change["l2"] == pytest.approx(np.linalg.norm(net[2].weight.data().asnumpy() - before), rel=1e-12)


def test_names_match_with_and_without_their_prefixes():
    net = model()
    result, rows = diff(parameter_dict(net, "old"), export(net, "new"))
    assert (result["verdict"], set(rows)) == ("identical", set(net.collect_params()))
    assert "save both one way" in diff(save_parameters(net, "old"), export(net, "new"))[0]["notes"][-1]


def test_a_module_checkpoint():
    graph = mx.sym.BatchNorm(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc"), name="bn")
    module = mx.mod.Module(graph, label_names=None)
    module.bind([("data", (8, 4))])
    module.init_params()
    module.save_checkpoint("module", 1)
    weights, states = module.get_params()
    np.savez("same.npz", **{name: value.asnumpy() for name, value in (weights | states).items()})
    result, rows = diff("module-0001.params", "same.npz")
    assert result["verdict"] == "identical"
    assert {name for name, row in rows.items() if row["kind"] == "statistic"} == set(states)


def test_any_auxiliary_state_is_a_statistic_if_either_side_says_so():
    nd.save("old", {"aux:minmax": nd.ones(2)})
    nd.save("new", {"minmax": nd.zeros(2)})
    assert diff("old", "new")[0]["verdict"] == diff("new", "old")[0]["verdict"] == "only-statistics-changed"


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool"])
def test_every_type(dtype):
    expected = np.array([[0, 1, -2.5], [100, 7, 3]]).astype(dtype)
    nd.save("file", {"x": nd.array(expected, dtype=dtype), "after": nd.ones(1)})
    assert values("file") == {"x": expected.tolist(), "after": [1]}
    assert diff("file", "file")[1]["x"]["new"]["dtype"] == dtype


def test_bfloat16():
    nd.save("file", {"x": nd.amp_cast(nd.array([1, -2.5]), dtype=np.dtype([("bfloat16", np.uint16)]))})
    assert values("file") == {"x": [1, -2.5]}


def test_numpy_shapes():
    with mx.np_shape(), mx.util.np_array():
        mx.npx.save("file", {"scalar": mx.np.array(3), "empty": mx.np.ones((2, 0)), "after": mx.np.ones(2)})
    assert values("file") == {"scalar": 3, "empty": [[], []], "after": [1, 1]}


def test_a_list_is_named_by_position():
    nd.save("file", [nd.ones(1), nd.zeros(2)])
    assert values("file") == {"0": [1], "1": [0, 0]}


@pytest.mark.parametrize("start", [struct.pack("<II", 1, 2), struct.pack("<Iiq", 0xF993FAC8, 1, 2)])
def test_the_early_versions_read_as_in_mxnet(start):
    array = start + struct.pack("<iiiff", 1, 0, 0, 1.5, -2)
    Path("file").write_bytes(params.MAGIC + struct.pack("<Q", 1) + array + struct.pack("<QQ", 1, 1) + b"w")
    assert values("file") == {"w": nd.load("file")["w"].asnumpy().tolist()} == {"w": [1.5, -2]}


def with_sparse(path):
    dense = nd.array([[0, 1], [0, 0], [2, 3]])
    sparse = {kind: dense.tostype(kind) for kind in ("row_sparse", "csr")}
    sparse |= {f"empty_{kind}": nd.sparse.zeros(kind, (3, 2)) for kind in ("row_sparse", "csr")}
    nd.waitall()  # or MXNet writes the sizes of a sparse array before it has worked them out
    nd.save(path, sparse | {"dense": dense})
    return Path(path)


def test_sparse_arrays_are_unread_and_stepped_over():
    with_sparse("file")
    result, rows = diff("file", "file")
    assert (result["verdict"], rows.pop("dense")["status"]) == ("incomplete", "unchanged")
    assert [row["reason"] for row in rows.values()] == ["a sparse tensor"] * 4


def test_a_file_cut_anywhere_is_refused():
    whole = with_sparse("whole")
    data = whole.read_bytes()
    for length in range(len(params.MAGIC), len(data)):
        Path("cut").write_bytes(data[:length])
        with pytest.raises(InputError, match="cannot read cut: it is truncated"):
            compare(whole, Path("cut"), lambda *_: None)


def test_memory_does_not_grow_with_an_array():
    nd.save("file", {"w": nd.zeros(16_000_000)})
    tracemalloc.start()
    compare(Path("file"), Path("file"), lambda *_: None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16e6


def test_mxnet_is_not_needed():
    path = export(model(), "net")
    program = "import sys; sys.modules['mxnet'] = None; from gradwhy.cli import main; main()"
    assert b"nothing changed in 8" in subprocess.check_output([sys.executable, "-c", program, "diff", path, path])
