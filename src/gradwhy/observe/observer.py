"""What every framework's observer is made of. A framework adds its hooks, its tracer and collectors of its own."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from gradwhy.observe.collectors.history import HistoryCollector
from gradwhy.observe.collectors.setup import SetupCollector
from gradwhy.observe.loop import Loop
from gradwhy.observe.measure import Measures, Tensor
from gradwhy.observe.readings import DeviceBatch
from gradwhy.observe.recording.recorder import Recorder
from gradwhy.observe.stepping import Stepping


class BaseObserver(Loop):
    RATES_COME_LATE = False  # the step itself asks the scheduler

    def __init__(
        self, recorder: Recorder, framework: str, measure: Measures, device_batch: DeviceBatch | None = None
    ) -> None:
        super().__init__(recorder, framework, measure, device_batch)
        self.stepping = Stepping(self, self.RATES_COME_LATE)
        self.history = HistoryCollector(self) if recorder.options.history else None
        self.collectors += [SetupCollector(self), *([self.history] if self.history else [])]

    def keep_only(self, models: list[Any]) -> None:
        if models and self.history is not None:
            tensors = (tensor for model in models for tensor in self._weights_below(model))
            self.history.only = {weight for tensor in tensors if (weight := self.registry.weights.get(tensor))}

    @abstractmethod
    def _weights_below(self, model: Any) -> Iterable[Tensor]: ...
