"""Switch off experiment trackers and uploads, also where the script names a server or asks to be online."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

ENVIRONMENT = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_AUTO_LOG_DISABLE": "true",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_HUB_WRITES = ("create_", "upload_", "preupload_", "delete_", "update_", "move_", "sync_", "batch_", "super_squash_")


def switch_off(scratch: Callable[[], Path]) -> None:
    """`scratch` gives a folder that may be written to."""
    os.environ.update(ENVIRONMENT)
    hooks: dict[str, Callable[[ModuleType], None]] = {
        "wandb": _wandb,
        "comet_ml": _comet,
        "mlflow.tracking._tracking_service.utils": functools.partial(_mlflow, scratch, "_resolve_tracking_uri"),
        "mlflow.tracking._model_registry.utils": functools.partial(_mlflow, scratch, "_resolve_registry_uri"),
        "huggingface_hub.hf_api": _hub,
    }
    for module, hook in hooks.items():
        wrapt.register_post_import_hook(_tolerant(hook), module)


def _tolerant(hook: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
    def run(module: ModuleType) -> None:
        with contextlib.suppress(AttributeError):  # another version; the variables still hold
            hook(module)

    return run


def _forcing(**forced: object) -> Callable[..., Any]:
    return lambda original, _, args, kwargs: original(*args, **kwargs | forced)


def _wandb(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "init", _forcing(mode="disabled"))
    wrapt.wrap_function_wrapper(module, "login", lambda *_: True)


def _comet(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "Experiment.__init__", _forcing(disabled=True))
    wrapt.wrap_function_wrapper(module, "login", lambda *_: None)
    wrapt.wrap_function_wrapper(module, "start", lambda *_: module.Experiment(api_key="none"))


def _mlflow(scratch: Callable[[], Path], name: str, module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, name, lambda *_: (scratch() / "mlflow").as_uri())


def _hub(module: ModuleType) -> None:
    """Downloads still work."""

    def pretend(name: str, _: object, __: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if name == "create_repo":
            repository = kwargs.get("repo_id") or args[0]
            return module.RepoUrl(repository if "/" in repository else f"gradwhy/{repository}")
        result = module.CommitInfo(f"{module.constants.ENDPOINT}/gradwhy/trial/commit/0", "", "", "0")
        return module.api.run_as_future(lambda: result) if kwargs.get("run_as_future") else result

    for name in [name for name in vars(module.HfApi) if name.startswith(_HUB_WRITES)]:
        wrapt.wrap_function_wrapper(module.HfApi, name, functools.partial(pretend, name))
        if name in vars(module):  # a method that was bound before
            setattr(module, name, getattr(module.api, name))
