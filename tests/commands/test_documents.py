"""The report options, through the real command."""

import importlib.util
import json
import sys
from datetime import UTC, datetime, timedelta

import attrs
import pytest
import sarif_om
import torch
from command import gradwhy, report, write
from markdown_it import MarkdownIt
from msgspec.structs import replace
from paths import CASES, OLD_RUN_FILES
from snapshots import stored

from gradwhy import cli
from gradwhy.present import markdown

SCRIPT = """\
import sys, torch
net = torch.nn.ModuleDict({"body": torch.nn.Linear(4, 4), "head": torch.nn.Linear(4, 1), "spare": torch.nn.PReLU()})
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5)
x = torch.randn(16, 4)
for _ in range(25):
    optimizer.zero_grad()
    token = "hunter2hunter2"; é = net.body(x).tanh().detach()  # <b>```</b>
    (net.head(é) - 1).square().mean().backward()
    optimizer.step()
    scheduler.step()
raise KeyError(sys.argv[1])
"""
SECRETS = ("argument-of-mine", "variable-of-mine", "hunter2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One run, below the root of a repository, with all its files named in pyproject.toml."""
    root = tmp_path_factory.mktemp("repository")
    for name in (".git", "my code"):
        (root / name).mkdir()
    defaults = 'json = "report.json"\nhtml = "report.html"\nmarkdown = "report.md"\nsarif = "other"'
    (root / "pyproject.toml").write_text(f'[tool.gradwhy]\nignore = ["unused-parameter"]\n{defaults}')
    write(root / "my code", SCRIPT, training=False)
    arguments = "--sarif", "report.sarif", "--save", "run.gradwhy", "train.py", SECRETS[0]
    assert gradwhy(root / "my code", "run", *arguments, env={"MINE": SECRETS[1]}).returncode == 1
    assert not (root / "my code" / "other").exists()
    return root / "my code"


def test_the_json_stands_alone(folder):
    document = report(folder)
    run, (finding,) = document["run"], document["findings"]
    assert (run["script"], run["devices"], run["ending"], run["exception"]) == (
        "train.py",
        ["cpu"],
        "raised",
        "KeyError",
    )
    assert timedelta(0) <= datetime.now(UTC) - datetime.fromisoformat(run["began"]) < timedelta(hours=1)
    assert (run["versions"]["torch"], run["versions"]["python"]) == (torch.__version__, sys.version.split()[0])
    rates = {"first_rates": [0.05], "peak_rates": [0.05], "last_rates": [0.0125]}
    assert run["optimizers"] == [{"name": "optimizer", "kind": "SGD", "steps": 25, **rates, "schedulers": ["StepLR"]}]
    assert ("net.body(x).tanh().detach()" in finding["site"]["source"], finding["onset"]) == (True, 0)
    assert [each["code"] for each in document["ignored"]] == ["unused-parameter"]


@pytest.mark.parametrize("name", ["report.md", "report.html"])
def test_markdown_and_the_page_stand_alone(folder, name):
    text = (folder / name).read_text()
    for part in (
        "train.py",
        " UTC",
        f"torch {torch.__version__}",
        "cpu",
        "is SGD, at a rate of 0.05",
        "StepLR",
        "KeyError",
    ):
        assert part in text


@pytest.mark.parametrize("name", ["report.json", "report.md", "report.html", "report.sarif", "run.gradwhy"])
def test_no_argument_variable_or_secret_is_in_a_file(folder, name):
    assert [secret for secret in SECRETS if secret.encode() in (folder / name).read_bytes()] == []


def test_the_users_text_stays_text_in_markdown():
    found, hostile = stored(CASES / "torch" / "seed-sign-loss").report, "<b>*a*</b> [b](c) ![d](e) ``` `` ~~f~~ | \n# g"
    (finding,) = found.findings
    site = replace(finding.site, file=hostile, function=hostile, source=hostile)
    found.findings = [replace(finding, site=site, message=hostile, parameters=[hostile], notes=[hostile + "`"])]
    tokens = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .parse(markdown.render(found).removeprefix(markdown.MARK))
    )
    inline = {child.type for token in tokens for child in token.children or ()}
    assert inline == {"text", "code_inline", "strong_open", "strong_close"}
    assert [token.content for token in tokens if token.type in ("fence", "html_block")] == [
        hostile.replace("\n", "?") + "\n"
    ]


# The class of each property that holds objects. The standard's own object model says which properties those may have.
OBJECTS = {
    "runs": sarif_om.Run,
    "tool": sarif_om.Tool,
    "driver": sarif_om.ToolComponent,
    "rules": sarif_om.ReportingDescriptor,
    "shortDescription": sarif_om.MultiformatMessageString,
    "help": sarif_om.MultiformatMessageString,
    "invocations": sarif_om.Invocation,
    "toolExecutionNotifications": sarif_om.Notification,
    "results": sarif_om.Result,
    "message": sarif_om.Message,
    "locations": sarif_om.Location,
    "relatedLocations": sarif_om.Location,
    "physicalLocation": sarif_om.PhysicalLocation,
    "artifactLocation": sarif_om.ArtifactLocation,
    "region": sarif_om.Region,
    "suppressions": sarif_om.Suppression,
}
CHOICES = {
    "level": ("none", "note", "warning", "error"),
    "kind": ("inSource", "external"),
    "columnKind": ("utf16CodeUnits", "unicodeCodePoints"),
}


def check_against(kind, value):
    fields = {field.metadata["schema_property_name"]: field for field in attrs.fields(kind)}
    assert {name for name, field in fields.items() if field.default is attrs.NOTHING} <= value.keys() <= fields.keys()
    for name, part in value.items():
        assert part is not None and part in CHOICES.get(name, [part])
        assert not name.endswith(("Line", "Column")) or part >= 1
        for each in (part if isinstance(part, list) else [part]) if name in OBJECTS else ():
            check_against(OBJECTS[name], each)


def test_sarif_follows_the_schema_and_names_lines_from_the_repositorys_root(folder):
    log = report(folder, "report.sarif")
    check_against(sarif_om.SarifLog, log)
    (run,) = log["runs"]
    found, ignored = run["results"]
    place = found["locations"][0]["physicalLocation"]
    assert (log["version"], found["level"], place["artifactLocation"]["uri"]) == (
        "2.1.0",
        "error",
        "my%20code/train.py",
    )
    start, end = (place["region"][name] - 1 for name in ("startColumn", "endColumn"))
    assert SCRIPT.splitlines()[place["region"]["startLine"] - 1][start:end] == "net.body(x).tanh().detach()"
    assert [run["tool"]["driver"]["rules"][each["ruleIndex"]]["id"] for each in run["results"]] == [
        "graph-cut",
        "unused-parameter",
    ]
    assert "suppressions" in ignored and "suppressions" not in found


@pytest.mark.parametrize("kind", ["markdown", "sarif"])
def test_a_dash_is_stdout_and_no_other_file_is_overwritten(folder, tmp_path, kind):
    own = gradwhy(tmp_path, "show", folder / "run.gradwhy", f"--{kind}", "-").stdout
    assert own.startswith("<!-- gradwhy -->") if kind == "markdown" else json.loads(own)["version"] == "2.1.0"
    for text, status in ((own, 1), ("# My notes", 2)):
        (tmp_path / "file").write_text(text)
        assert gradwhy(tmp_path, "show", folder / "run.gradwhy", f"--{kind}", "file").returncode == status
        assert (tmp_path / "file").read_text() == text


@pytest.mark.parametrize(
    ("source", "statuses"),
    [
        ("print()", (0, 1, 0)),
        ("raise SystemExit(7)", (7, 7, 7)),
        pytest.param(
            SCRIPT.replace(".detach()", "").replace("raise KeyError(sys.argv[1])", ""),
            (0, 1, 0),
            marks=pytest.mark.slow,
        ),
        pytest.param(SCRIPT.replace("raise KeyError(sys.argv[1])", ""), (1, 1, 0), marks=pytest.mark.slow),
    ],
    ids=["no training", "its own status", "a warning", "an error"],
)
def test_fail_on(tmp_path, source, statuses):
    write(tmp_path, source, training=False)
    found = [gradwhy(tmp_path, "run", "train.py").returncode]
    (tmp_path / "pyproject.toml").write_text('[tool.gradwhy]\nfail-on = "warning"')
    found += [gradwhy(tmp_path, "run", *options, "train.py").returncode for options in ([], ["--fail-on", "never"])]
    assert tuple(found) == statuses


@pytest.mark.parametrize(
    ("line", "message"), [('fail-on = "all"', '"error" or'), ("steps = 5", "no key"), ("jobs = 0", "above 0")]
)
def test_a_bad_default_is_refused(tmp_path, line, message):
    write(tmp_path, "", training=False)
    (tmp_path / "pyproject.toml").write_text(f"[tool.gradwhy]\n{line}")
    result = gradwhy(tmp_path, "run", "train.py")
    assert result.returncode == 2 and message in result.stderr


def test_a_page_is_refused_without_matplotlib(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert cli.main(["show", "--html", "page.html", "run.gradwhy"]) == 2
    assert capsys.readouterr().err == "gradwhy: --html needs matplotlib: `pip install matplotlib`\n"


def test_show_leaves_stdout_to_a_report_that_the_defaults_send_there(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.gradwhy]\njson = "-"')
    result = gradwhy(tmp_path, "show", OLD_RUN_FILES / "version1.gradwhy")
    assert json.loads(result.stdout)["verdict"] == "problems"
    assert "error[zero-gradient]" in result.stderr


def test_the_defaults_above_the_script_come_before_those_of_the_working_folder(tmp_path):
    for name in ("here", "there"):
        (tmp_path / "project" / name).mkdir(parents=True)
    (tmp_path / "pyproject.toml").write_text('[tool.gradwhy]\nfail-on = "warning"')
    (tmp_path / "project" / "here" / "pyproject.toml").write_text('[tool.gradwhy]\nfail-on = "never"')
    write(tmp_path / "project" / "there", "", training=False)
    assert gradwhy(tmp_path / "project" / "here", "run", "../there/train.py").returncode == 1


@pytest.mark.parametrize(("command", "default"), [("check", "error"), ("fix", "warning")])
def test_the_help_names_the_commands_own_default_for_fail_on(tmp_path, command, default):
    assert f"(default {default})" in " ".join(gradwhy(tmp_path, command, "--help").stdout.split())
