"""Is my network learning, and if not, which line stops it?

The public interface is the `gradwhy` command and the names in `__all__`. Of the submodules, only
`gradwhy.gluon`, `gradwhy.auto` and the callbacks in `gradwhy.integrations` are public.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradwhy.api.explain import explain
    from gradwhy.api.watch import assert_learns, load, watch
    from gradwhy.remedies.snapshots import snapshot
    from gradwhy.remedies.straight_through import ste

__all__ = ["assert_learns", "explain", "load", "snapshot", "ste", "watch"]

# Every process under `gradwhy run` imports this package as it starts, so nothing is loaded before it is used.
_MODULES = {
    "assert_learns": "api.watch",
    "explain": "api.explain",
    "load": "api.watch",
    "snapshot": "remedies.snapshots",
    "ste": "remedies.straight_through",
    "watch": "api.watch",
}


def __getattr__(name: str) -> Any:
    if name in ("gluon", "auto"):
        return __import__(f"gradwhy.{name}", fromlist=[name])
    if name not in _MODULES:
        raise AttributeError(f"module 'gradwhy' has no attribute {name!r}")
    return getattr(__import__(f"gradwhy.{_MODULES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    from gradwhy.api import magic

    magic.register(shell)
