"""Models that are sharded or split over ranks, with torch's own wrappers, on loopback."""

import msgspec
import pytest
import torch.distributed.fsdp
import torch.distributed.pipelining  # noqa: F401, once, for all the forks
from answers import check_faulty, check_healthy
from harness import run_ranks

from gradwhy.config import Config
from gradwhy.diagnose import diagnose

FSDP = """
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 1)
        {extra}
    def forward(self, x):
        h = {body}.tanh()
        return self.head({hidden})
BY_LAYER = ModuleWrapPolicy([nn.Linear])
net = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"), {wrapping})
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
torch.manual_seed(rank)
for step in range(24):
    {clear}
    for _ in range({batches}):
        x = torch.randn(32, 8)
        (net(x) - x[:, :1]).square().mean().backward()
    {before_step}
    optimizer.step()
print([p.tolist() for p in net.parameters()])
"""
NAMES = ["net.body.weight", "net.body.bias", "net.head.weight", "net.head.bias"]
WHOLE = ["use_orig_params=True", "use_orig_params=False"]
BY_LAYER = [f"{wrapping}, auto_wrap_policy=BY_LAYER" for wrapping in WHOLE]


def fsdp(wrapping, **changes):
    plain = {"extra": "", "body": "self.body(x)", "hidden": "h", "batches": 1, "before_step": ""}
    return FSDP.format(wrapping=wrapping, **{"clear": "optimizer.zero_grad()", **plain, **changes})


@pytest.mark.parametrize("wrapping", WHOLE + BY_LAYER)
def test_fsdp1_is_reported_by_the_users_names_and_gives_the_same_bits(wrapping):
    outcome = run_ranks(fsdp(wrapping), opening_ops=0, history=True)
    check_healthy(outcome)
    assert (outcome.statuses, outcome.report.steps) == (dict.fromkeys(NAMES, "learning"), 24)
    assert [p.shape for p in outcome.report.parameters] == [(16, 8), (16,), (1, 16), (1,)]
    assert outcome.stdout == run_ranks(fsdp(wrapping), watched=False).stdout


@pytest.mark.parametrize("wrapping", WHOLE)
def test_fsdp1_is_seen_through_when_watching_begins_after_wrapping(wrapping):
    source = fsdp(wrapping).replace("torch.manual_seed(rank)", "import gradwhy; run = gradwhy.watch().start()")
    summary = "print('=', run.report.verdict, *(p.name for p in run.report.parameters), '=')"
    assert run_ranks(source + summary, watched=False).stdout.count(" ".join(["= learning", *NAMES, "="])) == 2


@pytest.mark.slow
@pytest.mark.parametrize("wrapping", BY_LAYER)
@pytest.mark.parametrize(
    "options, changes",
    [
        ("mixed_precision=MixedPrecision(torch.bfloat16, cast_forward_inputs=True)", {}),
        ("sharding_strategy=ShardingStrategy.SHARD_GRAD_OP", {"batches": 3}),
        ("sharding_strategy=ShardingStrategy.NO_SHARD", {"clear": "optimizer.zero_grad(set_to_none=False)"}),
        ("", {"before_step": "net.clip_grad_norm_(0.1)", "body": "checkpoint(self.body, x, use_reentrant=False)"}),
        ("", {"extra": "self.body.requires_grad_(False)"}),
        ("", {"before_step": "with torch.no_grad(): net(x)"}),
    ],
)
def test_fsdp1_in_its_other_settings_is_healthy(wrapping, options, changes):
    outcome = run_ranks(fsdp(f"{wrapping}, {options}", **changes))
    check_healthy(outcome)
    body = "frozen" if "extra" in changes else "learning"
    assert outcome.statuses == dict(zip(NAMES, [body, body, "learning", "learning"], strict=True))


def test_a_frozen_weight_inside_a_flat_parameter_that_trains():
    outcome = run_ranks(fsdp(WHOLE[0], extra="self.body.weight.requires_grad_(False)"))
    check_healthy(outcome)
    assert outcome.statuses == dict(zip(NAMES, ["frozen"] + ["learning"] * 3, strict=True))


@pytest.mark.parametrize("wrapping", [*WHOLE, *(pytest.param(w, marks=pytest.mark.slow) for w in BY_LAYER)])
@pytest.mark.parametrize(
    "changes, code, at",
    [
        ({"hidden": "h.detach()"}, "graph-cut", "h.detach()"),
        ({"hidden": "h.sign()"}, "zero-gradient", "h.sign()"),
        ({"clear": ""}, "grad-accumulating", "optimizer.step()"),
        ({"before_step": "optimizer.zero_grad()", "clear": ""}, "grad-cleared", "optimizer.zero_grad()"),
    ],
)
def test_fsdp1_hides_no_fault(wrapping, changes, code, at):
    outcome = run_ranks(fsdp(wrapping, **changes))
    check_faulty(outcome, [code], [at])
    assert sorted(outcome.alarms[0].parameters) == sorted(NAMES[:2] if "hidden" in changes else NAMES)


LOOP = """
optimizer = torch.optim.Adam(net.parameters(), lr=2e-2)
torch.manual_seed({data})
for step in range(20):
    x = torch.randn(32, 8)
    optimizer.zero_grad()
    {backward}
    optimizer.step()
"""
BY_COLUMN = """
class Summed(torch.autograd.Function):
    @staticmethod
    def forward(_, part):
        whole = part.clone()
        dist.all_reduce(whole)
        return whole
    @staticmethod
    def backward(_, gradient):
        return gradient
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
""" + LOOP.format(data=7, backward="(Summed.apply(net(x.chunk(2, 1)[rank])) - x[:, :1]).square().mean().backward()")
PIPELINE = """
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
net = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))
schedule = ScheduleGPipe(PipelineStage(net, rank, 2, torch.device("cpu")), 2, loss_fn=nn.MSELoss())
""" + LOOP.format(data=7, backward="schedule.step(target=x) if rank else schedule.step(x)")
SQUARES = LOOP.format(data="rank", backward="(net(x) - x[:, :1]).square().mean().backward()")
OWN_MODELS = "torch.manual_seed(rank)\nnet = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 1))" + SQUARES


@pytest.mark.parametrize("source", [BY_COLUMN, PIPELINE, OWN_MODELS], ids=["by-column", "pipeline", "own-models"])
def test_ranks_that_are_no_replicas_may_differ(source):
    check_healthy(run_ranks(source))


def test_ranks_that_begin_alike_and_never_average_have_diverged():
    check_faulty(run_ranks("net = nn.Linear(8, 1)" + SQUARES), ["replicas-diverged"], [".backward()"])


def test_ranks_are_compared_within_their_own_data_parallel_group():
    groups = "group = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]\n"
    wrapped = "net = nn.parallel.DistributedDataParallel(nn.Linear(8, 1), process_group=group)"
    check_healthy(run_ranks(groups + wrapped + SQUARES, ranks=4))


def test_a_second_group_of_workers_is_not_compared_with_the_first():
    source = "torch.manual_seed({})\nnet = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))" + SQUARES
    first, second = (run_ranks(source.format(seed)).evidence for seed in (1, 2))
    first[1] = msgspec.structs.replace(first[1], ending="raised")
    report = diagnose([*first, *second], Config(), whole=True)
    assert (report.verdict, report.findings) == ("learning", [])
    assert not any("rank 1" in note for note in report.notes)
