"""Evidence of format 1 is read into today's fields."""

import pytest
from msgspec import DecodeError, msgpack
from paths import OLD_RUN_FILES

from gradwhy import store
from gradwhy.config import Config
from gradwhy.diagnose import diagnose
from gradwhy.diagnose.context import Context
from gradwhy.store import migration

RELEASED = OLD_RUN_FILES / "released.gradwhy"


def migrated(**fields):
    return migration.decode(msgpack.encode(fields), 1)


def test_the_released_file_has_the_topics_of_its_day_and_no_others():
    (evidence,) = store.Reader(RELEASED).processes.values()
    assert (evidence.clippings, evidence.aliases, evidence.inert_terms) == ([], [], [])
    assert evidence.bad_loss is None


def test_what_it_saw_is_kept():
    assert [clipping.reason for clipping in migrated(clippings=[{"site": None}]).clippings] == ["empty"]


def test_a_later_format_is_taken_as_it_is():
    assert migration.decode(msgpack.encode({}), 2).clippings is None


@pytest.mark.parametrize("record", [[], {"clippings": 1}, {"parameters": {1: 2}}, {"optimizers": [{"groups": 3}]}])
def test_a_record_of_the_wrong_shape_is_refused(record):
    with pytest.raises(DecodeError):
        migration.decode(msgpack.encode(record), 1)


def test_what_only_a_site_s_words_told_becomes_a_fact():
    site = {"file": "Cell In[2]", "line": 1, "text": "net.collect_params().grad_req"}
    attempt = {"attribute": "grad_req", "value": False, "target": "module", "site": site}
    evidence = migrated(
        framework="gluon", optimizers=[{"kind": "SGD", "built": site}], parameters={1: {"id": 1, "attempt": attempt}}
    )
    assert evidence.optimizers[0].built.in_cell and evidence.parameters[1].attempt.target == "dict"


def test_its_verdicts_are_those_that_the_rules_come_to():
    streak = {"looks": 9, "hits": 9, "count": 9, "since": 1, "until": 9}
    weight = {"id": 1, "path": "w", "reached": 9, "gradient": 1.0}
    evidence = migrated(
        time=9,
        steps=9,
        ending="finished",
        loss_converged=True,
        parameters={1: weight, 2: {"id": 2, "path": "b", "moved": 9, "cancels": streak}},
        optimizers=[{"kind": "SGD", "steps": 9, "groups": [{"parameters": [1], "rate": 0.0, "stalled": streak}]}],
    )
    report = diagnose([evidence], Config())
    assert [(f.code, f.label) for f in report.findings] == [("zero-learning-rate", "9 of 9 steps ran at this rate")]
    assert [p.status for p in report.parameters] == ["stuck", "redundant"]
    assert Context(evidence).converged and not Context(migrated()).converged
