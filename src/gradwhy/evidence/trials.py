"""A trial of `gradwhy check`: what it is to change, and what it measured beside the usual evidence."""

from typing import Literal

from msgspec import Struct

from gradwhy.evidence.basics import Site


class Change(Struct, frozen=True, omit_defaults=True):
    kind: Literal["none", "probe", "scale", "shuffle", "one-batch"] = "none"
    factor: float = 1.0  # on the learning rate
    optimizer: int | None = None  # its `order`, if the factor is for that one alone
    loss: str = ""  # the `place` of the op at which a prediction meets its target
    inputs: tuple[str, ...] = ()  # to standardise, by their keys
    targets: bool = False  # standardise these too
    step: int = 0  # at which to probe


def place(site: Site | None) -> str:
    """The same in every process that runs that op."""
    return f"{site.file}:{site.line}:{site.column}-{site.end_column} {place(site.library)}" if site else ""


class Scale(Struct, omit_defaults=True):
    """Of an input or of the targets, feature by feature."""

    key: str
    site: Site | None
    means: list[float]
    spreads: list[float]


class Culprit(Struct, omit_defaults=True):
    """The op at which a change to the input first goes where it should not, or last goes anywhere."""

    op: str
    site: Site | None
    shape: tuple[int, ...] = ()  # of its first operand that had changed
    result: tuple[int, ...] = ()


class Mixing(Struct, omit_defaults=True):
    """One slice of the input was changed, along an axis that might hold the samples."""

    axis: int
    samples: int
    culprit: Culprit | None = None  # None if only that sample's prediction changed


class Leak(Struct, omit_defaults=True):
    """The element of the input that equals one prediction's target was changed."""

    shift: int  # from the prediction's position to that element's
    position: int
    influence: float  # on that prediction, as a share of the most that any prediction changed
    is_causal: bool = False  # the next position has none
    by_summary: bool = False  # it only gets there through a tensor with no axis for the positions
    culprit: Culprit | None = None


class Slopes(Struct, omit_defaults=True):
    """For a few elements of one argument of a hand-written `Function`."""

    argument: int
    given: list[float]  # by its backward
    measured: list[float]  # by finite differences
    coarse: list[float]  # by differences twice as wide


class Function(Struct, omit_defaults=True):
    name: str
    call: Site | None
    backward: Site | None
    slopes: list[Slopes] = []
    is_identity: bool = False  # its forward changes nothing
    is_linear: bool = True  # its backward is so in the gradient, as any true one is
    failure: str = ""


class Probe(Struct, omit_defaults=True):
    """One forward pass, run again with parts of its input changed."""

    failure: str = ""  # why it could not be
    call: Site | None = None  # of the model
    shape: tuple[int, ...] = ()  # of its main input
    has_tokens: bool = False  # that input holds whole numbers
    scales: list[Scale] = []
    targets: Scale | None = None
    reacts: bool | None = None  # to another input; None if that is not known
    last_read: Culprit | None = None
    mixing: list[Mixing] = []
    leak: Leak | None = None
    functions: list[Function] = []


class Trial(Struct, omit_defaults=True):
    on_device: bool = False
    changes: int = 0  # how often its change to the data was made
    rate_changes: int = 0
    built_rates: dict[int, float] = {}  # by optimizer, the highest before any schedule
    probe: Probe | None = None
