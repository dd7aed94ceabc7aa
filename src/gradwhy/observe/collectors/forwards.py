"""Where a model is run for a loss that leaves out its twin, as a target network's loss would."""

from gradwhy.evidence import Site
from gradwhy.evidence.gradients import Forward
from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.walk import reachable

MAX_LINES = 32
TRACES = 8  # of each line that calls backward


class Forwards(LoopPart, Collector):
    def __init__(self, loop: Loop, model_class: type) -> None:
        super().__init__(loop)
        self._model_class = model_class
        self._forwards: list[Forward] = []
        self._evidence.forwards = self._forwards
        self._looks: dict[Site | None, int] = {}

    def after_backward(self, backward: Backward) -> None:
        line = self._evidence.last_backward
        if backward.loss is None or self._looks.get(line, 0) >= TRACES:
            return
        joined = set(self._loop.lineage.weights_in(backward.loss.joined))
        left_out = (w for tensor, w in self._registry.weights.items() if tensor.requires_grad and w not in joined)
        if not (shapes := {weight.record.shape for weight in left_out if weight.held and weight.record.shape[1:]}):
            return
        self._looks[line] = self._looks.get(line, 0) + 1
        models = {kind.__qualname__ for kind in reachable([self._model_class], type.__subclasses__)}
        known = {forward.site for forward in self._forwards if forward.backward == line}
        for op in reversed(backward.ops):
            own = (parent.weight for parent in op.parents if op.name in vocabulary.LAYERS and op.joined)
            weight = next((each for each in own if each in joined and each and each.record.shape in shapes), None)
            if weight is not None and op.where and op.where.stack and len(self._forwards) < MAX_LINES:
                if (site := _caller(op.where, backward.where, models)) not in known:
                    known.add(site)
                    self._forwards.append(Forward(site, line, weight.record.id))


def _caller(layer: CallStack, backward: CallStack, models: set[str]) -> Site:
    """The innermost line outside the model's own classes."""
    owners = [code.co_qualname.rpartition(".") for code, _ in layer.stack]
    training = {code for code, _ in backward.stack}
    places = zip(layer.stack, owners, strict=True)
    outside = (at for at, (kind, _, name) in places if kind not in models or at[0] in training or name.endswith("step"))
    return sites.resolve(next(outside, layer.stack[-1]))
