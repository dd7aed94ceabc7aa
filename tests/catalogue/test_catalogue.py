from pathlib import Path

import findings_page
import pytest
from answers import check_faulty, check_healthy
from checking import check_source
from harness import examples, run_job, run_source
from selection import mostly_slow

from gradwhy import catalogue

PAGE = findings_page.PAGE
ELSEWHERE = ("replicas-diverged", "grad-overwritten")  # run on two ranks, and by the tests of Gluon
ONE_PROCESS = [code for code in catalogue.CODES if code not in (*ELSEWHERE, *catalogue.LINKS["experiment"])]


@pytest.mark.parametrize("code", ONE_PROCESS)
def test_bad_example_is_found_at_its_marked_line(code):
    check_faulty(run_source(examples(code)[0]), [code], ["# <- here"])


@pytest.mark.parametrize("code", ONE_PROCESS)
def test_good_example_raises_no_alarm(code):
    check_healthy(run_source(examples(code)[1]))


@pytest.mark.parametrize("code", mostly_slow(catalogue.LINKS["experiment"], every=8))
def test_the_examples_of_a_code_that_takes_a_check(code):
    bad, good = map(check_source, examples(code))
    check_faulty(bad, [code], ["# <- here"])
    check_healthy(good)


def test_the_examples_of_replicas_diverged(tmp_path):
    for name, source in zip(["bad.py", "good.py"], examples("replicas-diverged"), strict=True):
        (tmp_path / name).write_text(source)
    check_faulty(run_job(tmp_path / "bad.py", 2), ["replicas-diverged"], ["# <- here"])
    check_healthy(run_job(tmp_path / "good.py", 2))


def test_every_page_has_a_code():
    assert {path.stem for path in Path(catalogue.__file__).parent.glob("*.md")} == set(catalogue.CODES)


def test_docs_page_is_up_to_date():
    assert PAGE.read_text() == findings_page.as_markdown(), "run `python3 tasks.py docs`"
