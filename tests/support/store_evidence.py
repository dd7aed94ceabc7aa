"""Run cases and store their evidence: `store_evidence.py FOLDER...`, as `tasks.py evidence` does."""

import gzip
import importlib
import logging
import os
import re
import sys
import sysconfig
from pathlib import Path

import msgspec
from answers import Outcome
from checking import study_case
from harness import JOB_FOLDER, run_case
from snapshots import EVIDENCE, STORED_STUDY, outcome_of, stored_bytes

from gradwhy.evidence import Evidence, Site

FOLDERS = {
    rf"/\S*/{JOB_FOLDER}/": "",
    r"/\S*/(site|dist)-packages/": "site-packages/",
    re.escape(os.path.join(os.path.realpath(sysconfig.get_path("stdlib")), "")): "python/",
}


def _mapped(value, change):
    """A copy in which `change` has had every part, the innermost first."""
    if isinstance(value, msgspec.Struct):
        value = type(value)(**_mapped(msgspec.structs.asdict(value), change))
    elif isinstance(value, dict):
        value = {key: _mapped(part, change) for key, part in value.items()}
    elif isinstance(value, list | tuple):
        value = type(value)(_mapped(part, change) for part in value)
    return change(value)


def portable(outcome):
    """The evidence without this machine's folders and clock, and without the libraries' lines that nothing quotes."""
    quoted = {site for f in outcome.report.findings for site in (f.site, *(mark.site for mark in f.related)) if site}
    quoted_lines = {(_relative(site.file), site.line) for site in quoted}

    def change(value):
        if isinstance(value, str):
            return _relative(value)
        if isinstance(value, Evidence):
            return msgspec.structs.replace(value, started=0.0, job=value.job and "job", setup=None, heartbeat=None)
        is_foreign = isinstance(value, Site) and value.file.startswith(("site-packages/", "python/"))
        if is_foreign and (value.file, value.line) not in quoted_lines:
            return msgspec.structs.replace(value, source="", text="")
        return value

    return _mapped(outcome.processes, change)


def _relative(text):
    for folder, name in FOLDERS.items():
        text = re.sub(folder, name, text)
    return text


def _study(case):
    """Of a trial, the rules only read the loss and its own record."""
    study = study_case(case)
    report = outcome_of(study).report

    def brief(run):
        (e,) = portable(Outcome("", None, run.processes, report))
        kept = Evidence(time=e.time, steps=e.steps, curves=e.curves, objectives=e.objectives, trial=e.trial)
        return run._replace(processes=[kept])

    trials = [(_mapped(change, _relative_place), brief(run)) for change, run in study.done.items()]
    return portable(outcome_of(study)), trials


def _relative_place(value):
    return _relative(value) if isinstance(value, str) else value


def store(case):
    is_check = case.parent.name == "experiments"
    found, kind = (_study(case), STORED_STUDY) if is_check else (portable(run_case(case)), list[Evidence])
    # Decoding gives each field its declared type, as it does in a run file.
    data = msgspec.msgpack.encode(msgspec.msgpack.decode(msgspec.msgpack.encode(found), type=kind))
    if not (case / EVIDENCE).exists() or stored_bytes(case) != data:
        (case / EVIDENCE).write_bytes(gzip.compress(data, mtime=0))
        print("stored", case.name, flush=True)


if __name__ == "__main__":
    cases = [Path(folder) for folder in sys.argv[1:]]
    if any(case.parent.name == "libraries" for case in cases):
        importlib.import_module("library_imports")
    logging.disable(logging.WARNING)  # Lightning's chatter would bury the names of the cases that changed
    for case in cases:
        store(case)
