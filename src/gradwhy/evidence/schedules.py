"""Learning-rate schedulers: how they were sized, and how often they were stepped."""

from msgspec import Struct

from gradwhy.evidence.basics import Site


class Scheduler(Struct, omit_defaults=True):
    kind: str  # torch's class that it is or derives from
    name: str
    built: Site | None
    adopted: bool = False  # built before watching began
    hidden: bool = False  # its class has a `step` of its own, whose calls may not be seen
    optimizer: int = 0  # its `order`
    shares_groups: bool = False  # with another optimizer, as a wrapper does
    length: int | None = None  # in its own steps
    length_name: str = ""  # the argument that says so
    top_rate: float | None = None  # to which a warm-up leads
    steps: int = 0
    position: float = 0  # ahead of `steps` if it was resumed
    told_position: bool = False  # `step` is given one
    step_site: Site | None = None
    first_update: int = 0  # the run's steps at its own first, and at its last
    last_update: int = 0
    previous_time: int = 0  # of its step before the last
    time: int = 0
    rate: float | None = None
    peak_rate: float = 0.0
    rises: int = 0  # steps that raised the rate
    last_fall: int = 0  # the last that lowered it
    low_since: dict[int, int] = {}  # for n, the step from which the rate has stayed at 10 ** -n of its peak or below


class Schedules(Struct, omit_defaults=True):
    schedulers: list[Scheduler] = []
