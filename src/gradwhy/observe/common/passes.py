"""The backward passes of the update that is being explained, and whether each one's gradient was used or lost."""

from collections.abc import Hashable
from typing import NamedTuple

from gradwhy.evidence import BackwardPart, Explanation

MAX_PASSES = 256


class _Booked(NamedTuple):
    part: BackwardPart
    path: Hashable
    fed: set[str]  # the parameters that still hold its gradient, unused


class Passes:
    def __init__(self, explanation: Explanation) -> None:
        self._explanation = explanation
        self._booked: list[_Booked] = []

    def __len__(self) -> int:
        return len(self._booked)

    def add(self, part: BackwardPart, path: Hashable, fed: set[str]) -> None:
        if len(self._booked) < MAX_PASSES:
            self._booked.append(_Booked(part, path, fed))
            self._explanation.backwards.append(part)

    def has_path(self, path: Hashable) -> bool:
        return any(booked.path == path for booked in self._booked)

    def wait_in(self, names: set[str]) -> bool:
        return any(booked.fed & names for booked in self._booked)

    def forget_if_over(self, path: Hashable, fates: tuple[str, ...]) -> None:
        """The next update has begun when the first backward comes again, and all have met one of these fates."""
        if self._booked and self._booked[0].path == path and all(b.part.fate in fates for b in self._booked):
            self._booked, self._explanation.backwards = [], []

    def lose(self, names: set[str]) -> None:
        for booked in self._booked:
            if booked.fed & names:
                booked.fed.difference_update(names)
                if booked.part.fate != "used":
                    booked.part.fate = "partly lost" if booked.fed else "lost"

    def use(self, names: set[str]) -> None:
        for booked in self._booked:
            if booked.fed & names or not booked.fed:
                booked.fed.difference_update(names)
                booked.part.fate = "used" if booked.part.fate == "added" else booked.part.fate
