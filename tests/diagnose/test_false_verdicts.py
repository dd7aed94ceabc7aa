"""Programs that are easily given the opposite of their true verdict."""

import pytest
from answers import check_faulty, check_healthy
from harness import run_source

TRAIN = """
net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(net.parameters(), lr={rate})
x = torch.randn(64, 8)
for step in range({steps}):
    loss = (net(x) - 3 * x[:, :1]).square().mean()
    {before_backward}
    optimizer.zero_grad()
    loss.backward()
    {step}
"""


def train(rate=0.01, steps=30, before_backward="pass", step="optimizer.step()"):
    return TRAIN.format(rate=rate, steps=steps, before_backward=before_backward, step=step)


def test_a_run_that_ends_on_its_first_infinite_loss_is_not_learning():
    stop = "optimizer.step()\n    if loss.isinf(): break"
    outcome = run_source(train(rate=1, before_backward="loss = loss + (loss > 1e6) * 3e38 * 2", step=stop))
    assert not any(p.non_finite for p in outcome.evidence.parameters.values())
    check_faulty(outcome, ["non-finite"], ["lr=1"])
    assert any("3e38" in mark.site.source for mark in outcome.alarms[0].related)


@pytest.mark.parametrize("steps", range(4, 9))
def test_a_run_that_diverges_is_an_error_from_the_step_at_which_its_loss_overflows(steps):
    outcome = run_source(train(rate=1, steps=steps) + "print(loss.isfinite().item())")
    assert outcome.stdout == "True\n" or [(f.code, f.level) for f in outcome.alarms] == [("non-finite", "error")]
    assert steps < 8 or outcome.stdout == "False\n"


@pytest.mark.parametrize("bad, step", [(29, "loss.isfinite() and optimizer.step()"), (12, "optimizer.step()")])
def test_an_infinite_loss_that_is_skipped_or_passes_is_no_fault(bad, step):
    check_healthy(run_source(train(before_backward=f"loss = loss + (torch.inf if step == {bad} else 0)", step=step)))


EXPERIMENTS = {
    "gradcheck": "torch.autograd.gradcheck(torch.sin, torch.randn(20, dtype=torch.double, requires_grad=True))",
    "gradcheck of a layer": """
layer = nn.Linear(3, 3).double()
assert torch.autograd.gradcheck(lambda *_: layer(torch.ones(3).double()), tuple(layer.parameters()))""",
    "by hand": "probe = torch.ones(3, requires_grad=True)\nfor _ in range(6): probe.square().sum().backward()",
}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_beside_the_training_has_no_forgotten_parameter(name, first):
    outcome = run_source(EXPERIMENTS[name] + train() if first else train() + EXPERIMENTS[name])
    check_healthy(outcome)
    assert list(outcome.statuses.values()) == ["learning"] * 4


ACTOR = """
import threading
taken, stepped = threading.Event(), threading.Event()
def act():
    weights = net.state_dict()
    taken.set()
    stepped.wait()
    copy.deepcopy(net).load_state_dict(weights)
thread = threading.Thread(target=act)
def sync(step):
    if step == 10:
        thread.start()
        taken.wait()
    if step == 12:
        stepped.set()
        thread.join()
"""


def test_an_actor_thread_that_loads_the_latest_weights_has_no_false_copy():
    check_healthy(run_source(ACTOR + train(step="optimizer.step(); sync(step)")))


def test_a_thread_that_saves_the_trainers_old_alias_still_has_one():
    save = "threading.Thread(target=torch.save, args=(best, 'best.pt'))"
    source = train(step="optimizer.step()\n    best = net.state_dict() if step == 5 else step > 5 and best")
    outcome = run_source(f"import threading{source}thread = {save}\nthread.start()\nthread.join()")
    check_faulty(outcome, ["aliased-snapshot"], ["net.state_dict()"])


# fastai's way: the scaler is only asked whether the step may be taken.
ASKING = """
class Asking:
    param_groups = property(lambda _: optimizer.param_groups)
    def step(self):
        self.allowed = True
def scaled_step():
    asking = Asking()
    scaler.step(asking)
    hasattr(asking, "allowed") and optimizer.step()
    {update}
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
"""


def test_a_scaler_that_is_given_a_stand_in_for_the_optimizer():
    loop = train(steps=60, before_backward="loss = scaler.scale(loss.half().float())", step="scaled_step()")
    healthy = run_source(ASKING.format(update="scaler.update()") + loop)
    check_healthy(healthy)
    assert 30 < healthy.report.steps < 60
    stuck = run_source(ASKING.format(update="scaler.update(2.0**24)") + loop)
    check_faulty(stuck, ["step-skipped"], ["scaler.step"])
