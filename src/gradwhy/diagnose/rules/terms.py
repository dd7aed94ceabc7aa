"""Each term of the loss trains the weights that it is computed from."""

from collections.abc import Iterator

from gradwhy.diagnose import status, wording
from gradwhy.diagnose.context import SHORT_RUN, Context
from gradwhy.diagnose.rules.graph import blocked_finding
from gradwhy.evidence import InertTerm
from gradwhy.evidence.gradients import ConstantTerm
from gradwhy.findings import Finding, Level
from gradwhy.text.words import figure

TRACES = 4  # in which a term has had one value
LOSS_MOVED = 0.02  # of its size, in the same traces


def lasting(context: Context) -> list[InertTerm]:
    traces = context.evidence.traces
    found = (term for term in context.evidence.inert_terms or () if traces - term.last_trace <= 2 * term.longest_gap)
    return [term for term in found if (term.varies or term.blocker.exact) and term.seen >= min(2, traces)]


def unheard(context: Context) -> set[int]:
    """The parameters that a term fails to train. What is left for them may be too weak to move them."""
    return {number for term in lasting(context) for number in term.parameters}


def inert_terms(context: Context, _: list[InertTerm]) -> Iterator[Finding]:
    for term in lasting(context):
        blocker, sources = term.blocker, context.known(term.parameters)
        trained = [p for p in sources if p.moved and status.of(context, p) == "learning"]
        stopped = (p for p in context.parameters if p.id in context.stopped)
        if any(b.site == blocker.site for p in stopped for b in p.blockers):
            continue  # the same line has stopped parameters outright, and is reported for that
        if not trained:
            # Another loss gives them a gradient, which is thrown away before their own step.
            still = [p for p in context.open(sources) if not p.moved and any(o.steps > 2 for o in context.holders(p))]
            if still and blocker.direct and not term.misdirected and not any(p.fed for p in still):
                yield blocked_finding(context, blocker, still, "error", 0)
            continue
        code, effect = "inert-loss-term", "a term of the loss trains nothing"
        level: Level = "error" if blocker.exact and blocker.kind != "disabled" else "warning"
        if term.misdirected:
            level, effect = "warning", "a term of the loss trains only parameters that the next step does not update"
        elif term.halfway:
            code, level = wording.CODE_OF_KIND[blocker.kind], "warning"
            effect = f"only a penalty on their own output trains {context.share(trained)}"
        yield context.finding(
            code,
            level,
            trained,
            blocker.site,
            f"{context.words.cause(blocker)}, so {effect}",
            context.words.fix(blocker),
            stuck=False,
            label=f"the term is {term.value:.3g}, and its gradient ends here",
            related=[*wording.related(blocker), (term.added_at, "added to the loss here")],
            notes=wording.doubts(blocker),
        )


def constant_terms(context: Context, terms: list[ConstantTerm]) -> Iterator[Finding]:
    """A cause that holds the weights still from the start would hold a term still too."""
    if any(finding.level != "note" and not finding.since for finding in context.findings):
        return
    for term in terms:
        steps, sources = term.last_step - term.first_step, context.known(term.parameters)
        moved = term.highest_loss - term.lowest_loss > LOSS_MOVED * max(term.highest_loss, -term.lowest_loss)
        if term.is_void:
            message, label = "a term of the loss compares a tensor with itself", "both sides are the same elements"
            fix = "put the live weight, or the model's output, on one side"
        elif term.seen >= TRACES and steps >= SHORT_RUN and moved and all(p.moved for p in sources):
            message = f"a term of the loss is {figure(term.value)} whatever the weights are"
            label = f"the same in {term.seen} steps that were traced, over {steps:,}"
            fix = "check what it adds up: a whole softmax always sums to 1, and a normalised vector has length 1"
        else:
            continue
        yield context.finding(
            "inert-loss-term",
            "error",
            sources,
            term.site,
            f"{message}, so it trains nothing",
            fix,
            stuck=False,
            label=label,
            related=[(term.added_at, "added to the loss here")],
        )
