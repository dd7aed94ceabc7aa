"""`gradwhy run --explain`: the first update whose gradient is not all zero, or else the very first."""

import math

from gradwhy.observe.explain.shares import Explainer
from gradwhy.observe.loop import Loop

MAX_TRIES = 50
MAX_PASSES = 64  # of one update


def attach(observer: Loop, explainer: Explainer) -> None:
    explainer.start()
    observer.guard.patches.on_undo(explainer.stop)
    evidence = observer.evidence
    evidence.explanation = explainer.explanation
    tries = 0

    def before_backward() -> None:
        nonlocal tries
        explanation = explainer.explanation
        norms = [part.norm for part in explanation.backwards]
        steps = evidence.steps - explanation.step
        whole = steps > 1 or (steps == 1 and (not evidence.optimizers or observer.optimizers.update_is_whole()))
        # An update by hand that had no gradient cannot be seen, so every such backward counts as one.
        if not (whole or len(norms) >= (MAX_PASSES if useful(norms) else 8 if evidence.optimizers else 1)):
            return
        tries += 1
        if useful(norms) or tries == MAX_TRIES:
            evidence.explanation = explanation if useful(norms) else evidence.explanation
            explainer.stop()
        else:
            explainer.begin_again()
            explainer.explanation.step = evidence.steps

    def after_backward() -> None:
        if useful([part.norm for part in explainer.explanation.backwards]):
            evidence.explanation = explainer.explanation

    explainer.before_backward, explainer.after_backward = before_backward, after_backward


def useful(norms: list[float | None]) -> bool:
    """A gradient scaler's first tries overflow, and tell as little as zeros do."""
    return any(norm != 0 for norm in norms) and all(norm is None or math.isfinite(norm) for norm in norms)
