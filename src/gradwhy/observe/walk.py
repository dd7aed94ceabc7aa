"""One walk for every graph: of ops, autograd nodes, modules, classes or code."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reachable(roots: Iterable[T | None], following: Callable[[T], Iterable[T | None]]) -> list[T]:
    """Each once, by identity and without recursion, in an order that is the same for graphs of the same shape."""
    found = {id(root): root for root in roots if root is not None}
    waiting = list(found.values())
    while waiting:
        for item in following(waiting.pop()):
            if item is not None and id(item) not in found:
                found[id(item)] = item
                waiting.append(item)
    return list(found.values())
