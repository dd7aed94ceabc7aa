"""The loss curve holds the user's own numbers, and the constant guess is the true one."""

import json
import math

import numpy as np
import pytest
from harness import run_ranks, run_source
from loops import CLASSES, classifier, regression
from test_devices import as_device

from gradwhy.evidence.losses import MAX_POINTS, Series
from gradwhy.present import json as as_json
from gradwhy.present import terminal

PRINT = "print(seen)"


def check_curve(outcome, seen=None):
    """Each point is the mean of the steps since the one before."""
    seen = json.loads(outcome.stdout) if seen is None else seen
    (loss,) = outcome.report.losses
    assert outcome.report.complete, outcome.report.notes
    assert loss.steps[-1] == len(seen) - 1
    parts = np.split(np.array(seen), np.array(loss.steps[:-1]) + 1)
    np.testing.assert_allclose(loss.values, [part.mean() for part in parts], rtol=1e-4)
    assert loss.start == pytest.approx(seen[0], rel=1e-4)
    return loss


@pytest.mark.parametrize("sabotage", [None, as_device])
def test_every_step_is_in_the_curve_with_its_rate(sabotage):
    setup = "schedule = torch.optim.lr_scheduler.StepLR(optimizer, 400, 0.5)"
    source = classifier(steps=1000, setup=setup, step="optimizer.step(); schedule.step()")
    loss = check_curve(run_source(source + PRINT, opening_ops=0, sabotage=sabotage))
    assert len(loss.steps) <= MAX_POINTS
    assert loss.rates == [0.01 * 0.5 ** (step // 400) for step in loss.steps]


def test_a_backward_that_ends_the_fast_path_keeps_its_value():
    step = "step % 17 == 16 and nn.Linear(1, 1); optimizer.step()"
    check_curve(run_source(classifier(steps=300, step=step) + PRINT, opening_ops=0))


def test_a_series_stays_bounded_and_keeps_its_mean():
    series, values = Series(), np.random.default_rng(0).random(100_000)
    for step, value in enumerate(values[:70_001].tolist()):
        series.add(step, value)
        series.points[-1].add_rate(0.1)
    for step in range(70_001, 100_000, 1):
        series.add(step, values[step])
    assert len(series.points) <= MAX_POINTS
    assert sum(p.mean * p.count for p in series.points) == pytest.approx(values.sum())
    assert max(p.high for p in series.points) == values.max()


def test_a_gradient_scaler_is_taken_out():
    source = classifier(
        setup="scaler = torch.amp.GradScaler('cpu', growth_interval=20)",
        backward="scaler.scale(loss).backward()",
        step="scaler.step(optimizer); scaler.update()",
    )
    loss = check_curve(run_source(source + PRINT))
    assert loss.constant == pytest.approx(math.log(4), rel=0.02)


@pytest.mark.parametrize("share", ["loss", "(loss / 4)", "(loss * 0.25)"])
@pytest.mark.parametrize("loss", ["F.cross_entropy(net(x), y)", "net(x).softmax(1)[:, 0].square().mean()"])
def test_accumulation_gives_the_mean_of_its_batches(share, loss):
    outcome = run_source(f"""{CLASSES}
net = nn.Linear(8, 4)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
seen = []
for step in range(40):
    seen.append(0)
    for x, y in [batch() for _ in range(4)]:
        loss = {loss}
        seen[-1] += loss.item() / 4
        {share}.backward()
    optimizer.step()
    optimizer.zero_grad()
{PRINT}""")
    constant = check_curve(outcome).constant
    assert constant == (pytest.approx(math.log(4), rel=0.02) if "entropy" in loss else None)


def test_ranks_have_one_curve_which_is_their_mean():
    source = classifier(setup="net = nn.parallel.DistributedDataParallel(net); torch.manual_seed(rank)", steps=30)
    outcome = run_ranks(source + PRINT)
    first, second = map(json.loads, outcome.stdout.splitlines())
    assert first != second
    check_curve(outcome, np.mean([first, second], axis=0))


def test_each_line_and_each_model_has_a_curve_of_its_own():
    outcome = run_source(f"""{CLASSES}
def fit(net, steps):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(steps):
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
for steps in (20, 30):
    fit(nn.Linear(8, 4), steps)
""")
    assert [len(loss.steps) for loss in outcome.report.losses] == [30, 20]


SKEWED = "y = y.clamp(max=2)"  # a quarter, a quarter and a half
ENTROPY = 1.5 * math.log(2)
BINARY = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
ONE_CLASS = "y = (y == 0).float()[:, None]"
NORMAL = "y = 5 + 2 * x[:, :1]"
CONSTANTS = {
    "cross_entropy": (classifier(before=SKEWED), ENTROPY),
    "nll_loss": (classifier("F.nll_loss(out.log_softmax(1), y)", before=SKEWED), ENTROPY),
    "a sum": (classifier("F.cross_entropy(out, y, reduction='sum')", before=SKEWED), 32 * ENTROPY),
    "ignored": (classifier("F.cross_entropy(out, y, ignore_index=3)"), math.log(3)),
    "weights": (classifier("F.cross_entropy(out, y, torch.tensor([2, 2, 1, 1.0]))", before=SKEWED), math.log(3)),
    "smoothing": (classifier("F.cross_entropy(out, y, label_smoothing=1.0)", before=SKEWED), math.log(4)),
    "soft": (classifier("F.cross_entropy(out, F.one_hot(y, 4).float())", before=SKEWED), ENTROPY),
    "gathered": (classifier("-out.log_softmax(1).gather(1, y[:, None]).mean()", before=SKEWED), ENTROPY),
    "indexed": (classifier("-out.softmax(1).log()[torch.arange(32), y].mean()", before=SKEWED), ENTROPY),
    "one-hot": (classifier("-(F.one_hot(y, 4) * (out.softmax(1) + 1e-9).log()).sum(1).mean()", before=SKEWED), ENTROPY),
    "logits": (classifier("F.binary_cross_entropy_with_logits(out, y)", 1, before=ONE_CLASS), BINARY),
    "binary": (classifier("nn.BCELoss()(out.sigmoid(), y)", 1, before=ONE_CLASS), BINARY),
    "binary by hand": (
        classifier("-(y * out.sigmoid().log() + (1 - y) * (1 - out.sigmoid()).log()).mean()", 1, before=ONE_CLASS),
        BINARY,
    ),
    "mse_loss": (regression(before=NORMAL), 4),
    "squared by hand": (regression("0.5 * ((y - out) ** 2).mean()", before=NORMAL), 2),
    "l1_loss": (regression("F.l1_loss(out, y)", before=NORMAL), 2 * math.sqrt(2 / math.pi)),
    "absolute by hand": (regression("(out - y).abs().mean()", before=NORMAL), 2 * math.sqrt(2 / math.pi)),
    "outputs with their own means": (regression(outputs=2, before="y = x[:, :2] + torch.tensor([3, -3])"), 1),
}


@pytest.mark.parametrize("source, expected", CONSTANTS.values(), ids=CONSTANTS)
def test_the_constant_guess(source, expected):
    assert check_curve(run_source(source + PRINT)).constant == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("mode", ["torch.no_grad()", "torch.inference_mode()", "torch.enable_grad()"])
def test_validation_losses_are_recorded(mode):
    validate = f"""optimizer.step()
    if step % 100 == 99:
        with {mode}:
            parts = [(F.cross_entropy(net(x), y, reduction="sum").item(), len(y)) for x, y in map(batch, (50, 50, 7))]
        held.append(sum(total for total, _ in parts) / 107)"""
    outcome = run_source(classifier(steps=400, setup="held = []", step=validate) + "print(held)", opening_ops=0)
    (validation,) = outcome.report.validations
    assert (validation.steps, validation.site.source.split()[0]) == ([100, 200, 300, 400], "parts")
    # With a graph, it takes the second call to show that the first was not for training.
    assert validation.values[1:] == pytest.approx(json.loads(outcome.stdout)[1:], rel=1e-4)
    assert f"validation {validation.values[-1]:#.3g}" in " ".join(terminal.render(outcome.report).split())


GAN = """
make, judge = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
for_make, for_judge = (torch.optim.Adam(net.parameters(), lr=1e-3) for net in (make, judge))
ones, loss = torch.ones(32, 1), nn.BCEWithLogitsLoss()
for step in range(200):
    fake = make(torch.randn(32, 2))
    for_judge.zero_grad()
    loss(judge(torch.randn(32, 2)), ones).backward()
    loss(judge(fake.detach()), 0 * ones).backward()
    for_judge.step()
    for_make.zero_grad()
    loss(judge(fake), ones).backward()
    for_make.step()
"""
POLICY = "-(policy.log_prob(action := policy.sample()) * (action == y)).mean()"
POLICY = f"(policy := torch.distributions.Categorical(logits=out)) and {POLICY}"
LAST_LINES = {
    "improved": (classifier(), "(a constant guess gets 1.39); 4 of 4 parameters learned in 150 steps"),
    "too-short": (classifier(steps=20, before="x = torch.randn_like(x)"), "(too short to tell; a constant guess"),
    "flat": (regression("(out - torch.randn_like(out)).abs().sqrt().mean()"), "(it has not fallen)"),
    "maximised": (
        regression("-(out - y).cosh().mean()", optimizer="torch.optim.Adam(net.parameters(), 0.01, maximize=True)"),
        "(it is being maximised)",
    ),
    "adversarial": (GAN, "learning; the losses of nets that play against each other say nothing; 6 of 6"),
    "policy": (classifier(POLICY), "learning; a policy's loss says nothing; 4 of 4"),
    "moving-targets": (regression("F.mse_loss(out, y + 0.9 * net(x.roll(1, 0)).detach())"), "its targets move"),
}


@pytest.mark.parametrize("trend", LAST_LINES)
def test_the_last_line_says_what_the_loss_did(trend):
    source, words = LAST_LINES[trend]
    report = run_source(source).report
    assert (report.verdict, as_json.document(report)["loss"]["trend"]) == ("learning", trend)
    assert words in " ".join(terminal.render(report).split())


def test_a_loss_that_is_not_finite_is_null_in_the_json():
    report = run_source(regression(before="y = y / (step < 20)", steps=30)).report
    loss = json.loads(as_json.render(report), parse_constant=pytest.fail)["loss"]
    assert (loss["trend"], loss["end"], loss["curves"][0]["values"][-1]) == ("not-finite", None, None)


def test_a_loss_whose_sign_has_turned_is_not_compared_with_a_constant():
    source = classifier("F.cross_entropy(out, y) * (1 if step < 250 else -1)", steps=600)
    assert run_source(source).report.losses[0].constant is None


def test_a_loss_that_has_been_weighted_up_since_its_last_trace_is_not_called_worse_than_a_constant():
    source = classifier("F.cross_entropy(out, y) * (1 if step < 880 else 100)", steps=1000)
    (loss,) = run_source(source, opening_ops=200).report.losses
    assert (loss.constant, loss.trend != "no-better-than-constant") == (None, True)


def test_labels_from_numpy_are_not_taken_for_the_models_own():
    source = classifier(before="y = torch.from_numpy(y.numpy().copy()); net(x).detach().numpy()")
    assert run_source(source).report.losses[0].trend == "improved"


def test_the_loss_functions_keep_their_warnings_and_errors():
    source = """
import traceback, warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    F.mse_loss(torch.ones(3, 1), torch.ones(3))
try:
    F.cross_entropy(torch.ones(2, 3), torch.tensor([0, 7]))
except IndexError as error:
    last = traceback.extract_tb(error.__traceback__)[-1]
print([w.lineno for w in caught], last.name, last.lineno, torch.jit.script(nn.MSELoss())(torch.ones(2), torch.zeros(2)))
"""
    assert run_source(source).stdout == run_source(source, watched=False).stdout != ""
