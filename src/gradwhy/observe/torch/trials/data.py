"""Trials that train on other data: standardised, with shuffled labels, or the first batch over and over."""

from collections import Counter

import torch
from torch import Tensor

from gradwhy.observe.collector import Backward
from gradwhy.observe.collectors.trial import TrialCollector
from gradwhy.observe.loop import Loop
from gradwhy.observe.torch.trials.moments import Moments
from gradwhy.observe.torch.trials.taps import Taps

TARGETS = "targets"
MAX_SAMPLES = 200_000  # whose shuffled labels are remembered
MAX_REMEMBERED = 50_000_000  # elements of those


class Standardised(Taps):
    def __init__(self, loop: Loop, trial: TrialCollector) -> None:
        super().__init__(loop, trial)
        self._moments: dict[str, Moments] = {}

    def given(self, key: str, tensor: Tensor) -> Tensor:
        return self._standardised(key, tensor) if key in self._change.inputs else tensor

    def scored(self, name: str, prediction: Tensor, target: Tensor) -> Tensor:
        return self._standardised(TARGETS, target) if self._change.targets and target.dim() else target

    def _standardised(self, key: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        moments = self._moments.get(key) or self._moments.setdefault(key, Moments(tensor))
        moments.add(tensor)
        self._trial.record.changes += moments.fits(tensor)
        return moments.standardise(tensor) if moments.fits(tensor) else tensor


class Shuffled(Taps):
    """A sample keeps the wrong label that it first got, so that the model can memorise these as well as its own."""

    def __init__(self, loop: Loop, trial: TrialCollector) -> None:
        super().__init__(loop, trial)
        self._generator = torch.Generator().manual_seed(0)
        self._input: Tensor | None = None
        self._labels: dict[tuple[int, int], Tensor] = {}

    def given(self, key: str, tensor: Tensor) -> Tensor:
        if self._input is None and torch.is_grad_enabled():
            self._input = tensor
        return tensor

    def scored(self, name: str, prediction: Tensor, target: Tensor) -> Tensor:
        samples, self._input = self._input, None
        if not prediction.requires_grad or target.dim() == 0 or len(target) < 2:
            return target
        self._trial.record.changes += 1
        if samples is None or len(samples) < 2 or len(target) % len(samples):
            return target[torch.randperm(len(target), generator=self._generator).to(target.device)]
        rows = target.reshape(len(samples), -1).cpu()
        rows = rows[torch.randperm(len(rows), generator=self._generator)]
        for row, sample in zip(rows, samples.reshape(len(samples), -1).cpu().float().numpy(), strict=True):
            key = hash(sample.tobytes()), len(row)
            if key in self._labels:
                row.copy_(self._labels[key])
            elif len(self._labels) < min(MAX_SAMPLES, MAX_REMEMBERED // len(row)):
                self._labels[key] = row.clone()
        return rows.reshape(target.shape).to(target.device)

    def after_backward(self, backward: Backward) -> None:
        self._input = None


class OneBatch(Taps):
    def __init__(self, loop: Loop, trial: TrialCollector) -> None:
        super().__init__(loop, trial)
        self._first: dict[tuple[str, int], Tensor] = {}
        self._calls: Counter[str] = Counter()  # since the last backward
        self._size = 0
        self._replaces: bool | None = None  # a batch of another size is left alone, as the script may count on it

    def given(self, key: str, tensor: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return tensor
        if self._replaces is None:
            self._size = self._size or len(tensor)
            self._replaces = len(tensor) == self._size
        return self._kept(key, tensor)

    def scored(self, name: str, prediction: Tensor, target: Tensor) -> Tensor:
        self._trial.record.changes += bool(self._replaces and prediction.requires_grad)
        return self._kept(TARGETS, target) if prediction.requires_grad else target

    def _kept(self, key: str, tensor: Tensor) -> Tensor:
        self._calls[key] += 1
        return self._first.setdefault((key, self._calls[key]), tensor.clone()).clone() if self._replaces else tensor

    def after_backward(self, backward: Backward) -> None:
        self._calls.clear()
        self._replaces = None
