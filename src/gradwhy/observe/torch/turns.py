"""All that the fast path does in every step: it checks that each move is like its turn in the cycle, and counts it.

This runs outside the guard, which would cost more than it does, so nothing is changed until all is checked. The step's
own work has pushed our code out of the processor's cache, so each further call and each further object is felt.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from math import inf, isfinite
from types import CodeType, FrameType
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from gradwhy.observe.loop import Loop
from gradwhy.observe.optimizers import rate_range
from gradwhy.observe.registry import Weight
from gradwhy.observe.torch import private
from gradwhy.observe.torch.cycle import Move, Opening, Pass, Update
from gradwhy.observe.torch.guard import is_capturing
from gradwhy.observe.torch.private import has_dispatch_mode, has_function_mode, own_version

OFF, IN_BACKWARD, IN_STEP, WAITING, FILLED = range(5)  # the last two are between moves

Reference = Callable[[], Any]


def _nobody() -> None:
    return None


class Turn:
    """A move, with weak references to the tensors that show whether it comes again."""

    __slots__ = (
        *("are_reached", "code", "empty", "filled", "following", "is_first", "is_plain", "move", "offset"),
        *("optimizer", "rates", "sentinel", "to_fill", "to_miss", "weights"),
    )

    def __init__(self, move: Move | None, tensors: dict[Weight, Reference], sentinel: Weight | None) -> None:
        self.move: Any = move
        self.following = self
        self.is_first = isinstance(move, Update) and move.is_first
        self.code, self.offset = move.caller if isinstance(move, Pass) else (None, 0)
        self.optimizer: Reference = move.optimizer if isinstance(move, Update) and not move.closes else _nobody
        gradients = move.before if isinstance(move, Pass) else move.gradients if isinstance(move, Update) else ()
        reached = set(move.reached) if isinstance(move, Pass) else set()
        self.empty = tuple(tensors[weight] for weight, has_one in gradients if not has_one)
        self.weights = [weight for weight, has_one in gradients if has_one]
        self.filled = tuple(tensors[weight] for weight in self.weights)
        self.are_reached = [weight in reached for weight in self.weights]
        self.to_fill = tuple(tensors[weight] for weight, has_one in gradients if not has_one and weight in reached)
        self.to_miss = tuple(tensors[weight] for weight, has_one in gradients if not (has_one or weight in reached))
        self.sentinel = tensors[sentinel] if sentinel is not None and sentinel in reached else None
        self.is_plain = not (self.filled or self.to_miss or self.sentinel)
        groups = move.state.record.groups if isinstance(move, Update) else []
        self.rates = tuple((index, group, *rate_range(group)) for index, group in enumerate(groups))


NO_TURN = Turn(None, {}, None)


class Planner(Protocol):
    """What has more to do at a move, from the time of `Turns.alert` on. Each of these runs behind the guard."""

    def goes_on(self) -> bool: ...

    def backward_counted(self, turn: Turn) -> None: ...

    def scaler_comes(self) -> None: ...

    def step_comes(self, turn: Turn) -> None: ...

    def step_counted(self) -> None: ...


class Turns:
    """Each check returns whether the move is on the fast path."""

    __slots__ = (
        *("_guard", "_loop", "_planner", "alert", "before", "caller", "in_scaler", "is_alert", "loss", "on_host"),
        *("opened", "phase", "taken", "turn", "unscaled"),
    )

    def __init__(self, loop: Loop, planner: Planner) -> None:
        self._loop, self._guard, self._planner = loop, loop.guard, planner
        self.taken: list[Any] = []  # for each move so far, its loss or its rate; a loss on a device is a tensor
        self.caller: tuple[CodeType | None, int] = (None, 0)  # of a backward that is not on the fast path
        self.on_host = True
        self.leave()

    def leave(self) -> None:
        self.phase, self.turn = OFF, NO_TURN  # the next
        self.alert, self.is_alert = inf, False
        self.opened: tuple[Any, FrameType] | None = None  # an optimizer that is running its closure, and its frame
        self.in_scaler = False  # a gradient scaler has been asked for the next step, and has not begun it yet
        self.unscaled: tuple[Any, Reference] | None = None  # a loss, and what a scaler has made of it
        self.loss: Any = None  # of the backward in progress
        self.before: Sequence[tuple[Tensor, int]] = ()  # the gradients that it began with, and their versions

    def _declines(self, error: Exception) -> bool:
        """A check that fails is for the tracker to look into. What a signal handler raised is the user's."""
        if self._guard.is_users(error):
            raise error
        return False

    def reads_unscaled(self, loss: Any, scaled: Any) -> bool:
        """Now, because to keep the tensor would keep its graph."""
        try:
            if self.phase < WAITING or self.unscaled or type(loss) is not Tensor:
                return False
            if (has_function_mode() or has_dispatch_mode()) and not self._guard.thread.busy:  # as in a skim
                return bool(self._guard.run(self.reads_unscaled, loss, scaled))
            self.unscaled = float(loss.item()) if self.on_host else loss.detach(), weakref.ref(scaled)
        except Exception as error:
            return self._declines(error)
        return True

    def begins_backward(self, loss: Tensor, caller: FrameType) -> bool:
        try:
            turn = self.turn
            if caller.f_lasti != turn.offset or caller.f_code is not turn.code or self.phase < WAITING:
                return False
            if self.is_alert and not self._guard.run(self._planner.goes_on):
                return False
            if type(loss) is not Tensor or has_function_mode() or has_dispatch_mode():
                return False
            for tensor in turn.empty:
                if tensor().grad is not None:
                    return False
            value: Any
            if self.on_host:
                if not isfinite(value := loss.item()):
                    return False
            elif is_capturing() or loss.dim():
                return False
            elif not self.unscaled:
                value = loss.detach()
            if turn.filled:
                self.before = [(gradient := tensor().grad, own_version(gradient)) for tensor in turn.filled]
        except Exception as error:
            return self._declines(error)
        if self.unscaled:
            value, self.unscaled = self.unscaled[0], None
        self.loss, self.phase = value, IN_BACKWARD
        return True

    def ends_backward(self) -> bool:
        turn = self.turn
        try:
            for tensor in turn.to_fill:
                if tensor().grad is None:
                    return False
            if self.phase != IN_BACKWARD or not (turn.is_plain or self._has_reached_the_same(turn)):
                return False
        except Exception as error:
            return self._declines(error)
        self._loop.count_passes(1)
        self.taken.append(self.loss)
        self.turn, self.phase = turn.following, FILLED
        if self._loop.evidence.time >= self.alert:
            self.is_alert = True
            self._guard.run(self._planner.backward_counted, turn)
        return True

    def _has_reached_the_same(self, turn: Turn) -> bool:
        for tensor in turn.to_miss:
            if tensor().grad is not None:
                return False
        for (old, version), tensor, is_reached in zip(self.before, turn.filled, turn.are_reached):  # noqa: B905
            if (own_version(old) != version or tensor().grad is not old) is not is_reached:
                return False
        if turn.sentinel and not isfinite(turn.sentinel().grad.sum().item()):
            return False
        self.before = ()
        return True

    def begins_scaler(self, optimizer: object) -> bool:
        if self.phase < WAITING or self.turn.optimizer() is not optimizer:
            return False
        self.in_scaler = True
        if self.is_alert:
            self._guard.run(self._planner.scaler_comes)
        return True

    def begins_step(self, optimizer: Optimizer, closing: bool = False) -> bool:
        """One with a closure is `closing` when it ends, as its gradients do not exist before."""
        try:
            turn = self.turn
            if self.phase < WAITING or not (turn.optimizer() is optimizer or closing):
                return False
            if self.is_alert and not closing:
                self._guard.run(self._planner.step_comes, turn)
                if self.turn is not turn:
                    return False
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
        except Exception as error:
            return self._declines(error)
        self._loop.count_update(turn.is_first)
        self.taken.append(groups[0]["lr"])
        self.turn, self.phase = turn.following, IN_STEP
        return True

    def opens(self, optimizer: Optimizer) -> bool:
        """A step that is given a closure."""
        turn = self.turn
        if self.phase < WAITING or type(turn.move) is not Opening or turn.move.optimizer() is not optimizer:
            return False
        self.opened, self.turn = (optimizer, sys._getframe(2)), turn.following
        self.taken.append(None)
        return True

    def ends_step(self, optimizer: Optimizer) -> bool:
        if self.phase != IN_STEP:
            is_next = self.opened and self.opened[0] is optimizer and type(self.turn.move) is Update
            if not (is_next and self.begins_step(optimizer, closing=True)):
                return False
            self.opened = None
        self.phase, self.in_scaler = WAITING, False
        if self.is_alert:
            self._guard.run(self._planner.step_counted)
        return True


for _check in (
    *(Turns.reads_unscaled, Turns.begins_backward, Turns.ends_backward),
    *(Turns.begins_scaler, Turns.begins_step, Turns.opens, Turns.ends_step),
):
    private.never_compile(_check, callees=True)
