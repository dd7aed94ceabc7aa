"""What every trial of `gradwhy check` does: keep its record, and end after the step in which it is told to."""

from gradwhy.evidence.trials import Change, Trial
from gradwhy.launch.options import STOP_FILE
from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.loop import Loop, LoopPart


class TrialCollector(LoopPart, Collector):
    def __init__(self, loop: Loop, change: Change) -> None:
        super().__init__(loop)
        self.change = change
        self.record = self._evidence.trial = Trial()

    def after_backward(self, backward: Backward) -> None:
        recorder, measure = self._loop.recorder, self._registry.measure
        self.record.on_device |= any(not measure.on_host(root) for root in backward.roots)
        if (recorder.options.folder_path / STOP_FILE).exists():
            self.end_soon()

    def end_soon(self) -> None:
        recorder = self._loop.recorder
        if self._evidence.steps + 1 < (recorder.options.steps or 0):
            recorder.options = recorder.options._replace(steps=self._evidence.steps + 1)

    def is_steady(self) -> bool:
        return False
