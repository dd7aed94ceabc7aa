"""Recognise loss functions among torch's traced ops, built in or written by hand."""

import math
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwhy.evidence.losses import Broadcast, Kind
from gradwhy.observe.collector import Backward
from gradwhy.observe.collectors.curves import CurveCollector
from gradwhy.observe.collectors.objectives import ObjectiveCollector, Scored
from gradwhy.observe.loop import Loop
from gradwhy.observe.source import sites
from gradwhy.observe.torch import measure, scoring
from gradwhy.observe.torch.calls import Call, OpHooks
from gradwhy.observe.trace import objective, vocabulary
from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.trace.vocabulary import names

REGRESSIONS: dict[str, Kind] = {
    "mse_loss": "squared",
    "l1_loss": "absolute",
    "smooth_l1_loss": "huber",
    "huber_loss": "huber",
}
BINARY = names("binary_cross_entropy binary_cross_entropy_with_logits")
CLASSES = names("cross_entropy nll_loss")
LOSS_FUNCTIONS = frozenset({*REGRESSIONS, *BINARY, *CLASSES, "kl_div"})

_BOUNDS = {
    **dict.fromkeys(names("sigmoid softmax hardsigmoid"), (0.0, 1.0)),
    **dict.fromkeys(names("relu softplus exp abs"), (0.0, math.inf)),
    **dict.fromkeys(names("log_softmax log_sigmoid"), (-math.inf, 0.0)),
    **dict.fromkeys(names("tanh softsign"), (-1.0, 1.0)),
}
_LOGARITHMS = names("log log1p log_sigmoid logsigmoid")


class Operands(NamedTuple):
    """Of an op that sets a prediction against data."""

    prediction: Tensor
    target: Tensor
    source: Op
    teacher: Op | None
    paired_by: Op | None = None  # if that is an earlier op


class TorchObjectives(ObjectiveCollector):
    def __init__(self, loop: Loop, curves: CurveCollector, hooks: OpHooks) -> None:
        super().__init__(loop, curves)
        self._waiting: deque[tuple[Op, Operands]] = deque(maxlen=2)  # for the next op to show what they are for
        self._crossed_sum: tuple[Op, Broadcast] | None = None  # of two predictions, which may be meant
        for ops, hook in [
            (LOSS_FUNCTIONS, self._built_in),
            (["sub"], self._difference),
            (["pow", "square", "abs", "mul"], self._error),
            (["gather", "take_along_dim", "getitem"], self._picked),
            (["mul"], self._weighted),
            (["add", "sub"], self._both_sides),
        ]:
            hooks.after(ops, self._in_graph(hook))
        hooks.after([*vocabulary.SUMS, *vocabulary.PRODUCTS, *REGRESSIONS], self._crossing)
        hooks.after(["multinomial", "normal", "bernoulli"], lambda _, __, op: self.note_drawn(op))
        hooks.after(
            ["linear", "conv1d", "conv2d", "conv3d", "lstm", "gru", "matmul", "mm"], self._in_graph(self._layer)
        )

    def _in_graph(self, hook: Any) -> Any:
        def checked(call: Call, result: Any, op: Op | None) -> None:
            if op is not None and op.joined and op.layered and not self.is_full:
                if all(map(scoring.is_readable, call.tensors)):
                    hook(call, op)

        return checked

    def after_backward(self, backward: Backward) -> None:
        self._waiting.clear()
        super().after_backward(backward)

    def release(self) -> None:
        self._waiting.clear()
        self._crossed_sum = None
        super().release()

    def _note(self, op: Op, name: str, pair: Operands, batch: scoring.Batch | None, normalised: bool = False) -> None:
        """`normalised` says that the loss expects the softmax or the sigmoid to have been taken."""
        if batch is None:
            return
        call = Scored(name, op.where or sites.here(), batch.targets, batch.score, pair.source, pair.teacher)
        call.shape, call.span, call.traits = tuple(pair.prediction.shape), scoring.span(pair.prediction), batch.traits
        call.paired_by = None if batch.targets.kind == "binary" and not name else pair.paired_by or op
        last, reordered = objective.head(pair.source)
        if batch.targets.kind in ("cross-entropy", "binary"):
            call.scores_from = _before_normalising(last) if normalised else last
            if name in CLASSES and len(call.shape) > 2 and call.shape[1] == call.shape[-1] and not reordered:
                first, reordered = objective.head(call.scores_from or last)
                call.traits += ["features-last"] * (
                    first.name == "linear" and first.shape == call.shape and not reordered
                )
        elif batch.targets.kind != "divergence":
            call.bounds = _BOUNDS.get(last.name)
        self.note_call(op, call)

    def _built_in(self, call: Call, op: Op) -> None:
        name, pair = call.spec.name, _operands(call)
        if pair is None or (pair.prediction is not call.tensors[0] and name not in REGRESSIONS):
            return
        prediction, target, options = Tensor.detach(pair.prediction), Tensor.detach(pair.target), call.kwargs
        if name in REGRESSIONS:
            width = options.get("beta", options.get("delta", 1.0))
            batch = scoring.regression(REGRESSIONS[name] if width else "absolute", prediction, target, width)
        elif name == "kl_div":
            batch = scoring.divergence(prediction, target, bool(options.get("log_target")))
        elif name in BINARY:
            batch = scoring.binary(target, op.total, options)
        else:
            batch = scoring.classes(prediction, target, op.total, options)
        self._note(op, name, pair, batch, normalised=name in ("nll_loss", "binary_cross_entropy"))

    # By hand

    def _keep(self, op: Op, pair: Operands) -> None:
        detached = pair._replace(prediction=Tensor.detach(pair.prediction), target=Tensor.detach(pair.target))
        self._waiting.append((op, detached._replace(paired_by=op)))

    def _kept(self, op: Op) -> Operands | None:
        return next((pair for known, pair in self._waiting if known is op), None)

    def _difference(self, call: Call, op: Op) -> None:
        pair = _operands(call)
        if pair and call.target is None and pair.target.is_floating_point() and pair.target.numel() == op.numel:
            if pair.teacher is None or objective.head(pair.teacher)[0].weight is None:
                self._keep(op, pair)

    def _error(self, call: Call, op: Op) -> None:
        name, sources = call.spec.name, call.sources
        if not self._waiting or sources[0] is None or (pair := self._kept(objective.head(sources[0])[0])) is None:
            return
        exponent = call.argument(1, "exponent") if name == "pow" else None
        twice = name == "mul" and len(sources) == 2 and sources[0] is sources[1]
        if name in ("abs", "square") or twice or (isinstance(exponent, int | float) and exponent == 2):
            kind: Kind = "absolute" if name == "abs" else "squared"
            self._note(op, "", pair, scoring.regression(kind, pair.prediction, pair.target))

    def _picked(self, call: Call, op: Op) -> None:
        """`log_probs.gather(1, labels)`, or `log_probs[rows, labels]`."""
        source, labels, given = call.sources[0], call.tensors[-1], call.tensors[0]
        if source is None or labels.dtype != torch.int64 or _logarithm_of(source) != "softmax":
            return
        if labels.numel() == op.numel == given.numel() // max(given.shape[-1:], default=1) > 0:
            pair = Operands(given, labels, source, call.sources[-1])
            self._note(op, "", pair, scoring.picked(given.shape[-1], labels, op.total), normalised=True)

    def _weighted(self, call: Call, op: Op) -> None:
        """`targets * log_probs`, which for two classes is only half of the loss."""
        pair = _operands(call)
        if pair is None or pair.target.shape != pair.prediction.shape:
            return
        if _logarithm_of(pair.source) == "softmax":
            self._note(op, "", pair, scoring.soft(Tensor.detach(pair.target), op.total), normalised=True)
        elif objective.head(pair.source)[0].name in _LOGARITHMS:
            self._keep(op, pair)

    def _both_sides(self, call: Call, op: Op) -> None:
        ends = [source and (objective.live(source)[0] if source.name == "neg" else source) for source in call.sources]
        pairs = [pair for end in ends if end and end.name == "mul" and (pair := self._kept(end))]
        if len(pairs) == 2 and (target := scoring.complements(pairs[0].target, pairs[1].target)) is not None:
            total = None if op.total is None else abs(op.total)
            batch = scoring.binary(target, total, {"reduction": "sum"})
            self._note(op, "", pairs[0], batch, normalised=True)

    # What goes into the model, and shapes that do not match

    def _layer(self, call: Call, op: Op) -> None:
        if call.sources[0] is None and self.wants_inputs and not measure.is_mapped(call.tensors[0]):
            self.note_input(op, scoring.described(call.tensors[0]), op.where or sites.here())

    def _crossing(self, call: Call, _: object, op: Op | None) -> None:
        if op is None or len(call.tensors) < 2 or not op.layered or not all(map(scoring.is_readable, call.tensors)):
            return
        first, second = call.tensors[:2]
        built_in = call.spec.name in REGRESSIONS
        if self._crossed_sum and (built_in or call.spec.name == "sub") and (pair := _operands(call)):
            total, found = self._crossed_sum
            if objective.head(pair.source)[0] is total and pair.target.numel() ** 2 == total.numel:
                self.note_crossed(total, found)  # a matrix of predictions, and one target for each sample
        if not first.numel() == second.numel() > 1:
            return
        if first.shape == second.shape:
            self.note_matched(op)
            return
        live = [bool(source and source.joined) for source in call.sources[:2]]
        if result := _crossed(tuple(first.shape), tuple(second.shape)):
            order = (1, 0) if live[1] and not live[0] else (0, 1)
            shapes = tuple(call.tensors[order[0]].shape), tuple(call.tensors[order[1]].shape)
            explicit = first.dim() == second.dim() or all(live)
            found = Broadcast(call.spec.name, op.site(), shapes, result, order)
            self.note_crossed(op, None if explicit and not built_in else found)
            if call.spec.name == "add" and first.dim() != second.dim():
                self._crossed_sum = op, found


def _crossed(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that two broadcast to, if they differ only by axes of length 1 and their first axes end up apart."""
    one, other = ([length for length in shape if length != 1] for shape in (first, second))
    leading = [len(shape) - shape.index(one[0]) for shape in (first, second)] if one == other else [0, 0]
    return tuple(torch.broadcast_shapes(first, second)) if leading[0] != leading[1] else ()


def _operands(call: Call) -> Operands | None:
    sources = call.sources[:2]
    live = [index for index, source in enumerate(sources) if source is not None and source.joined and source.layered]
    if len(sources) < 2 or len(live) != 1 or (source := sources[live[0]]) is None:
        return None
    teacher = sources[1 - live[0]]
    if teacher and teacher.joined:
        return None
    return Operands(call.tensors[live[0]], call.tensors[1 - live[0]], source, teacher)


def _argument_of(op: Op) -> Op | None:
    """Past the small number, the clamp or the `1 - p` inside a logarithm."""
    while len(parents := objective.live(op)) == 1:
        op = objective.head(parents[0])[0]
        if op.name not in ("add", "sub", "neg", "clamp", "clamp_min") or op.weighted:
            return op
    return None


def _logarithm_of(op: Op) -> str:
    op = objective.head(op)[0]
    inner = _argument_of(op) if op.name == "log" else None
    return "softmax" if op.name == "log_softmax" else inner.name if inner else ""


def _before_normalising(op: Op) -> Op | None:
    inner = _argument_of(op) if op.name in ("log", "log1p") else op
    normalises = inner is not None and inner.name in ("softmax", "log_softmax", "sigmoid", "log_sigmoid")
    return next(iter(objective.live(inner)), None) if inner and normalises else None
