"""Read the end of the dataflow, between the model's last layers and the loss."""

import heapq
import math
from collections.abc import Container
from typing import NamedTuple

from gradwhy.observe.trace import vocabulary
from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.trace.vocabulary import names

REORDERS = names("transpose permute movedim moveaxis swapaxes swapdims t T mT")
RESHAPES = REORDERS | names(
    """view reshape flatten unflatten ravel squeeze unsqueeze view_as reshape_as contiguous clone to type type_as float
    double half bfloat16 cpu cuda as_subclass"""
)
# These hand on values of the same kind.
_TRANSPARENT = RESHAPES | names("getitem select narrow index_select masked_select dropout cat stack unbind split chunk")
_PROPORTIONAL = RESHAPES | names("sum mean nanmean nansum neg mul div")
_RISING = names("sqrt log log10 log1p")
_SELECTIONS = names("getitem masked_select masked_fill where")
MAX_TAIL = 20_000


class Part(NamedTuple):
    """How an op gets into the loss, which holds its sum times `coefficient`."""

    coefficient: float = 1.0
    plain: bool = True  # with no weights for its elements, and no function such as a root
    negated_by: Op | None = None
    masked_by: Op | None = None  # which left nothing of it


def live(op: Op) -> list[Op]:
    return [parent for parent in op.parents if parent.joined]


def head(op: Op) -> tuple[Op, bool]:
    """The last op that made new values, and whether their axes have been reordered since."""
    reordered = False
    while op.name in _TRANSPARENT and (parents := live(op)):
        if any(parent.name != parents[0].name for parent in parents):
            break
        reordered |= op.name in REORDERS or op.name == "stack"
        op = parents[0]
    return op, reordered


def parts(loss: Op, known: Container[int]) -> dict[Op, Part]:
    """The terms that are added up, each followed back to an op whose serial is `known`, or as far as it goes."""
    found, pending, waiting = {}, {loss.serial: Part()}, [(-loss.serial, loss)]
    while waiting:
        op = heapq.heappop(waiting)[1]
        part = pending.pop(op.serial)
        onward = [] if op.serial in known else _onward(op, part)
        if not onward:
            found[op] = part
        for parent, share in onward:
            if (earlier := pending.get(parent.serial)) is None:
                heapq.heappush(waiting, (-parent.serial, parent))
            else:
                share = share._replace(coefficient=share.coefficient + earlier.coefficient)
            pending[parent.serial] = share
    return found


def _onward(op: Op, part: Part) -> list[tuple[Op, Part]]:
    parents, name = live(op), op.name
    if name in ("add", "stack", "cat") or (name == "sub" and len(op.parents) == 2):
        signs = [-1 if name == "sub" and parent is op.parents[1] else 1 for parent in parents]
        spread = [op.numel / max(parent.numel, 1) if name in vocabulary.SUMS else 1 for parent in parents]
        return [(p, _times(part, sign * times, op)) for p, sign, times in zip(parents, signs, spread, strict=True)]
    if len(parents) != 1:
        return []
    (parent,) = parents
    ratio = _ratio(op, parent)
    uneven = op.weighted or any(other.numel > 1 for other in op.parents if other is not parent)
    if name in _SELECTIONS or (uneven and (name == "mul" or (name == "div" and parent.numel == op.numel))):
        gone = op.numel == 0 or (op.total == 0 and bool(parent.total))
        return [(parent, _times(part._replace(plain=False, masked_by=op if gone else part.masked_by), ratio, op))]
    if name in _RISING and op.numel == 1:
        return [(parent, part._replace(plain=False))]
    if (name in _PROPORTIONAL and not uneven) or (name == "sub" and math.isclose(abs(ratio), 1) and op.numel == 1):
        return [(parent, _times(part, ratio, op))]
    if name == "sub" and parent.numel == op.numel:  # such as the constants of a log-density
        return [(parent, _times(part._replace(plain=False), -1 if op.negates else 1, op))]
    return []


def _ratio(op: Op, parent: Op) -> float:
    ratio = op.total / parent.total if op.total is not None and parent.total else math.nan
    return ratio if math.isfinite(ratio) else -1.0 if op.name == "neg" else 1.0


def _times(part: Part, factor: float, op: Op) -> Part:
    return part._replace(coefficient=part.coefficient * factor, negated_by=op if factor < 0 else part.negated_by)


def factors(loss: Op, value: float | None) -> list[float]:
    """The numbers by which the finished loss was multiplied, as for accumulation, until it had this value."""
    found = []
    while loss.name in _PROPORTIONAL and len(parents := live(loss)) == 1 and parents[0].numel == 1:
        found += [_ratio(loss, parents[0])] * (loss.name in vocabulary.PRODUCTS)
        loss = parents[0]
        found = [] if loss.total == value else found
    return found[:4]


def is_either(op: Op) -> bool:
    """It takes the larger or the smaller of two losses, as PPO does, and so picks no element of one."""
    return op.name in ("min", "max") and len(live(op)) == 2


def tail(loss: Op, until: Container[str] = ()) -> list[Op]:
    """The ops from which the loss is reached without a layer, and without an op of these names."""
    seen, waiting = {loss.serial: loss}, [loss]
    while waiting and len(seen) < MAX_TAIL:
        op = waiting.pop()
        if op.name not in vocabulary.LAYERS and (op.name not in until or is_either(op)):
            fresh = {p.serial: p for p in op.parents if p.serial not in seen and p.time >= loss.time - 1}
            seen |= fresh
            waiting += fresh.values()
    return list(seen.values())
