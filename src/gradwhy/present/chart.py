"""What a picture of the loss shows. The page and the plots draw the same chart, each in its own way."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from gradwhy.findings import Finding, Level, Loss, Report, RunComparison, TrialCurve, ValidationLoss
from gradwhy.present import paths, phrases
from gradwhy.text import words

# Each can be seen on white and on near black. Red and amber are for findings.
TRAINING_COLOURS = ("#2f7fd6", "#1c9c6c", "#9668dc", "#a67c52", "#17a2b8")
VALIDATION_COLOURS = ("#d458ad", "#879a16", "#e0702f")
GREY = "#8b929b"
TONES: dict[Level, str] = {"error": "#e5344f", "warning": "#c47a00", "note": GREY}
MAX_UNNAMED = 32  # of each sort, drawn in grey behind the others
MAX_DOTS = 30  # points, up to which each gets a dot
MAX_ONSETS = 8  # different steps
HEADROOM = 1e4  # times the usual loss; an explosion beyond it would flatten all that came before
HUGE = 1e150  # arithmetic on an axis overflows near the largest float


class Curve(NamedTuple):
    text: str  # in the key; empty for one of many
    colour: str
    steps: list[int]
    values: list[float]  # NaN leaves a gap
    dotted: bool = False

    @property
    def shows_every_point(self) -> bool:
        return len(self.steps) <= MAX_DOTS and bool(self.text)


class Guess(NamedTuple):
    colour: str
    value: float
    steps: tuple[float, float]


class Onset(NamedTuple):
    number: int
    step: int
    colour: str
    text: str
    flag: str  # above its line; neighbours share the first one's


class Scale(NamedTuple):
    kind: Literal["linear", "log", "signed-log"]
    low: float
    high: float
    unit: float = 1.0  # a signed log is linear below this

    def stretch(self, value: float) -> float:
        if self.kind == "linear":
            return value
        return math.log10(value) if self.kind == "log" else math.asinh(value / self.unit)

    def place(self, value: float) -> float:
        """From 0 to 1."""
        return (self.stretch(value) - self.stretch(self.low)) / (self.stretch(self.high) - self.stretch(self.low))

    def ticks(self, most: int = 5, least_gap: float = 0.0) -> list[float]:
        if self.kind == "linear":
            rough = max((self.high - self.low) / most, least_gap)
            power = 10.0 ** math.floor(math.log10(rough))
            gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
            return [gap * n for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        smallest, largest = self.low if self.kind == "log" else self.unit, max(self.high, -self.low)
        powers = [10.0**n for n in range(math.floor(math.log10(smallest)), math.ceil(math.log10(largest)) + 1)]
        powers.sort(key=lambda power: abs(math.log10(power)))
        chosen: list[float] = []
        for tick in (0.0, *powers, *(-power for power in powers)):
            if self.low <= tick <= self.high:
                if all(abs(self.place(tick) - self.place(other)) > 0.8 / most for other in chosen):
                    chosen.append(tick)
        return sorted(chosen)


class Panel(NamedTuple):
    title: str
    scale: Scale | None  # None if no value is finite
    curves: list[Curve]
    guesses: Sequence[Guess] = ()
    broken: Sequence[int] = ()  # the steps at which a value is not finite

    @property
    def ticks(self) -> dict[float, str]:
        return {tick: _tick(tick) for tick in self.scale.ticks()} if self.scale else {}


class Entry(NamedTuple):
    """Of the key."""

    sample: Literal["solid", "dotted", "dashed", "broken", "number"]
    colour: str
    text: str
    number: int = 0


class Chart(NamedTuple):
    steps: Scale
    panels: list[Panel]  # the loss, and then the rate if there is one
    onsets: list[Onset]
    key: list[Entry]

    @property
    def ticks(self) -> dict[float, str]:
        return {tick: _step(tick) for tick in self.steps.ticks(most=4, least_gap=1)}


def names(curves: Sequence[Loss | ValidationLoss]) -> list[str]:
    """By their lines. Those of one line, as in a sweep, are numbered in the order in which they began."""
    found, seen = [""] * len(curves), Counter[str]()
    for index, curve in sorted(enumerate(curves), key=lambda pair: pair[1].steps[:1]):
        seen[name := paths.line(curve.site)] += 1
        found[index] = name if seen[name] == 1 else f"{name}#{seen[name]}"
    return found


def of(report: Report) -> Chart | None:
    losses, validations = report.losses, report.validations
    if not (losses or validations):
        return None
    labels = [_cut(name) for name in names([*losses, *validations])]
    trained = [
        Curve(f"{name}  {phrases.loss(loss)}" if colour != GREY else "", colour, loss.steps, _drawable(loss.values))
        for loss, name, colour in zip(losses, labels, _colours(TRAINING_COLOURS), strict=False)
    ]
    validated = [
        Curve(_validation(name, loss) if colour != GREY else "", colour, loss.steps, _drawable(loss.values), True)
        for loss, name, colour in zip(validations, labels[len(losses) :], _colours(VALIDATION_COLOURS), strict=False)
    ]
    pairs, curves = list(zip(losses, trained, strict=False)), trained + validated
    marked = _by_onset(report.findings)
    last = max([1, *marked, *(step for curve in curves for step in curve.steps)])
    steps = _steps_to(last)
    guesses = [
        Guess(curve.colour, _drawable([loss.constant])[0], _span(loss) if len(losses) > 1 else (0, last))
        for loss, curve in pairs
        if curve.text and loss.constant is not None and math.isfinite(loss.constant)
    ]
    broken = sorted({step for loss, _ in pairs for step in _broken(loss)})
    panels = [_loss_panel(curves, guesses, broken)]
    rates = _panel("learning rate", [curve._replace(values=_drawable(loss.rates)) for loss, curve in pairs])
    onsets = _onsets(marked, steps)

    key = [Entry("dotted" if curve.dotted else "solid", curve.colour, curve.text) for curve in curves if curve.text]
    if others := len(labels) - len(key):
        drawn = f", of which {len(curves) - len(key)} are drawn" if len(curves) < len(labels) else ""
        key.append(Entry("solid", GREY, words.count(others, "more curve") + drawn))
    if guesses:
        key.append(Entry("dashed", guesses[0].colour if len(guesses) == 1 else GREY, "a constant guess"))
    key += _key_of_marks(broken, onsets)
    return Chart(steps, [*panels, rates] if rates.scale else panels, onsets, key)


def of_trials(trials: list[TrialCurve]) -> Chart:
    """A panel for each trial, with the script's own curve behind it."""
    own, *others = (trial.loss for trial in trials)
    last = max([1, *(step for trial in trials for step in trial.loss.steps)])
    panels = []
    for trial, loss in zip(trials[1:], others, strict=True):
        # Standardised targets give a loss in other units.
        unit = own.constant / loss.constant if own.constant and loss.constant and trial.is_rescaled else 1
        curves = [
            Curve(trial.name, TRAINING_COLOURS[0], loss.steps, _drawable(value * unit for value in loss.values)),
            Curve(trials[0].name, GREY, own.steps, _drawable(own.values)),
        ]
        guesses = [Guess(GREY, _drawable([own.constant])[0], (0, last))] if own.constant else []
        panel = _loss_panel(curves, guesses, _broken(loss))
        panels.append(panel._replace(title=f"{trial.name}{panel.title.removeprefix('loss')}"))
    key = [Entry("solid", TRAINING_COLOURS[0], "the trial's loss"), Entry("solid", GREY, f"{trials[0].name}'s")]
    key += [Entry("dashed", GREY, "a constant guess")] * bool(own.constant)
    return Chart(_steps_to(last), panels, [], key)


def of_pair(found: RunComparison) -> Chart | None:
    """The loss and the rate of two runs. The second is drawn on top."""
    sides = zip(found.names[::-1], (found.bad, found.good), (VALIDATION_COLOURS[2], TRAINING_COLOURS[0]), strict=True)
    losses = [(_cut(name), report.losses[0], colour) for name, report, colour in sides if report.losses]
    if not losses:
        return None
    curves = [
        Curve(f"{name}  {phrases.loss(loss)}", colour, loss.steps, _drawable(loss.values))
        for name, loss, colour in losses
    ]
    rates = [curve._replace(values=_drawable(loss.rates)) for curve, (_, loss, _) in zip(curves, losses, strict=True)]
    last = max([1, *(step for curve in curves for step in curve.steps)])
    broken = sorted({step for _, loss, _ in losses for step in _broken(loss)})
    panels = [_loss_panel(curves, [], broken), _panel("learning rate", rates)]
    step = found.parts_at
    onsets = [] if step is None else [Onset(1, step, TONES["error"], f"the losses part at step {step:,}", "1")]
    key = [Entry("solid", curve.colour, curve.text) for curve in reversed(curves)] + _key_of_marks(broken, onsets)
    return Chart(_steps_to(last), panels[: 1 + bool(panels[1].scale)], onsets, key)


def _steps_to(last: int) -> Scale:
    return Scale("linear", -0.02 * last, 1.02 * last)


def _key_of_marks(broken: list[int], onsets: list[Onset]) -> list[Entry]:
    key = [Entry("broken", TONES["error"], "the loss is NaN or infinite")] * bool(broken)
    return key + [Entry("number", onset.colour, onset.text, onset.number) for onset in onsets]


def _colours(named: tuple[str, ...]) -> list[str]:
    return [*named, *[GREY] * MAX_UNNAMED]


def _cut(name: str) -> str:
    return words.printable(name if len(name) <= 40 else f"…{name[-39:]}")


def _validation(name: str, loss: ValidationLoss) -> str:
    ends = " -> ".join(words.figure(value) for value in [*loss.values[:1], *loss.values[1:][-1:]])
    return f"{name}  validation loss {ends} at step {loss.steps[-1]:,}"


def _drawable(values: Iterable[float | None]) -> list[float]:
    finite = (math.nan if value is None or math.isinf(value) else value for value in values)
    return [0.0 if abs(v) < 1 / HUGE else _within(v, HUGE) for v in finite]


def _span(loss: Loss) -> tuple[int, int]:
    return loss.steps[0], loss.steps[-1]


def _broken(loss: Loss) -> list[int]:
    """The last value of a sound curve may only be one that is still being read from a device."""
    known = loss.values if loss.trend == "not-finite" else loss.values[:-1]
    return [step for step, value in zip(loss.steps, known, strict=False) if not math.isfinite(value)]


def _loss_panel(curves: list[Curve], guesses: list[Guess], broken: list[int]) -> Panel:
    sizes = [[abs(value) for value in curve.values if abs(value) > 0] for curve in curves]
    usual = max((max(each[0], statistics.median_low(each)) for each in sizes if each), default=1)
    limit = 10.0 ** math.ceil(math.log10(HEADROOM * usual))
    if not any(size > limit for each in sizes for size in each):
        return _panel("loss", curves, guesses, broken)
    cut = [curve._replace(values=[_within(value, limit) for value in curve.values]) for curve in curves]
    panel = _panel("loss", cut, guesses, broken)
    return panel._replace(title=f"{panel.title}, cut off at a size of {_tick(limit)}")


def _within(value: float, limit: float) -> float:
    return math.copysign(limit, value) if abs(value) > limit else value


def _panel(title: str, curves: list[Curve], guesses: Sequence[Guess] = (), broken: Sequence[int] = ()) -> Panel:
    values = [value for curve in curves for value in curve.values if not math.isnan(value)]
    scale = _scale(values, [guess.value for guess in guesses]) if values or guesses else None
    logarithmic = scale is not None and scale.kind != "linear"
    return Panel(title + ", on a log scale" * logarithmic, scale, curves[::-1], guesses, broken)  # the first on top


def _scale(values: list[float], levels: list[float]) -> Scale:
    """A linear one includes 0, so that noise does not look like progress."""
    low, high = min(values + levels), max(values + levels)
    sizes = sorted(abs(value) for value in values if value) or [math.inf]
    small, largest = sizes[len(sizes) // 10], max(high, -low)
    if low > 0 and largest > 60 * small:
        margin = (high / low) ** 0.05
        return Scale("log", low / margin, high * margin)
    if largest > 300 * small:
        margin = (largest / small) ** 0.05
        unit = 10.0 ** math.floor(math.log10(small))
        return Scale("signed-log", min(low, 0) * margin, max(high, 0) * margin, unit)
    low, high = min(low, 0), max(high, 0) if largest else 1
    return Scale("linear", low - 0.06 * (high - low) * (low < 0), high + 0.08 * (high - low))


def _by_onset(findings: list[Finding]) -> dict[int, list[Finding]]:
    """The worst come first, and keep their place. A note that holds from the start would only be in the way."""
    found: dict[int, list[Finding]] = {}
    for finding in findings:
        if finding.onset is not None and (finding.onset or finding.level != "note"):
            found.setdefault(finding.onset, []).append(finding)
    return dict(sorted(list(found.items())[:MAX_ONSETS]))


def _onsets(marked: dict[int, list[Finding]], steps: Scale) -> list[Onset]:
    onsets: list[Onset] = []
    leader = 0
    for step, findings in marked.items():
        number = len(onsets) + 1
        codes = words.first_few(list(dict.fromkeys(f"{finding.level}[{finding.code}]" for finding in findings)), 3)
        text = f"from step {step:,}: {codes}" if step else f"from the start: {codes}"
        shares = bool(onsets) and steps.place(step) - steps.place(onsets[leader].step) < 0.1
        if shares:
            onsets[leader] = onsets[leader]._replace(flag=f"{leader + 1}\N{EN DASH}{number}")
        else:
            leader = number - 1
        onsets.append(Onset(number, step, TONES[findings[0].level], text, "" if shares else str(number)))
    return onsets


def _tick(value: float) -> str:
    if value == 0 or 1e-3 <= abs(value) < 1e5:
        return f"{value + 0:,g}"
    digits, power = f"{value:.1e}".split("e")
    return f"{float(digits):g}e{int(power)}"


def _step(step: float) -> str:
    return f"{round(step):,}" if step < 1e6 else f"{step / 1e6:,g}M"
