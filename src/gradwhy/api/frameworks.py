"""Which framework a call from the user's program is about. None is imported to find out."""

import importlib.util
import sys
from typing import Any, cast

from gradwhy.errors import InputError, MissingExtraError
from gradwhy.observe import PACKAGES
from gradwhy.observe.source import names


def _model_class(module: str) -> type:
    return cast(type, sys.modules[module].nn.Module if module == "torch" else sys.modules[module].gluon.Block)


def choose(purpose: str, models: list[Any]) -> str:
    """That of the models; else the one that is imported, or has models alive; else the one that is installed."""
    imported = [module for module in PACKAGES if sys.modules.get(module)]
    if models:
        for module in imported:
            if all(isinstance(model, _model_class(module)) for model in models):
                return PACKAGES[module]
        kinds = ", ".join(dict.fromkeys(type(model).__name__ for model in models))
        raise InputError(f"{purpose} takes a torch.nn.Module, a gluon.Block or a list of one of them, not {kinds}")
    if len(imported) > 1:
        imported.sort(key=lambda module: not names.instances_of(_model_class(module)))
    found = imported or [module for module in PACKAGES if importlib.util.find_spec(module)]
    if not found:
        raise MissingExtraError(f"{purpose} needs torch or mxnet: `pip install torch`")
    return PACKAGES[found[0]]
