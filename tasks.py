"""Development commands that need nothing but Python: `python3 tasks.py TASK`. Each sets up its own environment."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent
TORCH = "torch==2.13.0"
LIBRARIES = [
    "accelerate",
    "comet_ml",
    "deepspeed",
    "fastai",
    "lightning",
    "mlflow-skinny",
    "peft",
    "sentence-transformers",
    "tensorboard",
    "transformers",
    "wandb",
]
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
CASE_ENVIRONMENTS = dict.fromkeys(["torch", "ranks", "experiments"], ".venv")
CASE_ENVIRONMENTS |= {"gluon": ".venv-gluon", "libraries": ".venv-libraries"}
PYTEST = ["-m", "pytest", "-q", "-n", "2", "--dist", "worksteal"]
STORE_EVIDENCE = "tests/support/store_evidence.py"
RUFF = [["-m", "ruff", "check", "."], ["-m", "ruff", "format", "--check", "."]]
OVERHEAD = "benchmarks/overhead.py"
MORE_BENCHMARKS = [[f"benchmarks/{name}.py"] for name in ("scale", "delay", "history", "explain", "merge")]
TASKS = {
    "set-up-libraries": (".venv-libraries", []),
    "set-up-gluon": (".venv-gluon", []),
    "demo": (".venv", [["-m", "gradwhy", "run", "examples/hashing.py"]]),
    "test": (".venv", [PYTEST]),
    "test-slow": (".venv", [[*PYTEST, "-m", "slow"]]),
    "test-libraries": (".venv-libraries", [[*PYTEST, "-m", "", "tests/libraries"]]),
    "test-gluon": (".venv-gluon", [[*PYTEST, "-m", "", "tests/gluon"]]),
    "patches": (".venv", [["tests/support/patches.py"]]),
    "snapshots": (".venv", [["tests/support/snapshots.py"]]),
    "lint": (".venv", [*RUFF, ["-m", "mypy"], ["-c", LINT_IMPORTS]]),
    "docs": (".venv", [["tests/support/findings_page.py"]]),
    "benchmark": (
        ".venv-benchmark",
        [[OVERHEAD, "transformer", "mlp", "scaled", "gan", "buffer", "unrolled", "500", "5000"]],
    ),
    "benchmark-more": (
        ".venv",
        [[OVERHEAD, "ddp", "5000-longer"], *MORE_BENCHMARKS],
    ),
    "benchmark-check": (".venv", [["benchmarks/check.py"]]),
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


def store_evidence(*patterns):
    """Run the cases whose names match, or all of them, each in the environment that it needs."""
    os.environ.update(OMP_NUM_THREADS="1", PYTHONHASHSEED="0")  # the same bytes every time
    files = {file for pattern in patterns or ["*"] for file in ROOT.glob(f"tests/cases/*/{pattern}/case.toml")}
    if not files:
        return f"no case is named {' or '.join(patterns)}"
    for group, environment in CASE_ENVIRONMENTS.items():
        if cases := sorted(file.parent for file in files if file.parent.parent.name == group):
            if status := subprocess.run([set_up(environment), STORE_EVIDENCE, *cases], cwd=ROOT).returncode:
                return status
    return 0


def main(task=None, *arguments):
    if task == "evidence":
        return store_evidence(*arguments)
    if task not in TASKS:
        return f"usage: python3 tasks.py {{{','.join(TASKS)},evidence}} [ARGS...]"
    environment, commands = TASKS[task]
    python = set_up(environment)
    for command in commands:
        status = subprocess.run([python, *command, *arguments], cwd=ROOT).returncode
        if status != (1 if task == "demo" else 0):  # the demo is meant to find an error
            return status or 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
