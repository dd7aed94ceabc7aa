"""The second link: the autograd graph joins the parameter, and every term, to the loss."""

from collections.abc import Iterator

from gradwhy.diagnose import status, wording
from gradwhy.diagnose.case import Case, grouped
from gradwhy.diagnose.used import gets_no_gradient
from gradwhy.evidence import Alias, Blocker, BlockerKind, Mark, Parameter
from gradwhy.findings import Finding, Level

_GAPS: tuple[BlockerKind, ...] = ("cut", "disabled", "discrete")
_ALIAS_USES = {
    "compared": "so comparing the two always shows no change",
    "loaded": "so loading it restores nothing",
    "saved": "so the file gets the latest weights, not the ones that were kept",
    "piled": "so every entry of the history is the same",
    "shallow": "so it is never behind them",
    "followed": "so it is never behind them",
    "averaged": "so averaging into it writes to the live weights",
}


def by_blocker(pairs: list[tuple[Parameter, Blocker]]) -> Iterator[tuple[Blocker, list[Parameter]]]:
    chosen = {p.id: blocker for p, blocker in pairs}

    def line(p: Parameter) -> object:
        blocker = chosen[p.id]
        return blocker.kind, blocker.site and (blocker.site.file, blocker.site.line)

    for found in grouped((p for p, _ in pairs), line).values():
        yield max((chosen[p.id] for p in found), key=lambda blocker: blocker.arrives), found


def blocked_finding(
    case: Case, blocker: Blocker, found: list[Parameter], level: Level, since: int, notes: list[str] | None = None
) -> Finding:
    effect = f"stopped learning by step {since}" if since and all(p.moved for p in found) else "cannot learn"
    notes = [*wording.doubts(blocker), *(notes or [])]
    if any(p.coasting.count for p in found):
        notes.append("their values still change, but only by weight decay or old momentum")
    elif any(p.penalty_only.count for p in found):
        notes.append("their values still change, but only by the loss's penalty on their size")
    elif not case.anything_moved and case.evidence.backwards > 1:
        if any(model.running_statistics for model in case.evidence.models.values()):
            notes.append("the outputs still change, because BatchNorm updates its running statistics")
    return case.finding(
        wording.CODE_OF_KIND[blocker.kind],
        level,
        found,
        blocker.site or found[0].backward or case.evidence.last_backward,
        f"{case.words.cause(blocker)}, so {case.share(found)} {effect}",
        case.words.fix(blocker),
        label=wording.label(blocker),
        related=blocker.related,
        notes=notes,
        since=since,
    )


def blocked(case: Case) -> Iterator[Finding]:
    pairs = []
    for p in case.open():
        if gets_no_gradient(case, p):
            since = p.dry.since if p.reached else 0
            blocker = case.blocker(p, _GAPS, since) or case.blocker(p, ("zero",), since)
        elif case.should_learn(p) and case.holds(p.penalty_only):
            blocker = case.blocker(p, (*_GAPS, "zero"), p.penalty_only.since)
        elif p.trainable and case.holders(p) and p.bypassed.holds and not (p.zero.count or p.dry.count):
            blocker = case.blocker(p, (*_GAPS, "zero"), p.bypassed.since)
            blocker = blocker if blocker and (blocker.kind != "zero" or blocker.flat or p.bypassed.always) else None
        else:
            continue
        if blocker is not None:
            pairs.append((p, blocker))
    for blocker, found in by_blocker(pairs):
        symptoms = [next((s for s in (p.dry, p.penalty_only, p.bypassed) if s.count), p.dry) for p in found]
        since = min(0 if symptom.always else symptom.since_step for symptom in symptoms)
        hidden = all(symptom is p.bypassed for symptom, p in zip(symptoms, found, strict=True))
        notes = ["they still move, by the other ranks' gradients alone"] if hidden else []
        yield blocked_finding(case, blocker, found, "error", since, notes)


def graphless_loss(case: Case) -> Iterator[Finding]:
    """Explains a backward that raised because the loss has no graph."""
    crash = case.evidence.graphless
    if crash is None:
        return
    note = case.words.graphless
    sources = case.open(case.evidence.parameters[n] for n in crash.parameters if n in case.evidence.parameters)
    trainable = [p for p in sources if p.trainable and (case.holders(p) or not case.evidence.optimizers)]
    pairs = [(p, blocker) for p in trainable if (blocker := case.blocker(p, _GAPS, case.evidence.time))]
    everything = [p for p in case.open() if p.trainable and (case.holders(p) or p.moved)]
    frozen = [p for p in sources or case.open() if not p.trainable]
    idle = [p for p in frozen if any(not any(q.trainable for q in case.held_by(o)) for o in case.holders(p))]
    if rebound := [p for p in trainable if p.copy_updated_at and not p.updated_at]:
        message = "the update makes a new tensor with no graph, and that takes the weight's place"
        fix = case.words.update_and_clear
        label = "assigned to the weight's name, this ends its training"
        yield case.finding(
            "update-lost", "error", rebound, rebound[0].copy_updated_at, message, fix, label=label, notes=[note]
        )
    elif not pairs and (thawed := [p for p in trainable if p.frozen_at]):
        message = f"{case.share(thawed)} had not been unfrozen yet when the forward pass ran"
        fix = "run the forward pass again after unfreezing: a graph is only recorded for what is trainable then"
        yield case.finding(
            "frozen", "error", thawed, thawed[0].frozen_at, message, fix, label="frozen here", notes=[note]
        )
    elif (idle and crash.disabled_at is None) or (frozen and not (trainable if sources else everything)):
        found = idle or frozen
        message = "everything that this loss should train is frozen"
        fix = f"{case.words.thaw.format(case.module_of(found)[0])} before the forward pass that should train it"
        finding = case.finding("frozen", "error", found, found[-1].frozen_at, message, fix, notes=[note])
        yield _with_attempt(case, finding, found)
    elif pairs:
        yield from (blocked_finding(case, b, found, "error", crash.step, [note]) for b, found in by_blocker(pairs))
    elif crash.disabled_at is not None:
        blocker = Blocker("disabled", "no_grad", crash.disabled_at)
        yield blocked_finding(case, blocker, everything, "error", crash.step, [note])
    else:
        unseen = not crash.traced or case.evidence.blind_spots or case.evidence.failures
        message = "the loss has no graph, and the cause was not seen" if unseen else "no parameter leads to the loss"
        rerun = f"run it again with `--trace-from {crash.step}` to find the line"
        fix = rerun if not crash.traced else case.words.from_output
        fix = case.unseen(crash.step)[1] if case.evidence.blind_spots else fix
        yield case.finding("graph-cut", "error", everything, crash.site, message, fix, notes=[note])
    case.explained.update(p.id for p in case.parameters if not p.moved)  # the run ended before they had their turn


def _with_attempt(case: Case, finding: Finding, frozen: list[Parameter]) -> Finding:
    attempt = next((p.attempt for p in frozen if p.attempt and p.attempt.value and p.attempt.site), None)
    finding.label = "frozen here"
    if attempt is not None and attempt.site is not None:
        why, finding.fix = case.words.futile(attempt)
        finding.related.append(Mark(attempt.site, f"this unfreezes nothing: {why}"))
    return finding


def inert_terms(case: Case) -> Iterator[Finding]:
    evidence = case.evidence
    for term in evidence.inert_terms:
        blocker = term.blocker
        sources = [evidence.parameters[number] for number in term.parameters if number in case.names]
        trained = [p for p in sources if p.moved and status.of(case, p) == "learning"]
        lasting = evidence.traces - term.last_trace <= 2 * term.longest_gap
        if not (trained and lasting and (term.varies or blocker.exact) and term.seen >= min(2, evidence.traces)):
            continue
        if any(p.id in case.stopped and any(b.site == blocker.site for b in p.blockers) for p in sources):
            continue  # the same line has stopped parameters outright, and is reported for that
        effect = "trains only parameters that the next step does not update" if term.misdirected else "trains nothing"
        yield case.finding(
            "inert-loss-term",
            "error" if blocker.exact and blocker.kind != "disabled" and not term.misdirected else "warning",
            trained,
            blocker.site,
            f"{case.words.cause(blocker)}, so a term of the loss {effect}",
            case.words.fix(blocker),
            stuck=False,
            label=f"the term is {term.value:.3g}, and its gradient ends here",
            related=[*blocker.related, (term.added_at, "added to the loss here")],
            notes=wording.doubts(blocker),
        )


def aliased_snapshots(case: Case) -> Iterator[Finding]:
    known = case.evidence.parameters
    # Two parameters that both train on one memory are tied on purpose. One that does not train is meant to lag.
    followers = [p for p in known.values() if p.shares_with in known and p.id in case.names and not p.fed]
    followers = [p for p in followers if known[p.shares_with or 0].moved and (p.reaches_loss or p.read)]
    shared = [
        Alias(site, "followed", None, [p.id for p in found])
        for site, found in grouped(followers, lambda p: p.shared_at).items()
    ]
    for alias in [*shared, *case.evidence.aliases]:
        found = [case.evidence.parameters[number] for number in alias.parameters if number in case.names]
        fix = case.words.true_copy(wording.code(alias.site, ""), alias.use)
        if found:
            yield case.finding(
                "aliased-snapshot",
                "warning" if alias.use in ("saved", "shallow") else "error",
                found,
                alias.site,
                f"this copy shares its memory with the live weights, {_ALIAS_USES[alias.use]}",
                fix,
                stuck=False,
                label="not a copy: it changes with every step",
                related=[(alias.used_at, "read here as if it were old")],
            )
