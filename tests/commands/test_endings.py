"""However a run ends, and whatever its streams and children are, the report comes and says so."""

import importlib.util
import json
import os
import signal
import sys
import venv
from pathlib import Path

import pytest
import torch
from command import GRADWHY, call, gradwhy, python, report, start, write
from paths import OLD_RUN_FILES

from gradwhy import load, watch

TRAINS = "for _ in range(30): step()\n"
ASKS = "import sys; print('gradwhy.observe.process.attach' in sys.modules)"
VERSION_1 = OLD_RUN_FILES / "version1.gradwhy"


def test_a_crash_is_named_everywhere_and_its_message_nowhere(tmp_path):
    write(tmp_path, TRAINS + "def upload():\n    raise ValueError('the word is xyzzy')\nupload()")
    result = gradwhy(tmp_path, "run", "--json", "report.json", "--save", "run.gradwhy", "train.py")
    shown = gradwhy(tmp_path, "show", "run.gradwhy", "--json", "-", "--html", "page.html")
    site = {"file": "train.py", "line": 15, "column": 4, "end_column": 41, "function": "upload"}
    site |= {"cell": None, "source": None}
    assert report(tmp_path)["run"].items() >= {"ending": "raised", "exception": "ValueError", "site": site}.items()
    assert (result.returncode, json.loads(shown.stdout)) == (1, report(tmp_path))
    for text in (result.stderr, shown.stderr, (tmp_path / "page.html").read_text()):
        assert "the run crashed with ValueError at train.py:15" in text
    assert sorted(os.listdir(tmp_path)) == ["page.html", "report.json", "run.gradwhy", "train.py"]
    assert [path.name for path in tmp_path.iterdir() if b"xyzzy" in path.read_bytes()] == ["train.py"]


@pytest.mark.parametrize(
    "source, ending, exception, number, line",
    [
        ("pass", "finished", None, None, None),
        ("1 / 0", "raised", "ZeroDivisionError", None, 2),
        ("sys.exit(3)", "raised", "SystemExit", None, None),
        ("os.kill(os.getpid(), 2)", "raised", "KeyboardInterrupt", None, 2),
        ("os.kill(os.getpid(), 9)", "killed", None, "SIGKILL", None),
        ("subprocess.run([sys.executable, '-c', '1 / 0'])", "finished", None, None, None),
    ],
)
def test_a_script_that_ends_before_training(tmp_path, source, ending, exception, number, line):
    write(tmp_path, f"import os, subprocess, sys\n{source}", training=False)
    run = json.loads(start(tmp_path, "run", "--json", "-", "train.py").communicate()[0])["run"]
    assert (run["ending"], run["exception"], run["signal"]) == (ending, exception, number)
    assert (run["site"] and run["site"]["line"]) == line


def test_a_kill_is_recorded_in_the_saved_file(tmp_path):
    write(tmp_path, TRAINS + "import os\nos.kill(os.getpid(), 15)")
    result = gradwhy(tmp_path, "run", "--save", "run.gradwhy", "--keep", "bias", "train.py")
    shown = gradwhy(tmp_path, "show", "run.gradwhy").stdout
    assert (result.returncode, result.stderr) == (-signal.SIGTERM, shown)
    assert "killed by SIGTERM" in shown
    assert "still going" not in shown
    track = load(tmp_path / "run.gradwhy").history["bias"]
    assert min(len(track.steps), (track.figures["gradient_norm"] > 0).sum()) > 8


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("culprit, line", [("worker", 15), ("parent", 18)])
def test_the_crash_of_a_job_is_that_of_the_process_that_began_it(tmp_path, method, culprit, line):
    source = f"""\
        def work(rank):
            [step() for _ in range(30)]
            {{}}[0] if {culprit == "worker"} else None
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, start_method={method!r})
            {{}}[0]
    """
    write(tmp_path, source)
    gradwhy(tmp_path, "run", "--save", "run.gradwhy", "train.py")
    run = load(tmp_path / "run.gradwhy").report.run
    assert (run.ending, run.exception, run.site.line) == ("raised", "KeyError", line)


@pytest.mark.slow
def test_a_worker_that_is_dismissed_is_no_crash(tmp_path):
    source = """
        import multiprocessing
        def work():
            [step() for _ in range(30)]
            done.set(), signal.pause()
        import signal
        context = multiprocessing.get_context("fork")
        done, worker = context.Event(), context.Process(target=work)
        worker.start(), done.wait(), worker.terminate(), worker.join()
    """
    write(tmp_path, source)
    assert gradwhy(tmp_path, "run", "--json", "report.json", "train.py").returncode == 0
    assert (report(tmp_path)["verdict"], report(tmp_path)["run"]["ending"]) == ("learning", "finished")
    assert "last steps may be missing" in report(tmp_path)["notes"][0]


def test_a_worker_has_its_own_traceback_and_lets_go_of_its_files(tmp_path):
    source = """
        import multiprocessing
        def work():
            log = open("log", "w")
            log.write("flushed when the frame goes")
            1 / 0
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start(), worker.join()
        print(open("log").read())
    """
    write(tmp_path, source, training=False)
    bare, watched = python(tmp_path, "train.py"), gradwhy(tmp_path, "run", "train.py")
    assert (watched.stdout, watched.stderr[: len(bare.stderr)]) == (bare.stdout, bare.stderr)


def test_watch_names_a_crash_until_it_is_started_again():
    run = watch()
    with pytest.raises(KeyError), run:
        torch.ones(1, requires_grad=True).sum().backward()
        raise KeyError
    assert (run.report.run.exception, run.report.run.site.file[-15:]) == ("KeyError", "test_endings.py")
    assert "crashed with KeyError" in run.report._repr_html_()
    with run:
        assert run.report.run.ending == "running"
    assert (run.report.run.ending, run.report.run.exception, run.report.run.signal) == ("finished", None, None)


@pytest.mark.slow
def test_exec_loses_no_step_and_one_that_fails_ends_nothing(tmp_path):
    source = f"""
        import os, sys
        {TRAINS}
        try:
            os.execv("/", ["a folder"])
        except OSError:
            {TRAINS}
        os.execvp(sys.executable, ["python", "-c", "print('next')"])
    """
    write(tmp_path, source)
    assert gradwhy(tmp_path, "run", "--json", "report.json", "train.py").stdout == "next\n"
    document = report(tmp_path)
    assert (document["steps"], document["verdict"], document["run"]["ending"]) == (60, "learning", "replaced")


@pytest.mark.parametrize("redirection", ["2>&-", "2>&- >&-", *["2>/dev/full"] * os.path.exists("/dev/full")])
def test_a_useless_stderr_costs_neither_the_json_nor_the_status(tmp_path, redirection):
    write(tmp_path, "import sys\nopen('saw', 'a').write(f'{sys.stderr is None} ')", training=False)
    for command in ([sys.executable], [*GRADWHY, "run", "--json", "report.json"]):
        assert call(["sh", "-c", f'exec "$@" {redirection}', "sh", *command, "train.py"], tmp_path).returncode == 0
    assert report(tmp_path)["run"]["ending"] == "finished"
    assert len(set((tmp_path / "saw").read_text().split())) == 1


@pytest.mark.slow
def test_a_dash_is_stdout(tmp_path):
    assert gradwhy(tmp_path, "show", VERSION_1, "--html", "-").stdout.lstrip().startswith("<!doctype html>")
    assert "two purposes" in gradwhy(tmp_path, "show", VERSION_1, "--html", "-", "--json", "-").stderr
    assert "needs a file" in gradwhy(tmp_path, "run", "--save", "-", __file__).stderr
    assert not os.listdir(tmp_path)


def test_a_child_with_a_pythonpath_of_its_own_is_observed(tmp_path):
    source = f"""
        import os, subprocess, sys
        ask = [sys.executable, "-c", {"import mine; " + ASKS!r}]
        own = {{**os.environ, "PYTHONPATH": "src"}}
        subprocess.run(ask, env=own)
        os.waitpid(os.posix_spawn(ask[0], ask, own), 0)
        os.environ["PYTHONPATH"] = "src"
        subprocess.run(ask)
        assert os.environ == own
        del os.environ["PYTHONPATH"]
        subprocess.run([sys.executable, "-c", {ASKS!r}])
        subprocess.run(["/usr/bin/env"], env={{}})
        os.execve(ask[0], ask, own)
    """
    write(tmp_path, source, training=False)
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "mine.py").touch()
    assert gradwhy(tmp_path, "run", "train.py").stdout == "True\n" * 5


def test_a_child_that_cannot_start_has_the_usual_traceback(tmp_path):
    write(tmp_path, "import os, subprocess\nsubprocess.run(['no such program'], env=os.environ)", training=False)
    assert gradwhy(tmp_path, "run", "train.py").stderr.startswith(python(tmp_path, "train.py").stderr)


def test_an_environment_without_torch_is_named(tmp_path):
    venv.create(tmp_path / "tool", symlinks=True)
    (packages,) = tmp_path.glob("tool/lib/*/site-packages")
    for name in ("gradwhy", "msgspec", "numpy", "wrapt"):
        for path in Path(importlib.util.find_spec(name).origin).parents[1].glob(f"{name}*"):
            (packages / path.name).symlink_to(path)
    write(tmp_path, "")
    tool = tmp_path / "tool" / "bin" / "python"
    for target in (["train.py"], ["-m", "torch.distributed.run"]):
        errors = " ".join(call([tool, "-m", "gradwhy", "run", *target], tmp_path, {"PYTHONPATH": ""}).stderr.split())
        assert str(tool) in errors
        assert "install gradwhy there and use `python -m gradwhy run`" in errors
