"""What a prediction depends on: the input at all, other samples, and its own target."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradwhy.evidence.trials import Culprit, Leak, Mixing
from gradwhy.observe.torch.collectors.objectives import CLASSES
from gradwhy.observe.torch.trials.replay import Changes, Replay

ALIGNED = 0.98  # of the targets equal the input at one shift
FEWEST_TARGETS = 8
PADDINGS = ("pad", "conv1d")


def last_read(replay: Replay, changes: Changes) -> Culprit | None:
    """For a prediction that has not changed: the last op on the way to it that was given something else."""
    waiting = {replay.predictions[-1]}
    for index in range(replay.predictions[-1], -1, -1):
        if index in waiting:
            if changes.changed_operands(index):
                return changes.culprit((index, 0))
            waiting.update(source for source, _ in replay.sources[index])
    return None


def mixing(replay: Replay, slot: int, batch_sizes: set[int]) -> Iterator[Mixing]:
    """For each axis that the input and the prediction could both have for their samples."""
    given, prediction = replay.tape.outside[slot], replay.original[replay.predictions[-1], 0]
    lengths = given.shape[: 2 if given.dim() > 2 or not given.is_floating_point() else 1]
    is_stacked = lengths[0] in batch_sizes and batch_sizes.isdisjoint(lengths[1:])  # by a loader
    for axis, samples in enumerate(lengths[:1] if is_stacked else lengths):
        if samples > 1 and any(length % samples == 0 for length in prediction.shape[: max(prediction.dim() - 1, 1)]):
            if found := _mixing_along(replay, slot, axis):
                yield found


def _mixing_along(replay: Replay, slot: int, axis: int) -> Mixing | None:
    given, found = replay.tape.outside[slot], None
    samples = given.shape[axis]
    for sample in dict.fromkeys((samples // 2, samples // 3, 0)):
        changed = given.clone()
        changed.select(axis, sample).copy_(given.select(axis, sample - 1))
        changes = replay.change({slot: changed})

        def is_spread(mask: Tensor, sample: int = sample) -> bool:
            return not _is_one_sample(mask, sample, samples)

        if (mask := changes.masks.get((replay.predictions[-1], 0))) is not None:
            if is_spread(mask):
                return Mixing(axis, samples, changes.first(is_spread))
            found = Mixing(axis, samples)
    return found


def _is_one_sample(mask: Tensor, sample: int, samples: int) -> bool:
    """The samples may have an axis of their own, share one with others, or be split over the first few."""
    if mask.numel() % samples == 0 and samples not in mask.shape[:-1]:
        if _places(mask.reshape(samples, -1), 0).tolist() == [sample]:
            return True
    for axis, length in enumerate(mask.shape):
        if length % samples == 0:
            places = _places(mask, axis)
            if (places // (length // samples) == sample).all() or (places % samples == sample).all():
                return True
    return False


def _places(mask: Tensor, axis: int) -> Tensor:
    return mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1).nonzero()[:, 0]


class _Alignment(NamedTuple):
    """The targets are the elements of an input, `shift` positions on."""

    shift: int
    slot: int
    time_axis: int
    numbers: Tensor  # of the targets, by sample, position and feature
    counted: Tensor  # by sample and position


def _alignments(slot: int, given: Tensor, targets: Tensor) -> Iterator[_Alignment]:
    for time_axis in (1, 0) if given.dim() > 1 and given.is_floating_point() == targets.is_floating_point() else ():
        sequences = (
            given.cpu().transpose(0, 1 - time_axis).reshape(given.shape[1 - time_axis], given.shape[time_axis], -1)
        )
        samples, length, features = sequences.shape
        positions, rest = divmod(targets.numel(), samples * features)
        if rest or positions not in (length, length - 1) or positions < 3:
            continue
        order = torch.arange(targets.numel())
        by_sample, by_time = order.view(samples, positions, -1), order.view(positions, samples, -1).transpose(0, 1)
        for numbers in (by_sample, by_time):
            for shift in (1, 0):
                wanted = targets.flatten()[numbers[:, : length - shift]]
                counted = (wanted >= 0).all(2) | targets.is_floating_point()
                same = (sequences[:, shift : shift + wanted.shape[1]] == wanted).all(2)[counted]
                if len(same) >= FEWEST_TARGETS and same.float().mean() >= ALIGNED and len(wanted.unique()) > 2:
                    yield _Alignment(shift, slot, time_axis, numbers, counted)


def leak(replay: Replay, slots: list[int], loss: str, targets: Tensor) -> Leak | None:
    """None if the targets are not in the input. An input that is shifted is a decoder's, and alone counts."""
    found = [each for slot in slots for each in _alignments(slot, replay.tape.outside[slot], targets.cpu())]
    found = [each for each in found if each.shift == max(other.shift for other in found)]
    by_slot = {each.slot: each for each in reversed(found) if each.shift or not targets.is_floating_point()}
    leaks = [each for alignment in by_slot.values() for each in _leaks(replay, alignment, loss)]
    return max(leaks, key=lambda each: each.influence, default=None)


def _padded_lengths(replay: Replay, length: int) -> set[int]:
    """Those that the axis of the positions has on its way through the model."""
    found = {length, length - 1}
    for index, entry in enumerate(replay.tape.entries):
        if entry.name in PADDINGS and (result := replay.original.get((index, 0))) is not None:
            for given in filter(None, map(replay.shape_of, replay.sources[index][:1])):
                pairs = list(zip(given, result.shape, strict=False))[-1 if entry.name == "conv1d" else 0 :]
                found |= {new for old, new in pairs if old in found and new >= length}
    return found


def _leaks(replay: Replay, alignment: _Alignment, loss: str) -> Iterator[Leak]:
    given, time_axis = replay.tape.outside[alignment.slot], alignment.time_axis
    samples, length = given.shape[1 - time_axis], given.shape[time_axis]
    places = [place for place in alignment.counted.nonzero().tolist() if 0 < place[1] < length - 1]

    lengths = _padded_lengths(replay, length)

    def has_no_positions(tensor: Tensor) -> bool:
        return {*lengths, *(samples * each for each in lengths)}.isdisjoint(tensor.shape)

    def influence(sample: int, position: int, shift: int, hold: bool = False) -> tuple[float, Changes]:
        changed = given.clone()
        sequences = changed.transpose(0, 1 - time_axis)
        own, others = sequences[sample, position + shift], sequences.flatten(0, 1)
        own.copy_(others[(others != own).reshape(len(others), -1).any(1)][0])
        changes = replay.change({alignment.slot: changed}, lambda tensor: hold and has_no_positions(tensor))
        if (sizes := changes.sizes.get(replay.predictions[-1])) is None:
            return 0.0, changes
        if sizes.numel() != alignment.numbers.numel():
            sizes = sizes.amax(1 if loss in CLASSES else -1)
        share = float(sizes.flatten()[alignment.numbers[sample, position]].max() / sizes.max())
        return share if math.isfinite(share) else 1.0, changes

    for sample, position in places[len(places) // 3 :: len(places) // 2 + 1]:
        found = Leak(alignment.shift, position, influence(sample, position, alignment.shift)[0])
        if found.influence:
            directly, changes = influence(sample, position, alignment.shift, hold=True)
            found.by_summary = not directly
            found.is_causal = not (alignment.shift or influence(sample, position, 1)[0])

            def is_early(mask: Tensor, limit: int = position) -> bool:
                axes = (axis for axis, size in enumerate(mask.shape) if size in lengths)
                own = [_places(mask, axis) for axis in axes]
                return not own or not any((each > limit).all() for each in own) or _is_square(mask, length, limit)

            found.culprit = changes.first(is_early) if directly and alignment.shift else None
        yield found


def _is_square(mask: Tensor, length: int, limit: int) -> bool:
    """Attention's scores, in which an early position has looked at a later one."""
    return mask.shape[-2:] == (length, length) and bool(mask[..., : limit + 1, :].any())
