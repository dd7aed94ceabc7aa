"""The model holds the values that its user takes it to hold."""

from collections.abc import Iterator

from gradwhy.diagnose import status, wording
from gradwhy.diagnose.context import Context, attribute_path, grouped
from gradwhy.evidence import Parameter
from gradwhy.evidence.loads import Loads, Mismatch, Reset, Twin
from gradwhy.findings import Finding
from gradwhy.text import syntax, words

CODE = "weights-not-loaded"
NEARLY_ALL = 0.8  # of the loaded layers; fewer, if the first is kept, are the last ones being reset on purpose
WRAPPERS = {"module.": "`DataParallel` or `DistributedDataParallel`", "_orig_mod.": "`torch.compile`"}


def frozen_new_head(context: Context, loads: Loads) -> Iterator[Finding]:
    for numbers in loads.new_heads if context.anything_moved and not context.evidence.idle_unfreeze else ():
        head = context.open(context.known(numbers))
        if not head or any(p.trainable or p.reached or p.attempt or status.of(context, p) != "frozen" for p in head):
            continue
        layers = [_module(context, found[0]) for found in grouped(head, lambda p: p.path.rpartition(".")[0]).values()]
        names, site = " and ".join(f"`{layer}`" for layer in layers), head[0].frozen_at
        fix = ", and ".join(context.words.thaw.format(layer) for layer in layers) + " before the optimizer is built"
        if wording.is_in(site, "peft"):
            saved = ", ".join(f'"{layer.rpartition(".")[2]}"' for layer in layers)
            fix = f"give the adapter's config its `task_type`, or `modules_to_save=[{saved}]`"
        yield context.finding(
            "frozen",
            "warning",
            head,
            site,
            f"the new head, {names}, is frozen, so it keeps its random initial values",
            fix,
            label="frozen here",
            related=[(head[0].built, "built here")],
            notes=["the layers below it have trained values, and it has none"],
        )


def _module(context: Context, p: Parameter) -> str:
    model = context.evidence.models.get(p.model or -1)
    return attribute_path(model.name, p.path.rpartition(".")[0]) if model and "." in p.path else context.names[p.id]


def weights_not_loaded(context: Context, loads: Loads) -> Iterator[Finding]:
    failed = [mismatch for mismatch in loads.mismatches if _went_wrong(context, loads, mismatch)]
    for mismatch in failed:
        yield _mismatch(context, mismatch)
    for reset in loads.resets:
        share = len(reset.parameters) / reset.loaded
        if (share >= NEARLY_ALL or (reset.first and share > 0.5)) and context.known(reset.parameters):
            yield _reset(context, reset)
    for twin in () if failed else loads.twins:
        if _stands_in(context, twin):
            yield _twin(context, twin)


def _went_wrong(context: Context, loads: Loads, load: Mismatch) -> bool:
    fitting = len(load.same_shape)
    if load.raised and context.evidence.time <= load.time and context.cut_short:
        return False  # the exception has said so
    if load.landed > load.unused / 2 or (load.landed and not load.matched):
        return False  # one try of several, or one checkpoint that is offered to each part of a model
    if load.read_at is not None:
        return load.renaming is not None and min(load.renaming.fits, fitting) > load.weights / 2
    if not load.matched and len(load.missed) > load.weights / 2:
        by_library = load.site is not None and load.site.library is not None
        return fitting > min(load.weights, load.unused) / 2 or not (loads.any_matched or load.raised or by_library)
    # A new head may well have the shapes of the old one, but then the layers below it have matched.
    return fitting > load.matched * (3 if load.first_matched else 1) and fitting > len(load.missed) / 2


def _mismatch(context: Context, load: Mismatch) -> Finding:
    text = load.site.text if load.site and not load.site.library else ""
    owner = syntax.owner(text.partition("(")[0]) if ".load_state_dict(" in text else ""
    target = f"`{owner}`" if owner and "(" not in owner and "super" not in owner else "the model"
    renaming = load.renaming if load.renaming and load.renaming.fits > len(load.same_shape) / 2 else None
    filled = f"only {load.matched}" if load.matched else "none"
    label = f"{load.unused:,} of {words.count(load.keys, 'key')} match nothing"
    notes = ["it raised an error, and the program went on"] if load.raised else []
    if load.inside:
        label = f"the weights are one level down, under `{load.inside!r}`"
        fix = f"load the checkpoint's `[{load.inside!r}]` entry, not the whole of it"
    elif renaming is not None:
        fix = _rename(renaming.old, renaming.new)
        name = renaming.new + renaming.key.removeprefix(renaming.old)
        notes.append(f"the checkpoint has `{renaming.key}` where {target} has `{name}`")
    else:
        fix = "check that this is the right checkpoint, and rename its keys to the model's names"
        notes.append(f"the checkpoint has keys like `{load.key}`, and {target} has `{load.name}`")
    return context.finding(
        CODE,
        "error" if not (load.matched or load.raised) and (renaming or load.inside) else "warning",
        context.known(load.missed),
        load.site,
        f"this load fills {filled} of the {words.count(load.weights, 'parameter')} of {target}",
        fix,
        stuck=False,
        label="nothing from the checkpoint gets this far" if load.read_at else label,
        related=[(load.read_at, f"none of its {words.count(load.keys, 'key')} is a name in the model")],
        notes=notes,
        sure=context.evidence.time > load.time,
    )


def _rename(old: str, new: str) -> str:
    key = f"k.removeprefix({old!r})" if old else "k"
    code = f"`{{{f'{new!r} + ' if new else ''}{key}: v for k, v in state.items()}}`"
    if old and new:
        return f"change the prefix `{old}` of the keys to `{new}` before loading: {code}"
    wrapper = f", which {WRAPPERS[old or new]} adds," if (old or new) in WRAPPERS else ""
    if old:
        return f"take the prefix `{old}`{wrapper} off the keys before loading: {code}"
    return f"put the prefix `{new}`{wrapper} on the keys before loading: {code}"


def _reset(context: Context, reset: Reset) -> Finding:
    return context.finding(
        CODE,
        "warning",
        context.known(reset.parameters),
        reset.site,
        f"this initialises {len(reset.parameters)} of {words.count(reset.loaded, 'loaded layer')} again, "
        "so what was loaded is lost",
        f"run `{wording.code(reset.site, 'the initialiser')}` before the load, or on the new layers only",
        stuck=False,
        label="this overwrites the loaded values",
        related=[(reset.loaded_at, "loaded here, and not used since"), (reset.drawn_at, "with this")],
    )


def _stands_in(context: Context, twin: Twin) -> bool:
    """An untrained baseline is evaluated beside the trained model, and not in its place."""
    models = context.evidence.models
    own = [p for p in context.evidence.parameters.values() if p.model == twin.model]
    if twin.trained not in models or any(p.reached or context.holders(p) for p in own):
        return False
    if context.has_alarm_in({twin.model, twin.trained}) or not context.anything_moved:
        return False
    rebuilt = _name(context, twin) == models[twin.trained].name and not twin.same_line
    if twin.late and (twin.unused_file or rebuilt):
        return twin.step == context.evidence.steps and not context.cut_short  # else it may be next in line to train
    now_and_then = (
        1 < twin.runs < 2 * twin.absences
    )  # one that runs at every step is part of training, as an opponent is
    return not twin.other_evaluated and (twin.switched or now_and_then) and not context.too_early


def _name(context: Context, twin: Twin) -> str:
    model = context.evidence.models.get(twin.model)
    return model.name if model else (twin.built and syntax.target(twin.built.source)) or "model"


def _twin(context: Context, twin: Twin) -> Finding:
    name, trained = _name(context, twin), context.evidence.models[twin.trained].name
    if twin.unused_file is not None:
        fix = f"pass the checkpoint to `{name}.load_state_dict(...)` before evaluating it"
    elif name == trained:
        fix = f"evaluate the `{name}` that was trained, or load its saved weights into the new one"
    else:
        fix = f"evaluate `{trained}`, or first call `{name}.load_state_dict({trained}.state_dict())`"
    other = f"an earlier `{trained}`" if name == trained else f"`{trained}`"
    site = twin.built or twin.ran_at
    return context.finding(
        CODE,
        "warning",
        [],
        site,
        f"`{name}` is evaluated with its initial weights; the model that trained is {other}",
        fix,
        stuck=False,
        label="built here, and never trained or given trained weights",
        related=[
            (twin.ran_at, f"run here, unchanged after {words.count(twin.step, 'step')}"),
            (twin.unused_file, "this checkpoint is read, and never loaded"),
        ],
        sure=False,
    )
