"""Run a tape with a changed input, and see which elements of each op's result change with it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwhy.evidence.trials import Culprit
from gradwhy.observe.hooks.patches import argument
from gradwhy.observe.torch.trials.tape import Tape, UnrepeatableError
from gradwhy.observe.torch.trials.taps import is_dense

Result = tuple[int, int]  # the index of an op, and which of its results
NOISE_MARGIN = 8  # times what a result differs by between two runs on the same input


class Changes:
    """What one changed input did."""

    def __init__(self, replay: "Replay") -> None:
        self._replay = replay
        self.masks: dict[Result, Tensor] = {}  # only of those in which something changed
        self.sizes: dict[int, Tensor] = {}  # of the changes to each prediction

    def changed_operands(self, index: int) -> list[Result]:
        return [source for source in self._replay.sources[index] if source in self.masks]

    def first(self, is_wrong: Callable[[Tensor], bool]) -> Culprit:
        """Going back from the last prediction, the op that first makes a result of which this holds."""
        result = self._replay.predictions[-1], 0
        while wrong := [source for source in self.changed_operands(result[0]) if is_wrong(self.masks[source])]:
            result = min(wrong)
        return self.culprit(result)

    def culprit(self, result: Result) -> Culprit:
        entry = self._replay.tape.entries[result[0]]
        shapes = [tuple(self.masks[source].shape) for source in self.changed_operands(result[0])]
        return Culprit(entry.name, entry.where.site(), shapes[0] if shapes else (), self._replay.shape_of(result))


class Replay:
    def __init__(self, tape: Tape, predictions: dict[int, Tensor]) -> None:
        self.tape, self.predictions = tape, sorted(predictions)
        self.sources: list[list[Result]] = []  # for each op, what made its operands; an input is (-1, its slot)
        makers: dict[int, Result] = {number: (-1, number) for number in tape.outside}
        for index, entry in enumerate(tape.entries):
            self.sources.append([makers[number] for number in entry.operands])
            makers |= {number: (index, place) for place, number in enumerate(entry.results)}
        self._statistics: dict[int, tuple[Tensor, Tensor]] = {}
        self.original: dict[Result, Tensor] = {}
        self._noise: dict[Result, float] = {}
        self._run({}, self._keep)
        self._run({}, self._note_noise)
        for index, seen in predictions.items():
            again = self.original.get((index, 0), seen)
            slack = 100 * torch.finfo(seen.dtype).eps ** 0.75 * float(seen.nan_to_num(0, 0, 0).abs().max())
            if again.shape != seen.shape or float(_difference(again, seen).max()) > slack:
                raise UnrepeatableError("it gives another result from the same ops")

    def shape_of(self, result: Result) -> tuple[int, ...]:
        """Empty unless it comes from the input."""
        tensor = self.tape.outside[result[1]] if result[0] < 0 else self.original.get(result)
        return () if tensor is None else tuple(tensor.shape)

    def _keep(self, result: Result, tensor: Tensor) -> None:
        self.original[result] = tensor.to("cpu", copy=True)

    def _note_noise(self, result: Result, tensor: Tensor) -> None:
        self._noise[result] = float(_difference(tensor, self.original[result]).max())

    def _run(self, values: dict[int, Tensor], visit: Callable[[Result, Tensor], Tensor | None]) -> None:
        for index, results in self.tape.play(values, self.predictions[-1] + 1, self._call):
            for place, (number, tensor) in enumerate(zip(self.tape.entries[index].results, results, strict=True)):
                if number in self.tape.from_input and is_dense(tensor) and tensor.numel():
                    results[place] = tensor if (new := visit((index, place), tensor)) is None else new

    def _call(self, index: int, args: Any, kwargs: Any) -> Any:
        """BatchNorm mixes the samples on purpose, so it keeps the statistics that it had at first."""
        entry = self.tape.entries[index]
        if entry.function is not torch.nn.functional.batch_norm or not argument(args, kwargs, 5, "training"):
            return entry.function(*args, **kwargs)
        values = args[0]
        if index not in self._statistics:
            axes = [axis for axis in range(values.dim()) if axis != 1]
            self._statistics[index] = torch.var_mean(values.float(), axes, correction=0)
        weight, bias = argument(args, kwargs, 3, "weight"), argument(args, kwargs, 4, "bias")
        variance, mean = (each.to(values if weight is None else weight) for each in self._statistics[index])
        return entry.function(values, mean, variance, weight, bias, eps=argument(args, kwargs, 7, "eps") or 1e-5)

    def change(self, values: dict[int, Tensor], held: Callable[[Tensor], bool] = lambda _: False) -> Changes:
        """A result for which `held` is true keeps its original values."""
        changes = Changes(self)
        changes.masks = {(-1, number): (new != self.tape.outside[number]).cpu() for number, new in values.items()}

        def compare(result: Result, tensor: Tensor) -> Tensor | None:
            if (old := self.original.get(result)) is None or old.shape != tensor.shape:
                raise UnrepeatableError("its shapes depend on the values of the input")
            if held(tensor) and result[0] not in self.predictions:
                return old.to(tensor.device, copy=True)
            sizes = _difference(tensor, old)
            if (mask := sizes > NOISE_MARGIN * self._noise[result]).any():
                changes.masks[result] = mask
                if result[0] in self.predictions:
                    changes.sizes[result[0]] = sizes * mask
            return None

        self._run(values, compare)
        return changes


def _difference(new: Tensor, old: Tensor) -> Tensor:
    new = new.cpu()
    if not (new.is_floating_point() or new.is_complex()):
        return (new != old).float()
    return torch.where(new.isnan() != old.isnan(), torch.inf, (new - old).abs().nan_to_num(0).float())
