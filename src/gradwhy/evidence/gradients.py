"""Gradients that arrive, and are not those that the user has in mind."""

from msgspec import Struct

from gradwhy.evidence.basics import Site


class ConstantTerm(Struct, omit_defaults=True):
    """A term of the loss that has had one value in every trace."""

    site: Site | None
    added_at: Site | None
    value: float
    first_step: int
    last_step: int = 0
    seen: int = 0
    parameters: list[int] = []  # that it is computed from
    is_void: bool = False  # it is the distance of a tensor from itself
    lowest_loss: float = 0.0  # the whole loss, in the same traces
    highest_loss: float = 0.0


class Forward(Struct, omit_defaults=True):
    """A line that runs a model for a loss, while an optimizer holds weights of its shapes that the loss leaves out."""

    site: Site
    backward: Site | None
    parameter: int  # the first that it reads


class StaleCast(Struct, omit_defaults=True):
    """Forward passes that read a cast of the weights from before the last step."""

    site: Site | None  # the `autocast` that has kept it
    parameters: list[int] = []
    seen: int = 0


class Masking(Struct, omit_defaults=True):
    """A line that sets a part of a gradient to 0, and what becomes of the values there."""

    site: Site | None
    parameter: int
    steps: int = 0  # that were looked at
    drifted: int = 0  # those in which the values changed
    share: float = 0.0  # of the elements
