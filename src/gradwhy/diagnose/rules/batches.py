"""Training data that comes again when it should be new."""

from collections.abc import Iterator

from gradwhy.diagnose.context import Context
from gradwhy.evidence import Site
from gradwhy.evidence.batches import Batches, Loader, Seeding
from gradwhy.findings import Finding
from gradwhy.text.words import count

STEPS = 8  # on one batch, and with a fetch before each
ROUNDS = 3  # that began alike
TRACED_STEPS = 4

Cause = tuple[Site | None, str, str, str]  # with the message, the label and the fix


def repeated_data(context: Context, batches: Batches) -> Iterator[Finding]:
    """Each of these brings on the later ones, so only the first is reported."""
    feeding = [loader for loader in batches.loaders if loader.fed >= STEPS and 2 * loader.fed >= loader.batches / 2]
    causes = [
        *(_reseeded(seeding) for seeding in batches.seedings),
        *(_restarted(loader) for loader in feeding),
        *(_workers(loader) for loader in feeding if loader.batches > loader.starts),
        *(_same_order(loader) for loader in feeding if loader.batches > loader.starts),
        *(_unused(context, loader, batches) for loader in feeding if loader.batches > loader.starts),
    ]
    if cause := next(filter(None, causes), None):
        site, message, label, fix = cause
        yield context.finding("repeated-data", "warning", [], site, message, fix, stuck=False, label=label)


def _reseeded(seeding: Seeding) -> Cause | None:
    """A generator of the line's own may make something that is meant to be fixed, so the inputs must repeat too."""
    if seeding.repeats < ROUNDS or not (seeding.draws and seeding.period):
        return None
    if not seeding.shared and seeding.same_inputs < ROUNDS:
        return None
    fix = "seed once, before the loop"
    if seeding.shared:
        fix += "; if validation needs fixed noise, give it a generator of its own"
    if not seeding.seeds_here:
        message = "this generator starts from the same seed each time, so training repeats the same random draws"
        return seeding.site, message, f"drew the same {seeding.repeats} times in a row", fix
    every = "every step" if seeding.period == 1 else f"every {seeding.period:,} steps"
    message = f"the same seed is set again {every}, so training repeats the same random draws"
    return seeding.site, message, f"ran {count(seeding.rounds, 'time')} during training", fix


def _restarted(loader: Loader) -> Cause | None:
    """A library does so only when it is told to, as with Lightning's `overfit_batches`."""
    if loader.starts < loader.batches or loader.same_starts < STEPS or not loader.reaches_loss or loader.length == 1:
        return None
    if loader.site is None or loader.site.library is not None:
        return None
    return (
        loader.site,
        "the loader starts again for every step, so training only ever sees its first batch",
        f"fetched the first {f'of {loader.length:,} batches' if loader.length else 'batch'} {loader.starts:,} times",
        "go through the whole loader in a `for` loop, or call `iter` once for each epoch and `next` for each step",
    )


def _workers(loader: Loader) -> Cause | None:
    seed = "seed it in a `worker_init_fn`, from `torch.utils.data.get_worker_info().seed`"
    if loader.twin_generator:
        message = f"each of the loader's {loader.workers} workers draws the same numbers from `{loader.twin_generator}`"
        return loader.site, message, "two workers left it in the same state", seed
    if loader.twin_batches:
        fix = "give each worker its own share or seed, by `torch.utils.data.get_worker_info()`"
        return (
            loader.site,
            f"the loader's {loader.workers} workers make the same batches",
            "its first two are equal",
            fix,
        )
    if loader.replays + 1 >= ROUNDS:
        message = f"in every epoch, the loader's workers draw the same numbers from `{loader.replayed_generator}`"
        return loader.site, message, f"the same in {loader.replays + 1} epochs in a row", seed
    return None


def _same_order(loader: Loader) -> Cause | None:
    if not loader.sampler or loader.same_starts < ROUNDS or loader.length == 1:
        return None
    fix = "seed its generator once, before the loop"
    if loader.sampler == "DistributedSampler":
        fix = "call the sampler's `set_epoch(epoch)` before each epoch"
    label = f"{loader.same_starts:,} epochs in a row began with the same batch"
    return loader.site, "the loader is meant to shuffle, and every epoch has the same order", label, fix


def _unused(context: Context, loader: Loader, batches: Batches) -> Cause | None:
    if batches.same_inputs < TRACED_STEPS or loader.fed < 0.9 * context.evidence.backwards or loader.length == 1:
        return None
    return (
        loader.site,
        "a new batch is fetched for every step, and the model gets the same values each time",
        f"{loader.batches:,} batches were fetched; all {batches.same_inputs} steps that were checked had one input",
        "give the model the variables that this line fills, and check that the data set uses its index",
    )
