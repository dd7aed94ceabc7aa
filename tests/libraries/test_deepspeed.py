"""The real DeepSpeed, on two CPU ranks."""

import sys

import pytest
from answers import check_faulty, check_healthy
from harness import run_ranks

JOB = """
import deepspeed
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 2)
        {extra}
    def forward(self, x):
        h = self.body(x).tanh()
        return self.head({hidden})
net = Net()
groups = [{{"params": net.body.parameters(), "lr": {rate}}}, {{"params": net.head.parameters()}}]
optimizer = torch.optim.AdamW(groups, lr=1e-2)
zero = dict(stage={stage}, reduce_bucket_size=1000, stage3_param_persistence_threshold=0)
config = dict(train_micro_batch_size_per_gpu=32, zero_optimization=zero, {options})
net, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
torch.manual_seed(rank)
for step in range(24 * net.gradient_accumulation_steps()):
    x = torch.randn(32, 8).to(net.module.head.weight.dtype)
    net.backward((net(x) - x[:, :2]).float().square().mean())
    net.step()
with deepspeed.zero.GatheredParameters(list(net.parameters())):
    print([p.tolist() for p in net.parameters()], net.skipped_steps)
"""
NAMES = ["net.body.weight", "net.body.bias", "net.head.weight", "net.head.bias"]
BFLOAT16 = "bf16={'enabled': True}, gradient_accumulation_steps=2, gradient_clipping=1.0"
OVERFLOWING = "fp16={'enabled': True, 'initial_scale_power': 24, 'hysteresis': 1}"


@pytest.fixture(scope="module", autouse=True)
def imported(tmp_path_factory):
    """Once, for all the forks."""
    with pytest.MonkeyPatch.context() as patch:
        settings = {
            "DS_ACCELERATOR": "cpu",
            "LOCAL_SIZE": "2",
            "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("cache")),
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        import deepspeed
        import torch._dynamo.repro.after_dynamo
        import torch._inductor.compile_fx  # noqa: F401, the compiler, which ZeRO loads to check an optimizer

        patch.setattr(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None)  # optional, and built from C++
        patch.setattr(type(deepspeed.get_accelerator()), "is_fp16_supported", lambda _: True)
        yield


def job(stage, hidden="h", options="", rate=1e-2, extra=""):
    return JOB.format(extra=extra, stage=stage, hidden=hidden, options=options, rate=rate)


@pytest.mark.parametrize("options", ["", BFLOAT16, OVERFLOWING], ids=["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_zero_is_reported_by_the_users_names_and_gives_the_same_bits(stage, options):
    outcome = run_ranks(job(stage, options=options), opening_ops=0, history=True)
    check_healthy(outcome)
    assert outcome.statuses == dict.fromkeys(NAMES, "learning")
    assert [p.shape for p in outcome.report.parameters] == [(16, 8), (16,), (2, 16), (2,)]
    skipped = int(outcome.stdout.split()[-1])
    assert outcome.report.steps == 24 - skipped
    assert skipped or options != OVERFLOWING or not stage
    assert outcome.stdout == run_ranks(job(stage, options=options), watched=False).stdout


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(
    "changes, code, at",
    [
        ({"hidden": "h.detach()"}, "graph-cut", "h.detach()"),
        ({"hidden": "h.sign()"}, "zero-gradient", "h.sign()"),
        ({"hidden": "h.detach() if step > 8 else h"}, "graph-cut", "h.detach()"),
        ({"rate": 0}, "zero-learning-rate", "torch.optim.AdamW"),
    ],
)
def test_zero_hides_no_fault(stage, changes, code, at):
    outcome = run_ranks(job(stage, **changes))
    check_faulty(outcome, [code], [at])
    assert (outcome.alarms[0].parameters, outcome.alarms[0].ranks) == (NAMES[:2], [0, 1])


def test_a_cut_that_begins_late_is_found_on_a_single_rank():
    check_faulty(run_ranks(job(2, "h.detach() if step > 8 else h"), ranks=1), ["graph-cut"], ["h.detach()"])


def test_zero_3_lists_what_the_optimizer_does_not_hold():
    extra = "self.left_out, self.fixed = nn.Linear(16, 16), nn.Linear(16, 16).requires_grad_(False)"
    outcome = run_ranks(job(3, "self.left_out(self.fixed(h))", extra=extra))
    check_faulty(outcome, ["not-in-optimizer"], ["torch.optim.AdamW"], ["left_out.weight", "left_out.bias"])
    assert (len(outcome.statuses), outcome.statuses["net.fixed.weight"]) == (8, "frozen")


def test_a_layer_that_zero_only_flattens_is_never_used():
    source = job(2, extra="self.spare = nn.Linear(16, 2)").replace("net.head.parameters()", "[*net.parameters()][2:]")
    outcome = run_ranks(source)
    check_faulty(outcome, ["unused-parameter"], ["self.spare ="])
    assert "never used" in outcome.alarms[0].message


@pytest.mark.parametrize("options", ["", BFLOAT16, OVERFLOWING], ids=["float32", "bfloat16", "float16"])
def test_the_curve_holds_the_users_loss_without_the_engines_factors(options):
    (loss,) = run_ranks(job(2, options=options), opening_ops=0).report.losses
    assert 0.8 < loss.start < 1.5
    assert loss.end < 0.8 * loss.start
    assert loss.constant == pytest.approx(1, rel=0.2)
