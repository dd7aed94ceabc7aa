import re
from pathlib import Path

import pytest
from harness import check_faulty, check_healthy, run_source

from gradwhy import catalogue

PAGE = Path(__file__).parents[1] / "docs" / "findings.md"
ELSEWHERE = ("replicas-diverged", "grad-overwritten")  # run by the tests of ranks, and of Gluon
ONE_PROCESS = [code for code in catalogue.CODES if code not in ELSEWHERE]


def examples(code):
    return re.findall(r"```python\n(.*?)```", catalogue.page(code), re.DOTALL)


@pytest.mark.parametrize("code", ONE_PROCESS)
def test_bad_example_is_found_at_its_marked_line(code):
    check_faulty(run_source(examples(code)[0]), [code], ["# <- here"])


@pytest.mark.parametrize("code", ONE_PROCESS)
def test_good_example_raises_no_alarm(code):
    check_healthy(run_source(examples(code)[1]))


def test_every_page_has_a_code():
    assert {path.stem for path in Path(catalogue.__file__).parent.glob("*.md")} == set(catalogue.CODES)


def test_docs_page_is_up_to_date():
    assert PAGE.read_text() == catalogue.as_markdown(), "run `python3 tasks.py docs`"
