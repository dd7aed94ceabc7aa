"""An exception in any function of ours leaves the bits alone, and is admitted."""

import atexit
import os
import pickle
import sys

import injection
import pytest
from answers import check_healthy
from harness import folder_with, in_fork, run_here, run_source

pytestmark = pytest.mark.slow

RICH = """
import io
net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
net.add_module("head", nn.Linear(4, 1))
net[1].bias.requires_grad_(False)
teacher = copy.deepcopy(net).requires_grad_(False)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
scaler = torch.amp.GradScaler("cpu")
for number in range(4):
    x = torch.randn(8, 4, requires_grad=True)
    with torch.no_grad():
        target = teacher(x) + 1
    out = net(x)
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    optimizer.zero_grad()
    scaler.scale(F.mse_loss(out, target) + 0.1 * slope.square().mean()).backward()
    scaler.unscale_(optimizer)
    net[0].bias.grad = net[0].bias.grad * 0.5
    nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    teacher.head.weight.data = 0.9 * teacher.head.weight.data + 0.1 * net.head.weight.data
    if number % 2:
        with torch.inference_mode():
            print(net.eval()(x).sum().item())
        torch.save(net.train().state_dict(), io.BytesIO())
        teacher.load_state_dict(net.state_dict())
state = [*net.state_dict().values(), *teacher.parameters(), *(s["momentum_buffer"] for s in optimizer.state.values())]
print([tensor.tolist() for tensor in state], torch.rand(1).item(), torch.is_grad_enabled())
"""
RICH_OPTIONS = {"history": True, "keep": ("*",)}
HARMLESS = "harmless"


@pytest.fixture(scope="module")
def census(tmp_path_factory):
    path = tmp_path_factory.mktemp("census") / "counts"

    def count(_):
        found = injection.Census()
        atexit.register(lambda: path.write_bytes(pickle.dumps(found)))
        sys.setprofile(found.count)

    check_healthy(run_source(RICH, sabotage=count, **RICH_OPTIONS))
    found = pickle.loads(path.read_bytes())
    assert 20 < len(found.hooks) < len(found.calls)
    return found


def judge(outcome, expected):
    if (outcome.error, outcome.stdout) != (None, expected):
        return f"training changed: {outcome.error}"
    if outcome.report.complete or injection.MESSAGE not in str(outcome.report.notes):
        return "not admitted"
    return f"false alarm: {outcome.alarms[0].code}" if outcome.alarms else HARMLESS


@pytest.mark.parametrize("later", [False, True], ids=["first-call", "later-call"])
def test_a_failure_in_each_of_our_functions(census, later, tmp_path):
    good_calls = {point: calls // 2 if later else 0 for point, calls in census.calls.items() if calls > later}
    files = {point: tmp_path / str(number) for number, point in enumerate(good_calls)}
    expected = run_source(RICH, watched=False).stdout

    def run_with_branches(script):
        branches = injection.Branches(good_calls, only_once=census.also_outside)
        outcome = run_here(script, sabotage=branches.begin, **RICH_OPTIONS)
        if branches.point is not None:
            files[branches.point].write_text(judge(outcome, expected))
            os._exit(0)
        return outcome

    with folder_with(RICH) as folder:
        check_healthy(in_fork(lambda: run_with_branches(folder / "train.py")))
    results = {point: file.read_text() if file.exists() else "stopping raised" for point, file in files.items()}
    assert {str(point): result for point, result in results.items() if result != HARMLESS} == {}


def fail_in_the_trace_after_a_backward(observer):
    after = observer.tracer.after
    observer.tracer.after = lambda *given: 1 / 0 if observer.evidence.backwards else after(*given)


def test_a_failure_in_the_trace_ends_only_the_trace():
    evidence = run_source(RICH, sabotage=fail_in_the_trace_after_a_backward).evidence
    assert (len(evidence.failures), evidence.steps) == (1, 4)
