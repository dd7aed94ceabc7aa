"""One process's evidence, indexed for the rules, and the parameters that they have explained so far."""

import contextlib
import itertools
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from gradwhy import errors
from gradwhy.diagnose.dialects import dialect_of
from gradwhy.evidence import Blocker, BlockerKind, Evidence, Mark, Optimizer, Parameter, Site, Streak
from gradwhy.findings import Finding, Level

K = TypeVar("K", bound=Hashable)

SHORT_RUN = 10  # steps; a run cut off before then may not have left its warm-up
CONVERGED = 1e-6  # of the first loss
DRAWN = ("random", "redrawn")  # stand-ins for weights, which ask for no gradient


@contextlib.contextmanager
def guarded(part: str, failures: list[str]) -> Iterator[None]:
    """A bug in one part must not cost the user the report. Its message is left out, as that may hold anything."""
    try:
        yield
    except errors.UNFORESEEN as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        failures.append(f"{type(error).__name__} in {part} ({Path(place.filename).name}:{place.lineno})")


class Context:
    def __init__(self, evidence: Evidence) -> None:
        # An optimizer that was lying around when watching began, and took no part, says nothing about this run.
        reached = {p.id for p in evidence.parameters.values() if p.reached}
        in_use = {number for o in evidence.optimizers if o.steps for number in o.parameters}
        optimizers = [
            o for o in evidence.optimizers if o.steps or not o.adopted or (reached - in_use) & set(o.parameters)
        ]
        self.evidence = evidence = replace(evidence, optimizers=optimizers, parameters=_as_trained(evidence))
        self.words = dialect_of(evidence.framework)
        self._holders: defaultdict[int, list[Optimizer]] = defaultdict(list)
        for optimizer in evidence.optimizers:
            for number in optimizer.parameters:
                self._holders[number].append(optimizer)
        everyone = list(evidence.parameters.values())
        self.anything_moved = any(p.moved for p in everyone)
        self._trained_models = {p.model for p in everyone if p.model is not None and (p.moved or self._holders[p.id])}
        self.replaced = _replaced_parameters(evidence)
        self._masters = _unknown_masters(everyone, self._holders)
        self._passing = _passing_copies(evidence, self._holders)
        active = {p.model for p in everyone if p.reached or p.reaches_loss or self._holders[p.id]}
        self.parameters = [p for p in everyone if self._takes_part(p, active)]
        self.names = _names(evidence, self.parameters)
        self.unobserved = {p.id for p in self.parameters if self._is_unobserved(p)}
        self.explained = {p.id for p in self.parameters if p.id in self.unobserved and not self._holders[p.id]}
        self.findings: list[Finding] = []  # of the rules that have run so far
        self.stopped: set[int] = set()
        self.negligible: set[int] = set()
        self.misbuilt: list[Optimizer] = []  # they hold the wrong tensors, so their other symptoms say nothing new
        self._hand_trained = {
            p.model for p in everyone if p.moved and not self._holders[p.id] and not p.no_gradient.holds
        }
        self._reached_models = {p.model for p in everyone if p.reached}

    def _takes_part(self, p: Parameter, active: set[int | None]) -> bool:
        if p.empty or p.id in self._masters or p.id in self.replaced:
            return False
        discarded = p.retired and not p.reached
        if self._holders[p.id]:
            return not discarded
        if p.probed and p.gradient and not self.anything_moved:
            return False
        once = p.reached_steps == p.instances == 1 and p.registration != "temporary"
        if once and self.evidence.steps > 2 and not (p.moved or p.model in self._trained_models):
            return False  # an experiment on the side, such as a `gradcheck`
        if p.model in self._passing:
            return False
        if p.registration in DRAWN:
            return p.reaches_loss
        if self.evidence.graphless and p.id in self.evidence.graphless.parameters and not p.input_like:
            return True
        if p.registration == "temporary":
            return p.reached > 0
        if p.model is not None:
            return p.model in active and not discarded
        return not p.input_like and (
            p.moved > 0 or p.reached > 2 or bool(p.copy_updated_at) or (p.reaches_loss and not p.reached)
        )

    def _is_unobserved(self, p: Parameter) -> bool:
        """It gets a gradient, and what becomes of that cannot be seen."""
        if not (p.trainable and p.reached) or p.moved:
            return False
        return (
            p.unreadable
            if self._holders[p.id]
            else bool(self._masters) or (p.unreadable and not self.evidence.optimizers)
        )

    def holders(self, p: Parameter) -> list[Optimizer]:
        return self._holders[p.id]

    def decays(self, p: Parameter) -> bool:
        return any(group.decays and p.id in group.parameters for holder in self.holders(p) for group in holder.groups)

    def held_by(self, optimizer: Optimizer, numbers: Iterable[int] | None = None) -> list[Parameter]:
        known = self.evidence.parameters
        return [known[number] for number in (optimizer.parameters if numbers is None else numbers) if number in known]

    def open(self, parameters: Iterable[Parameter] | None = None) -> list[Parameter]:
        """Those that no finding has explained yet."""
        chosen = self.parameters if parameters is None else parameters
        return [p for p in chosen if p.id not in self.explained and p.id in self.names]

    def known(self, numbers: Iterable[int]) -> list[Parameter]:
        """Those of them that take part in the run."""
        return [self.evidence.parameters[number] for number in numbers if number in self.names]

    def named_in(self, finding: Finding) -> list[Parameter]:
        names = set(finding.parameters)
        return [p for p in self.parameters if self.names[p.id] in names]

    def has_alarm_in(self, models: set[int | None]) -> bool:
        """Whether an earlier error or warning names a parameter of one of these."""
        named = {name for finding in self.findings if finding.level != "note" for name in finding.parameters}
        return any(p.model in models and self.names[p.id] in named for p in self.parameters)

    def excuse(self, parameters: list[Parameter]) -> None:
        """They stand still because they make no difference to the loss."""
        for known in (self.explained, self.negligible):
            known.update(p.id for p in parameters)

    def should_learn(self, p: Parameter) -> bool:
        """A teacher under `no_grad` that no optimizer holds is left out on purpose, though it is not frozen."""
        if not p.trainable:
            return False
        if p.demanded:
            return True
        if self.holders(p):
            return True
        if self.evidence.optimizers and not self._hand_trained:
            return False
        if self.anything_moved:
            return p.model in self._hand_trained
        return self.evidence.backwards > 2 and not p.evaluating and p.model in (self._reached_models or {p.model})

    @property
    def cut_short(self) -> bool:
        return self.evidence.ending != "finished"

    @property
    def too_early(self) -> bool:
        return self.cut_short and self.evidence.steps < SHORT_RUN and self.evidence.time < 20 * SHORT_RUN

    @property
    def converged(self) -> bool:
        return self.evidence.last_loss < CONVERGED * self.evidence.first_loss

    def holds(self, streak: Streak) -> bool:
        return streak.holds or (streak.always and self.evidence.steps <= 1)

    def blocker(self, p: Parameter, kinds: tuple[BlockerKind, ...], since: int = 0) -> Blocker | None:
        """Of several, the one in the backward that the parameter's own optimizer went by."""
        found = [blocker for blocker in p.blockers if blocker.kind in kinds and blocker.time >= since]
        return max(found, key=lambda b: (b.before_step > 0, b.exact, b.flat, b.time, b.seen), default=None)

    def unseen(self, step: int) -> tuple[str, str]:
        """For a symptom with no known cause: where the cause may hide, and how to look there."""
        if self.evidence.blind_spots:
            spot = self.evidence.blind_spots[0]
            rerun = "with `--eager`" if spot.endswith("torch.compile") else "without that"
            return f"it may lie in {spot}", f"run it again {rerun} to find the line"
        note = f"it may lie in {self.words.hiding_places}"
        return note, f"run it again without those, or with `--trace-from {step}`"

    def share(self, parameters: list[Parameter]) -> str:
        if len(parameters) == 1:
            return f"`{self.names[parameters[0].id]}`"
        total = len({p.id for p in parameters} | {p.id for p in self.parameters if p.trainable})
        return f"{len(parameters)} of {total} parameters"

    def finding(
        self,
        code: str,
        level: Level,
        parameters: list[Parameter],
        site: Site | None,
        message: str,
        fix: str,
        *,
        stuck: bool = True,
        related: Iterable[tuple[Site | None, str] | Mark] = (),
        **details: Any,
    ) -> Finding:
        """Make a finding, and claim its parameters if it stops them."""
        if stuck:
            self.explained.update(p.id for p in parameters)
            self.stopped.update(p.id for p in parameters)
        pairs = [(item.site, item.label) if isinstance(item, Mark) else item for item in related]
        if site is not None and site.library is not None:
            pairs.insert(0, (site.library, "inside the library, here"))
        taken = {(site.file, site.line)} if site else set()
        marks = []
        for place, label in pairs:
            if place is not None and (place.file, place.line) not in taken:
                taken.add((place.file, place.line))
                marks.append(Mark(place, label))
        names = [self.names[p.id] for p in parameters if p.id in self.names]
        if any(p.demanded for p in parameters):
            level, details["notes"] = "error", [*details.get("notes", []), self.words.demanded]
        details["shards_only"] = bool(parameters) and all(p.sharded for p in parameters)
        details["ranks"] = [] if self.evidence.rank is None else [self.evidence.rank]
        return Finding(code, level, message, fix, site, names, related=marks, stuck=stuck, **details)

    def module_of(self, parameters: list[Parameter]) -> tuple[str, Site | None]:
        """The name of the smallest module that holds all of these, and the line that built it."""
        first = parameters[0]
        model = self.evidence.models.get(first.model or -1)
        if len(parameters) == 1 or model is None or any(p.model != first.model for p in parameters):
            return self.names[first.id], first.built
        path = common_prefix(parameters).removesuffix(".")
        return (attribute_path(model.name, path), model.modules.get(path)) if path else (model.name, model.built)


def _unknown_masters(everyone: list[Parameter], holders: dict[int, list[Optimizer]]) -> set[int]:
    """An optimizer's own buffers, through which a model's weights move in a way that could not be followed."""
    if not any(p.model is not None and p.moved and not holders[p.id] for p in everyone):
        return set()
    return {p.id for p in everyone if holders[p.id] and p.handed_gradient and p.model is None and not p.reached}


def _passing_copies(evidence: Evidence, holders: dict[int, list[Optimizer]]) -> set[int | None]:
    """Models that one line makes again for each step, beside one that an optimizer holds, as in meta-learning."""
    everyone = evidence.parameters.values()
    kept = {p.model for p in everyone if holders[p.id] or p.reached_steps > 2}
    brief = {number: model.built for number, model in evidence.models.items() if number not in kept}
    lines = Counter(brief.values())
    return {number for number, line in brief.items() if lines[line] > 3 and any(holders.values())}


def _as_trained(evidence: Evidence) -> dict[int, Parameter]:
    """A model that is dropped after training, as for the best checkpoint, has not had its layers replaced."""
    alive = {p.model for p in evidence.parameters.values() if not p.retired}
    holders = {number: optimizer for optimizer in evidence.optimizers for number in optimizer.parameters}
    dropped = (p for p in evidence.parameters.values() if p.id in holders and p.model not in alive and not p.reached)
    used = (p for p in dropped if p.reaches_loss or holders[p.id].waiting_loss)
    return evidence.parameters | {p.id: replace(p, retired=False) for p in used}


def _replaced_parameters(evidence: Evidence) -> dict[int, Parameter]:
    """Those of a model that has been built again, each with the one that has taken its place."""
    everyone = evidence.parameters.values()
    held = {number for optimizer in evidence.optimizers for number in optimizer.parameters}
    models = grouped((p for p in everyone if p.model is not None), lambda p: p.model)
    found: dict[int, Parameter] = {}
    for number, model in evidence.models.items():
        if newer := [p for p in models.get(model.replaced_by, ()) if p.reached]:
            found |= {
                old.id: next((p for p in newer if p.path == old.path), newer[0]) for old in models.get(number, ())
            }
    # A model that was gone before watching began lives on only in its optimizer, without names.
    orphans = [p for p in everyone if p.id in held and p.declared and p.model is None]
    orphans = [p for p in orphans if not (p.reached or p.read or p.reaches_loss or p.handed_gradient)]
    for members in models.values() if orphans else ():
        if any(p.reached for p in members) and not any(p.id in held or p.moved for p in members):
            if len(orphans) in (len(members), sum(p.trainable for p in members)):
                found |= dict(zip((p.id for p in orphans), (p for p in members[-len(orphans) :]), strict=True))
    return found


def grouped(parameters: Iterable[Parameter], key: Callable[[Parameter], K]) -> dict[K, list[Parameter]]:
    groups: defaultdict[K, list[Parameter]] = defaultdict(list)
    for p in parameters:
        groups[key(p)].append(p)
    return groups


def common_prefix(parameters: list[Parameter]) -> str:
    """The path of the module around them all, with its dot."""
    levels = zip(*(p.path.split(".")[:-1] for p in parameters), strict=False)
    return "".join(f"{level[0]}." for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def attribute_path(root: str, path: str) -> str:
    """As it is written in Python: `net.0.weight` is `net[0].weight`."""
    return root + "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in path.split("."))


def _names(evidence: Evidence, listed: list[Parameter]) -> dict[int, str]:
    """Models that share a name, as the folds of a cross-validation do, are told apart by a number."""
    roots: dict[int | None, str] = {}
    seen: Counter[str] = Counter()
    for number in sorted({p.model for p in listed if p.model in evidence.models and p.model is not None}):
        name = evidence.models[number].name
        seen[name] += 1
        roots[number] = name if seen[name] == 1 else f"{name}#{seen[name]}"
    names = {}
    # A layer that was replaced gives its name up. One that was freed at once was never marked as retired.
    in_models = (p for p in listed if p.model in roots and p.registration == "registered" and not p.retired)
    newest = {(p.model, p.path): p.id for p in sorted(in_models, key=lambda p: p.id)}
    for p in sorted(listed, key=lambda p: p.retired or newest.get((p.model, p.path), p.id) != p.id):
        root, path = (roots[p.model], f".{p.path}") if p.model in roots else (p.path or _unnamed(p), "")
        seen[f".{root}{path}"] += 1
        count = seen[f".{root}{path}"]
        names[p.id] = root + path if count == 1 else f"{root}#{'old' if path else ''}{count - bool(path)}{path}"
    return names


def _unnamed(p: Parameter) -> str:
    shape = "x".join(map(str, p.shape)) or "scalar"
    return f"<{shape} built on line {p.built.line}>" if p.built else f"<{shape}>"
