"""Training and evaluation modes: where layers that depend on them ran in the other one."""

from typing import Literal

from msgspec import Struct

from gradwhy.evidence.basics import Site

Layer = Literal["dropout", "BatchNorm"]


class LeftInEval(Struct, omit_defaults=True):
    """A line switched a model that had trained to eval mode, the model was evaluated, and training went on so."""

    site: Site | None
    parameters: list[int]  # the first and the last of what it switched
    since: int  # the step
    trained_by: Site | None = None  # the backward, which is the same before and after
    layers: list[Layer] = []
    in_a_row: int = 0  # updates that were seen; only the first few are looked at
    steps: int = 0


class NoisyPass(Struct, omit_defaults=True):
    """A line that runs a trained model without gradients, while its layers act as in training."""

    site: Site | None
    parameters: list[int]  # the first and the last of the model
    since: int  # the step
    layers: list[Layer] = []
    ignores_mode: Site | None = None  # the op, if the model itself was in eval mode
    is_unregistered: bool = False  # that op is a layer which the model does not know of
    rounds: int = 0  # each of which follows some training
    scored_at: Site | None = None  # where its output met targets
    batches: int = 0  # the most that were scored in one round
    same_targets: bool = False  # in two rounds
    other_size: bool = False  # than training's batches have
    averaged: bool = False  # several draws for one input, as in Monte Carlo dropout
    feeds_training: bool = False


class Modes(Struct, omit_defaults=True):
    left_in_eval: list[LeftInEval] = []
    noisy_passes: list[NoisyPass] = []
