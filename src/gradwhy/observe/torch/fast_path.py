"""The cheapest way through a loop that repeats a cycle of backward passes and steps.

Between samples, `turns.py` only checks and counts each of them. At the first difference, and at any event that needs
the tracker, the fast path ends, and the tracker is told what it has missed.
"""

import itertools
import sys
import weakref
from collections.abc import Hashable, Iterable, Sequence
from math import inf
from typing import Any

import torch
from torch import nn

from gradwhy.observe.collector import Backward, Collector, Step
from gradwhy.observe.observer import BaseObserver
from gradwhy.observe.registry import Weight
from gradwhy.observe.torch import measure
from gradwhy.observe.torch.booking import book
from gradwhy.observe.torch.collectors.curves import TorchCurves
from gradwhy.observe.torch.collectors.nonfinite import TorchNonFinite
from gradwhy.observe.torch.cycle import Gradients, Move, Moves, Opening, Pass, Update
from gradwhy.observe.torch.skims import Skims
from gradwhy.observe.torch.turns import IN_BACKWARD, NO_TURN, WAITING, Turn, Turns
from gradwhy.observe.tracker import Pair

SHORTEST = 3  # backward passes, for the fast path to be worth beginning
LONGEST_REST = 256


class FastPath(Collector):
    def __init__(self, observer: BaseObserver, non_finite: TorchNonFinite, curves: TorchCurves, skims: Skims) -> None:
        self._skims = skims
        self._curves = curves
        self._non_finite = non_finite
        self._observer = observer
        self._evidence = observer.evidence
        self.turns = Turns(observer, self)
        self.handed_over: Backward | None = None  # one that was running when the fast path ended
        self._moves = Moves()
        self._cycle: list[Turn] = []  # from the first that is not booked
        self._gradients: Gradients = ()
        self._glance_begins = inf
        self._began = self._until = self._rest = self._resume = self._lone_steps = 0

    # Learning the cycle

    @property
    def _is_resting(self) -> bool:
        return self._evidence.time < self._resume

    def before_backward(self, backward: Backward) -> None:
        self._gradients = () if self._is_resting else self._observer.tracker.gradients_before()

    def after_backward(self, backward: Backward) -> None:
        caller, self.turns.caller = self.turns.caller, (None, 0)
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
        earlier, self._lone_steps = self._lone_steps, self._evidence.time - self._evidence.backwards
        if self._lone_steps != earlier:  # one that no backward came before is sampled as a moment of its own
            self._back_off()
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
        on_host = self.turns.on_host = all(map(measure.on_host, tensors.values()))
        references = {weight: known.reference(tensor) for weight, tensor in tensors.items()}
        paths: set[Hashable] = {move.path for move in cycle if isinstance(move, Pass) and on_host}
        sentinels = self._non_finite.sentinels_to_read(paths, [m.optimizer() for m in cycle if isinstance(m, Update)])
        self._cycle = [Turn(move, references, sentinels.get(getattr(move, "path", None))) for move in cycle]
        for turn, following in itertools.pairwise([*self._cycle, self._cycle[0]]):
            turn.following = following
        self._began, self.turns.turn, self.turns.phase = self._evidence.time, self._cycle[0], WAITING
        self._plan(passes)
        self._observer.guard.first = self.end

    def _plan(self, passes: int) -> None:
        for turn in self._cycle:
            if isinstance(turn.move, Update) and not turn.move.closes:
                passes = min(passes, turn.move.state.quiet_steps)
        self._until, self._glance_begins = self._evidence.time + passes, self._observer.glances.begin
        self.turns.alert = min(self._until, self._glance_begins - 1, self._skims.begin)
        self.turns.is_alert = self._evidence.time >= self.turns.alert

    def _back_off(self) -> None:
        self._rest = min(2 * self._rest + 1, LONGEST_REST)
        self._resume = self._evidence.time + self._rest
        self._moves.clear()

    # While it is on

    def goes_on(self) -> bool:
        """Before a backward. At the end of the quiet passes, a glance or a skim may make them longer."""
        time = self._evidence.time
        if time >= self._until:
            self._book()
            self._observer.spare_sample()
        self._skims.end_route(time + 1)
        if time >= self._until:
            self._plan(self._quiet_passes())
        if self._until > time >= self._glance_begins - 1:
            turn = self.turns.turn
            self._observer.glances.look_at_gradients(self._pairs(itertools.compress(turn.weights, turn.are_reached)))
        return time < self._until

    def backward_counted(self, turn: Turn) -> None:
        if self._evidence.time >= self._glance_begins:
            self._observer.glances.look_at_gradients(self._pairs(turn.move.reached))
        self._skims.begin_route()

    def scaler_comes(self) -> None:
        self._skims.pause()

    def step_comes(self, turn: Turn) -> None:
        self._skims.pause()
        if self._evidence.time >= self._glance_begins:
            self._observer.glances.before_step(self._pairs(turn.weights))

    def step_counted(self) -> None:
        self._skims.go_on()

    def _pairs(self, weights: Iterable[Weight]) -> list[Pair]:
        known = self._observer.registry.weights
        return [(tensor, weight) for weight in weights if (tensor := known.at(weight.key)) is not None]

    def _book(self) -> None:
        turns, taken, self.turns.taken = self._cycle, self.turns.taken, []
        book(self._observer, self._curves, self._non_finite, [turn.move for turn in turns], taken)
        self._moves.add_repeats(len(turns), len(taken))
        rest = len(taken) % len(turns)
        self._cycle = turns[rest:] + turns[:rest]

    def end(self) -> None:
        observer, turns = self._observer, self.turns
        phase, opened, turn, loss = turns.phase, turns.opened, turns.turn, turns.loss
        before = dict(zip(turn.weights, turns.before, strict=False))
        if turns.unscaled:
            self._curves.stands_for(turns.unscaled[0], turns.unscaled[1]())
        observer.guard.first = None
        turns.leave()
        self._book()
        for each in self._cycle if turns.on_host else ():
            if isinstance(each.move, Pass) and each.sentinel is None:
                self._non_finite.check_unread(each.move.where)
        self._cycle[-1].following = NO_TURN  # a ring would keep its weak references until it is collected
        self._cycle = []
        if opened:
            observer.stepping.reopen(*opened)
        self._skims.go_on(at_once=False)
        if self._evidence.time >= self._began + SHORTEST:
            self._rest = 0
        else:
            self._back_off()
        if phase == IN_BACKWARD:
            move, tracker, turns.caller = turn.move, observer.tracker, turn.move.caller
            self._curves.stands_for(loss)
            tracker.known_before = {weight: (None, 0) for weight, _ in move.before}
            tracker.known_before |= before
            self.handed_over = observer.before_backward([], None, False, move.where)
            tracker.known_before = {}
            self._non_finite.note_finite_losses(1)

    def install(self) -> None:
        passing = self.goes_on, self.backward_counted, self.scaler_comes, self.step_comes, self.step_counted
        self._observer.guard.passing.update([*passing, self.turns.reads_unscaled])

    def release(self) -> None:
        self._moves.clear()


def _weights(move: Move) -> Sequence[Weight]:
    return [weight for weight, _ in move.before] if isinstance(move, Pass) else getattr(move, "held", ())
