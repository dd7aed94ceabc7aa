"""Frozen last layers that were never trained, on top of layers that were."""

from gradwhy.evidence.loads import Loads
from gradwhy.observe.loop import Loop
from gradwhy.observe.registry import Weight
from gradwhy.observe.torch import measure
from gradwhy.observe.torch.collectors import origins
from gradwhy.observe.torch.collectors.origins import Origins
from gradwhy.observe.trace import affine
from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.tracker import Pair

MAX_LOSSES = 32
MAX_LAYERS = 3  # more are a random network, such as a perceptual loss
LAYERS_READ = 16


class NewHeads:
    def __init__(self, loop: Loop, loads: Loads, known: Origins) -> None:
        self._loop = loop
        self._loads = loads
        self._origins = known
        self._examined: set[tuple[int, int]] = set()

    def ask_for_trace(self) -> None:
        """A later stage of training, with a frozen layer that was built since the first, may not be traced."""
        if self._loop.evidence.time and len(self._examined) < MAX_LOSSES:
            pairs = self._loop.registry.weights.items()
            frozen = (weight for tensor, weight in pairs if not tensor.requires_grad and weight.active_time)
            self._loop.tracker.wants_trace |= any(origins.is_untouched(self._origins, weight) for weight in frozen)

    def examine(self, loss: Op, ops: list[Op]) -> None:
        if loss.blind or not (loss.joined and loss.reads & ~loss.joined) or len(self._examined) >= MAX_LOSSES:
            return
        key = next(self._loop.lineage.weights_in(loss.joined)).record.id, loss.joined.bit_count()
        if key in self._examined:
            return
        self._examined.add(key)
        everything, bit = self._pairs(loss.reads), self._loop.lineage.bit
        pretrained = any(origins.is_pretrained(tensor) for tensor, _ in everything)
        layers: list[list[Pair]] = []
        for op in ops:
            if op.graph and (op.name in affine.DENSE or op.name in affine.MATMULS):
                masks = (bit(each.weight) if each.weight else each.reads for each in op.parents if not each.layered)
                own = [pair for mask in masks for pair in self._pairs(mask)]
                if own and not self._is_new(own, everything, pretrained):
                    break
                layers += [own] if own else []
        head = dict.fromkeys(weight for layer in reversed(layers) for _, weight in layer)
        if 0 < len(layers) <= MAX_LAYERS:
            model = next(iter(head)).record.model
            body = [pair for pair in everything if pair[1].record.model == model and pair[1] not in head]
            numbers = [weight.record.id for weight in head]
            if model is not None and numbers not in self._loads.new_heads and self._was_trained(body):
                self._loads.new_heads.append(numbers)

    def _pairs(self, mask: int) -> list[Pair]:
        weights, at = self._loop.lineage.weights_in(mask), self._loop.registry.weights.at
        return [(tensor, weight) for weight in weights if (tensor := at(weight.key)) is not None]

    def _kind(self, weight: Weight) -> str:
        return origin.kind if (origin := self._origins.get(weight)) else ""

    def _is_new(self, own: list[Pair], everything: list[Pair], pretrained: bool) -> bool:
        if any(t.requires_grad or w.record.reached or origins.is_pretrained(t) for t, w in own):
            return False
        kinds, layers = {self._kind(weight) for _, weight in own}, origins.by_layer(own)
        if len(layers) != 1 or kinds & {"loaded", "copied"}:
            return False
        layer, matrix = layers[0], layers[0]["weight"]
        origin = next(self._origins.get(weight) for tensor, weight in own if tensor is matrix)
        if origin is not None:
            return origins.is_as_drawn(origin, matrix) and origins.looks_new(layer, drawn=True)
        # A language model's head has the shape of its embedding, and may only have been resized.
        is_alone = sum(tensor.shape == matrix.shape for tensor, _ in everything) == 1
        left_out = pretrained and is_alone and "bias" not in layer
        return origins.looks_new(layer, drawn=left_out) and origins.has_unrelated_rows(matrix)

    def _was_trained(self, body: list[Pair]) -> bool:
        def is_known(pair: Pair) -> bool:
            tensor, weight = pair
            earlier = weight.record.moved > 0 and not tensor.requires_grad
            return earlier or self._kind(weight) == "loaded" or origins.is_pretrained(tensor)

        if 2 * sum(measure.count(pair[0]) for pair in body if is_known(pair)) > sum(measure.count(t) for t, _ in body):
            return True
        unseen = [pair for pair in body if origins.was_there_before(pair[1]) and not pair[1].record.moved]
        return any(map(origins.looks_trained, origins.by_layer(unseen)[:LAYERS_READ]))
