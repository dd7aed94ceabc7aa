"""A glance stands in for a routine sample. It must hide nothing that the sample would have shown."""

import pytest
from answers import check_faulty, check_healthy
from harness import run_source

from gradwhy.observe import schedule

START = 300  # samples are as far apart by then as they get in a short run
LOOP = """
first, second, teacher = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(4, 1).requires_grad_(False)
one, other = (torch.optim.Adam(layer.parameters(), lr=1e-3) for layer in (first, second))
for step in range({steps}):
    late = step >= {start}
    {clear}
    for _ in range({passes}):
        x = torch.randn(16, 4)
        h = first(x).tanh()
        {forward}
        F.mse_loss(second(h), teacher(x)).backward()
    {between}
    {step}
    other.step()
print(first.weight.tolist())
"""
PLAIN = {"clear": "one.zero_grad(); other.zero_grad()", "forward": "", "between": "", "step": "one.step()"}
RESET = "one.step(); late and nn.init.constant_(first.weight, 0.1)"
SIGN = {"forward": "h = h.sign() if late else h"}
DECAY = "for p in first.parameters(): p.grad.add_(p.detach(), alpha=1e-4)"
FAULTS = {  # by the streak that shows each
    "zero": ("zero-gradient", SIGN),
    "zero under a decay by hand": ("zero-gradient", SIGN | {"between": DECAY}),
    "partly_cleared": ("grad-cleared", {"passes": 2, "forward": "late and one.zero_grad()"}),
    "partly_cleared in place": ("grad-cleared", {"passes": 3, "forward": "late and one.zero_grad(False)"}),
    "cleared": ("grad-cleared", {"between": "late and first.weight.grad.zero_()"}),
    "not_cleared": ("grad-accumulating", {"clear": "late or one.zero_grad(); other.zero_grad()"}),
    "undone": ("update-overwritten", {"step": RESET}),
    "unchanged": (None, {"step": "late or one.step()"}),  # a later stage may well train only a part
}


def script(steps=600, passes=1, **changes):
    return LOOP.format(steps=steps, start=START, passes=passes, **PLAIN | changes)


def no_glances(observer):
    observer.spare_sample = lambda: None


def print_samples(observer):
    settle = observer.tracker.settle
    observer.tracker.settle = lambda *args, **kwargs: (print(observer.evidence.steps), settle(*args, **kwargs))


def sampled_steps(source, **options):
    *steps, _ = run_source(source, opening_ops=0, sabotage=print_samples, **options).stdout.splitlines()
    return {int(step) for step in steps if int(step) > 100}


@pytest.mark.parametrize("passes", [1, 3])
def test_a_loop_that_learns_is_seldom_sampled_and_keeps_its_bits(passes):
    source = script(passes=passes)
    assert 1 <= len(sampled_steps(source)) <= 6
    watched = run_source(source, opening_ops=0)
    check_healthy(watched)
    assert watched.stdout == run_source(source, watched=False).stdout


def test_a_history_gets_all_its_samples():
    assert len(sampled_steps(script(), history=True)) > 500 / schedule.SAMPLE_GAP


def test_so_does_a_weight_that_other_code_writes():
    source = script(between="teacher.weight.mul_(0.999) if late else None")
    late = sorted(step for step in sampled_steps(source) if step > START)
    assert late[0] <= START + schedule.SAMPLE_GAP and len(late) >= 300 // schedule.SAMPLE_GAP


@pytest.mark.parametrize("symptom", FAULTS)
def test_a_late_fault_is_seen_within_the_gap_between_samples(symptom):
    code, change = FAULTS[symptom]
    glanced, sampled = (run_source(script(**change), opening_ops=0, sabotage=how) for how in (None, no_glances))
    assert [finding.code for finding in glanced.alarms] == [code] * bool(code)
    assert [(f.code, f.site.line) for f in glanced.alarms] == [(f.code, f.site.line) for f in sampled.alarms]
    streak = getattr(next(iter(glanced.processes[0].parameters.values())), symptom.split()[0])
    assert streak.count and START <= streak.since_step <= START + schedule.SAMPLE_GAP


@pytest.mark.parametrize("sabotage", [None, no_glances])
def test_a_late_clearing_in_place_is_traced_before_any_routine_trace(sabotage):
    source = script(steps=START + schedule.SAMPLE_GAP + 16, **FAULTS["cleared"][1])
    check_faulty(run_source(source, opening_ops=0, sabotage=sabotage), ["grad-cleared"], ["grad.zero_()"])


def test_a_trace_that_sees_a_weight_drawn_afresh_is_sampled():
    outcome = run_source(script(steps=2200, forward="late and second.reset_parameters()"), opening_ops=0)
    assert [finding.code for finding in outcome.alarms] == ["update-overwritten"]
