"""Whose code a line is, and that it is quoted as it ran."""

import json
import os
import signal
import sys
import textwrap
import warnings

import pytest
from answers import check_faulty
from command import python
from harness import in_fork, run_file

from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.hooks.guard import Guard
from gradwhy.observe.source import editable, sites

LAYERS = "import torch\n\ndef activation(y):\n    return torch.sign(y * 2)\n"
SCRIPT = """
import importlib, pathlib, torch
import layers
def edit(old, new, name="layers.py"):
    pathlib.Path(name).write_text(pathlib.Path(name).read_text().replace(old, new))
def train():
    net = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    for step in range(12):
        loss = (layers.activation(net(torch.randn(4, 8))) - 3).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return net
"""


def run(folder, rest, layers="layers.py", **options):
    (folder / layers).parent.mkdir(parents=True, exist_ok=True)
    (folder / layers).write_text(LAYERS)
    (folder / "job").mkdir(exist_ok=True)
    (folder / "job/train.py").write_text(SCRIPT + textwrap.dedent(rest))
    return run_file(folder / "job/train.py", **options)


@pytest.mark.parametrize(
    "before, quoted",
    [
        ("edit('def', 'RATE = 0.1\\nDECAY = 0.01\\ndef')", True),  # the function has only moved
        ("edit('sign', 'tanh')", False),
        ("edit('* 2', '* 3')", False),
        ("edit('* 2', '+ 2')", False),
        ("edit('    return', '    y = y + 1\\n    return')", False),
        ("edit('def', 'half written (')", False),
        ("pathlib.Path('layers.py').unlink()", False),
        ("layers.activation(torch.ones(1, requires_grad=True)); edit('sign(', 'tanh(1 + ')", True),  # read in time
    ],
)
def test_a_file_that_is_edited_during_the_run_is_quoted_as_it_ran_or_not_at_all(tmp_path, before, quoted):
    (finding,) = run(tmp_path, f"{before}\nnet = train()", "job/layers.py").alarms
    site = finding.site
    assert (finding.code, os.path.basename(site.file), site.line) == ("zero-gradient", "layers.py", 4)
    assert site.source[site.column : site.end_column] == site.text == ("torch.sign(y * 2)" if quoted else "")
    assert quoted or not site.source


def test_a_module_that_is_edited_and_loaded_again_is_quoted_as_it_is_now(tmp_path):
    rest = """
        layers.activation(torch.ones(1, requires_grad=True))
        edit("sign", "floor")
        importlib.reload(layers)
        net = train()
    """
    check_faulty(run(tmp_path, rest, "job/layers.py"), ["zero-gradient"], ["torch.floor(y * 2)"])


@pytest.mark.slow
@pytest.mark.parametrize("before", ["pass", "print()"])  # with a graph break, the rest is a function of its own
def test_code_that_torch_compile_has_rewritten_is_quoted(tmp_path, before):
    rest = f"""
        net = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
        @torch.compile(backend="eager")
        def step(x):
            loss = net(x).square().mean()
            {before}
            (loss * 2).backward(retain_graph=False)
        for _ in range(12):
            step(torch.randn(4, 8))
            optimizer.step()
    """
    evidence = run(tmp_path, rest, "job/layers.py").evidence
    assert evidence.last_backward.source.strip() == "(loss * 2).backward(retain_graph=False)"


def test_code_that_pytest_has_rewritten_is_quoted():
    assert sys.version
    site = sites.here().site()
    assert site.source == "    site = sites.here().site()"


def test_reading_a_file_repeats_none_of_its_warnings(tmp_path):
    (tmp_path / "odd.py").write_text("site = here().site() if '\\d' is not 1 else None\n")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        code, variables = compile((tmp_path / "odd.py").read_text(), tmp_path / "odd.py", "exec"), {"here": sites.here}
        count = len(seen)
        exec(code, variables)
    assert (variables["site"].text, len(seen)) == ("here()", count)


def test_the_standard_library_under_homebrew(tmp_path):
    """Its sitecustomize points `sys.base_prefix` at a link, and leaves `sys.path` as it was."""
    (tmp_path / "opt").symlink_to(sys.base_prefix)
    program = f"""
import copy, sys
sys.base_prefix = {str(tmp_path / "opt")!r}
from gradwhy.observe.source import sites
print([sites.kind_of(file) for file in (copy.__file__, copy.__file__.replace({sys.base_prefix!r}, "opt"), "a.py")])
"""
    assert python(tmp_path, "-c", program).stdout == f"{[sites.FRAMEWORK, sites.FRAMEWORK, sites.USER]}\n"


def test_an_error_below_code_that_passes_for_the_users_is_still_ours():
    failures = []
    assert sites.kind_of(__file__) == sites.USER
    Guard(failures.append).run(lambda: 1 / 0)
    assert [type(error) for error in failures] == [ZeroDivisionError]


def one_shot(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    raise TimeoutError


def tidy(number, frame):
    del number, frame
    raise TimeoutError


class Handler:
    def __call__(self, number, frame):
        del frame
        raise TimeoutError


@pytest.mark.parametrize("handler", [one_shot, tidy, Handler(), Handler().__call__])
def test_an_error_from_a_signal_handler_is_the_users(handler):
    def child():
        signal.signal(signal.SIGUSR1, handler)
        with pytest.raises(TimeoutError) as caught:
            Guard(print).run(signal.raise_signal, signal.SIGUSR1)
        return tracebacks.raised_by_user(caught.value)

    assert in_fork(child)


@pytest.mark.parametrize(
    "project, repositories, file",
    [
        ("library", [], "train.py"),
        ("job/third_party", ["job", "job/third_party"], "train.py"),
        (".", [], "layers.py"),  # the script is a part of it
        ("library", ["."], "layers.py"),  # and here of the same repository
    ],
)
@pytest.mark.parametrize("installer", ["pip", "setup.py"])
def test_an_editable_library_is_not_the_users_code_and_their_own_project_is(
    tmp_path, installer, project, repositories, file
):
    packages, folder = tmp_path / "site-packages", tmp_path / project
    (record := packages / "layers-1.0.dist-info").mkdir(parents=True)
    if installer == "pip":
        (record / "direct_url.json").write_text(json.dumps({"dir_info": {"editable": True}, "url": folder.as_uri()}))
    else:
        (packages / "layers.egg-link").write_text(f"{folder / 'src'}\n../")
    for repository in repositories:
        (tmp_path / repository / ".git").mkdir(parents=True)

    def install(_):
        sys.path += [str(packages), str(folder / "src")]
        editable._projects.cache_clear()

    (finding,) = run(tmp_path, "net = train()", f"{project}/src/layers.py", sabotage=install).alarms
    assert os.path.basename(finding.site.file) == file
