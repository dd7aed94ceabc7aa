"""Is my network learning, and if not, which line stops it?

The public interface is the `gradwhy` command and the names in `__all__`. Of the submodules, only
`gradwhy.gluon` and the callbacks in `gradwhy.integrations` are public.

"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradwhy.explaining import explain
    from gradwhy.remedies import snapshot, ste
    from gradwhy.watching import assert_learns, load, watch

__all__ = ["assert_learns", "explain", "load", "snapshot", "ste", "watch"]

# Every process under `gradwhy run` imports this package as it starts, so nothing is loaded before it is used.
_HOMES = {
    "assert_learns": "watching",
    "explain": "explaining",
    "load": "watching",
    "snapshot": "remedies",
    "ste": "remedies",
    "watch": "watching",
}


def __getattr__(name: str) -> Any:
    if name == "gluon":
        return __import__("gradwhy.gluon", fromlist=[name])
    if name not in _HOMES:
        raise AttributeError(f"module 'gradwhy' has no attribute {name!r}")
    return getattr(__import__(f"gradwhy.{_HOMES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    from gradwhy import magic

    magic.register(shell)
