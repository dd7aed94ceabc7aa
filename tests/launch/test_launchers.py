"""Real launchers on loopback, with gloo."""

import shutil
import socket

import msgspec
import pytest
from answers import answer
from command import gradwhy, python, report, start, write
from harness import apply_fixes
from paths import CASES

from gradwhy import load, store

pytestmark = pytest.mark.slow
TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
TWO_RANKS = [*TORCHRUN, "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "train.py"]
JOB = """
import os, time
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 1)
    def forward(self, x):
        h = self.body(x).tanh()
        return self.head({hidden})

def main(rank=None, store=None):
    dist.init_process_group("gloo", **({{}} if rank is None else dict(init_method=store, rank=rank, world_size=2)))
    rank = dist.get_rank()
    torch.manual_seed(rank)
    net = {wrapped}
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for step, x in enumerate(torch.utils.data.DataLoader(torch.randn(160, 4), 8, num_workers=1)):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
        {after_step}
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    {launch}
"""
DDP = "nn.parallel.DistributedDataParallel(Net(), find_unused_parameters=True)"


def job(folder, hidden="h", wrapped=DDP, after_step="pass", launch="main()"):
    write(folder, JOB.format(hidden=hidden, wrapped=wrapped, after_step=after_step, launch=launch), training=False)


def run(folder, *target):
    result = gradwhy(folder, "run", "--json", "report.json", *(target or TWO_RANKS))
    assert report(folder)["complete"], result.stderr
    return result, [finding for finding in report(folder)["findings"] if finding["level"] != "note"]


def source_at(folder, finding):
    return (folder / finding["site"]["file"]).read_text().splitlines()[finding["site"]["line"] - 1]


@pytest.mark.parametrize("name", ["ok-ranks-ddp", "ranks-leftover-layer-crash"])
def test_a_case_under_torchrun(tmp_path, name):
    """The tests of the cases run all of them, in forks."""
    case = CASES / "ranks" / name
    expected = answer(case)
    shutil.copytree(case, tmp_path, dirs_exist_ok=True)
    with open(tmp_path / "train.py", "a") as script:  # gloo's threads may still need Python when the script ends
        script.write("import time\ntime.sleep(0.5)\n")
    result, alarms = run(tmp_path)
    if expected.get("healthy"):
        assert result.stdout == python(tmp_path, *TWO_RANKS).stdout
    else:
        (finding,) = alarms
        assert finding["code"] in expected["codes"]
        assert any(snippet in source_at(tmp_path, finding) for snippet in expected["at"])
        apply_fixes(case, tmp_path)
        result, alarms = run(tmp_path)
    assert (result.returncode, alarms, report(tmp_path)["verdict"]) == (0, [], "learning"), result.stderr
    assert not [parameter for parameter in report(tmp_path)["parameters"] if parameter["status"] == "stuck"]


def test_a_fault_on_one_rank_is_named_although_averaging_hides_it_under_spawn(tmp_path):
    launch = f"torch.multiprocessing.spawn(main, ({(tmp_path / 'store').as_uri()!r},), nprocs=2)"
    job(tmp_path, hidden="h.detach() if dist.get_rank() else h", launch=launch)
    result, (finding,) = run(tmp_path, "train.py")
    assert (finding["code"], finding["ranks"]) == ("graph-cut", [1])
    assert finding["parameters"] == ["net.body.weight", "net.body.bias"]
    assert "only on rank 1 of 2" in result.stderr


def test_a_fault_under_fsdp_has_its_line_and_is_said_once(tmp_path):
    job(tmp_path, hidden="h.round()", wrapped="fully_shard(Net(), mesh=init_device_mesh('cpu', (2,)))")
    _, (finding,) = run(tmp_path)
    assert (finding["code"], finding["ranks"]) == ("zero-gradient", [0, 1])
    assert "h.round()" in source_at(tmp_path, finding)
    assert len(report(tmp_path)["parameters"]) == 4


def test_a_rank_that_dies_is_said_to(tmp_path):
    job(tmp_path, after_step="step == 15 and rank == 1 and os.kill(os.getpid(), 9)")
    result, alarms = run(tmp_path)
    assert (result.returncode, alarms) == (1, [])
    assert any("1 did not finish" in note for note in report(tmp_path)["notes"])


def test_two_machines_save_to_folders_that_merge(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job(tmp_path, hidden="h.detach()")
    nodes = [
        start(tmp_path, "run", "--save", f"runs/node{node}/", *TORCHRUN, "--nnodes=2", f"--node-rank={node}",
              "--master-addr=127.0.0.1", f"--master-port={port}", "train.py")
        for node in (0, 1)
    ]  # fmt: skip
    for node in nodes:
        node.communicate(timeout=120)
    files = sorted(str(path.relative_to(tmp_path)) for path in (tmp_path / "runs").rglob("*.*"))
    assert files == ["runs/node0/rank-0.gradwhy", "runs/node1/rank-1.gradwhy"]  # none from launchers or loaders
    (finding,) = load(tmp_path / "runs").report.findings
    assert (finding.code, finding.ranks) == ("graph-cut", [0, 1])
    assert "nothing from rank 1 of 2" in gradwhy(tmp_path, "show", "runs/node0").stdout

    later = tmp_path / "runs/node1/rank-1.gradwhy"
    (evidence,) = store.Reader(later).processes.values()
    writer = store.Writer(later, "later", 1, {})
    writer.write(store.encode(msgspec.structs.replace(evidence, started=evidence.started + 3600)), {})
    writer.close()
    refused = gradwhy(tmp_path, "show", "runs")
    assert (refused.returncode, "different runs: they began 60 minutes apart" in refused.stderr) == (2, True)
    shutil.copy(tmp_path / "runs/node0/rank-0.gradwhy", later)
    assert "both are rank 0" in gradwhy(tmp_path, "show", "runs").stderr


COMPILED = """
import torch
from torch._dynamo.utils import counters
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
@torch.compile(fullgraph=True)
def loss(x):
    return net[2](net[1](net[0](x)).round()).square().mean()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(20):
    optimizer.zero_grad()
    loss(torch.randn(8, 4)).backward()
    optimizer.step()
print([p.tolist() for p in net.parameters()], dict(counters["stats"]), dict(counters["graph_break"]))
"""


def test_the_default_compiler_gives_the_same_bits_and_one_flag_finds_the_line(tmp_path):
    write(tmp_path, COMPILED, training=False)
    result, (finding,) = run(tmp_path, "train.py")
    assert result.stdout == python(tmp_path, "train.py").stdout
    assert ("`--eager`" in finding["fix"], finding["parameters"]) == (True, ["net.0.weight", "net.0.bias"])
    assert "torch.compile" in finding["notes"][0]
    _, (finding,) = run(tmp_path, "--eager", "train.py")
    assert ".round()" in source_at(tmp_path, finding)
