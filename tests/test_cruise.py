"""Steady steps are only counted. The report must be the one that the pulse would have given."""

import pytest
from harness import run_source

LOOP = """
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
for step in range(700):
    late, x = step >= 500, torch.randn(16, 4)
    h = net[1](net[0](x))
    {forward}
    loss = F.mse_loss(net[2](h), x[:, :1].sin()) + 0.01 * (h.square() * scale).sqrt().mean()
    {clear}
    loss.backward()
    {between}
    {step}
print(net[0].weight.tolist())
"""
PLAIN = {"forward": "", "clear": "optimizer.zero_grad()", "between": "", "step": "optimizer.step()"}
CLIP, ZERO = "nn.utils.clip_grad_norm_(net.parameters(), 1.0)", "optimizer.zero_grad(set_to_none=False)"
CHANGES = {
    "none": ({}, None),
    "cut": ({"forward": "h = h.detach() if late else h"}, "graph-cut"),
    "NaN in backward": ({"forward": "scale = 1 - late"}, "non-finite"),
    "NaN in forward": ({"forward": "scale = 1 - 2 * late"}, "non-finite"),
    "crash": ({"clear": "optimizer.zero_grad(); loss = loss.detach() if late else loss"}, "graph-cut"),
    "never cleared": ({"clear": "late or optimizer.zero_grad()"}, "grad-accumulating"),
    "cleared too late": ({"between": "late and optimizer.zero_grad()"}, "grad-cleared"),
    "no step": ({"step": "late or optimizer.step()"}, "step-missing"),
    "rate of zero": ({"between": "optimizer.param_groups[0]['lr'] = 0.0 if late else 1e-3"}, "zero-learning-rate"),
    "replaced": ({"step": "optimizer.step()\n    if step == 500: net[2] = nn.Linear(8, 1)"}, "stale-parameter"),
    "event in backward": (
        {"forward": "late and h.register_hook(lambda g: net[0].weight.data.mul_(1) is None or None)"},
        None,
    ),
    "event before the step": ({"between": "step % 7 or net[0].requires_grad_(True)"}, None),
    "clipping": ({"between": CLIP}, None),
    "clipping too late": ({"step": f"optimizer.step(); {CLIP}"}, "clipping-ineffective"),
    "left switched off": ({"between": "torch.set_grad_enabled(not late)"}, "grad-disabled"),
    "zeroed": ({"clear": ZERO}, None),
    "zeroed and cut": ({"clear": ZERO, "forward": "h = h.detach() if late else h"}, "graph-cut"),
    "zeroed no longer": ({"clear": f"late or {ZERO}"}, "grad-accumulating"),
    "zeroed, with an event": ({"clear": ZERO, "between": "step % 7 or net[0].requires_grad_(True)"}, None),
    "event in the step": (
        {"between": "step == 500 and optimizer.register_step_post_hook(lambda *_: net[0].bias.data)"},
        None,
    ),
}


def never_cruise(observer):
    observer.cruise.consider = lambda *_: None


def summary(outcome):
    findings = [(f.code, f.level, f.site.line, f.since, f.parameters) for f in outcome.report.findings]
    counts = [(p.reached, p.dry.looks) for p in outcome.evidence.parameters.values()]
    return findings, outcome.statuses, outcome.report.steps, outcome.report.backwards, counts, outcome.stdout


QUICK = ("cut", "NaN in backward", "event in backward", "zeroed and cut")


@pytest.mark.parametrize("name", [pytest.param(key, marks=[pytest.mark.slow] * (key not in QUICK)) for key in CHANGES])
def test_same_report(name):
    change, code = CHANGES[name]
    source = "scale = 1" + LOOP.format(**PLAIN | change)
    cruising = run_source(source, opening_ops=0)
    assert [finding.code for finding in cruising.alarms] == [code] * bool(code)
    assert summary(cruising) == summary(run_source(source, opening_ops=0, sabotage=never_cruise))


@pytest.mark.parametrize(
    "change", [{}, {"between": CLIP}, {"clear": ZERO}, {"forward": "with torch.no_grad(): h.std()"}], ids=str
)
def test_most_steps_of_a_common_loop_cruise(change):
    def count(observer):
        book = observer.cruise._book
        observer.cruise._book = lambda steps: (print(steps), book(steps))

    source = "scale = 1" + LOOP.format(**PLAIN | change)
    *stretches, _ = run_source(source, opening_ops=0, sabotage=count).stdout.splitlines()
    assert sum(int(line) for line in stretches if line.isdigit()) > 500
