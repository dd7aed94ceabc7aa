"""Whether the layers below a loss add up to one affine map. An op that is not known to be affine is taken not to be."""

from typing import NamedTuple

from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.trace.vocabulary import names

# These take data, a weight and perhaps a bias, in that order.
DENSE = names("linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
MATMULS = names("matmul mm mv addmm einsum")
# Transposes are left out: layers on either side of one mix different axes, which is a factorisation.
AFFINE = names(
    """add sub neg sum mean cat concat concatenate stack view reshape flatten unflatten squeeze unsqueeze contiguous
    clone getitem expand to float double half bfloat16 type_as cpu cuda pad embedding embedding_bag batch_norm dropout
    dropout1d dropout2d dropout3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d interpolate pixel_shuffle"""
)


class Link(NamedTuple):
    """A layer's call, and the operand that is its weight."""

    op: Op
    matrix: Op


class _Signal(NamedTuple):
    """A value that depends on the data. All others depend on weights alone."""

    chain: tuple[Link, ...] = ()  # the most trained layers that it has been through
    nonlinear: bool = False


class _NotAffine(Exception):
    pass


def affine_chain(ops: list[Op]) -> tuple[Link, ...] | None:
    """Of a loss's ancestry, latest first. What follows the last layer may be nonlinear, as every loss is."""
    signals: dict[Op, _Signal] = {}
    if not all(map(_is_seen, ops)):
        return None
    try:
        for op in reversed(ops):
            if (signal := _after(op, signals)) is not None:
                signals[op] = signal
    except _NotAffine:
        return None
    return signals.get(ops[0], _Signal()).chain


def _is_seen(op: Op) -> bool:
    """An untraced op on one traced value, such as fastai's cast to a subclass, hides no layer."""
    follows_one = len(op.parents) == 1 and op.parents[0].weight is None
    return not op.blind or follows_one or any(parent.blind for parent in op.parents)


def _after(op: Op, signals: dict[Op, _Signal]) -> _Signal | None:
    if op.weight is not None or op.guessed:
        return _Signal() if op.weight is None or op.weight.passing else None
    inputs = [signals[parent] for parent in op.parents if parent in signals]
    if not (inputs or op.weighted):
        return None
    if op.name in DENSE or op.name in MATMULS:
        return _after_layer(op, signals)
    chain = max((signal.chain for signal in inputs), key=len, default=())
    # A product with more data, as in a cross network, is not affine.
    scales = op.name in ("mul", "div") and len(inputs) + op.weighted == 1
    is_affine = (scales or op.name in AFFINE) and not (op.gap and op.gap.kind == "discrete")
    nonlinear = not is_affine or any(signal.nonlinear for signal in inputs)
    if nonlinear and op.layered and any(parent not in signals and parent.numel > 1 for parent in op.parents):
        raise _NotAffine  # a layer that is written out element by element, or a nonlinear one
    if not is_affine and len({signal.chain[-1].matrix.reads for signal in inputs if signal.chain}) > 1:
        raise _NotAffine  # two towers, or a gate
    return _Signal(chain, nonlinear)


def _after_layer(op: Op, signals: dict[Op, _Signal]) -> _Signal:
    if op.name in DENSE:
        split = 0 if op.weighted else 1
        data, weights = list(op.parents[:split]), list(op.parents[split:])
    else:
        data = [parent for parent in op.parents if parent in signals]
        weights = [parent for parent in op.parents if parent not in signals]
    if not weights and op.name in MATMULS and len(data) == 2:
        if len({signals[parent].chain[-1].matrix.reads for parent in data if signals[parent].chain}) == 1:
            return _Signal(max((signals[parent].chain for parent in data), key=len), True)  # a similarity of outputs
    if not weights or len(data) + op.weighted != 1:
        raise _NotAffine
    matrix = max(weights, key=lambda weight: weight.numel)
    before = signals.get(data[0], _Signal()) if data else _Signal()
    made_by_layers = matrix.layered and matrix in signals
    recurs = any(link.matrix.reads == matrix.reads for link in before.chain)
    if before.nonlinear or made_by_layers or recurs or (matrix.weight is not None and not matrix.joined):
        raise _NotAffine
    return _Signal((*before.chain, Link(op, matrix))) if op.graph and matrix.joined else before
