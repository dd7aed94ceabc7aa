"""A diagnosis goes by what ran, however the line is spelt. The tests of Gluon have a file like this one."""

import pytest
from answers import check_faulty
from harness import run_source

from gradwhy.diagnose import wording
from gradwhy.evidence import Blocker, Site
from gradwhy.text import syntax

LATE_NAN = """
net, two = nn.Linear(4, 4), 2
optimizer = torch.optim.SGD(net.parameters(), lr=1e-3)
for step in range(400):
    x = net(torch.randn(8, 4)).abs() * (step != 333)
    x = {steep}
    loss = {smooth}
    optimizer.zero_grad()
    loss.mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("steep, smooth", [("x ** 0.2", "x ** 2"), ("x.sqrt()", "x.pow(two)"), ("x ** 0.5", "x ** 3")])
def test_a_power_is_suspected_by_its_exponent(steep, smooth):
    outcome = run_source(LATE_NAN.format(steep=steep, smooth=smooth), opening_ops=0)
    check_faulty(outcome, ["non-finite"], [steep])
    assert not outcome.evidence.origin.exact and not outcome.alarms[0].related


LIBRARY = """
class Learner:
    def __init__(self, optimizer):
        self.held = optimizer.param_groups[0]["params"]
    def unfreeze(self):
        self.prepare()
    def prepare(self):
        for p in self.held:
            p.requires_grad_(True)
"""
UNFREEZE = """
import sys
sys.path.insert(0, {folder!r})
from library import Learner
net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
net[0].requires_grad_(False)
optimizer = torch.optim.SGD(net[1].parameters(), lr=0.1)
learn = Learner(optimizer)
for step in range(20):
    if step == 10:
        {line}
    optimizer.zero_grad()
    net(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    "line, level",
    [("thaw = learn.unfreeze; thaw()", "warning"), ("learn.unfreeze = learn.prepare; learn.unfreeze()", "note")],
)
def test_an_unfreeze_is_known_by_the_function_that_ran(tmp_path, line, level):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "library.py").write_text(LIBRARY)
    outcome = run_source(UNFREEZE.format(folder=str(folder), line=line))
    assert [(finding.code, finding.level) for finding in outcome.report.findings] == [("frozen", level)]


ARRAYS = """
net = nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
def train():
    for step in range(6):
        old = [net.weight.detach().numpy()]
        optimizer.zero_grad()
        net(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        {line}
"""


@pytest.mark.parametrize(
    "line, codes",
    [
        ("old[0] - net.weight.detach().numpy()", ["aliased-snapshot"]),
        ("max(abs(net.weight.detach().numpy() - old[i]).max() for i in [0])", ["aliased-snapshot"]),
        ("net.weight.detach().numpy().max()  # old", []),
        ("old = [net.weight.detach().numpy()]; old[0].max()", []),
    ],
)
@pytest.mark.parametrize("run", ["{}", "exec(compile({!r}, 'no-such-file.py', 'exec'))"])
def test_an_old_array_that_is_read_again_is_compared(line, codes, run):
    outcome = run_source(run.format(ARRAYS.format(line=line) + "train()"))
    assert ([finding.code for finding in outcome.alarms], outcome.error) == (codes, None)


EARLIER = """
import gradwhy
class Part(nn.Linear):
    def __init__(this):
        super().__init__(4, 4)
        {inside}
net = nn.Sequential(Part(), nn.Tanh(), nn.Linear(4, 1))
{outside}
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
with gradwhy.watch() as run:
    for step in range(6):
        optimizer.zero_grad()
        net(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
print(*[finding.code for finding in run.report.findings])
"""


@pytest.mark.parametrize(
    "inside, outside, codes",
    [
        ("this.trainable = False", "", ""),
        ("", "net[0].weight._orig_requires_grad = False", ""),
        ("", "self = net[0]; self.trainable = False", "freeze-ineffective"),
        ("", "setattr(net[0], 'requires_grad', False)", "freeze-ineffective"),
        ("this.bias.requires_grad = True", "net[0].requires_grad = False", "freeze-ineffective"),
    ],
)
def test_a_flag_from_before_watching_is_a_freeze_unless_it_is_the_classs_own(inside, outside, codes):
    outcome = run_source(EARLIER.format(inside=inside, outside=outside), watched=False)
    assert (outcome.stdout.strip(), outcome.error) == (codes, None)


WARM_UP = """
net = nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.0)
def warm_up():
    {body}
for step in range(100):
    optimizer.zero_grad()
    net(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("body, level", [("optimizer.param_groups[0]['lr'] = 0.1", "note"), ("pass", "error")])
@pytest.mark.parametrize("run", ["{}", "exec(compile({!r}, 'no-such-file.py', 'exec'))"])
def test_a_rate_of_0_may_yet_be_raised_by_code_that_is_loaded(body, level, run):
    outcome = run_source(run.format(WARM_UP.format(body=body)), steps=30)
    assert [(finding.code, finding.level) for finding in outcome.report.findings] == [("zero-learning-rate", level)]


@pytest.mark.parametrize(
    "text, op, operand",
    [
        ("h.detach()", "detach", "h"),
        ("(a + b).data", "data", "(a + b)"),
        ("torch.sign(f(g(h), 1))", "sign", "f(g(h), 1)"),
        ("torch.nn.functional.relu(größe, True)", "relu", "größe"),
        ("float(h)", "__float__", "h"),
        ("design(h)", "sign", "x"),
        ("h.detach(", "detach", "h"),
        ("h ?", "detach", "x"),
    ],
)
def test_a_fix_quotes_the_operand(text, op, operand):
    assert wording.operand(Blocker("cut", op, Site("train.py", 1, text=text))) == operand


@pytest.mark.parametrize(
    "line, name",
    [
        ("  cost: Tensor = f(x)", "cost"),
        ("a = 1; self.nets[0] = f([{1: g(x,", "self.nets[0]"),
        ("f(x, dim=1)", ""),
        ("cost == f(x)", ""),
        ("a, b = f(x)", ""),
        ("", ""),
    ],
)
def test_what_a_line_assigns_to(line, name):
    assert syntax.target(line) == name


def test_strings_and_comments_call_nothing(recwarn):
    assert syntax.calls("with load('\\d rand(3)'):  # was randn(3)") == {"load"}
    assert not recwarn
