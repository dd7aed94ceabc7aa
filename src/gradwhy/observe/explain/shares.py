"""Books the shares of one update, so that what is listed for a parameter sums to its gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import NamedTuple

from gradwhy.config import matches
from gradwhy.evidence import BackwardPart, Explanation
from gradwhy.observe.explain.tables import Piece
from gradwhy.observe.measure import Tensor

MAX_PASSES = 256


class _Booked(NamedTuple):
    part: BackwardPart
    path: Hashable
    fed: set[str]  # the parameters that still hold its gradient, unused


class BaseShares(ABC):
    """A framework's subclass fills the books. This keeps the passes, and whether each one's gradient was used."""

    def __init__(self, keep: tuple[str, ...]) -> None:
        self.keep = keep
        self.explanation = Explanation()
        self.known: list[str] = []
        self.terms: dict[str, list[Piece]] = {}
        self.calls: dict[str, list[Piece]] = {}
        self._booked: list[_Booked] = []

    @abstractmethod
    def gradient_of(self, name: str, piece: Piece) -> Tensor: ...

    def keeps(self, name: str) -> bool:
        return any(matches(name, glob) for glob in self.keep)

    def _add_pass(self, part: BackwardPart, path: Hashable, fed: set[str]) -> None:
        if len(self._booked) < MAX_PASSES:
            self._booked.append(_Booked(part, path, fed))
            self.explanation.backwards.append(part)

    def _forget_if_over(self, path: Hashable, fates: tuple[str, ...]) -> None:
        """The next update has begun when the first backward comes again, and all have met one of these fates."""
        if self._booked and self._booked[0].path == path and all(b.part.fate in fates for b in self._booked):
            self._booked, self.explanation.backwards = [], []

    def _lose(self, names: set[str]) -> None:
        for booked in self._booked:
            if booked.fed & names:
                booked.fed.difference_update(names)
                if booked.part.fate != "used":
                    booked.part.fate = "partly lost" if booked.fed else "lost"

    def _use(self, names: set[str]) -> None:
        for booked in self._booked:
            if booked.fed & names or not booked.fed:
                booked.fed.difference_update(names)
                booked.part.fate = "used" if booked.part.fate == "added" else booked.part.fate


class Explainer(ABC):
    def __init__(self, shares: BaseShares) -> None:
        self.shares = shares
        self.before_backward: Callable[[], None] = lambda: None
        self.after_backward: Callable[[], None] = lambda: None

    @property
    def explanation(self) -> Explanation:
        return self.shares.explanation

    def begin_again(self) -> None:
        self.shares = type(self.shares)(self.shares.keep)

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...
