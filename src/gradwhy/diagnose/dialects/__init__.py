"""The words of a fix, which are all that the rules say differently from one framework to the next."""

from gradwhy.diagnose.dialects.gluon import Gluon
from gradwhy.diagnose.dialects.torch import Torch as Dialect

__all__ = ["Dialect", "dialect_of"]


def dialect_of(framework: str) -> Dialect:
    return Gluon() if framework == "gluon" else Dialect()
