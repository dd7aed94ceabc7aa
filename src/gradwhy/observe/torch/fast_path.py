"""The cheapest way through a loop that repeats a cycle of backward passes and steps.

Between samples, each of them is only checked to be like its turn in the cycle, and counted. At the first difference,
and at any event that needs the tracker, the fast path ends, and the tracker is told what it has missed.
"""

import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import inf, isfinite
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from gradwhy.observe.collector import Backward, Collector, Step
from gradwhy.observe.observer import BaseObserver
from gradwhy.observe.optimizers import rate_range
from gradwhy.observe.registry import Weight
from gradwhy.observe.torch import measure, private
from gradwhy.observe.torch.booking import book
from gradwhy.observe.torch.collectors.curves import TorchCurves
from gradwhy.observe.torch.collectors.nonfinite import TorchNonFinite
from gradwhy.observe.torch.cycle import Gradients, Move, Moves, Opening, Pass, Update
from gradwhy.observe.torch.guard import is_capturing
from gradwhy.observe.torch.private import has_dispatch_mode, has_function_mode, own_version
from gradwhy.observe.torch.skims import Skims
from gradwhy.observe.tracker import Pair

OFF, WAITING, IN_BACKWARD, FILLED, IN_STEP = range(5)
_BETWEEN_MOVES = (WAITING, FILLED)
SHORTEST = 3  # backward passes, for the fast path to be worth beginning
LONGEST_REST = 256

Reference = Callable[[], Any]


class _Turn:
    """A move, with weak references to the tensors that show whether it comes again."""

    # The step's own work has pushed all this out of the processor's cache, so each further object is felt.
    __slots__ = (
        *("are_reached", "code", "empty", "filled", "following", "is_first", "kind", "move", "offset", "optimizer"),
        *("rates", "sentinel", "to_fill", "to_miss", "weights"),
    )

    def __init__(self, move: Move | None, tensors: dict[Weight, Reference], sentinel: Weight | None) -> None:
        self.move: Any = move
        self.kind = type(move)
        self.is_first = isinstance(move, Update) and move.is_first
        self.following = self
        self.code, self.offset = move.caller if isinstance(move, Pass) else (None, 0)
        self.optimizer: Any = getattr(move, "optimizer", None)
        gradients = move.before if isinstance(move, Pass) else move.gradients if isinstance(move, Update) else ()
        reached = set(move.reached) if isinstance(move, Pass) else set()
        self.empty = tuple(tensors[weight] for weight, has_one in gradients if not has_one)
        self.weights = [weight for weight, has_one in gradients if has_one]
        self.filled = tuple(tensors[weight] for weight in self.weights)
        self.are_reached = [weight in reached for weight, has_one in gradients if has_one]
        self.to_fill = tuple(tensors[weight] for weight, has_one in gradients if not has_one and weight in reached)
        self.to_miss = tuple(tensors[weight] for weight, has_one in gradients if not (has_one or weight in reached))
        self.sentinel = tensors[sentinel] if sentinel is not None and sentinel in reached else None
        groups = move.state.record.groups if isinstance(move, Update) else []
        self.rates = tuple((index, group, *rate_range(group)) for index, group in enumerate(groups))


_NO_TURN = _Turn(None, {}, None)


class FastPath(Collector):
    def __init__(self, observer: BaseObserver, non_finite: TorchNonFinite, curves: TorchCurves, skims: Skims) -> None:
        self._skims = skims
        self._curves = curves
        self._non_finite = non_finite
        self._observer = observer
        self._evidence = observer.evidence
        self.phase = OFF
        self.opened: tuple[Any, FrameType] | None = None  # an optimizer that is running its closure, and its frame
        self.handed_over: Backward | None = None  # one that was running when the fast path ended
        self.in_scaler = False  # a gradient scaler has been asked for the next step, and has not begun it yet
        self.taken: list[Any] = []  # for each move so far, its loss or its rate; a loss on a device is a tensor
        self._moves = Moves()
        self._turns: list[_Turn] = []
        self._turn = _NO_TURN  # the next
        self.caller: tuple[CodeType | None, int] = (None, 0)  # of a backward that is not on the fast path
        self._gradients: Gradients = ()
        self._before: Sequence[tuple[Tensor, int]] = ()  # the gradients that a backward began with, and their versions
        self._loss: Any = None
        self._on_host = True
        self._glance_begins = self._alert = inf  # from that time on, a move may have more to do than be counted
        self._began = self._until = self._rest = self._resume = 0

    # Learning the cycle, behind the guard

    @property
    def _is_resting(self) -> bool:
        return self._evidence.time < self._resume

    def before_backward(self, backward: Backward) -> None:
        self._gradients = () if self._is_resting else self._observer.tracker.gradients_before()

    def after_backward(self, backward: Backward) -> None:
        caller, self.caller = self.caller, (None, 0)
        if self._gradients and backward.reached and caller[0] and not (backward.returns or backward.inputs):
            reached, where = tuple(weight for _, weight in backward.reached), backward.where
            self._moves.add(Pass(caller, where.path, self._gradients, reached, self._curves.current_line, where))
        else:
            self._moves.clear()

    def step_begins(self, optimizer: Any, step: Step) -> None:
        if step.closure and not self._is_resting:
            self._moves.add(Opening(weakref.ref(optimizer)))

    def consider(self, optimizer: Any, step: Step) -> None:
        """After a step of a stock optimizer, outside any backward."""
        if self._is_resting or not isinstance(optimizer, torch.optim.Optimizer):
            return
        gradients = tuple(
            (weight, tensor.grad is not None)
            for tensor, weight in step.pairs
            if tensor.requires_grad and tensor.is_leaf
        )
        held, lines = tuple(weight for _, weight in step.pairs), self._curves.lines_of(step)
        self._moves.add(Update(weakref.ref(optimizer), step.state, held, gradients, step.is_first, step.closure, lines))
        if (passes := self._quiet_passes()) >= SHORTEST:
            if (cycle := self._moves.cycle()) and self._is_calm(cycle):
                self._begin(cycle, passes)
            elif cycle or self._moves.is_full:
                self._back_off()

    def _quiet_passes(self) -> int:
        observer, evidence = self._observer, self._evidence
        if observer.tracker.sampling or observer.tracing:
            return 0
        limit = observer.recorder.options.steps or sys.maxsize
        updates = min(limit - evidence.steps - 2, *(each.quiet_updates() for each in observer.collectors))
        return min(observer.schedule.quiet_passes(evidence.time, evidence.steps), updates)

    def _is_calm(self, cycle: Sequence[Move]) -> bool:
        observer, updates = self._observer, [move for move in cycle if isinstance(move, Update)]
        records = [move.state.record for move in updates]
        return (
            observer.recorder.writing
            and observer.tracker.is_steady({weight for move in cycle for weight in _weights(move)})
            and any(isinstance(move, Pass) for move in cycle)
            and all(any(has_one for _, has_one in move.gradients) for move in updates)
            and not any(
                each.unfed.count or each.skipped.count or any(g.rate == 0 for g in each.groups) for each in records
            )
            and all(collector.is_steady() for collector in observer.collectors)
        )

    def _begin(self, cycle: Sequence[Move], passes: int) -> None:
        known = self._observer.registry.weights
        tensors = {weight: known.at(weight.key) for move in cycle for weight in _weights(move)}
        reached = (tensors[weight] for move in cycle if isinstance(move, Pass) for weight in move.reached)
        if any(tensor is None for tensor in tensors.values()) or any(
            type(each) is not nn.Parameter for each in reached
        ):
            self._back_off()
            return
        self._on_host = all(map(measure.on_host, tensors.values()))
        references = {weight: known.reference(tensor) for weight, tensor in tensors.items()}
        paths: set[Hashable] = {move.path for move in cycle if isinstance(move, Pass) and self._on_host}
        sentinels = self._non_finite.sentinels_to_read(paths, [m.optimizer() for m in cycle if isinstance(m, Update)])
        self._turns = [_Turn(move, references, sentinels.get(getattr(move, "path", None))) for move in cycle]
        for turn, following in itertools.pairwise([*self._turns, self._turns[0]]):
            turn.following = following
        self._turn, self._began, self.phase = self._turns[0], self._evidence.time, WAITING
        self._plan(passes)
        self._observer.guard.first = self.end

    def _plan(self, passes: int) -> None:
        for turn in self._turns:
            if turn.kind is Update and not turn.move.closes:
                passes = min(passes, turn.move.state.quiet_steps)
        self._until, self._glance_begins = self._evidence.time + passes, self._observer.glances.begin
        self._alert = min(self._until, self._glance_begins - 1, self._skims.begin)

    def _back_off(self) -> None:
        self._rest = min(2 * self._rest + 1, LONGEST_REST)
        self._resume = self._evidence.time + self._rest
        self._moves.clear()

    # These run outside the guard, which would cost more than they do. So they change nothing until all is checked.

    def reads_unscaled(self, loss: Any, scaled: Any) -> bool:
        """Now, because to keep the tensor would keep its graph."""
        originals = self._curves.originals
        if not (self.phase and self._on_host) or originals or type(loss) is not Tensor:
            return False
        try:
            if has_function_mode() or has_dispatch_mode():
                return False
            originals.append((weakref.ref(scaled), float(loss.item())))
        except Exception:
            return False
        return True

    def begins_backward(self, loss: Tensor, caller: FrameType) -> bool:
        try:
            turn = self._turn
            if caller.f_code is not turn.code or caller.f_lasti != turn.offset or self.phase not in _BETWEEN_MOVES:
                return False
            if self._evidence.time >= self._alert and not self._observer.guard.run(self._goes_on):
                return False
            if type(loss) is not Tensor or has_function_mode() or has_dispatch_mode():
                return False
            for tensor in turn.empty:
                if tensor().grad is not None:
                    return False
            kept: Any = loss
            if originals := self._curves.originals:
                ((_, kept),) = originals  # it raises if the loss may have been made of several
            if self._on_host:
                if not isfinite(value := loss.item()):
                    return False
                if not isfinite(kept := value if kept is loss else kept if type(kept) is float else kept.item()):
                    return False
            elif is_capturing() or loss.dim():
                return False
            else:
                kept = kept.detach()
            if turn.filled:
                self._before = [(gradient := tensor().grad, own_version(gradient)) for tensor in turn.filled]
        except Exception:
            return False
        self._loss, self.phase = kept, IN_BACKWARD
        if originals:
            originals.clear()
        return True

    def ends_backward(self) -> bool:
        try:
            if self.phase != IN_BACKWARD:
                return False
            turn = self._turn
            for tensor in turn.to_fill:
                if tensor().grad is None:
                    return False
            for tensor in turn.to_miss:
                if tensor().grad is not None:
                    return False
            if turn.filled:
                for (old, version), tensor, is_reached in zip(self._before, turn.filled, turn.are_reached):  # noqa: B905
                    if (own_version(old) != version or tensor().grad is not old) is not is_reached:
                        return False
            if turn.sentinel is not None and not isfinite(turn.sentinel().grad.sum().item()):
                return False
        except Exception:
            return False
        self._observer.count_passes(1)
        self.taken.append(self._loss)
        self._before, self._loss, self._turn, self.phase = (), None, turn.following, FILLED
        if self._evidence.time >= self._alert:
            self._observer.guard.run(self._after_backward, turn)
        return True

    def begins_scaler(self, optimizer: object) -> bool:
        turn = self._turn
        if turn.kind is Update and self.phase in _BETWEEN_MOVES and not self.opened and turn.optimizer() is optimizer:
            self.in_scaler = True
            if self._evidence.time >= self._alert:
                self._observer.guard.run(self._skims.pause)
            return True
        return False

    def begins_step(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        turn = self._turn
        if self.phase not in _BETWEEN_MOVES or self.opened or turn.kind is Pass or turn.optimizer() is not optimizer:
            return False
        if (len(args) > 1 or kwargs) and any(map(callable, (*args[1:], *kwargs.values()))):
            if turn.kind is not Opening:
                return False
            self.opened, self._turn = (optimizer, sys._getframe(2)), turn.following
            self.taken.append(None)
            return True
        if self._evidence.time >= self._alert:
            self._observer.guard.run(self._before_step, turn)
        if not (turn is self._turn and turn.kind is Update and self._counts(turn, optimizer)):
            return False
        self.phase = IN_STEP
        return True

    def ends_step(self, optimizer: torch.optim.Optimizer) -> bool:
        if self.phase != IN_STEP:
            turn = self._turn
            if not (self.opened and self.phase == FILLED and turn.kind is Update and self.opened[0] is optimizer):
                return False
            if not self._counts(turn, optimizer):
                return False
        self.phase, self.opened = WAITING, None
        if self._evidence.time >= self._alert:
            self._observer.guard.run(self._skims.go_on)
        return True

    def _counts(self, turn: _Turn, optimizer: torch.optim.Optimizer) -> bool:
        try:
            for tensor in turn.filled:
                if tensor().grad is None:
                    return False
            for tensor in turn.empty:
                if tensor().grad is not None:
                    return False
            if len(groups := optimizer.param_groups) != len(turn.rates):
                return False
            for index, record, low, high in turn.rates:
                if type(rate := groups[index]["lr"]) is not float or not low < rate <= high:
                    return False
                if rate != record.rate:  # the tracker would note the same
                    record.rate = rate
                    if rate > record.peak_rate:
                        record.peak_rate = rate
        except Exception:
            return False
        self._observer.count_update(turn.is_first)
        self.taken.append(groups[0]["lr"])
        self._turn, self.in_scaler = turn.following, False
        return True

    # Behind the guard again

    def _goes_on(self) -> bool:
        """Before a backward. At the end of the quiet passes, a glance or a skim may make them longer."""
        time = self._evidence.time
        if time >= self._until:
            self._book()
            self._observer.spare_sample()
        self._skims.end_route(time + 1)
        if time >= self._until:
            self._plan(self._quiet_passes())
        if self._until > time >= self._glance_begins - 1:
            turn = self._turn
            self._observer.glances.look_at_gradients(self._pairs(itertools.compress(turn.weights, turn.are_reached)))
        return time < self._until

    def _after_backward(self, turn: _Turn) -> None:
        if self._evidence.time >= self._glance_begins:
            self._observer.glances.look_at_gradients(self._pairs(turn.move.reached))
        self._skims.begin_route()

    def _before_step(self, turn: _Turn) -> None:
        self._skims.pause()
        if self._evidence.time >= self._glance_begins and turn.kind is Update:
            self._observer.glances.before_step(self._pairs(turn.weights))

    def _pairs(self, weights: Iterable[Weight]) -> list[Pair]:
        known = self._observer.registry.weights
        return [(tensor, weight) for weight in weights if (tensor := known.at(weight.key)) is not None]

    def _book(self) -> None:
        turns, taken, self.taken = self._turns, self.taken, []
        book(self._observer, self._curves, self._non_finite, [turn.move for turn in turns], taken)
        self._moves.add_repeats(len(turns), len(taken))
        rest = len(taken) % len(turns)
        self._turns = turns[rest:] + turns[:rest]

    def end(self) -> None:
        observer, phase, opened, turn = self._observer, self.phase, self.opened, self._turn
        before, loss = dict(zip(turn.weights, self._before, strict=False)), self._loss
        observer.guard.first, self.phase, self.opened = None, OFF, None
        self._turn, self._before, self._loss, self.in_scaler = _NO_TURN, (), None, False
        self._book()
        for each in self._turns if self._on_host else ():
            if each.kind is Pass and each.sentinel is None:
                self._non_finite.check_unread(each.move.where)
        self._turns[-1].following = _NO_TURN  # a ring would keep its weak references until it is collected
        self._turns = []
        if opened:
            observer.stepping.reopen(*opened)
        self._skims.go_on(at_once=False)
        if self._evidence.time >= self._began + SHORTEST:
            self._rest = 0
        else:
            self._back_off()
        if phase == IN_BACKWARD:
            move, tracker, self.caller = turn.move, observer.tracker, turn.move.caller
            self._curves.stands_for(loss)
            tracker.known_before = {weight: (None, 0) for weight, _ in move.before}
            tracker.known_before |= before
            self.handed_over = observer.before_backward([], None, False, move.where)
            tracker.known_before = {}
            self._non_finite.note_finite_losses(1)

    def install(self) -> None:
        self._observer.guard.passing |= {self._goes_on, self._after_backward, self._before_step}
        self._observer.guard.passing |= {self._skims.pause, self._skims.go_on}

    def release(self) -> None:
        self._moves.clear()


def _weights(move: Move) -> Sequence[Weight]:
    return [weight for weight, _ in move.before] if isinstance(move, Pass) else getattr(move, "held", ())


for _check in (
    FastPath.begins_backward,
    FastPath.ends_backward,
    FastPath.begins_step,
    FastPath.ends_step,
    FastPath.begins_scaler,
    FastPath.reads_unscaled,
):
    private.never_compile(_check, callees=True)
