"""What one prediction depends on: its input, no other sample, and not its own target."""

from gradwhy.diagnose import progress
from gradwhy.diagnose.experiments.study import Study, Verdict, not_tried
from gradwhy.evidence import Site
from gradwhy.evidence.trials import Mixing, Probe
from gradwhy.findings import Finding

INFLUENCE = 1e-4  # of the largest change; a smaller one may be rounding
RESHAPES = {"view", "reshape", "view_as", "reshape_as", "unflatten"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
ATTENTION = {"multi_head_attention_forward", "scaled_dot_product_attention"}
PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
CONVOLUTIONS = {"conv1d", "conv2d"}
SOFTMAXES = {"softmax", "log_softmax"}


def _probe(study: Study) -> Probe | Verdict:
    probe = study.probe()
    return not_tried(probe.failure) if isinstance(probe, Probe) and probe.failure else probe


def _finding(study: Study, code: str, site: Site | None, message: str, fix: str, label: str, probe: Probe) -> Finding:
    related = [(probe.call, "the input goes in here")]
    site = site or probe.call
    return study.context.finding(code, "error", [], site, message, fix, stuck=False, label=label, related=related)


def input_used(study: Study) -> Verdict:
    if isinstance(probe := _probe(study), Verdict):
        return probe
    if probe.reacts:
        return Verdict("another input gives another prediction")
    if probe.reacts is None:
        return not_tried("the input leaves torch on its way, or is the same for every sample")
    if any(each.is_below_constant for each in progress.of(study.evidence)):
        return not_tried("the model beats a constant guess, so its data comes in by a way that was not seen")
    if isinstance(first := study.probe(at_start=True), Verdict):
        return first
    if first.reacts:  # as when a high rate has saturated a layer
        return not_tried("it matters at the first step, and a few steps later it no longer does")
    detail, last = "another batch of inputs gives the very same prediction", probe.last_read
    fix = "use the input's values in the forward pass"
    if last and last.op.endswith("_like"):
        fix = f"`{last.op}` takes only the shape of the input: add its result to the input, and do not replace that"
    elif last and last.op in ("getitem", "select", "narrow"):
        fix = "pick a part that has seen the input; under a causal mask, the first position sees only itself"
    elif last:
        fix = f"check what `{last.op}` is given here: its result is the same for every input"
    label = "the input is last read here" if last else "nothing that it is given gets to the prediction"
    finding = _finding(
        study, "input-ignored", last.site if last else None, f"the model ignores its input: {detail}", fix, label, probe
    )
    return Verdict(detail, finding)


def _mixing_fix(probe: Probe, mixing: Mixing) -> str:
    """Empty for an op that is there to combine samples, as a mean or a matrix of similarities is."""
    culprit, samples = mixing.culprit, mixing.samples
    if culprit is None:
        return ""
    if culprit.op in RESHAPES and samples in culprit.result[:-1] and samples in culprit.shape:
        return f"`{culprit.op}` does not move axes: put the batch in its place with `transpose` or `permute`"
    has_sequences = len(probe.shape) > 2 - probe.has_tokens and min(probe.shape[:2]) > 1
    if culprit.op in RECURRENT | ATTENTION and has_sequences and len(culprit.shape) > 2:
        if min(culprit.shape[:2]) > 1 and samples in culprit.shape:
            if culprit.op == "scaled_dot_product_attention":
                return "give it tensors of shape (batch, heads, positions, features)"
            return f"it takes the batch for the time axis: build the layer with `batch_first={mixing.axis == 0}`"
    if culprit.op in SOFTMAXES and samples in culprit.shape and sum(length > 1 for length in culprit.shape) > 1:
        return "give it the axis of one sample's own items or classes as `dim`, and not that of the batch"
    return ""


def samples_apart(study: Study) -> Verdict:
    if isinstance(probe := _probe(study), Verdict):
        return probe
    if any(mixing.culprit is None for mixing in probe.mixing):
        return Verdict("changing one sample changes only its own prediction, BatchNorm aside")
    if not probe.mixing or (culprit := probe.mixing[0].culprit) is None:
        return not_tried("no axis of the input holds several samples, each with a prediction of its own")
    if not all(_mixing_fix(probe, mixing) for mixing in probe.mixing):
        meant = next(each.culprit for each in probe.mixing if not _mixing_fix(probe, each)) or culprit
        place = f" on line {meant.site.line}" if meant.site else ""
        return Verdict(f"they meet in `{meant.op}`{place}, which looks meant")
    detail = "changing one sample changes the predictions for others"
    change = f"turns {culprit.shape} into {culprit.result}" if culprit.op in RESHAPES else f"is given {culprit.shape}"
    label = f"it {change}, for {probe.mixing[0].samples} samples"
    fix, message = _mixing_fix(probe, probe.mixing[0]), f"`{culprit.op}` mixes the samples of a batch: {detail}"
    return Verdict(detail, _finding(study, "batch-mixing", culprit.site, message, fix, label, probe))


def targets_hidden(study: Study) -> Verdict:
    if isinstance(probe := _probe(study), Verdict):
        return probe
    if study.criterion is None or not probe.reacts:
        return not_tried(
            "the loss is of no known kind" if probe.reacts else "no input was seen to reach the prediction"
        )
    if (leak := probe.leak) is None:
        return Verdict("they are not the tokens or the next values of an input sequence")
    if leak.influence < INFLUENCE:
        return Verdict("changing a target's place in the input leaves its prediction as it was")
    if leak.by_summary or not (leak.shift or leak.is_causal):
        return Verdict("the model reads them, as an autoencoder is meant to")
    detail = f"the prediction at position {leak.position} changes with its own target"
    message = f"the model can read its answers from the input: {detail}"
    if not leak.shift:
        fix = "shift them by one: give the model `tokens[:, :-1]`, and score it against `tokens[:, 1:]`"
        label = "each target is the input at the same position"
        return Verdict(detail, _finding(study, "target-leak", study.criterion.site, message, fix, label, probe))
    op = leak.culprit.op if leak.culprit else ""
    fixes = {
        **dict.fromkeys(PRODUCTS | SOFTMAXES, "set the scores above the diagonal to `-inf` before the softmax"),
        **dict.fromkeys(RECURRENT, "build the layer without `bidirectional=True`"),
        **dict.fromkeys(CONVOLUTIONS, "pad on the left alone, so that the kernel covers only earlier positions"),
        "scaled_dot_product_attention": "pass `is_causal=True`, or a mask that hides later positions",
        "multi_head_attention_forward": "pass it the mask of `nn.Transformer.generate_square_subsequent_mask`",
    }
    if leak.culprit is None or op not in fixes:
        return Verdict(f"{detail}, through `{op}`, which is no usual way to read it", was_tried=False)
    label = f"position {leak.position} sees position {leak.position + 1} here"
    return Verdict(detail, _finding(study, "target-leak", leak.culprit.site, message, fixes[op], label, probe))
