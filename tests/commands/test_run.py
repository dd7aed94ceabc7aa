"""`gradwhy run` is plain Python to the script, and still reports however the script ends."""

import os
import pty
import re
import signal
import subprocess
import time

import pytest
from command import ENVIRONMENT, GRADWHY, gradwhy, python, report, start, write

PROBE = """
import sys
print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path, sys.flags, sys.stdin.read())
print(sys.modules["__main__"].__dict__ is globals(), getattr(sys.modules.get("sitecustomize"), "MINE", None))
sys.exit(7)
"""
FOREVER = """
import itertools, time
for number in itertools.count():
    step(fault=FAULT)
    if number == 20:
        print("ready", flush=True)
    time.sleep(0.005)
"""


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_the_script_sees_what_plain_python_shows_it(tmp_path, target):
    write(tmp_path, PROBE, training=False)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = 'still runs'")
    arguments = [*target, "--json", "x", "--steps", "-h", "--", "a b", "-m", ""]
    options = {"input": "typed", "env": {"PYTHONPATH": str(tmp_path / "site")}}
    bare, watched = python(tmp_path, *arguments, **options), gradwhy(tmp_path, "run", *arguments, **options)
    assert "still runs" in bare.stdout
    assert (watched.returncode, watched.stdout) == (7, bare.stdout)


@pytest.mark.parametrize(
    "line",
    [
        "torch.nn.functional.cross_entropy(net(x), torch.ones(3).long())",
        pytest.param("net(x).sum().detach().backward()", marks=pytest.mark.slow),
        pytest.param("torch.optim.SGD([{'params': 3}])", marks=pytest.mark.slow),
    ],
)
def test_tracebacks_are_unchanged(tmp_path, line):
    write(tmp_path, f"step()\n{line}")
    bare, watched = python(tmp_path, "train.py"), gradwhy(tmp_path, "run", "train.py")
    assert "Traceback" in bare.stderr
    assert watched.stderr.startswith(bare.stderr)
    assert watched.returncode == 1


def test_a_breakpoint_works(tmp_path):
    write(tmp_path, "def main():\n    kept = 41\n    step()\n    breakpoint()\n    step()\n    print(kept)\nmain()")
    typed = "p net(x).shape\n!kept += 1\nnext\nwhere\ncontinue\n"
    watched = gradwhy(tmp_path, "run", "train.py", input=typed)
    assert watched.stdout == python(tmp_path, "train.py", input=typed).stdout
    assert "gradwhy: learning" in watched.stderr


def test_a_healthy_run_ends_with_one_line_and_leaves_nothing_behind(tmp_path):
    write(tmp_path, "for _ in range(300): step()")
    (tmp_path / "tmp").mkdir()
    result = gradwhy(tmp_path, "run", "train.py", env={"TMPDIR": str(tmp_path / "tmp")})
    assert (result.returncode, result.stdout) == (0, "")
    assert re.fullmatch(r"gradwhy: learning; loss \S+ -> \S+; 2 of 2 parameters learned in 300 steps\n", result.stderr)
    assert not list((tmp_path / "tmp").iterdir())


def test_json_and_exit_status_of_a_fault(tmp_path):
    write(tmp_path, "for _ in range(12): step(fault=True)")
    assert gradwhy(tmp_path, "run", "--json", "report.json", "train.py").returncode == 1
    document = report(tmp_path)
    (finding,) = document["findings"]
    assert (document["schema"], document["verdict"]) == (1, "problems")
    assert (finding["code"], finding["level"]) == ("zero-gradient", "error")
    place = {"file": "train.py", "line": 7, "column": 13, "end_column": 23, "function": "step"}
    assert finding["site"].items() >= place.items()
    assert finding["parameters"] == ["net.weight", "net.bias"]
    assert [parameter["status"] for parameter in document["parameters"]] == ["stuck", "stuck"]


@pytest.mark.parametrize("optimizer", [False, True])
def test_steps_ends_the_script_without_running_the_rest(tmp_path, optimizer):
    loop = "optimizer.zero_grad(); net(x).sum().backward(); optimizer.step()" if optimizer else "step()"
    source = f"""
        import atexit
        atexit.register(print, "saved at exit")
        {"optimizer = torch.optim.SGD(net.parameters(), lr=0.1)" if optimizer else ""}
        print("begun")
        try:
            while True:
                {loop}
        finally:
            print("saved")
    """
    write(tmp_path, source)
    result = gradwhy(tmp_path, "run", "--steps", "70", "--json", "report.json", "train.py")
    assert (result.returncode, result.stdout) == (0, "begun\n")
    assert (report(tmp_path)["steps"], report(tmp_path)["verdict"]) == (70, "learning")


def test_steps_gives_up_when_no_update_comes(tmp_path):
    write(tmp_path, "while True: step(fault=True)")
    assert gradwhy(tmp_path, "run", "--steps", "5", "train.py").returncode == 1


@pytest.mark.parametrize(
    "number, send", [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill), (signal.SIGKILL, os.kill)]
)
def test_a_signal_ends_the_script_and_the_report_still_comes(tmp_path, number, send):
    write(tmp_path, "FAULT = False" + FOREVER)
    process = start(tmp_path, "run", "--json", "report.json", "train.py")
    assert process.stdout.readline() == "ready\n"
    send(process.pid, number)
    _, errors = process.communicate(timeout=60)  # returns only when the script has let go of the pipes too
    assert process.returncode == -number
    assert "gradwhy: learning" in errors
    assert report(tmp_path)["steps"] >= 10


def test_a_script_that_is_killed_has_its_last_steps_on_disk(tmp_path):
    write(
        tmp_path, "import os, time\nfor n in range(100): step(fault=n >= 70)\ntime.sleep(1.5)\nos.kill(os.getpid(), 9)"
    )
    result = gradwhy(tmp_path, "run", "--json", "report.json", "train.py")
    assert result.returncode == -9
    assert [finding["code"] for finding in report(tmp_path)["findings"]] == ["zero-gradient"]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_exactly_once(tmp_path, send):
    source = """
        import signal, sys
        signal.signal(signal.SIGINT, lambda *_: print("caught", flush=True))
        print("ready", flush=True)
        sys.stdin.read()
    """
    write(tmp_path, source, training=False)
    process = start(tmp_path, "run", "train.py")
    assert process.stdout.readline() == "ready\n"
    for _ in range(2):
        time.sleep(0.3)
        send(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "caught\n"
    time.sleep(0.3)
    assert process.communicate(timeout=60)[0] == ""


def test_a_sure_error_is_printed_once_while_training_runs(tmp_path):
    write(tmp_path, "FAULT = True" + FOREVER)
    process = start(tmp_path, "run", "train.py")
    early = next(line for line in process.stderr if line.strip())
    assert "while training goes on" in early
    time.sleep(2.5)
    process.terminate()
    rest = process.stderr.read()
    process.communicate()
    assert "while training goes on" not in rest
    assert rest.count("error[zero-gradient]") == 2


@pytest.mark.parametrize("environment, coloured", [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_only_on_a_terminal_that_wants_it(tmp_path, environment, coloured):
    write(tmp_path, "", training=False)
    ours, theirs = pty.openpty()
    environment = {**ENVIRONMENT, "NO_COLOR": "", "TERM": "xterm", **environment}
    subprocess.run([*GRADWHY, "run", "train.py"], cwd=tmp_path, stderr=theirs, env=environment, check=True)
    assert (b"\x1b[" in os.read(ours, 4096)) == coloured


def test_a_script_that_trains_nothing_gets_the_likely_reasons(tmp_path):
    write(tmp_path, "print(net(x).shape)")
    result = gradwhy(tmp_path, "run", "--json", "report.json", "train.py")
    assert (result.returncode, report(tmp_path)["verdict"]) == (0, "no-training-seen")
    assert "never called" in result.stderr


def test_an_awkward_file_gets_the_same_answer(tmp_path):
    folder = tmp_path / "my données"
    folder.mkdir()
    write(folder, "import os\nos.chdir('/')\nfor _ in range(12): step(fault=True)")
    source = (folder / "train.py").read_text().replace("out", "réponse").replace("net", "réseau").replace("    ", "\t")
    (folder / "latin 1.py").write_bytes(("# coding: latin-1\n" + source).replace("\n", "\r\n").encode("latin-1"))
    (folder / "bom.py").write_bytes(("\n" + source.replace("loss", "损失")).encode("utf-8-sig"))
    for name, column in [("latin 1.py", 10), ("bom.py", 8)]:
        result = gradwhy(tmp_path, "run", "--json", "report.json", f"my données/{name}")
        (finding,) = report(tmp_path)["findings"]
        site = finding["site"]
        assert (site["file"], site["line"], site["column"]) == (f"my données/{name}", 8, column)
        assert site["end_column"] - column == len("réponse.sign()")
        assert finding["parameters"] == ["réseau.weight", "réseau.bias"]
        assert f"| {' ' * 13}{'^' * 14}" in result.stderr


@pytest.mark.parametrize(
    "arguments, files, complaint",
    [
        (["run"], {}, "no script"),
        (["run", "missing.py"], {}, "missing.py"),
        (["run", "python", "train.py"], {}, "leave out `python`"),
        (["run", "-m", "no_such_module"], {}, "no_such_module"),
        (["run", "-m", "json.nope"], {}, "json.nope"),
        (["run", "."], {}, "no __main__.py"),
        (["run", "--jsno", "x", "train.py"], {}, "--jsno"),
        (["run", "--steps", "0", "train.py"], {}, "at least 1"),
        (["run", "--json", "no/folder.json", "train.py"], {}, "cannot write"),
        (["run", "--json", ".", "train.py"], {}, "folder"),
        (["run", "--json", "train.py", "train.py"], {}, "will not overwrite"),
        (["run", "train.py"], {"pyproject.toml": "[tool.gradwhy]\nignore = ['frozn']"}, "did you mean 'frozen'"),
        (["run", "train.py"], {"pyproject.toml": "[tool.gradwhy]\nignore = 'frozen'"}, "list of strings"),
        (["run", "train.py"], {"pyproject.toml": "[tool.gradwhy]\nignores = []"}, "no key 'ignores'"),
        (["run", "train.py"], {"pyproject.toml": "[tool.gradwhy\n"}, "not valid TOML"),
        (["run", "train.py"], {"train.py": "print('ran')  # gradwhy: ignore[graph-cat]"}, "train.py:1"),
        (["rule", "zero-grad"], {}, "did you mean 'zero-gradient'"),
        (["walk"], {}, "invalid choice"),
    ],
)
def test_bad_input_gets_one_line_before_the_script_starts(tmp_path, arguments, files, complaint):
    for name, text in {"train.py": "print('ran')", **files}.items():
        (tmp_path / name).write_text(text)
    result = gradwhy(tmp_path, *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr
    assert result.stderr.count("\n") == 1


def test_configuration_silences_a_finding(tmp_path):
    write(tmp_path, "for _ in range(12): step(fault=True)")
    (tmp_path / "pyproject.toml").write_text('[tool.gradwhy]\nignore-parameters = ["net.*"]')
    result = gradwhy(tmp_path, "run", "train.py")
    assert result.returncode == 0
    assert "ignored" in result.stderr


def test_rule_lists_and_explains(tmp_path):
    listing, page = gradwhy(tmp_path, "rule").stdout, gradwhy(tmp_path, "rule", "graph-cut").stdout
    assert "update-overwritten" in listing
    assert "Bad:" in page
    assert max(map(len, (listing + page).splitlines())) <= 80


def test_importing_gradwhy_imports_no_framework(tmp_path):
    check = "import sys, {}; print('torch' in sys.modules)"
    assert python(tmp_path, "-c", check.format("gradwhy, gradwhy.cli")).stdout == "False\n"
    assert python(tmp_path, "-c", check.format("gradwhy.observe.torch")).stdout == "True\n"


def test_a_forked_worker_is_counted_to_its_last_step(tmp_path):
    source = """
        import multiprocessing
        worker = multiprocessing.get_context("fork").Process(target=lambda: [step() for _ in range(30)])
        worker.start()
        worker.join()
    """
    write(tmp_path, source)
    assert "learned in 30 steps" in gradwhy(tmp_path, "run", "train.py").stderr
