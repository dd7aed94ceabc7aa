"""A deep model needs something nonlinear between its layers."""

from collections.abc import Iterator

from gradwhy.diagnose import progress, wording
from gradwhy.diagnose.context import Context, attribute_path
from gradwhy.diagnose.progress import Progress
from gradwhy.evidence import Parameter
from gradwhy.evidence.structure import DroppedActivation, Layer, Stack, Structure
from gradwhy.findings import Finding
from gradwhy.text.words import figure

# Two layers in a row are often harmless, so they are an alarm only once the loss has had time to fall, and has not.
PATIENCE = 50  # steps
# Below these shares, an affine map was enough.
FITS_SHALLOW = 0.1  # of the first loss, or of a constant guess's
FITS_DEEP = 0.05  # of a constant guess's
FITS_DEEP_ALONE = 1e-3  # of the first loss, most of which may be an offset


def no_nonlinearity(context: Context, structure: Structure) -> Iterator[Finding]:
    dropped = [record for record in structure.dropped if record.seen > 1]
    for stack in structure.stacks:
        numbers = [layer.parameter for layer in stack.layers]
        weights = context.known(numbers)
        if stack.contradicted or stack.seen < 2 or context.evidence.blind_spots or len(weights) < len(numbers):
            continue
        own = [record for record in dropped if set(record.parameters) & set(numbers)]
        cause = max(own, key=lambda record: record.discarded, default=None)
        if context.has_alarm_in({p.model for p in weights}) or not any(p.moved for p in weights):
            continue
        if cause is not None and (cause.discarded or not _is_factorised(stack.layers)):
            dropped = [record for record in dropped if record not in own]
            yield _dropped(context, cause, stack, weights)
        elif not _is_factorised(stack.layers):
            yield _missing(context, stack, weights)
    for record in dropped:
        weights = context.known(record.parameters)
        if record.discarded and weights and not context.has_alarm_in({p.model for p in weights}):
            yield _dropped(context, record, None, weights)


def _is_factorised(layers: list[Layer]) -> bool:
    """Narrow in the middle, to limit the rank; or a convolution in two parts, such as a depthwise separable one."""
    narrow = max(layer.inputs for layer in layers[1:]) < min(layers[0].inputs, layers[-1].outputs)
    return (narrow and len(layers) <= 3) or (len(layers) == 2 and layers[-1].op.startswith("conv"))


def _widths(stack: Stack) -> str:
    widths = [stack.layers[0].inputs, *(layer.outputs for layer in stack.layers)]
    return " -> ".join(map(str, widths if len(widths) <= 6 else [*widths[:3], "...", *widths[-2:]]))


def _collapse(context: Context, stack: Stack, weights: list[Parameter]) -> str:
    same_model = weights[0].model is not None and all(p.model == weights[0].model for p in weights)
    owner = f" of `{context.module_of(weights)[0]}`" if same_model else ""
    return f"the {len(stack.layers)} layers{owner} can learn no more than one linear layer"


def _dropped(context: Context, record: DroppedActivation, stack: Stack | None, weights: list[Parameter]) -> Finding:
    call = wording.code(record.site, record.op)
    effect = _collapse(context, stack, weights) if stack else "the next layer gets its input without it"
    return context.finding(
        "no-nonlinearity",
        "error" if stack and record.discarded else "warning",
        weights,
        record.site,
        f"the result of `{call}` is dropped, so {effect}",
        f"`{call}` returns a new tensor and leaves its input as it was: assign the result, and pass that on",
        stuck=False,
        label="this result never reaches the loss",
        notes=[f"every op between the layers ({_widths(stack)}) is linear"] if stack else [],
    )


def _missing(context: Context, stack: Stack, weights: list[Parameter]) -> Finding:
    (first, second, *rest), curve = stack.layers, _curve_of(context, weights)
    name = _layer_name(context, weights[0])
    more = ", and after each later layer but the last" if rest else ""
    return context.finding(
        "no-nonlinearity",
        "note" if _does_no_harm(context, stack, curve) else "warning",
        weights,
        first.site,
        f"with no activation between them, {_collapse(context, stack, weights)}",
        f"put `nn.ReLU()` after `{name}`{more}" if first.listed else f"apply `torch.relu` after `{name}`{more}",
        stuck=False,
        label="no activation follows this layer",
        related=[(second.site, "the next layer")],
        notes=[f"every op between the layers ({_widths(stack)}) is linear", *_course(curve)],
        sure=bool(rest),
    )


def _curve_of(context: Context, weights: list[Parameter]) -> Progress | None:
    """The longest that trained them."""
    models = {p.model for p in weights} - {None}
    own = {p.id for p in weights} | {p.id for p in context.parameters if p.model in models}
    curves = [each for each in progress.of(context.evidence) if each.is_finite and own & set(each.curve.parameters)]
    return max(curves, key=lambda each: each.curve.steps, default=None)


def _does_no_harm(context: Context, stack: Stack, curve: Progress | None) -> bool:
    is_deep = len(stack.layers) > 2
    if not is_deep and context.evidence.steps < PATIENCE:
        return True
    if curve is None:
        return stack.baseline
    if stack.baseline and curve.trend not in ("flat", "no-better-than-constant"):
        return True
    if not is_deep:
        return 0 <= curve.end < FITS_SHALLOW * max(curve.start, curve.constant or 0)
    return 0 <= curve.end < (FITS_DEEP * curve.constant if curve.constant else FITS_DEEP_ALONE * curve.start)


def _course(curve: Progress | None) -> list[str]:
    if curve is None or curve.says_nothing or curve.curve.steps < PATIENCE:
        return []
    start, end = figure(curve.start * curve.scale), figure(curve.end * curve.scale)
    guess = f", and a constant guess gets {figure(curve.constant * curve.scale)}" if curve.constant else ""
    return [f"the loss went from {start} to {end}{guess}"]


def _layer_name(context: Context, p: Parameter) -> str:
    model = context.evidence.models.get(p.model or -1)
    if model is not None and p.path.endswith(".weight"):
        return attribute_path(model.name, p.path.removesuffix(".weight"))
    return context.names[p.id]
