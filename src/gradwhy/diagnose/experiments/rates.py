"""Does the same run end far better at another learning rate?"""

import math
from typing import NamedTuple

from gradwhy.diagnose.experiments.study import PENDING, Study, Verdict, constant, is_clearly_below, level, not_tried
from gradwhy.diagnose.progress import Progress
from gradwhy.evidence import Optimizer
from gradwhy.evidence.trials import Change
from gradwhy.findings import Finding
from gradwhy.text.words import figure

POWERS = 5  # of ten, in each direction
MAX_OPTIMIZERS = 3  # that are tried one by one
AS_GOOD = 0.03  # of the best trial's gain
SAME = 0.05  # of a loss: closer ones are level
# A rate is an alarm if its fall in the loss is below this share of a trial's. The figures are for a script that ended
# by itself and for one that was cut short, by the power of ten between the two rates.
SHARES = {-2: (0.75, 0.5), -1: (0.3, 0.1), 1: (0.1, 0.03), 2: (0.4, 0.1)}
SCHEDULED = 8  # times the rate that the optimizer was given: a schedule that goes further has set the rate


class Ladder(NamedTuple):
    curves: dict[Change, Progress]
    asked: list[Change]
    is_complete: bool

    @property
    def best(self) -> Change | None:
        return min(self.curves, key=lambda change: level(self.curves[change]), default=None)


def is_ruled_out(study: Study) -> bool:
    """No loss of a known kind goes below 0, so no trial can fall much further."""
    guess, own = constant(study.own), study.own
    is_bounded = guess is not None and not own.objective.other_terms
    return is_bounded and level(own) <= (1 - max(map(max, SHARES.values()))) * min(guess or 0, own.start)


def ladder(study: Study) -> Ladder:
    """Ten times further in each round, for as long as that helps, or nothing has helped yet and it does no harm."""
    own, optimizers = study.own, study.own.optimizers
    subjects = [None, *(each.order for each in optimizers if 1 < len(optimizers) <= MAX_OPTIMIZERS)]
    last = {(subject, sign): own for subject in subjects for sign in (-1, 1)}
    curves: dict[Change, Progress] = {}
    asked: list[Change] = []
    for power in range(1, POWERS + 1):
        changes = {(subject, sign): Change(factor=10.0 ** (sign * power), optimizer=subject) for subject, sign in last}
        found = {key: curve for key, change in changes.items() if (curve := study.curve(change))}
        curves |= {changes[key]: curve for key, curve in found.items()}
        asked += changes.values()
        if any(change not in study.done for change in changes.values()):
            return Ladder(curves, asked, False)
        has_learned = any(
            is_clearly_below(each, min(constant(own) or math.inf, own.start)) for each in [own, *curves.values()]
        )
        last = {
            key: curve for key, curve in found.items() if _goes_on(last[key], curve, has_learned, key[1] < 0, power)
        }
    return Ladder(curves, asked, True)


def _goes_on(before: Progress, after: Progress, has_learned: bool, is_lower: bool, power: int) -> bool:
    if 0 <= level(after) < AS_GOOD / 2 * min(constant(after) or 0, after.start):
        return False  # next to nothing is left to gain
    if is_clearly_below(after, level(before)) or (is_lower and not after.is_finite):
        return True
    is_still = abs(level(after) - after.start) < SAME * abs(after.start)
    is_level = level(after) < level(before) + SAME * abs(level(before))
    has_hope = power < 3 and not is_still if is_lower else power < 2 or is_still or level(after) < level(before)
    return is_level and has_hope and not has_learned


def _is_alarm(study: Study, change: Change, curve: Progress, is_whole: bool) -> bool:
    own, guess, power = study.own, constant(study.own), round(math.log10(change.factor))
    reference = own.start
    if guess and is_clearly_below(curve, guess) and (power < 0 or is_whole):
        reference = min(guess, reference)
    elif guess and power > 0 and not is_clearly_below(curve, guess):
        return False  # it only gets to a constant guess sooner
    if power > 0 and (level(curve) < 0 or _is_warming_up(study)):
        return False  # such a loss may have no floor
    share = SHARES[max(min(power, 2), -2)][not is_whole]
    return is_clearly_below(curve, reference) and reference - level(own) < share * (reference - level(curve))


def _nearest_of_the_best(study: Study, levels: dict[Change, float]) -> Change:
    """A rate that is further off for the last bit of the fall is seldom the better one in a long run."""
    lowest = min(levels.values())
    slack = AS_GOOD * max(min(study.own.start, level(study.own)) - lowest, 0)
    good = (change for change, each in levels.items() if each <= lowest + slack)
    return min(good, key=lambda change: (abs(math.log10(change.factor)), levels[change]))


def _is_warming_up(study: Study) -> bool:
    rates = [point.rate or 0.0 for point in study.own.stretch(0.5, 1)]
    return study.evidence.ending != "finished" and rates[-1] == max(rates) > 1.2 * rates[0]


def rate(study: Study) -> Verdict:
    if study.why_no_loss:
        return not_tried(study.why_no_loss)
    own = figure(study.shown(level(study.own)))
    if is_ruled_out(study):
        guess = figure(study.shown(constant(study.own) or 0))
        return Verdict(
            f"it is good enough, so no other was tried: the loss ends at {own}, and a constant guess at {guess}"
        )
    curves, asked, is_complete = ladder(study)
    alarms = [
        c for c, curve in curves.items() if _is_alarm(study, c, curve, study.is_whole and not study.done[c].failure)
    ]
    if not (alarms or (curves and is_complete)):
        return study.why_not(asked[0]) if is_complete else PENDING
    candidates = [change for change in curves if not alarms or (change.factor > 1) == (alarms[0].factor > 1)]
    best = _nearest_of_the_best(study, {change: level(curves[change]) for change in candidates})
    proof = (
        f"at {_rate(study, best)} the same run ends at {figure(study.shown(level(curves[best])))}, and yours at {own}"
    )
    if alarms:
        return Verdict(proof, _finding(study, best, proof), trials=tuple(curves))
    if _is_alarm(study, best, curves[best], is_whole=True):
        return Verdict(f"{proof}, but in a longer run yours may catch up", was_tried=False, trials=tuple(curves))
    if level(curves[best]) >= level(study.own):
        others = " or ".join(_rate(study, change) for change in curves if change.optimizer is None)
        proof = f"the same run ends no better at {others}"
    warning = "; it is still warming up, so it was not judged too low" if _is_warming_up(study) else ""
    return Verdict(proof + warning, trials=tuple(curves))


def _subject(study: Study, change: Change) -> Optimizer | None:
    return next((each for each in study.own.optimizers if change.optimizer in (None, each.order)), None)


def _peak(optimizer: Optimizer | None) -> float:
    return max((group.peak_rate for group in optimizer.groups), default=0.0) if optimizer else 0.0


def _number(rate: float) -> str:
    digits, power = f"{rate:.1e}".split("e")
    return f"{rate:.2g}" if 0.01 <= rate < 99.5 else f"{float(digits):g}e{int(power)}"


def _times(factor: float) -> str:
    return f"{factor:,.0f} times the rate" if factor > 1 else f"1/{1 / factor:,.0f} of the rate"


def _rate(study: Study, change: Change) -> str:
    peak = _peak(_subject(study, change)) if change.optimizer is not None or len(study.own.optimizers) == 1 else 0
    return _number(peak * change.factor) if peak else _times(change.factor)


def name_of(study: Study, change: Change) -> str:
    subject = _subject(study, change) if change.optimizer is not None else None
    text = _rate(study, change)
    return (text if text.endswith("rate") else f"a rate of {text}") + (f" for `{subject.name}`" if subject else "")


def _finding(study: Study, change: Change, proof: str) -> Finding:
    optimizer = _subject(study, change)
    peak, is_high = _peak(optimizer), change.factor < 1
    others = [each for each in study.own.optimizers if change.optimizer is None and each is not optimizer]
    related = [(each.built, "and this one") for each in others]
    if optimizer is None:
        site = next(filter(None, (p.updated_at or p.written_at for p in study.evidence.parameters.values())), None)
        label, fix = "the update" if site else "the update follows this", f"use about {_times(change.factor)}"
    else:
        site, label = optimizer.built, f"the rate is {_number(peak)}"
        fix = (
            f"use about {_times(change.factor)}" if others else f"set the rate to about {_number(peak * change.factor)}"
        )
        built = study.evidence.trial.built_rates.get(optimizer.order, peak) if study.evidence.trial else peak
        if optimizer.rate_site and (peak > SCHEDULED * built if is_high else built > SCHEDULED * peak):
            site, label = optimizer.rate_site, f"this takes the rate to {'' if is_high else 'at most '}{_number(peak)}"
            related.append((optimizer.built, f"it is {_number(built)} here"))
            fix = f"mend the schedule, so that it peaks at about {_number(peak * change.factor)}: what a `LambdaLR` "
            fix += "returns is a factor on the optimizer's rate, usually from 0 to 1"
    guess = constant(study.own)
    return study.context.finding(
        "rate-too-high" if is_high else "rate-too-low",
        "error" if guess and not is_clearly_below(study.own, guess) else "warning",
        [],
        site or study.own.curve.site,
        f"the learning rate is far too {'high' if is_high else 'low'}: {proof}",
        fix,
        stuck=False,
        label=label,
        related=related,
        factor=change.factor,
        notes=[f"a constant guess gets {figure(study.shown(guess))}"] if guess else [],
    )
