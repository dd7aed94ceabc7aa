"""Import once what every trial would import first."""

import ast
import contextlib
import importlib.machinery
import os
import sys
import threading
from collections.abc import Collection
from pathlib import Path
from types import ModuleType


def run_leading(script: Path) -> None:
    """The imports of installed packages with which it begins. A later one may depend on what the script has set."""
    with contextlib.suppress(Exception, SystemExit):  # the script will meet the same error
        for node in ast.parse(script.read_bytes()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                tops = {name.partition(".")[0] for name in names}
                if "mxnet" in tops:  # it starts threads, also in a fork
                    return
                if not any(importlib.machinery.PathFinder.find_spec(top, [str(script.parent)]) for top in tops):
                    with contextlib.suppress(ImportError):
                        exec(compile(ast.Module([node], []), "<string>", "exec"), {})
            elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                break
        if "torch" in sys.modules:
            importlib.import_module("torch._dynamo")  # the first optimizer does


def has_loaded(files: Collection[str]) -> bool:
    """An edit to one of these would come too late."""
    loaded = (vars(module).get("__file__") for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    names = set(map(os.path.basename, files))
    return any(os.path.realpath(each) in files for each in loaded if each and os.path.basename(each) in names)


def can_fork() -> bool:
    """Neither a device nor a thread survives that."""
    torch = sys.modules.get("torch")
    is_alone = all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate())
    return torch is not None and is_alone and not (torch.cuda.is_initialized() or torch.xpu.is_initialized())
