"""Give the same weight the same name in both checkpoints."""

import re
from collections import Counter
from collections.abc import Collection

from gradwhy.checkpoints.contents import Entry, Unread

_WRAPPER = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")  # DataParallel and DDP; torch.compile
_STATISTIC = re.compile(
    r"(^|\.)(running_(mean|var)|num_batches_tracked|moving_(mean|variance)|n_averaged)$|(^|\.)batch_stats\."
)
_USUAL_PREFIXES = ("model.", "state_dict.", "model_state_dict.")

Entries = dict[str, Entry]


def is_statistic(name: str) -> bool:
    return _STATISTIC.search(name) is not None


def natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in name.split(".")]


def align(old: Entries, new: Entries) -> tuple[Entries, Entries, list[str]]:
    """Both sides renamed, and a note if that took a guess."""
    sides = {"old": _unwrapped(old), "new": _unwrapped(new)}
    notes = []
    if all(isinstance(sides["old"][name], Unread) for name in sides["old"].keys() & sides["new"].keys()):
        for short, long in (("old", "new"), ("new", "old")):
            if prefix := _missing_prefix(sides[short], sides[long]):
                sides[short] = {prefix + name: entry for name, entry in sides[short].items()}
                notes.append(f"the {short} checkpoint was matched with `{prefix}*` of the {long} one")
                break
    if not sides["old"].keys() & sides["new"].keys():
        notes.append("the two checkpoints have no name in common")
    return sides["old"], sides["new"], notes


def _unwrapped(entries: Entries) -> Entries:
    bare = {name: _WRAPPER.sub("", name) or "tensor" for name in entries}
    uses = Counter(bare.values())  # a model can have a child of its own called `module`
    return {bare[name] if uses[bare[name]] == 1 else name: entry for name, entry in entries.items()}


def _missing_prefix(short: Collection[str], long: Collection[str]) -> str:
    """The prefix under which `long` has most of `short`, as when a LightningModule holds the model."""
    splits = ((name[: dot.end()], name[dot.end() :]) for name in long for dot in re.finditer(r"\.", name))
    votes = Counter(prefix for prefix, rest in splits if rest in short)
    best = max(votes, key=lambda prefix: (votes[prefix], prefix in _USUAL_PREFIXES), default="")
    return best if votes[best] * 2 > len(short) else ""
