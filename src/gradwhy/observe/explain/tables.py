"""Put the figures of an explanation together, from those of one tensor at a time."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradwhy.evidence import Part, SharedUse, Site, TermPart
from gradwhy.observe.measure import Tensor

MAX_MODULES = 8
LONG_LOOP = 4  # more parts than this from one line are folded into one row
CANCELLED = 0.01  # of the parts' norms

Label = tuple[str, Site | None]


class Piece(NamedTuple):
    label: str
    site: Site | None
    gradient: Tensor | None  # None is zero


@dataclass
class Sums:
    square: float = 0.0
    along: float = 0.0  # the dot product with the total

    def add(self, other: "Sums") -> None:
        self.square += other.square
        self.along += other.along

    def part(self, name: str, total_square: float) -> Part:
        """A share is the projection on the total, so shares add up to 1, and one that opposes it is negative."""
        norm, known = math.sqrt(self.square), 0 < total_square < math.inf and math.isfinite(self.along)
        cosine = self.along / norm / math.sqrt(total_square) if known and norm else None
        return Part(name, norm, self.along / total_square if known else None, cosine and max(min(cosine, 1), -1))


def modules_of(names: list[str]) -> dict[str, str]:
    """The module of each parameter, at the greatest depth that keeps the table short."""
    chosen = dict.fromkeys(names, "")
    for depth in range(1, max((name.count(".") for name in names), default=0) + 2):
        deeper = {name: ".".join(name.split(".")[: max(min(depth, name.count(".")), 1)]) for name in names}
        if len(set(deeper.values())) > MAX_MODULES and len(set(chosen.values())) > 1:
            break
        chosen = deeper
    return chosen


def source_order(site: Site | None) -> tuple[int, int]:
    return (site.line, site.column) if site else (0, 0)


def folded(keys: list[Hashable]) -> list[list[int]]:
    """Indices, with those of a long loop together."""
    counts = Counter(keys)
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault((key, None if counts[key] > LONG_LOOP else index), []).append(index)
    return list(groups.values())


def term_part(label: str, site: Site | None, sums: dict[str, Sums], squares: dict[str, float]) -> TermPart:
    """`squares` are the total gradient's, by parameter."""
    modules = modules_of(list(squares))
    whole, by_module = Sums(), {module: Sums() for module in modules.values()}
    totals: defaultdict[str, float] = defaultdict(float)
    for name, module in modules.items():
        totals[module] += squares[name]
        for target in (whole, by_module[module]):
            target.add(sums.get(name, Sums()))
    rows = [module_sums.part(module, totals[module]) for module, module_sums in by_module.items()]
    return TermPart(whole.part(label, sum(squares.values())), site, rows)


def shared_use(uses: Sequence[Label], sums: dict[str, list[Sums]], squares: dict[str, float]) -> SharedUse:
    """For parameters that are all used by the same lines. A long loop's row has the root of its summed squares."""
    total = sum(squares.get(name, math.nan) for name in sums)
    shared = SharedUse(list(sums))
    for group in folded([site for _, site in uses]):
        together = Sums()
        for parts in sums.values():
            for index in group:
                together.add(parts[index])
        label, site = uses[group[0]]
        part = together.part(label, total)
        shared.uses.append(TermPart(part, site, count=len(group)))
        part.cosine = part.cosine if len(group) == 1 else None
    for name, parts in sums.items():
        if math.sqrt(squares.get(name, math.nan)) < CANCELLED * sum(math.sqrt(part.square) for part in parts):
            shared.cancelling.append(name)
    return shared


def describe_reduction(kind: str, count: int, how: str = "") -> str:
    effect = "leave its gradient about the same" if kind == "mean" else "make its gradient larger"
    return f"the {kind} of {count:,} values{how}; more of them, as in a larger batch, {effect}"
