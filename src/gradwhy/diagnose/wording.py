"""Phrases about a line of code, in the user's own words where the line gives them."""

import re

from gradwhy.evidence import Attempt, Blocker, Site

CODE_OF_KIND = {
    "cut": "graph-cut",
    "disabled": "grad-disabled",
    "discrete": "non-differentiable",
    "zero": "zero-gradient",
}
_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne", "greater", "less", "bool"}
_INTEGERS = {"long", "int", "int64", "int32", "short", "byte", "uint8", "int8"}
_SPELLINGS = {
    "data": "`.data`",
    "grad": "`.grad`",
    "tensor": "`torch.tensor`",
    "as_tensor": "`torch.as_tensor`",
    "__float__": "turning a tensor into a Python number",
    "__int__": "turning a tensor into a Python number",
    "__index__": "using a tensor as an index",
    "array": "turning a tensor into a numpy array",
    "Parameter": "`nn.Parameter`",
    "complex_number": "turning a tensor into a Python number",
    "copy": "copying a value into a parameter",
    "register_hook": "a hook",
    "mul": "a multiplication",
}
_EXITS = ("item", "tolist", "numpy", "array", "__float__", "__int__", "complex_number")


def plural(count: int, noun: str, many: str = "") -> str:
    return f"{count:,} {noun if count == 1 else many or noun + 's'}"


def op(name: str) -> str:
    if name in _COMPARISONS:
        return "a comparison"
    if name.startswith("script."):
        return f"something inside `{name.removeprefix('script.')}`"
    if name in _INTEGERS:
        return "a cast to integers"
    return _SPELLINGS.get(name) or (f"`{name}`" if name else "an op")


def code(site: Site | None, otherwise: str) -> str:
    """The site's own text if it is short enough to quote."""
    return site.text if site and site.library is None and 0 < len(site.text) <= 48 else otherwise


def operand(blocker: Blocker) -> str:
    """`h` from `h.detach()`, `h.data` or `torch.sign(h)`; `x` if the line is not that simple."""
    text, name = code(blocker.site, ""), re.escape(blocker.op.strip("_"))
    method = re.fullmatch(rf"(.+?)\.{name}(\(.*\))?", text)
    if method and method[1] not in ("torch", "F", "nn", "torch.nn", "nn.functional", "torch.autograd"):
        return method[1]
    function = re.fullmatch(rf"[\w.]*{name}\(((?:[^(),\[\]]|\([^()]*\)|\[[^\[\]]*\])+)(,.*)?\)", text)
    return function[1] if function else "x"


def cause(blocker: Blocker) -> str:
    """The start of a headline."""
    if blocker.kind == "disabled":
        if blocker.op == "checkpoint":
            return "reentrant checkpointing records no graph when no input needs a gradient"
        if blocker.op != "no_grad":
            return f"`{blocker.op}.apply` records no graph for weights that are not among its arguments"
        return "gradients are switched off here"
    if blocker.kind == "discrete":
        return f"{op(blocker.op)} has no derivative"
    if blocker.kind == "zero":
        return f"{op(blocker.op)} passes no gradient"
    if blocker.op == "autograd.grad":
        return "`autograd.grad` without `create_graph=True` returns a constant"
    return f"{op(blocker.op)} cuts the graph"


def label(blocker: Blocker) -> str:
    if blocker.kind == "zero":
        return f"gradient {blocker.arrives:.1e} arrives here, and 0 leaves" if blocker.arrives else "its gradient is 0"
    if blocker.kind == "disabled":
        return "no graph is recorded under this"
    return "the value goes on to the loss, and the graph does not"


def doubts(blocker: Blocker) -> list[str]:
    if blocker.exact:
        return []
    return ["the value cannot be followed outside torch; this is where it leaves, before an unknown one comes in"]


def fix(blocker: Blocker) -> str:
    x, name = operand(blocker), blocker.op
    if (
        blocker.site is not None
        and blocker.site.library is not None
        and blocker.kind != "zero"
        and name != "checkpoint"
    ):
        return (
            "this library call is made for inference; for training, call the model itself, so that it returns a graph"
        )
    if blocker.kind == "disabled":
        return _enable(blocker)
    if blocker.kind == "discrete":
        return _relax(name, x)
    if blocker.kind == "zero":
        return _revive(blocker, x)
    if name in ("data", "detach", "Variable"):
        return f"use `{x}` itself" + (f", not `{code(blocker.site, '')}`" if x != "x" else f", without {op(name)}")
    if name.startswith("script."):
        return "run it again with PYTORCH_JIT=0 set, to find the line inside this function"
    if name in _EXITS:
        return f"keep `{x}` a tensor and go on with torch ops; convert only a value that is printed or logged"
    return {
        "Parameter": f"use `{x}` as it is: a computed weight must stay a plain tensor, for `F.linear` and the like",
        "copy": "run the layer with the computed weights through `torch.func.functional_call`, or `F.linear`",
        "autograd.grad": "pass `create_graph=True`",
        "grad": "take the gradient with `torch.autograd.grad(..., create_graph=True)`",
        "tensor": "build it with `torch.stack` or `torch.cat`, which keep the graph, or use the tensor as it is",
    }.get(name, f"compute this with torch ops, or give {op(name)} a backward with `torch.autograd.Function`")


def _enable(blocker: Blocker) -> str:
    text = code(blocker.site, "")
    if blocker.op == "checkpoint":
        return "pass `use_reentrant=False`"
    if blocker.op != "no_grad":
        return "pass the weights to `apply` as arguments, and return their gradients from `backward`"
    if blocker.site is not None and blocker.site.source.lstrip().startswith("@"):
        return f"remove `@{text or 'torch.no_grad()'}`, and put `with torch.no_grad():` around evaluation instead"
    if "set_grad_enabled" in text and not text.startswith("with"):
        return "use `with torch.no_grad():` around the evaluation, which switches gradients back on however it ends"
    return "move the forward pass that is to be trained out of this block; if it is not to be trained, freeze it"


def _relax(name: str, x: str) -> str:
    if name == "sample":
        return "draw with `.rsample()`, which keeps the graph, or train on `log_prob` of the sample"
    if name in _COMPARISONS:
        return "use a soft gate such as `torch.sigmoid(k * (x - threshold))`, or add `x - x.detach()` to the hard one"
    if name in _INTEGERS:
        return f"keep `{x}` a float; to round it and still train, use `x + (x.round() - x).detach()`"
    return "give the loss the scores themselves (`F.cross_entropy` takes logits), or use `F.gumbel_softmax(hard=True)`"


def _revive(blocker: Blocker, x: str) -> str:
    name = blocker.op
    if blocker.flat:
        h, naming = (x, "") if x.isidentifier() else ("h", f"set `h = {x}`; then ")
        hard = f"keep the hard values with `{h} + ({h}.{name}() - {h}).detach()` or `gradwhy.ste`"
        smooth = f"use a smooth stand-in such as `torch.tanh(5 * {h})`, or " if name in ("sign", "sgn") else ""
        return naming + smooth + hard
    if name in ("relu", "threshold"):
        return "all its inputs are negative: use `F.leaky_relu` or `F.softplus`; on a model's output, remove it"
    if name.startswith(("clamp", "hardtanh", "relu6", "min", "max")):
        return f"`{x}` lies outside the bounds: start it inside them, or bound it smoothly with `sigmoid` or `softplus`"
    if "softmax" in name or name == "cross_entropy":
        return "over one element a softmax is always 1: check `dim`, or use `sigmoid` for a single output"
    if name in ("sigmoid", "tanh"):
        return "its input is so large that it saturates: normalise the input, or start with smaller weights"
    if name == "register_hook":
        return "check what this hook returns: that replaces the gradient"
    if name in ("mul", "div"):
        return "the other factor is zero: check the weight or mask that is multiplied in here"
    if name in ("normal", "bernoulli"):
        return "draw the noise apart from the weights, as in `mean + std * torch.randn_like(std)`"
    return f"check what {op(name)} is given here: its result does not depend on these parameters"


def futile(attempt: Attempt) -> tuple[str, str]:
    """Why an assignment did nothing, and what to write."""
    target = code(attempt.site, "").rpartition(".")[0] or attempt.target
    if attempt.target == "alias":
        return "this sets `requires_grad` on a detached view of the parameter", "set it on the parameter itself"
    if attempt.target == "module":
        return f"`{attempt.attribute}` means nothing on a module", f"call `{target}.requires_grad_({attempt.value})`"
    return f"`{attempt.attribute}` is not `requires_grad`", f"write `{target}.requires_grad = {attempt.value}`"
