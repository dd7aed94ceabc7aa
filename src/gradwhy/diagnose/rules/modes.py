"""Dropout and BatchNorm that run in the wrong mode."""

from collections.abc import Iterator

from gradwhy.diagnose import progress
from gradwhy.diagnose.context import Context
from gradwhy.evidence.modes import Modes, NoisyPass
from gradwhy.findings import Finding
from gradwhy.text.words import count

UPDATES_IN_A_ROW = 3  # an adversarial example or a second pass may take one or two in eval mode
STEPS_PER_ROUND = 3  # a pass that comes more often is part of the training step, unless its targets stay the same
IN_EVAL = {"dropout": "dropout is off", "BatchNorm": "BatchNorm keeps its old statistics"}
IN_TRAIN = {"dropout": "dropout adds noise to it", "BatchNorm": "BatchNorm learns its statistics from it"}


def _name(context: Context, numbers: list[int]) -> str:
    known = context.known(numbers)
    return context.module_of(known * 2)[0] if known else "model"


def training_in_eval_mode(context: Context, modes: Modes) -> Iterator[Finding]:
    for record in modes.left_in_eval:
        if record.in_a_row >= UPDATES_IN_A_ROW:
            name = _name(context, record.parameters)
            yield context.finding(
                "training-in-eval-mode",
                "warning",
                [],
                record.site,
                f"`{name}` goes on training in eval mode, so {' and '.join(IN_EVAL[kind] for kind in record.layers)}",
                f"call `{name}.train()` after each validation",
                stuck=False,
                label=f"{count(record.steps, 'step')} ran in eval mode, the first after step {record.since:,}",
                related=[(record.trained_by, "training goes on here")],
                since=record.since,
            )


def evaluating_in_train_mode(context: Context, modes: Modes) -> Iterator[Finding]:
    found = [record for record in modes.noisy_passes if _is_validation(context, record)]
    if not found or any(each.says_nothing in ("adversarial", "policy") for each in progress.of(context.evidence)):
        return  # a generator and a policy are run to draw samples
    for record in {_name(context, record.parameters): record for record in reversed(found)}.values():
        name, related = _name(context, record.parameters), [(record.scored_at, "its output is scored here")]
        effects = " and ".join(IN_TRAIN[kind] for kind in record.layers)
        if record.ignores_mode is None:
            site, message = record.site, f"validation runs `{name}` in train mode, so {effects}"
            fix = f"call `{name}.eval()` before the validation, and `{name}.train()` after it"
        else:
            site, message = record.ignores_mode, f"validation runs `{name}` in eval mode, and still {effects}"
            related.insert(0, (record.site, "the validation"))
            fix = "pass `training=self.training`"
            if record.is_unregistered:
                fix = "build the layer in `__init__`, as an attribute or in an `nn.ModuleList`, so `eval()` reaches it"
        yield context.finding(
            "evaluating-in-train-mode",
            "warning",
            [],
            site,
            message,
            fix,
            stuck=False,
            label=f"acted as in training in {count(record.rounds, 'validation')}",
            related=related,
            since=record.since,
        )


def _is_validation(context: Context, record: NoisyPass) -> bool:
    """One batch of training's size may be the batch that has just been trained on, scored again for a log."""
    if record.scored_at is None or record.averaged or record.feeds_training:
        return False
    if record.rounds * STEPS_PER_ROUND > context.evidence.steps:
        return record.same_targets and record.other_size
    return record.same_targets or record.other_size or record.batches > 1
