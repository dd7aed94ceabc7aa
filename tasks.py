"""Development commands that need nothing but Python: `python3 tasks.py TASK`. Each sets up its own environment."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent
TORCH = "torch==2.13.0"
LIBRARIES = ["accelerate", "fastai", "lightning", "peft", "sentence-transformers", "tensorboard", "transformers"]
WRITE_FINDINGS = "from gradwhy import catalogue; open('docs/findings.md', 'w').write(catalogue.as_markdown())"
LINT_IMPORTS = "from importlinter.cli import lint_imports_command; lint_imports_command()"

# The pip commands that make each environment.
ENVIRONMENTS = {
    ".venv": [["install", TORCH, "-e", ".[dev]"]],
    # fastai brings a torchvision that does not import beside a CPU build of torch, and then stops Transformers.
    ".venv-libraries": [
        ["install", TORCH, "pytest", "pytest-xdist", *LIBRARIES, "-e", ".[plot]"],
        ["uninstall", "-y", "torchvision"],
    ],
    # torcheck asks for a torch that is years old.
    ".venv-benchmark": [
        ["install", TORCH, "tensorboard", "torchlens", "-e", "."],
        ["install", "--no-deps", "torcheck"],
    ],
    ".venv-gluon": [["install", "mxnet==1.9.1", "numpy<1.24", "pytest", "pytest-xdist", "-e", ".[plot]"]],
}
PYTEST = ["-m", "pytest", "-q"]
RUFF = [["-m", "ruff", "check", "."], ["-m", "ruff", "format", "--check", "."]]
OVERHEAD = "benchmarks/overhead.py"
MORE_BENCHMARKS = ("scale", "delay", "history", "explain", "merge")
TASKS = {
    "set-up-libraries": (".venv-libraries", []),
    "set-up-gluon": (".venv-gluon", []),
    "demo": (".venv", [["-m", "gradwhy", "run", "examples/hashing.py"]]),
    "test": (".venv", [[*PYTEST, "-n", "2"]]),
    "test-slow": (".venv", [[*PYTEST, "-n", "2", "-m", "slow and not exhaustive"]]),
    "test-exhaustive": (".venv", [[*PYTEST, "-n", "2", "-m", "exhaustive"]]),
    "test-libraries": (".venv-libraries", [[*PYTEST, "-n", "2", "tests/libraries"]]),
    "test-gluon": (".venv-gluon", [[*PYTEST, "-n", "2", "tests/gluon"]]),
    "lint": (".venv", [*RUFF, ["-m", "mypy"], ["-c", LINT_IMPORTS]]),
    "docs": (".venv", [["-c", WRITE_FINDINGS]]),
    "benchmark": (".venv-benchmark", [[OVERHEAD, "transformer", "mlp"]]),
    "benchmark-more": (".venv", [[OVERHEAD, "ddp"], *([f"benchmarks/{name}.py"] for name in MORE_BENCHMARKS)]),
    "benchmark-libraries": (".venv-libraries", [[OVERHEAD, "lora"]]),
    "benchmark-gluon": (".venv-gluon", [[OVERHEAD, "gluon-eager", "gluon-hybridized"]]),
}


def set_up(environment):
    """Compiling all of torch would take longer than installing it, so modules are compiled as they are imported."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PIP_COMPILE"] = "no"
    python = ROOT / environment / ("Scripts" if os.name == "nt" else "bin") / "python"
    stamp = ROOT / environment / "installed"
    wanted = repr(ENVIRONMENTS[environment]) + (ROOT / "pyproject.toml").read_text()
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", environment], cwd=ROOT, check=True)
        for arguments in ENVIRONMENTS[environment]:
            subprocess.run([python, "-m", "pip", "--quiet", *arguments], cwd=ROOT, check=True)
        stamp.write_text(wanted)
    return python


def main(task=None, *arguments):
    if task not in TASKS:
        return f"usage: python3 tasks.py {{{','.join(TASKS)}}} [ARGS...]"
    environment, commands = TASKS[task]
    python = set_up(environment)
    for command in commands:
        status = subprocess.run([python, *command, *arguments], cwd=ROOT).returncode
        if status != (1 if task == "demo" else 0):  # the demo is meant to find an error
            return status or 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
