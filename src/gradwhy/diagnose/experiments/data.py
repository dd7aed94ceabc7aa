"""Does the same run end far better on standardised data? Does it do as well on shuffled labels?"""

import math
import statistics

from gradwhy.diagnose import progress
from gradwhy.diagnose.experiments import rates
from gradwhy.diagnose.experiments.study import PENDING, Study, Verdict, constant, is_clearly_below, level, not_tried
from gradwhy.diagnose.progress import REGRESSIONS, Progress
from gradwhy.evidence.trials import Change, Scale
from gradwhy.findings import Finding
from gradwhy.text.words import figure

LARGE, SMALL = 5.0, 0.05  # of a feature's mean or spread
OFF_CENTRE = 3.0  # spreads
SHARES = (0.6, 0.3)  # of the standardised run's fall, for a script that ended by itself and for one that was cut short
AS_WELL = 0.9  # of that fall
POOR = 0.75  # of a constant guess's loss; below it, the labels have taught something
MEMORISED = 0.5
LABELS_GAIN = 0.03  # of a constant guess's loss, over the whole run


def _worst(scale: Scale) -> tuple[float, float, float]:
    """How many times beyond the usual its most unusual feature is, and that feature's mean and spread."""
    pairs = [(mean, spread) for mean, spread in zip(scale.means, scale.spreads, strict=True) if spread > 0]
    if not pairs:
        return 0.0, 0.0, 0.0
    typical = sorted(pairs, key=lambda pair: abs(pair[0]) / pair[1])[len(pairs) // 2]
    largest, widest = max(pairs, key=lambda pair: max(abs(pair[0]), pair[1])), max(pairs, key=lambda pair: pair[1])
    return max(
        (max(abs(largest[0]), largest[1]) / LARGE, *largest),
        (SMALL / widest[1], *widest),
        (abs(typical[0]) / typical[1] / OFF_CENTRE, *typical),
    )


def _is_off(scale: Scale | None) -> bool:
    return scale is not None and _worst(scale)[0] > 1


def _relative(study: Study, curve: Progress, standardised: Progress) -> float:
    """Its end, as a share of what it takes no learning to get."""
    if constant(study.own) and (guess := constant(curve)):
        return level(curve) / guess
    return level(curve) / standardised.start if standardised.start > 0 else math.nan


def scale(study: Study) -> Verdict:
    if isinstance(probe := study.probe(), Verdict):
        return probe
    is_regression = study.criterion is not None and study.criterion.kind in REGRESSIONS and constant(study.own)
    inputs, targets = list(filter(_is_off, probe.scales)), probe.targets if is_regression else None
    targets = targets if _is_off(targets) else None
    if not (inputs or targets):
        if probe.scales:
            return Verdict(
                "the inputs are near 0 and 1 in mean and spread" + ", as are the targets" * bool(is_regression)
            )
        return not_tried(probe.failure or "the inputs are whole numbers, which have no scale")
    if study.why_no_loss:
        return not_tried(study.why_no_loss)
    if rates.is_ruled_out(study):
        return Verdict("the data is far from a mean of 0 and a spread of 1, and the model learns it all the same")
    change = Change("scale", loss=study.loss_place, inputs=tuple(each.key for each in inputs), targets=bool(targets))
    if (curve := study.curve(change)) is None:
        return study.why_not(change)
    own, theirs = _relative(study, study.own, curve), _relative(study, curve, curve)
    what = " and ".join(["inputs"] * bool(inputs) + ["targets"] * bool(targets))
    if targets:
        proof = f"with standardised {what} the same run ends at {figure(theirs)} times a constant guess's loss, and "
        proof += f"yours at {figure(own)} times"
    else:
        proof = f"with standardised inputs the same run ends at {figure(study.shown(level(curve)))}, and yours at "
        proof += figure(study.shown(level(study.own)))
    has_learned = is_clearly_below(curve, level(curve) / theirs) if theirs > 0 else False
    if not (has_learned and 1 - own < SHARES[not study.is_whole] * (1 - theirs)):
        return Verdict(proof, trials=(change,))
    ladder = rates.ladder(study)
    by_rate = min((_relative(study, each, curve) for each in ladder.curves.values()), default=math.inf)
    if 1 - by_rate >= AS_WELL * (1 - theirs) and rates.rate(study).finding:
        return Verdict(f"{proof}; another rate alone does as well", trials=(change,))
    notes = ["no other rate alone does as well"] * (ladder.is_complete and 1 - by_rate < AS_WELL * (1 - theirs))
    return Verdict(proof, _scale_finding(study, inputs, targets, proof, notes), trials=(change,))


def _scale_finding(study: Study, inputs: list[Scale], targets: Scale | None, proof: str, notes: list[str]) -> Finding:
    worst = max([*inputs, *filter(None, [targets])], key=lambda each: _worst(each)[0])

    def label(each: Scale) -> str:
        _, mean, spread = _worst(each)
        subject = "the targets have" if each is targets else "one of its features has"
        return f"{subject} a mean of {figure(mean)} and a spread of {figure(spread)}"

    what = " and ".join(["inputs"] * bool(inputs) + ["targets"] * bool(targets))
    fix = f"subtract each column's mean from the {what} and divide by its `std`, both taken from the training set"
    return study.context.finding(
        "input-scale",
        "warning" if is_clearly_below(study.own, constant(study.own) or math.inf) else "error",
        [],
        worst.site,
        f"the {what} are on a scale that keeps the model from learning: {proof}",
        fix + "; undo that on the predictions" * bool(targets),
        stuck=False,
        label=label(worst),
        related=[(each.site, label(each)) for each in [*inputs, *filter(None, [targets])]],
        notes=notes,
    )


def _average(curve: Progress, steps: int) -> float:
    """True labels show in how soon a loss falls, even if wrong ones are memorised in the end."""
    points = [point for point in curve.points if point.step <= steps]
    return statistics.fmean(point.mean for point in points[len(points) // 5 :] or curve.points)


def _against(study: Study, curve: Progress, guess: float) -> str:
    return f"{figure(study.shown(level(curve)))}, and a constant guess gets {figure(study.shown(guess))}"


def labels(study: Study) -> Verdict:
    if study.why_no_loss or study.evidence.framework != "torch":
        return not_tried(study.why_no_loss or "this needs PyTorch")
    guess = constant(study.own)
    if guess is None or study.criterion is None or len(study.own.criteria) > 1:
        return not_tried("the loss is not a single cross-entropy, or a single squared or absolute error")
    if level(study.own) < POOR * guess:
        return Verdict(f"they teach: the loss ends at {_against(study, study.own, guess)}")
    ladder = rates.ladder(study)
    if not ladder.is_complete:
        return PENDING
    best, real = ladder.best, study.own
    if best and best.optimizer is None and is_clearly_below(ladder.curves[best], level(real)):
        real = ladder.curves[best]
    if level(real) < MEMORISED * guess:
        return Verdict(f"they teach: at another rate the loss ends at {_against(study, real, guess)}")
    factor = best.factor if best and real is not study.own else 1.0
    shuffle, repeat = (Change(kind, factor, loss=study.loss_place) for kind in ("shuffle", "one-batch"))
    if (shuffled := study.curve(shuffle)) is None:
        if shuffle not in study.done:
            study.curve(repeat)
        return study.why_not(shuffle)
    ends = [figure(study.shown(level(each))) for each in (shuffled, real)]
    proof = "with shuffled labels the same run ends at {}, and with yours at {}".format(*ends)
    steps = min(real.points[-1].step, shuffled.points[-1].step) if shuffled.points else 0
    if not shuffled.is_finite or _average(shuffled, steps) - _average(real, steps) > LABELS_GAIN * guess:
        return Verdict(proof, trials=(shuffle,))
    if (repeated := study.curve(repeat)) is None:
        return study.why_not(repeat)
    if level(repeated) > MEMORISED * min(guess, level(real)):
        return Verdict(
            f"{proof}, but the model cannot even memorise one batch", was_tried=False, trials=(shuffle, repeat)
        )
    is_sure = study.own.curve.steps >= progress.LONG_ENOUGH * (1 if study.evidence.ending == "finished" else 2)
    if not is_sure:
        return Verdict(f"{proof}, but the run is too short to tell", was_tried=False, trials=(shuffle, repeat))
    finding = study.context.finding(
        "labels-unrelated",
        "warning",
        [],
        study.criterion.site,
        f"the labels teach no more than random ones: {proof}",
        "print a few inputs beside their labels, and check that both are shuffled, sorted and sliced alike",
        stuck=False,
        label=f"no sign in {study.own.curve.steps:,} steps that the inputs tell these targets",
        notes=[f"the model can learn: on one batch alone it gets to {figure(study.shown(level(repeated)))}"],
    )
    return Verdict(proof, finding, trials=(shuffle, repeat))
