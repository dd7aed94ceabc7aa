"""Does each hand-written backward agree with finite differences of its forward?"""

import math

from gradwhy.diagnose.experiments.study import Study, Verdict, not_tried
from gradwhy.evidence.trials import Function, Slopes
from gradwhy.text import words

WRONG = 0.1  # of the true gradient's size
SMOOTH = 0.02  # by which differences of two widths may disagree
FLAT = 0.05  # of the backward's size; such a forward is a staircase, and its backward a stand-in


def _pairs(slopes: Slopes) -> list[tuple[float, float]]:
    """Where the forward is flat or has a kink, a backward may pass what it likes."""
    triples = zip(slopes.given, slopes.measured, slopes.coarse, strict=True)
    return [(given, fine) for given, fine, coarse in triples if fine and abs(fine - coarse) <= SMOOTH * abs(fine)]


def _error(slopes: Slopes) -> float:
    pairs = _pairs(slopes)
    if len(pairs) < min(3, len(slopes.given)) or not any(slopes.given):
        return 0.0
    return math.hypot(*(given - true for given, true in pairs)) / math.hypot(*(true for _, true in pairs))


def _is_stand_in(function: Function) -> bool:
    flat = (
        math.hypot(*(true for _, true in _pairs(each))) < FLAT * math.hypot(*each.given) for each in function.slopes
    )
    return function.is_identity or not function.is_linear or any(flat)


def backward(study: Study) -> Verdict:
    if isinstance(probe := study.probe(), Verdict):
        return probe
    if study.evidence.ranks > 1:
        return not_tried("with several ranks, a `Function` may not be called alone")
    if not probe.functions:
        return Verdict("none of yours was called")
    remarks = []
    for function in probe.functions:
        worst = max(function.slopes, key=_error, default=None)
        if function.failure or worst is None:
            remarks.append(f"`{function.name}` could not be tried, as {function.failure}")
        elif _is_stand_in(function):
            remarks.append(f"`{function.name}` changes or stands in for the gradient, which looks meant")
        elif _error(worst) <= WRONG:
            remarks.append(f"`{function.name}` agrees with finite differences")
        else:
            return _wrong(study, function, worst)
    return Verdict("; ".join(remarks), was_tried=not all(function.failure for function in probe.functions))


def _wrong(study: Study, function: Function, slopes: Slopes) -> Verdict:
    given, true = max(_pairs(slopes), key=lambda pair: abs(pair[0] - pair[1]))
    detail = (
        f"`{function.name}.backward` gives {words.figure(given)} where finite differences give {words.figure(true)}"
    )
    right = [str(each.argument + 1) for each in function.slopes if _pairs(each) and _error(each) <= WRONG]
    finding = study.context.finding(
        "wrong-gradient",
        "error",
        [],
        function.call,
        f"a hand-written gradient is wrong: {detail}",
        f"mend what `backward` returns in place {slopes.argument + 1}, and what `forward` saves for it; test it with "
        f"`torch.autograd.gradcheck({function.name}.apply, inputs)` on doubles",
        stuck=False,
        label=f"the gradient of argument {slopes.argument + 1} is off by {_error(slopes):.0%}",
        related=[(function.backward, "it is returned here")],
        notes=[f"it is right for argument {' and '.join(right)}"] if right else [],
    )
    return Verdict(detail, finding)
