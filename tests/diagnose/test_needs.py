"""A topic that was not observed cannot fire a rule."""

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from gradwhy.config import Config
from gradwhy.diagnose import RULES, Rule, diagnose
from gradwhy.diagnose.context import Context
from gradwhy.evidence import Evidence, Parameter, Site, Streak


def codes(evidence):
    return [finding.code for finding in diagnose([evidence], Config()).findings]


def test_what_a_rule_needs_is_none_until_it_is_observed():
    needed = {name for rule in RULES for name in rule.needs}
    assert {"clippings", "aliases", "inert_terms", "bad_loss"} <= needed
    assert {getattr(Evidence(), name) for name in needed} == {None}


@pytest.mark.parametrize("clippings, said", [(None, []), ([], ["never clips"])])
def test_not_observed_and_never_happened_stay_apart_when_stored(clippings, said):
    rule = Rule(lambda context, clippings: [] if clippings else ["never clips"], needs=("clippings",))
    stored = msgpack.decode(msgpack.encode(Evidence(clippings=clippings)), type=Evidence)
    assert list(rule.apply(Context(stored))) == said


def test_a_parameter_alone_does_not_fire_the_rule_of_a_topic():
    live = Parameter(1, "live", moved=9, fed=9, reached=9, reached_steps=9)
    follower = Parameter(2, "old", reaches_loss=True, shares_with=1, shared_at=Site("train.py", 3))
    evidence = Evidence(time=9, steps=9, backwards=9, parameters={1: live, 2: follower})
    assert "aliased-snapshot" not in codes(evidence)
    assert "aliased-snapshot" in codes(replace(evidence, aliases=[]))


def test_a_run_that_ends_on_a_bad_loss():
    evidence = Evidence(time=9, steps=9, backwards=9, parameters={1: Parameter(1, "w", moved=9)})
    assert codes(evidence) == []
    assert codes(replace(evidence, bad_loss=Streak(samples=9, hits=3, count=3, since=7, until=9))) == ["non-finite"]
