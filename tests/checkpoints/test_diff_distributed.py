"""`gradwhy diff`, on folders that `torch.distributed.checkpoint` really wrote."""

import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from command import python, write
from diffing import Trap, _in_empty_folder, diff, model, refusal, save, values  # noqa: F401
from safetensors.torch import save_file

from gradwhy.checkpoints import pickles
from gradwhy.checkpoints.compare import compare
from gradwhy.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize("name", model().state_dict())
def test_a_change_in_any_tensor_is_seen(name):
    state = model().state_dict()
    dcp.save(state, checkpoint_id="a")
    assert diff(state, "a")[1]["verdict"] == "identical"
    state[name] += 1
    dcp.save(state, checkpoint_id="b")
    assert [key for key, row in diff("a", "b")[2].items() if row["status"] != "unchanged"] == [name]


def test_a_part_is_refused():
    dcp.save(model().state_dict(), checkpoint_id="a")
    for part in ("a/__0_0.distcp", "a/.metadata"):
        assert "one part of a distributed checkpoint; name its folder" in refusal(part)
    assert "more than one archive" in refusal(shutil.copy("a/__0_0.distcp", "renamed.pt"))
    Path("a/__0_0.distcp").rename("lost")
    assert "__0_0.distcp: No such file" in refusal("a")
    Path("lost").rename("a/__0_0.distcp")
    Path("a/.metadata").unlink()
    assert "the save did not finish" in refusal("a")


def test_a_shard_that_the_metadata_omits_is_unread():
    dcp.save(model().state_dict(), checkpoint_id="a")
    shutil.copy("a/__0_0.distcp", "a/__1_0.distcp")
    assert diff("a", "a")[1]["verdict"] == "incomplete"


def test_many_shards_may_have_long_metadata(monkeypatch):
    monkeypatch.setattr(pickles, "MAX_OPCODES", 100)
    dcp.save(model().state_dict(), checkpoint_id="a")
    assert diff("a", "a")[1]["verdict"] == "identical"
    assert "over 100 instructions" in refusal(save(model().state_dict()))


def test_in_a_subfolder():
    for n in (0, 1):
        dcp.save({"w": torch.full((2,), n / 2)}, checkpoint_id=f"{n}/ema")
        save_file(model().state_dict(), f"{n}/model.safetensors")
    _, result, rows = diff("0", "1")
    assert (rows["ema:w"]["status"], result["counts"]["unread"]) == ("changed", 0)


def test_nothing_in_the_folder_is_run_or_imported(tmp_path):
    dcp.save({"w": torch.ones(2), "trap": Trap()}, checkpoint_id="a")
    block = "import sys; sys.modules.update(torch=None); from gradwhy.cli import main; main()"
    assert "nothing changed" in python(tmp_path, "-c", block, "diff", "a", "a").stdout
    Path("a/.metadata").write_bytes(pickle.dumps(Trap()))
    assert "corrupt" in refusal("a")
    assert not Path("sprung").exists()


def test_damaged_metadata_never_hides_a_change():
    state, chance, refused = model().state_dict(), random.Random(0), 0
    old = Path(save(state))
    state["0.weight"] += 1
    dcp.save(state, checkpoint_id="a")
    data = Path("a/.metadata").read_bytes()
    for _ in range(100):
        at = chance.randrange(len(data))
        Path("a/.metadata").write_bytes(data[:at] + chance.randbytes(1) + data[at + 1 :])
        try:
            assert compare(old, Path("a"), lambda *_: None).verdict != "identical"
        except InputError:
            refused += 1
    assert 0 < refused < 100


TWO_RANKS = """
    import os
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch import nn
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    def main(rank):
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
        mesh = dist.init_device_mesh("cpu", (2,))
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(601, 501), nn.Linear(501, 1))  # uneven shards, of over a chunk and of nothing
        net[0].bias.requires_grad_(False)
        torch.save(net.state_dict(), f"start{rank}.pt")
        columns = {name: distribute_tensor(p, mesh, [Shard(p.ndim - 1)]) for name, p in net.state_dict().items()}
        dcp.save(columns, checkpoint_id="columns")
        optimizer = torch.optim.Adam(fully_shard(net, mesh=mesh).parameters())
        for name, flat in [("old", False), ("new", True)]:
            weights, state = get_state_dict(net, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flat))
            dcp.save({"app": {"model": weights, "optim": state, "name": name}}, checkpoint_id=name)
            torch.save({key: value.full_tensor() for key, value in weights.items()}, f"{name}{rank}.pt")
            torch.save(weights, f"part{rank}.pt")
            net(torch.randn(4, 601)).sum().backward()
            optimizer.step()
        dist.destroy_process_group()

    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


@pytest.mark.slow
def test_fsdp2_on_two_ranks(tmp_path):
    write(tmp_path, TWO_RANKS, training=False)
    saved = python(tmp_path, "train.py")
    assert saved.returncode == 0, saved.stderr
    for folder, whole, prefix in [("columns", "start0.pt", ""), ("new", "new0.pt", "app.model.")]:
        found = values(folder)
        for name, tensor in torch.load(whole).items():
            np.testing.assert_array_equal(found[prefix + name], tensor.numpy())
        assert diff(whole, folder)[1]["verdict"] == "identical"
    _, result, rows = diff("old", "new")
    assert rows == diff("old0.pt", "new0.pt")[2]
    assert (result["counts"]["changed"], rows["0.bias"]["status"]) == (3, "unchanged")
    assert result["old"]["skipped"] == result["new"]["skipped"] == ["app.optim"]
    assert "one rank's part" in refusal("part0.pt")
