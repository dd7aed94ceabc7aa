"""What each traced loss is made of. A framework's subclass recognises the loss functions as they run."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from gradwhy.evidence import Site, Streak
from gradwhy.evidence.losses import Broadcast, Criterion, Curve, Head, Kind, Objective, Score, Trait
from gradwhy.evidence.setup import Input
from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.collectors.curves import CurveCollector
from gradwhy.observe.collectors.targets import Pool, Targets
from gradwhy.observe.glances import LONGEST_ROUND
from gradwhy.observe.loop import Loop
from gradwhy.observe.registry import Weight
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.trace import objective, vocabulary
from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.trace.objective import Part
from gradwhy.observe.trace.vocabulary import names

MAX_CRITERIA = 8
MAX_INPUTS = 8
MAX_SCORES = 32
MAX_MATCHED = 4096
MAX_CALLS = 256  # between two backward passes
# While a model is this close to the constant, more batches are traced, to tell which is better.
CLOSE = 0.9
WELL_KNOWN = 0.02  # the share of a constant's score that may come from too few targets
SETTLING = 48  # steps
LASTING = 8  # batches in a row, after which a broadcast that began late is no coincidence
MANY_TARGETS = 256  # in one batch, so that its score says much

Key = tuple[int, Hashable, Kind]  # the curve, the line and the kind

# A loss that meets all pairs on purpose goes on to choose among them.
_PAIRWISE = names(
    """min max amin amax logsumexp softmax log_softmax cross_entropy diag diagonal trace topk sort triu tril getitem
    masked_fill masked_select where gather fill_diagonal"""
)
# Ops that turn scores into logarithms of probabilities, by the op that must not have done half of that before.
_READS_SCORES = {"log_softmax": "softmax", "logsumexp": "softmax", "log_sigmoid": "sigmoid", "logsigmoid": "sigmoid"}


@dataclass
class Scored:
    """One call of a loss function."""

    name: str  # "" if it is written by hand
    where: CallStack
    targets: Targets
    score: float  # the mean over the targets
    prediction: Op | None = None
    teacher: Op | None = None  # what made the targets
    scores_from: Op | None = None
    paired_by: Op | None = None
    shape: tuple[int, ...] = ()
    span: tuple[float, float] = (0.0, 0.0)  # of the prediction
    traits: list[Trait] = field(default_factory=list)
    bounds: tuple[float, float] | None = None


class ObjectiveCollector(Collector):
    def __init__(self, loop: Loop, curves: CurveCollector) -> None:
        self._loop = loop
        self._evidence = loop.evidence
        self._objectives: dict[int, Objective] = {}
        loop.evidence.objectives = self._objectives
        self._curves = curves
        self._criteria: dict[Key, tuple[Criterion, Pool]] = {}
        self._asked = 0  # when a trace was last asked for
        self._matched: set[Hashable] = set()  # lines at which two operands have had one shape
        self._drawn_from: set[Weight] = set()
        # By the serial of the op.
        self._scored: dict[int, Scored] = {}
        self._crossed: dict[int, Broadcast | None] = {}  # None for predictions that meet each other
        self._inputs: dict[int, tuple[Input, CallStack]] = {}
        self._known_inputs: list[Input] = []
        loop.evidence.inputs = self._known_inputs

    @property
    def is_full(self) -> bool:
        return len(self._scored) >= MAX_CALLS

    @property
    def wants_inputs(self) -> bool:
        return self._evidence.backwards < 4 and len(self._inputs) < MAX_CALLS // 2

    def note_call(self, op: Op, call: Scored) -> None:
        self._scored[op.serial] = call

    def note_crossed(self, op: Op, broadcast: Broadcast | None) -> None:
        self._crossed[op.serial] = broadcast

    def note_matched(self, op: Op) -> None:
        if op.where and len(self._matched) < MAX_MATCHED:
            self._matched.add(op.where.path)

    def note_drawn(self, op: Op | None) -> None:
        if op is not None and op.layered and not self._evidence.backwards:
            self._drawn_from.update(self._loop.lineage.weights_in(op.reads))

    def note_input(self, op: Op, given: Input, where: CallStack) -> None:
        if math.isfinite(given.mean + given.spread):
            self._inputs[op.serial] = given, where

    def after_backward(self, backward: Backward) -> None:
        curve, loss = self._curves.current, backward.loss
        if curve is not None and loss is not None and loss.joined:
            record = self._objectives.get(curve.id) or self._new_objective(curve.id)
            self._read(record, curve.id, loss, backward.where)
        if not self._loop.tracing or len(self._scored) + len(self._crossed) + len(self._inputs) >= MAX_CALLS:
            self.release()

    def needs_traces(self) -> bool:
        curves = (each for each in self._evidence.curves or () if self._evidence.time - each.ended <= LONGEST_ROUND)
        return any(
            not _beats_constant(criterion, curve)
            for curve in curves
            if curve.id in self._objectives and not self._is_adversarial(curve)
            for criterion in self._objectives[curve.id].criteria
            if not (criterion.teachers or criterion.kind == "divergence")
        )

    def release(self) -> None:
        self._scored, self._crossed, self._inputs = {}, {}, {}

    def _new_objective(self, curve: int) -> Objective:
        kept = {known.id for known in self._evidence.curves or ()}
        for gone in self._objectives.keys() - kept:
            del self._objectives[gone]
        self._criteria = {key: entry for key, entry in self._criteria.items() if key[0] in kept}
        return self._objectives.setdefault(curve, Objective())

    def _read(self, record: Objective, curve: int, loss: Op, where: CallStack) -> None:
        record.traces += 1
        record.factors = objective.factors(loss, self._curves.value)
        record.acts |= not self._drawn_from.isdisjoint(self._loop.lineage.weights_in(loss.joined))
        parts, tail = objective.parts(loss, self._scored), objective.tail(loss)
        # A gradient scaler's factor is in the traced loss, and not in the curve.
        unscale = self._curves.value / loss.total if self._curves.value is not None and loss.total else math.nan
        # A loss function may also be an ingredient, as cross-entropy is of a focal loss.
        known = (op for op in tail if op.joined and op.serial in self._scored)
        inner = (op for op in known if self._scored[op.serial].name not in ("", "nll_loss"))  # that one may only pick
        parts = dict.fromkeys(inner, Part(math.nan, plain=False)) | parts
        calls: dict[Key, list[tuple[Scored, Part, float]]] = {}
        for op, part in parts.items():
            if (call := self._scored.pop(op.serial, None)) is not None:
                # A helper has a record for each of its callers.
                key: Key = (curve, call.where.path[:2], call.targets.kind)
                calls.setdefault(key, []).append((call, part, part.coefficient * (op.total or 0.0)))
            elif op.layered or op.blind:
                record.other_terms = True
            else:
                record.penalties = True
        for key, found in calls.items():
            if (entry := self._criterion(record, key, found[0][0])) is not None:
                self._note_calls(*entry, found, unscale)
        self._note_broadcasts(record, loss, parts, tail)
        record.renormalised = record.renormalised or _renormalised(tail)
        for given, stack in self._inputs.values():
            given.site, size = _model_call(stack, where).site(), math.hypot(given.mean, given.spread)
            if size > record.input_size:
                record.input_size, record.input_site = size, given.site
            self._add_input(given)
        self._inputs = {}

    def _add_input(self, new: Input) -> None:
        known = (each for each in self._known_inputs if (each.site, each.dtype) == (new.site, new.dtype))
        if old := next((each for each in known if each.shape[-1:] == new.shape[-1:] or "int" in new.dtype), None):
            old.batches += 1
            old.mean += (new.mean - old.mean) / old.batches
            old.spread += (new.spread - old.spread) / old.batches
        elif len(self._known_inputs) < MAX_INPUTS:
            self._known_inputs.append(new)

    def _criterion(self, record: Objective, key: Key, call: Scored) -> tuple[Criterion, Pool] | None:
        if key not in self._criteria:
            if len(record.criteria) == MAX_CRITERIA:
                record.other_terms = True
                return None
            record.criteria.append(Criterion(call.targets.kind, call.name, call.where.site()))
            self._criteria[key] = record.criteria[-1], Pool()
        return self._criteria[key]

    def _note_calls(
        self, criterion: Criterion, pool: Pool, found: list[tuple[Scored, Part, float]], unscale: float
    ) -> None:
        """One line may be called several times for one loss, as for each token. Its calls count as one batch."""
        call, part, _ = found[0]
        criterion.batches += 1
        self._note_prediction(criterion, call)
        criterion.plain &= all(part.plain for _, part, _ in found)
        criterion.negated_at = part.negated_by.site() if part.negated_by else None
        criterion.masked_at = part.masked_by.site() if part.masked_by else criterion.masked_at
        criterion.samples += sum(call.targets.samples for call, _, _ in found)
        counted = [call for call, part, _ in found if call.targets.count and not part.masked_by]
        criterion.empty += not counted
        count = sum(call.targets.count for call in counted)
        criterion.targets += round(count)
        criterion.lowest_target = min([criterion.lowest_target, *(call.targets.low for call in counted)])
        criterion.highest_target = max([criterion.highest_target, *(call.targets.high for call in counted)])
        score = sum(call.score * call.targets.count for call in counted) / count if count else math.nan
        if math.isfinite(factor := sum(share for _, _, share in found) * unscale / (score or math.nan)):
            old, known = criterion.factor, len(criterion.scores) + 1
            # A mean over both signs would be neither's.
            criterion.factor = factor if old is None or old * factor < 0 else old + (factor - old) / known
        if math.isfinite(score) and criterion.kind != "divergence":
            constant = sum(pool.add(call.targets) * call.targets.count for call in counted) / count
            criterion.constant, criterion.optimism = pool.constant, pool.optimism
            criterion.scores = [
                *criterion.scores[1 - MAX_SCORES :],
                Score(self._evidence.steps, round(count), score, constant),
            ]
            if score > CLOSE * constant and not criterion.teachers:
                self._ask_for_more(2 if count >= MANY_TARGETS else 4)

    def _ask_for_more(self, batches: int) -> None:
        steps, own = self._evidence.steps, self._curves.current
        if steps >= max(SETTLING, 1.25 * self._asked) and not (own is not None and self._is_adversarial(own)):
            self._asked = steps
            self._loop.schedule.request_batches(self._evidence.time, steps, batches)

    def _is_adversarial(self, own: Curve) -> bool:
        """Such a loss stays near the constant, and says nothing."""
        return any(own.plays_against(other) or other.plays_against(own) for other in self._evidence.curves or ())

    def _note_prediction(self, criterion: Criterion, call: Scored) -> None:
        criterion.head, criterion.scores_from = _head(call.prediction), _head(call.scores_from)
        criterion.paired_at = call.paired_by.site() if call.paired_by else None
        criterion.shape, (criterion.lowest, criterion.highest), criterion.bounds = call.shape, call.span, call.bounds
        for trait in call.traits:
            criterion.traits[trait] = criterion.traits.get(trait, 0) + 1
        if call.teacher and call.teacher.layered and not any(op.guessed for op in objective.tail(call.teacher)):
            teachers = [weight.record.id for weight in self._loop.lineage.weights_in(call.teacher.reads)]
            criterion.teachers = teachers[:4] + teachers[4:][-4:]
        if call.bounds is not None:
            beyond = call.targets.values - call.targets.values.clip(*call.bounds)
            criterion.outside += (float((beyond != 0).mean()) - criterion.outside) / criterion.batches
            criterion.floor += (call.targets.error(beyond) - criterion.floor) / criterion.batches

    def _note_broadcasts(self, record: Objective, loss: Op, parts: dict[Op, Part], tail: list[Op]) -> None:
        on_purpose = {op.shape for op in tail if op.serial in self._crossed and self._crossed[op.serial] is None}
        up_to_choices = objective.tail(loss, _PAIRWISE)
        choices = (op for op in up_to_choices if op.name in _PAIRWISE and op.numel > 1)
        on_purpose |= {op.shape for op in choices if not objective.is_either(op)}
        present = set()
        for op in sorted(up_to_choices, key=lambda op: op.serial) if self._crossed else ():
            found = self._crossed.get(op.serial)
            # The mean of a sum of all pairs is the mean of the sums.
            harmless = (
                op.name in vocabulary.SUMS and all(parent in parts for parent in objective.live(op)) and op.joined
            )
            if found is not None and not (harmless or op.shape in on_purpose):
                known = next((other for other in record.broadcasts if other.site == found.site), None)
                if known is None and len(record.broadcasts) < MAX_CRITERIA:
                    record.broadcasts.append(known := found)
                    if op.where and op.where.path in self._matched:
                        known.relapse = Streak(samples=record.traces - 1)
                (known or found).seen += 1
                present.add(found.site)
        self._note_relapses(record, present)

    def _note_relapses(self, record: Objective, present: set[Site | None]) -> None:
        time, step = self._evidence.time, self._evidence.steps
        for known in record.broadcasts:
            if (relapse := known.relapse) is not None:
                relapse.note(known.site in present, time, step)
                if relapse.undecided and relapse.count == 1:  # it may be one odd batch
                    self._loop.schedule.request_batches(time, step, LASTING)


def _beats_constant(criterion: Criterion, curve: Curve) -> bool:
    """By a margin, when it was last traced and now, and with enough targets seen to know the constant."""
    if not (criterion.scores and criterion.constant and criterion.factor and curve.series.points):
        return False
    last, limit = criterion.scores[-1], CLOSE * criterion.constant
    is_known = criterion.optimism < WELL_KNOWN * criterion.constant
    return is_known and last.model < CLOSE * last.constant and curve.series.points[-1].mean < criterion.factor * limit


def _head(op: Op | None) -> Head | None:
    if op is None:
        return None
    op = objective.head(op)[0]
    weights = (objective.head(parent)[0].weight for parent in op.parents if op.name in vocabulary.LAYERS)
    return Head(op.name, op.site(), next((weight.record.id for weight in weights if weight), None))


def _renormalised(tail: list[Op]) -> tuple[Head, Head] | None:
    for op in tail:
        for parent in objective.live(op) if op.name in _READS_SCORES else ():
            if (first := objective.head(parent)[0]).name == _READS_SCORES[op.name]:
                return Head(first.name, first.site()), Head(op.name, op.site())
    return None


def _model_call(layer: CallStack, backward: CallStack) -> CallStack:
    """The outermost line that is not also on the way to backward, or the innermost in that function."""
    functions = {code for code, _ in backward.stack}
    depth = next((depth for depth, (code, _) in enumerate(layer.stack) if code in functions), None)
    return layer if not depth else CallStack(layer.stack[depth:])
