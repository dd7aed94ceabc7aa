"""Layers that follow each other with nothing nonlinear between them."""

from msgspec import Struct

from gradwhy.evidence.basics import Site


class Layer(Struct, omit_defaults=True):
    op: str
    parameter: int
    inputs: int  # features or channels
    outputs: int
    site: Site | None = None  # its call, or its place in a list that calls it
    listed: bool = False


class Stack(Struct, omit_defaults=True):
    """The longest chain of layers below a loss, when no layer below that loss gets a nonlinear input."""

    layers: list[Layer]
    seen: int = 0  # traced backward passes
    contradicted: bool = False  # in another, these layers were part of something nonlinear or unseen
    baseline: bool = False  # the same lines also trained another model, which is not affine


class DroppedActivation(Struct, omit_defaults=True):
    """Its input goes on to another layer, and its result does not reach the loss."""

    op: str
    site: Site | None
    parameters: list[int]  # of the last layer before it
    discarded: bool = False  # its caller threw the result away at once
    seen: int = 0


class Structure(Struct, omit_defaults=True):
    stacks: list[Stack] = []
    dropped: list[DroppedActivation] = []
