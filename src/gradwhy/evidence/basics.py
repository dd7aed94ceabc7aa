"""What the records of every topic are made of."""

from collections.abc import Collection

from msgspec import Struct

# Fields that run files know by another name.
STORED_NAMES = {
    "samples": "looks",
    "registration": "standing",
    "no_gradient": "dry",
    "unchanged": "still",
    "not_cleared": "carried",
    "moved_without_gradient": "coasting",
    "moved_while_frozen": "coasted_frozen",
}


class Site(Struct, frozen=True, omit_defaults=True):
    """A span of source. Columns count characters from 0."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0
    function: str = ""
    source: str = ""  # the whole line
    text: str = ""  # the span, on one line
    ignores: tuple[str, ...] = ()  # codes silenced by a comment here; "*" is all
    library: "Site | None" = None  # the line inside a library that this call led to
    in_cell: bool = False  # of a notebook


class Mark(Struct, frozen=True):
    site: Site
    label: str


class Streak(Struct, omit_defaults=True, rename=STORED_NAMES, gc=False):
    """How often a symptom was looked for, and for how long it has now been seen at every sample."""

    samples: int = 0
    hits: int = 0
    count: int = 0  # samples in the present streak
    since: int = 0  # time of its first sample
    since_step: int = 0
    until: int = 0
    longest: int = 0  # span of the longest streak that ended

    def note(self, seen: bool, time: int, step: int) -> None:
        self.samples += 1
        if seen:
            if not self.count:
                self.since, self.since_step = time, step
            self.hits += 1
            self.count += 1
            self.until = time
        elif self.count:
            self.longest = max(self.longest, self.span)
            self.count = 0

    @property
    def span(self) -> int:
        return self.until - self.since + 1 if self.count else 0

    @property
    def always(self) -> bool:
        return self.hits == self.samples > 0

    @property
    def first_step(self) -> int:
        """As users are told it: 0 is from the start."""
        return 0 if self.always else self.since_step

    @property
    def unusual(self) -> bool:
        """Far longer than any gap that the same run got over, such as a rarely chosen expert's."""
        return self.span > 3 * self.longest

    @property
    def holds(self) -> bool:
        """Seen from the start, or for long enough at the end that it is no passing gap."""
        if self.always:
            return self.count >= 2
        return self.count >= 3 and self.span >= 8 and self.unusual

    @property
    def undecided(self) -> bool:
        """The first of its kind, begun late, and too short as yet to hold."""
        return self.count > 0 and not (self.longest or self.always or self.holds)


class Ratio(Struct, omit_defaults=True, gc=False):
    """How small a ratio has been: a streak for each bound that it has come down to. A rule picks its own bound."""

    samples: int = 0
    streaks: dict[float, Streak] = {}

    def note(self, bounds: Collection[float], time: int, step: int) -> None:
        """It is now at most each of these, and above any other."""
        for bound in bounds:
            if bound not in self.streaks:
                self.streaks[bound] = Streak(self.samples)
        self.samples += 1
        for bound, streak in self.streaks.items():
            streak.note(bound in bounds, time, step)

    def repeat(self, times: int, time: int) -> None:
        self.samples += times
        for streak in self.streaks.values():
            streak.samples += times
            if streak.count:
                streak.hits, streak.count, streak.until = streak.hits + times, streak.count + times, time

    def bounds_held(self, samples: int = 1) -> list[float]:
        """For this many of the last samples."""
        return [bound for bound, streak in self.streaks.items() if streak.count >= samples]

    def at_most(self, threshold: float) -> Streak:
        """A threshold between two bounds is rounded down."""
        bound = max((bound for bound in self.streaks if bound <= threshold), default=threshold)
        return self.streaks.get(bound, Streak(self.samples))
