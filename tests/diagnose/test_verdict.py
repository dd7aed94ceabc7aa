"""What the last line may claim."""

import pytest
from harness import run_source
from msgspec.structs import replace

from gradwhy.config import Config
from gradwhy.diagnose import diagnose, expectations, status
from gradwhy.present import html, json, terminal

LOOP = """
net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range({steps}):
    x = torch.randn(8, 4)
    optimizer.zero_grad()
    {before}
    ({loss}).backward()
    optimizer.step()
"""


def train(loss="net(x).square().mean()", before="", length=30, **options):
    return run_source(LOOP.format(loss=loss, before=before, steps=length), **options)


def levels(report):
    return [(finding.code, finding.level) for finding in report.findings if finding.level != "note"]


TIMES_ZERO = "(net(x) * 0).mean() + 1"


def test_a_warning_that_stops_every_parameter_is_an_error_unless_it_is_ignored():
    outcome = train(TIMES_ZERO)
    assert levels(outcome.report) == [("zero-gradient", "error")]
    for config in (Config(ignore=("zero-gradient",)), Config(ignore_parameters=("bias",))):
        assert not diagnose([outcome.evidence], config).has_error


def test_it_stays_a_warning_while_something_learns():
    assert levels(train(f"{TIMES_ZERO} + net[2](x).square().mean()").report) == [("zero-gradient", "warning")]


def test_a_run_too_short_to_tell_or_at_its_goal_has_no_error():
    assert not train(TIMES_ZERO, steps=4).report.has_error
    assert not diagnose([replace(train(TIMES_ZERO).evidence, first_loss=1.0, last_loss=0.0)], Config()).has_error


def test_a_warm_up_does_not_make_an_error_of_another_layers_warning():
    outcome = train("net[2](x).mean()", "optimizer.param_groups[0]['lr'] = 0.1 * (step > 20)", steps=15)
    assert levels(outcome.report) == [("unused-parameter", "warning")]


def test_standing_still_for_no_known_cause_is_an_error_too():
    evidence = train().evidence
    evidence.parameters = {number: replace(p, moved=0, fed=0) for number, p in evidence.parameters.items()}
    report = diagnose([evidence], Config())
    assert levels(report) == [("update-lost", "error")]
    assert "optimizer.step()" in report.findings[0].site.source
    assert not diagnose([replace(evidence, ending="stopped")], Config()).has_error


@pytest.fixture
def unobserved(monkeypatch):
    def report(evidence, prefix):
        of = status.of
        monkeypatch.setattr(status, "of", lambda case, p: "not-observed" if p.path.startswith(prefix) else of(case, p))
        return diagnose([evidence], Config())

    return report


@pytest.mark.parametrize("loss", ["net(x).mean()", "net(x).sign().mean()"])
def test_nothing_observed_is_neither_learning_nor_an_error(unobserved, loss):
    report = unobserved(train(loss).evidence, "")
    assert (report.verdict, report.has_error) == ("no-training-seen", False)
    assert "4 parameters not observed" in terminal.render(report)
    (complaint,) = expectations.unmet(report, (), Config())
    assert complaint.startswith("not observed")


def test_what_was_not_observed_is_counted_apart(unobserved):
    report = unobserved(train().evidence, "0.")
    tally = "2 of 4 parameters learned in 30 steps, 2 not observed"
    why = "a wrapper hides net.0.weight, net.0.bias, or another rank holds the values"
    assert " ".join(terminal.render(report).split()).endswith(f"; {tally} - {why}")
    assert f"{tally}</span>" in html.page(report, None)
    assert [p["status"] for p in json.document(report)["parameters"]] == ["not-observed"] * 2 + ["learning"] * 2
    assert expectations.unmet(report, (), Config()) == ["not observed, so not known to learn: net.0.weight, net.0.bias"]
    assert not expectations.unmet(report, (), Config(ignore_parameters=("0.*",)))


def test_only_a_parameter_that_had_no_turn_is_said_to():
    evidence = train().evidence
    bias = next(p for p in evidence.parameters.values() if p.path == "2.bias")
    bias.moved = bias.fed = 0
    (note,) = diagnose([evidence], Config()).notes
    assert note.startswith("no gradient was seen to move net.2.bias")
    bias.reached = 0
    assert diagnose([evidence], Config()).notes == ["net.2.bias had no turn to learn before the run ended"]


def test_a_worker_that_had_hardly_begun_does_not_outweigh_one_that_learned():
    learned, begun = train().evidence, train(length=1).evidence
    begun.parameters = {number: replace(p, moved=0, fed=0) for number, p in begun.parameters.items()}
    report = diagnose([learned, replace(begun, ending="stopped", steps=0)], Config())
    assert [parameter.status for parameter in report.parameters] == ["learning"] * 4
