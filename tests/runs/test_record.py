"""`record` runs real commands. Most of the scripts import no framework, which keeps them fast."""

import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from command import ENVIRONMENT, write
from waiting import wait_until

from gradwhy.errors import InputError
from gradwhy.launch.options import Options
from gradwhy.runs.record import record

SLEEPS = """
    import os, pathlib, time
    pathlib.Path("pid.new").write_text(str(os.getpid()))
    os.rename("pid.new", "pid")
    time.sleep(120)
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def state_of_this_process():
    return [signal.getsignal(number) for number in signal.valid_signals()], os.getcwd(), dict(os.environ)


def test_a_fault_is_recorded_quietly_and_outlives_the_temporary_files(tmp_path, temporary, capfd):
    write(tmp_path, "print('training')\nfor i in range(10**6): step(fault=i > 3)")
    recording = record(["train.py"], Options(steps=12, history=True), cwd=tmp_path, env=ENVIRONMENT)
    assert capfd.readouterr() == ("", "")
    assert list(temporary.iterdir()) == []
    assert (recording.status, recording.output) == (0, "")
    report = recording.report()
    assert (report.run.ending, [finding.code for finding in report.findings]) == ("stopped", ["zero-gradient"])
    assert (recording.history()["weight"].figures["gradient_norm"] > 0).any()


@pytest.mark.slow
def test_copies_go_to_a_file_in_the_working_folder(tmp_path):
    write(tmp_path, "for _ in range(4): step()")
    recording = record(["train.py"], Options(save="run.gradwhy", keep=("weight",)), cwd=tmp_path, env=ENVIRONMENT)
    assert (tmp_path / "run.gradwhy").is_file()
    assert recording.history()["weight"].values.shape == (5, 1, 4)


def test_the_script_gets_its_folder_environment_and_arguments_and_no_input(tmp_path):
    source = """
        import os, sys
        print(os.getcwd(), os.environ["WORD"], os.environ["TORCHDYNAMO_DISABLE"], sys.argv[1:], flush=True)
        sys.exit(repr(sys.stdin.read()))
    """
    (tmp_path / "lib").mkdir()
    write(tmp_path / "lib", source, "trainer.py", training=False)
    write(tmp_path, "raise SystemExit('the supervisor must not import this')", "shutil.py", training=False)
    env = {**ENVIRONMENT, "WORD": "hello", "PYTHONPATH": "lib"}
    recording = record(["-m", "trainer", "--x"], Options(eager=True), cwd=tmp_path, env=env, capture=True)
    assert (recording.status, recording.output) == (1, f"{tmp_path} hello 1 ['--x']\n''\n")


@pytest.mark.parametrize(
    ("source", "status", "ending"),
    [("{}[1]", 1, ("raised", "KeyError", "")), ("import os; os.kill(os.getpid(), 9)", -9, ("killed", "", "SIGKILL"))],
)
def test_a_failure_is_returned_and_not_raised(tmp_path, source, status, ending):
    write(tmp_path, source, training=False)
    recording = record(["train.py"], cwd=tmp_path)
    run = recording.report().run
    assert (recording.status, (run.ending, run.exception, run.signal)) == (status, ending)


def test_a_run_that_reaches_its_limit_ends_nothing_else_and_changes_nothing_here(tmp_path):
    stops = """
        import os, time
        from gradwhy.launch import job, options
        while not os.path.exists("begun"): time.sleep(0.01)
        job.stop_here(options.from_environment(), 1, "job")
    """
    goes_on = """
        import os, sys, time
        open("begun", "w").close()
        while not os.path.exists("stopped"): time.sleep(0.01)
        sys.exit(7)
    """
    write(tmp_path, stops, "stops.py", training=False)
    write(tmp_path, goes_on, "goes_on.py", training=False)
    before = state_of_this_process()
    with ThreadPoolExecutor() as pool:
        first, second = (pool.submit(record, [n], Options(steps=1), cwd=tmp_path) for n in ("stops.py", "goes_on.py"))
        try:
            assert first.result().status == 0
        finally:
            (tmp_path / "stopped").touch()
        assert second.result().status == 7
    assert record(["goes_on.py"], cwd=tmp_path).status == 7
    assert state_of_this_process() == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_script_does_not_outlive_an_exception_or_a_kill_in_the_caller(tmp_path, temporary, number):
    write(tmp_path, SLEEPS, training=False)
    program = (
        "import signal, sys; from gradwhy.runs.record import record;"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit()); record(['train.py'])"
    )
    env = {**ENVIRONMENT, "TMPDIR": str(temporary)}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=env) as caller:
        wait_until((tmp_path / "pid").exists)
        assert list(temporary.iterdir())
        caller.send_signal(number)
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())) and not list(temporary.iterdir()))


def test_bad_input_is_refused_before_the_script_starts(tmp_path, temporary):
    write(tmp_path, "open('ran', 'w')", training=False)
    with pytest.raises(InputError, match="no such file"):
        record(["missing.py"], cwd=tmp_path)
    with pytest.raises(InputError, match="will not overwrite"):
        record(["train.py"], Options(save="train.py"), cwd=tmp_path)
    temporary.rmdir()
    with pytest.raises(InputError, match="set TMPDIR"):
        record(["train.py"], cwd=tmp_path)
    assert not (tmp_path / "ran").exists()
