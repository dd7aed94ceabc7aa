"""Whether the training data repeats: the loaders, the seeds, and the inputs of the steps that are traced."""

from typing import Any

from gradwhy.evidence.batches import Batches
from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.loop import Loop
from gradwhy.observe.torch import measure
from gradwhy.observe.torch.calls import Call, OpHooks
from gradwhy.observe.torch.collectors.loaders import TELLING, Digest, Loaders
from gradwhy.observe.torch.collectors.objectives import LOSS_FUNCTIONS
from gradwhy.observe.torch.collectors.seeds import Seeds
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.trace.dataflow import Op

# Through these, data meets what the weights have made.
ENTRANCES = (vocabulary.LAYERS - {"batch_norm"}) | LOSS_FUNCTIONS
ENTRANCES |= vocabulary.names("getitem gather index_select embedding_bag cat add sub mul")
MAX_INPUTS = 64


class BatchesCollector(Collector):
    def __init__(self, loop: Loop, op_hooks: OpHooks) -> None:
        self._batches = batches = loop.evidence.batches = Batches()
        self._loaders = Loaders(loop, batches.loaders)
        self._seeds = Seeds(loop, op_hooks, self._loaders, batches.seedings)
        self._inputs: list[tuple[Op, Digest]] = []  # since the last backward
        self._last: object = None
        self._varied = False
        op_hooks.after(ENTRANCES, self._entered)

    def install(self) -> None:
        self._loaders.install()
        self._seeds.install()

    def _entered(self, call: Call, _: Any, op: Op | None) -> None:
        if op is None or not op.graph or len(self._inputs) > MAX_INPUTS:
            return
        if not self._varied or self._loaders.suspects or self._seeds.is_following:
            for tensor, source in zip(call.tensors, call.sources, strict=True):
                if source is None and not measure.is_mapped(tensor) and (digest := measure.digest(tensor)):
                    self._inputs.append((op, digest))

    def after_backward(self, backward: Backward) -> None:
        inputs, self._inputs, mark = self._inputs, [], None
        if inputs and backward.loss is not None:
            used = {op.serial for op in backward.ops}
            digests = [digest for op, digest in inputs if op.serial in used]
            self._loaders.find_among(digests)
            if any(size >= TELLING for size, _ in digests) and len(inputs) <= MAX_INPUTS:
                mark = tuple(digests)
                self._varied |= self._last not in (None, mark)
                self._batches.same_inputs = 0 if self._varied else self._batches.same_inputs + 1
                self._last = mark
        self._seeds.after_backward(backward, mark)

    def optimizer_built(self) -> None:
        self._start_afresh()

    def before_loading(self) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Each trial of a sweep may well begin with the same seed."""
        self._seeds.forget()
        self._loaders.forget()

    def is_steady(self) -> bool:
        return not self._seeds.is_following
