"""In PyTorch's words. A `{}` stands for a name of the user's."""

import ast

from gradwhy.diagnose.wording import code, operand
from gradwhy.evidence import Attempt, Blocker
from gradwhy.text import syntax
from gradwhy.text.words import figure

SATURATED = 8  # the size of an input from which sigmoid and tanh have next to no slope
COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne", "greater", "less", "bool"}
INTEGERS = {"long", "int", "int64", "int32", "short", "byte", "uint8", "int8"}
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


_UNREGISTERED = {
    "container": (
        "a plain list or dict hides its layers from the model",
        "hold them in `nn.ModuleList` or `nn.ModuleDict` (`nn.ParameterList` for parameters)",
    ),
    "tensor": ("a plain tensor is not a parameter of its module", "wrap it in `nn.Parameter(...)`"),
    "converted": (
        "an op on an `nn.Parameter` gives a plain tensor, which the module does not register",
        "make `nn.Parameter(...)` the outermost call, as in `nn.Parameter(x.to(device))`",
    ),
    "temporary": (
        "a layer that is built in `forward` comes too late for the optimizer",
        "build it once in `__init__`; `nn.LazyLinear` works out its input size by itself",
    ),
    "random": (
        "a random matrix that is neither parameter nor buffer keeps its first values",
        "wrap it in `nn.Parameter(...)` to train it, or use `register_buffer` if it is meant to stay fixed",
    ),
}


_SAFE_FORMS = {
    "log": "keep its input above 0: use `F.logsigmoid`, `F.log_softmax` or a `..._with_logits` loss, or add 1e-8",
    "sqrt": "its slope is infinite at 0, and it is NaN below: use `(x + 1e-8).sqrt()`",
    "pow": "a fractional power has an infinite slope at 0, and is NaN below: add 1e-8 to the base",
    "div": "the divisor reaches 0: add 1e-8 to it, or `clamp(min=1e-8)` it",
    "exp": "it overflows: subtract the maximum first, or use `logsumexp`, `softmax` or `softplus`",
    "acos": "its slope is infinite at -1 and 1: clamp its input to `(-1 + 1e-6, 1 - 1e-6)`",
    "mean": "the mean of no elements is NaN: skip the term when its selection is empty",
    "softmax": "a row that is masked everywhere has no softmax: mask with a large finite number instead",
}


class Torch:
    unregistered = _UNREGISTERED  # the problem and its fix
    safe_forms = _SAFE_FORMS
    graphless = 'this is why backward raised "does not require grad"'
    demanded = 'this is why DistributedDataParallel raised "Expected to have finished reduction"'
    allow_unused = "pass `find_unused_parameters=True` to `DistributedDataParallel`"
    hiding_places = "a hook, a TorchScript or checkpointed block, or another thread"
    from_output = "compute the loss from the model's output, with torch ops"
    listing = "parameters()"
    thaw = "call `{}.requires_grad_(True)`"
    thaw_them = "call `requires_grad_(True)` on them"
    thaw_part = "call `requires_grad_(True)` on the part that should train, or load it as trainable"
    thaw_adapter = "load the adapter with `is_trainable=True`"
    stop_drift = "leave them out of `{}`; or set their `.grad` to `None`, which torch's optimizers skip"
    run_backward = "call `{}.backward()` before this step, after `zero_grad()`"
    clear = "call `{}.zero_grad()`"
    clear_by_hand = "set each `.grad` to `None`"
    list_afresh = "pass `model.parameters()` afresh or keep a `list(...)`: a generator is used up by its first reader"
    check_data = "check the data with `torch.isfinite`, and mend it there"
    half_overflows = "keep the weights in float32 and use `torch.autocast`: `eps` is 0 in float16"
    half_rounds = "keep the weights in float32, and get the speed from `torch.autocast`"
    build_optimizer = "build an optimizer and call its `step()` after `backward()`, or add them to your own update"
    add_here = "here or with `add_param_group`"
    keep_tensors = "change the values in place with `copy_` under `no_grad`"
    step = "step()"
    straight_through = "{h} + ({h}.{op}() - {h}).detach()"
    tanh = "torch.tanh"
    set_rate = "set `lr` above 0"
    change_rate = "set `lr` in its `param_groups`"
    check_schedule = (
        "check what the schedule counts: it must be given, and stepped in, the same unit (batches or epochs)"
    )
    update_in_place = "update in place, under `torch.no_grad()`: `p -= rate * p.grad`"
    update_and_clear = "update in place, under `torch.no_grad()`: `w -= rate * w.grad`, and then `w.grad = None`"

    def true_copy(self, text: str, use: str) -> str:
        if "state_dict" in syntax.calls(text):
            return f"keep `copy.deepcopy({text})`"
        if use == "shallow":
            return "use `copy.deepcopy`"
        if use == "followed":
            return "copy the values: `old.data.copy_(new.data)`, or `old_model.load_state_dict(model.state_dict())`"
        if syntax.name_of(syntax.parse(text)) in ("data", "detach"):
            return f"keep `{text}.clone()`"
        return "keep `p.detach().clone()` of each parameter `p`"

    def op(self, name: str) -> str:
        if name in COMPARISONS:
            return "a comparison"
        if name.startswith("script."):
            return f"something inside `{name.removeprefix('script.')}`"
        if name in INTEGERS:
            return "a cast to integers"
        return _SPELLINGS.get(name) or (f"`{name}`" if name else "an op")

    def cause(self, blocker: Blocker) -> str:
        """The start of a headline."""
        if blocker.kind == "disabled":
            if blocker.op == "checkpoint":
                return "reentrant checkpointing records no graph when no input needs a gradient"
            if blocker.op != "no_grad":
                return f"`{blocker.op}.apply` records no graph for weights that are not among its arguments"
            return "gradients are switched off here"
        if blocker.kind == "discrete":
            return f"{self.op(blocker.op)} has no derivative"
        if blocker.detail == "last step":
            return "only the last step of a bidirectional layer is read"
        if blocker.op == "deepcopy":
            return "the loss reads a deep copy, which has parameters of its own"
        if blocker.kind == "zero":
            return f"{self.op(blocker.op)} passes no gradient"
        if blocker.op == "autograd.grad":
            return "`autograd.grad` without `create_graph=True` returns a constant"
        return f"{self.op(blocker.op)} cuts the graph"

    def fix(self, blocker: Blocker) -> str:
        x, name = operand(blocker), blocker.op
        if name == "deepcopy":
            return (
                "run the model itself; or, to adapt it first, work out new weights from its own and run those with "
                "`torch.func.functional_call`"
            )
        if blocker.site and blocker.site.library and blocker.kind != "zero" and name != "checkpoint":
            return "this library call is made for inference; to train, call the model itself, which returns a graph"
        if blocker.kind == "disabled":
            return self._enable(blocker)
        if blocker.kind == "discrete":
            return self._relax(name, x)
        if blocker.kind == "zero":
            return self._revive(blocker, x)
        if name in ("data", "detach", "Variable") or (name == "new_tensor" and x != "x"):
            instead = f"not `{code(blocker.site, '')}`" if x != "x" else f"without {self.op(name)}"
            return f"use `{x}` itself, {instead}"
        if name.startswith("script."):
            return "run it again with PYTORCH_JIT=0 set, to find the line inside this function"
        if name in _EXITS:
            return f"keep `{x}` a tensor and go on with torch ops; convert only a value that is printed or logged"
        return {
            "Parameter": f"use `{x}` as it is: a computed weight must stay a plain tensor, for `F.linear` and the like",
            "copy": "run the layer with the computed weights through `torch.func.functional_call`, or `F.linear`",
            "autograd.grad": "pass `create_graph=True`",
            "grad": "take the gradient with `torch.autograd.grad(..., create_graph=True)`",
            "new_tensor": "use the tensor itself: `new_tensor` copies its values and not its graph",
            "tensor": "build it with `torch.stack` or `torch.cat`, which keep the graph, or use the tensor as it is",
        }.get(name, f"compute this with torch ops, or give {self.op(name)} a backward with `torch.autograd.Function`")

    def _enable(self, blocker: Blocker) -> str:
        text, statement = code(blocker.site, ""), syntax.parse(blocker.site.source if blocker.site else "")
        if blocker.op == "checkpoint":
            return "pass `use_reentrant=False`"
        if blocker.op != "no_grad":
            return "pass the weights to `apply` as arguments, and return their gradients from `backward`"
        if isinstance(statement, ast.FunctionDef):
            return f"remove `@{text or 'torch.no_grad()'}`, and put `with torch.no_grad():` around evaluation instead"
        if "set_grad_enabled" in syntax.calls(text) and not isinstance(statement, ast.With):
            return "use `with torch.no_grad():` around the evaluation, which switches gradients back on however it ends"
        return "move the forward pass that is to be trained out of this block; if it is not to be trained, freeze it"

    def _relax(self, name: str, x: str) -> str:
        if name == "sample":
            return "draw with `.rsample()`, which keeps the graph, or train on `log_prob` of the sample"
        if name in COMPARISONS:
            return (
                "use a soft gate such as `torch.sigmoid(k * (x - threshold))`, or add `x - x.detach()` to the hard one"
            )
        if name in INTEGERS:
            return f"keep `{x}` a float; to round it and still train, use `x + (x.round() - x).detach()`"
        return "give the loss the raw scores (`F.cross_entropy` takes logits), or use `F.gumbel_softmax(hard=True)`"

    def _revive(self, blocker: Blocker, x: str) -> str:
        name, given = blocker.op, blocker.operand or 0.0
        if name == "normal":
            return "draw the noise apart from the weights, as in `mean + std * torch.randn_like(std)`"
        if name in ("bernoulli", "poisson"):
            return "train on `log_prob` of the draw, or keep it and add `p - p.detach()` to pass the gradient on"
        if blocker.detail == "last step":
            return "take the forward half from the last step and the backward half from the first, or use `h_n`"
        if blocker.detail == "nearest":
            return 'use `mode="bilinear"`: with `"nearest"`, the result only changes in jumps'
        if blocker.flat:
            h, naming = (x, "") if x.isidentifier() else ("h", f"set `h = {x}`; then ")
            hard = f"keep the hard values with `{self.straight_through.format(h=h, op=name)}` or `gradwhy.ste`"
            smooth = f"use a smooth stand-in such as `{self.tanh}(5 * {h})`, or " if name in ("sign", "sgn") else ""
            return naming + smooth + hard
        if name in ("relu", "threshold"):
            return "all its inputs are negative: use `F.leaky_relu` or `F.softplus`; on a model's output, remove it"
        if name.startswith(("clamp", "hardtanh", "relu6", "min", "max")):
            return f"`{x}` is out of bounds: start it inside them, or bound it smoothly with `sigmoid` or `softplus`"
        if "softmax" in name or name == "cross_entropy":
            return "over one element a softmax is always 1: check `dim`, or use `sigmoid` for a single output"
        if name in ("sigmoid", "tanh"):
            if abs(given) > SATURATED:
                return f"its input is about {figure(given)}, where it is flat: start `{x}` nearer to 0"
            return "its input is so large that it saturates: normalise the input, or start with smaller weights"
        if name == "register_hook":
            return "check what this hook returns: that replaces the gradient"
        if name in ("mul", "div"):
            return "the other factor is zero: check the weight or mask that is multiplied in here"
        return f"check what {self.op(name)} is given here: its result does not depend on these parameters"

    def futile(self, attempt: Attempt) -> tuple[str, str]:
        """Why an assignment did nothing, and what to write."""
        target = syntax.owner(code(attempt.site, "")) or attempt.target
        if attempt.target == "alias":
            return "this sets `requires_grad` on a detached view of the parameter", "set it on the parameter itself"
        if attempt.target == "module":
            fix = f"call `{target}.requires_grad_({attempt.value})`"
            return f"`{attempt.attribute}` means nothing on a module", fix
        return f"`{attempt.attribute}` is not `requires_grad`", f"write `{target}.requires_grad = {attempt.value}`"
