"""Development commands that need nothing but Python: `python3 tasks.py TASK`. The first use sets up `.venv`."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent
PYTHON = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
TORCH = "torch==2.13.0"
WRITE_FINDINGS = "from gradwhy import catalogue; open('docs/findings.md', 'w').write(catalogue.as_markdown())"
LINT_IMPORTS = "from importlinter.cli import lint_imports_command; lint_imports_command()"

TASKS = {
    "demo": [["-m", "gradwhy", "run", "examples/hashing.py"]],
    "test": [["-m", "pytest", "-q", "-n", "2"]],
    "test-slow": [["-m", "pytest", "-q", "-n", "2", "-m", "slow"]],
    "lint": [
        ["-m", "ruff", "check", "."],
        ["-m", "ruff", "format", "--check", "."],
        ["-m", "mypy"],
        ["-c", LINT_IMPORTS],
    ],
    "docs": [["-c", WRITE_FINDINGS]],
    "benchmark": [["benchmarks/overhead.py"], ["benchmarks/history.py"], ["benchmarks/explain.py"]],
}


def set_up():
    stamp, wanted = ROOT / ".venv" / "installed", TORCH + (ROOT / "pyproject.toml").read_text()
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", ".venv"], cwd=ROOT, check=True)
        subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", TORCH, "-e", ".[dev]"], cwd=ROOT, check=True)
        stamp.write_text(wanted)


def main(task=None, *arguments):
    if task not in TASKS:
        return f"usage: python3 tasks.py {{{','.join(TASKS)}}} [ARGS...]"
    set_up()
    for command in TASKS[task]:
        status = subprocess.run([PYTHON, *command, *arguments], cwd=ROOT).returncode
        if status != (1 if task == "demo" else 0):  # the demo is meant to find an error
            return status or 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
