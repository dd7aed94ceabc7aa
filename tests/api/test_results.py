"""A program gets the same fields that the JSON has."""

import msgspec
from paths import CASES
from snapshots import stored

from gradwhy.api.results import Report
from gradwhy.present import json


def test_a_finding_has_every_field_of_the_json():
    diagnosis = stored(CASES / "torch" / "hypernet-parameter-wrap").report
    finding, written = Report(diagnosis).findings[0], json.document(diagnosis)["findings"][0]
    assert msgspec.to_builtins(finding).keys() == written.keys()
    assert finding["has_edit"] is written["has_edit"]
