"""The terms that a loss adds up, and what kind each of them is."""

from typing import NamedTuple

from gradwhy.observe.trace import objective, vocabulary
from gradwhy.observe.trace.dataflow import Op, ancestry


class Term(NamedTuple):
    op: Op
    added_by: Op | None
    number: Op  # the first op on its way to the loss that gives a single number


def terms(loss: Op) -> list[Term]:
    """Split a loss into what is added up, through means, signs and scalar factors."""
    found, seen, waiting = [], set(), [Term(loss, None, loss)]
    while waiting:
        op, added_by, number = waiting.pop()
        if op.serial in seen:
            continue
        seen.add(op.serial)
        number = op if op.numel == 1 else number
        parents = [parent for parent in op.parents if parent.reads or parent.void]
        live = [parent for parent in parents if parent.graph or parent.joined]
        if not op.graph or op.gap is not None or not parents:
            found.append(Term(op, added_by, number))
        elif op.name in ("add", "stack", "cat") or (op.name == "sub" and not _is_residual(op)):
            waiting += [Term(parent, op, number) for parent in parents]
        elif op.name in vocabulary.LINEAR or (op.name in vocabulary.PRODUCTS and _is_scaling(op, parents, live)):
            waiting.append(Term(live[0] if live else parents[0], added_by, number))
        else:
            found.append(Term(op, added_by, number))
    return found


def _is_residual(difference: Op) -> bool:
    return difference.numel > 1 and difference.weighted


def _is_scaling(op: Op, parents: list[Op], live: list[Op]) -> bool:
    return len(live) == 1 and not op.weighted and all(parent.numel == 1 for parent in parents if parent is not live[0])


def mirrors(idle: Op, useful: list[Op]) -> bool:
    """`hard + soft - soft.detach()`: the constant is there to cancel the value of a term that gives the gradient."""
    serials = {op.serial for op in useful}
    serials |= {op.parents[0].serial for op in useful if op.name in vocabulary.LINEAR and op.parents}
    near = [idle]
    for _ in range(4):
        near = [parent for op in near if op.name not in vocabulary.LAYERS for parent in op.parents][:16]
        if any(op.serial in serials for op in near):
            return True
    return False


def penalised(term: Op) -> Op | None:
    """The one layer of whose output a term is a function, if it meets no data, as an entropy or a prior does."""
    tail = objective.tail(term)
    layers = [op for op in tail if op.name in vocabulary.LAYERS]
    if term.blind or len(layers) != 1 or not any(parent.weight for parent in layers[0].parents):
        return None
    meets_data = any(op.weighted or (not op.joined and op.numel > 1) for op in tail if op is not layers[0])
    return None if meets_data else layers[0]


def is_distance(term: Op, time: int) -> bool:
    return any(op.name in vocabulary.DISTANCES for op in ancestry([term], time))
