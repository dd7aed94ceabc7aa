"""Evidence of an earlier format, in today's fields."""

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from gradwhy.evidence import Evidence, Ratio, Streak


def decode(record: bytes, version: int) -> Evidence:
    return msgpack.decode(record, type=Evidence) if version > 1 else _from_format_1(record)


class _Parameter(Struct):
    cancels: Streak = field(default_factory=Streak)


class _Group(Struct):
    stalled: Streak = field(default_factory=Streak)


class _Optimizer(Struct):
    groups: list[_Group] = []


class _Format1(Struct):
    """The verdicts that it stored, where today's evidence has measurements."""

    loss_converged: bool = False
    parameters: dict[int, _Parameter] = {}
    optimizers: list[_Optimizer] = []


def _from_format_1(record: bytes) -> Evidence:
    evidence, old = msgpack.decode(record, type=Evidence), msgpack.decode(record, type=_Format1)
    # It observed these topics in every run, and left them out if they were empty.
    for topic in ("inert_terms", "aliases", "clippings"):
        setattr(evidence, topic, getattr(evidence, topic) or [])
    evidence.first_loss = float(old.loss_converged)  # and a last loss of 0
    for number, parameter in old.parameters.items():
        evidence.parameters[number].net_gradient = Ratio(parameter.cancels.samples, {1e-3: parameter.cancels})
    for optimizer, old_optimizer in zip(evidence.optimizers, old.optimizers, strict=True):
        for group, old_group in zip(optimizer.groups, old_optimizer.groups, strict=True):
            group.relative_rate = Ratio(old_group.stalled.samples, {5e-7: old_group.stalled})
    # Only a site's words say that it is in a notebook, or that it assigns to a ParameterDict.
    for optimizer in evidence.optimizers:
        optimizer.built = optimizer.built and replace(optimizer.built, in_cell=optimizer.built.file.startswith("Cell "))
    for p in evidence.parameters.values() if evidence.framework == "gluon" else ():
        if p.attempt and p.attempt.target == "module" and p.attempt.site and "params" in p.attempt.site.text:
            p.attempt = replace(p.attempt, target="dict")
    return evidence
