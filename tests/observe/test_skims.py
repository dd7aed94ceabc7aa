"""A skim stands in for a routine trace. It must hide nothing that the trace would have shown."""

import pytest
from answers import check_healthy
from harness import run_source
from stretches import no_fast_path, summary

START = 1400
LOOP = """
first, second = nn.Linear(4, 8), nn.Linear(8, 1)
optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], lr=3e-3)
scaler = torch.amp.GradScaler("cpu", enabled={scaled})
for step in range({steps}):
    late = step >= {start}
    optimizer.zero_grad()
    for _ in range({passes}):
        x = torch.randn(64, 4)
        h, y = first(x).tanh(), x[:, :1].sin()
        live, cut, term = h.abs().mean(), h.detach().abs().mean(), 0
        {forward}
        scaler.scale(F.mse_loss(second(h), y){term}).backward()
    {between}
    scaler.step(optimizer)
    scaler.update()
    {after}
print(first.weight.tolist(), torch._C._len_torch_function_stack())
"""
PLAIN = {"steps": 2100, "passes": 1, "scaled": False, "forward": "", "term": "", "between": "", "after": ""}
ADDED = {"term": " + 0.01 * term"}
CLIP = "scaler.unscale_(optimizer); nn.utils.clip_grad_norm_(first.parameters(), 1.0)"
LOOPS = {"plain": {}, "scaled": {"steps": 1050, "passes": 2, "scaled": True, "between": CLIP}}
LOOPS["cleared by a module"] = {"after": "first.zero_grad()"}
FAULTS = {
    "a new op": ("inert-loss-term", ADDED | {"forward": "term = h.detach().square().mean() if late else 0"}),
    "the same ops on another operand": ("inert-loss-term", ADDED | {"forward": "term = cut if late else live"}),
    "the same ops on another result with a graph": (
        "inert-loss-term",
        ADDED | {"forward": "term = (h.abs(), h.sign())[late].mean()"},
    ),
    "the same ops without a graph": (
        "inert-loss-term",
        ADDED | {"forward": "with torch.set_grad_enabled(not late): term = h.square().mean()"},
    ),
    **{
        f"a new op at every {parity} step": (
            "inert-loss-term",
            ADDED | {"steps": 2600, "forward": f"term = h.detach().std() if late and step % 2 == {rest} else 0"},
        )
        for rest, parity in enumerate(["even", "odd"])
    },
    "an op after the step": ("update-overwritten", {"steps": 3300, "after": "late and second.reset_parameters()"}),
    "the same ops on another shape": ("loss-broadcast", {"forward": "y = y.reshape([-1] if late else [-1, 1])"}),
    "only other values": (
        "not-improving",
        {"steps": 4000, "forward": "y = y.roll(int(step > 700), 0)"},
    ),
}


def script(**changes):
    return LOOP.format(start=START, **PLAIN | changes)


def no_skims(observer):
    observer.skims._are_traces_needed = lambda: True


def traces(outcome):
    return outcome.processes[0].traces


@pytest.mark.parametrize("name", [pytest.param(key, marks=[pytest.mark.slow] * bool(LOOPS[key])) for key in LOOPS])
def test_a_loop_that_repeats_its_ops_is_traced_less_often_and_keeps_its_bits(name):
    source = script(**LOOPS[name])
    skimmed = run_source(source)
    check_healthy(skimmed)
    assert traces(skimmed) <= traces(run_source(source, sabotage=no_skims)) - 4
    assert skimmed.stdout == run_source(source, watched=False).stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_both_paths_skim_alike(name):
    source = script(**LOOPS[name])
    assert summary(run_source(source)) == summary(run_source(source, sabotage=no_fast_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_late_change_is_traced(name):
    code, change = FAULTS[name]
    skimmed, traced = (run_source(script(**change), sabotage=how) for how in (None, no_skims))
    assert [finding.code for finding in skimmed.alarms] == [code]
    assert skimmed.alarms[0].site.line == traced.alarms[0].site.line


@pytest.mark.slow
def test_an_op_that_is_given_the_result_of_another_is_a_new_route():
    rewired, same = (script(**ADDED, forward=f"term = (h.std(), h.var())[{which}]") for which in ("late", "0"))
    assert traces(run_source(rewired)) >= traces(run_source(same)) + 3


def print_at_skim(observer):
    begin_route = observer.skims.begin_route

    def beginning():
        begin_route()
        if observer.skims.is_on:
            print("skim", end=" ")

    observer.skims.begin_route = beginning


LEAVING = """
import contextlib, io
net = nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
with contextlib.redirect_stdout(said := io.StringIO()):
    for step in range(1000):
        x = torch.randn(64, 4)
        optimizer.zero_grad()
        F.mse_loss(net(x), x[:, :1].sin()).backward()
        optimizer.step()
        if said.getvalue():
            break
print(torch._C._len_torch_function_stack())
{then}
print(torch._C._len_torch_function_stack())
"""


@pytest.mark.parametrize(
    ("then", "modes"),
    [("for _ in range(200): net(x).tanh()", "0"), ("with contextlib.suppress(RuntimeError): x @ x", "1")],
    ids=["evaluation", "error"],
)
def test_the_mode_of_a_skim_is_lifted_when_it_is_spent_and_is_never_doubled(then, modes):
    outcome = run_source(LEAVING.format(then=then), sabotage=print_at_skim)
    assert outcome.stdout.split() == ["1", modes]
