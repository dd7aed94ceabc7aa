"""In Gluon's words, wherever they differ from PyTorch's."""

from gradwhy.diagnose.dialects.torch import COMPARISONS, INTEGERS, Torch
from gradwhy.diagnose.wording import code, operand
from gradwhy.evidence import Attempt, Blocker
from gradwhy.text import syntax

_DECLARE = (
    "declare it with `self.params.get(name, shape=..., init=...)`, and take it as an argument of `hybrid_forward`"
)
_UNREGISTERED = {
    "container": (
        "a plain list or dict hides its layers from the block",
        "hold them in `nn.HybridSequential`, or call `self.register_child` on each",
    ),
    "tensor": ("an NDArray is not a Parameter of its block", _DECLARE),
    "temporary": ("a layer that is built in `forward` comes too late for the Trainer", "build it once in `__init__`"),
    "random": (
        "a random NDArray is not a Parameter and keeps its first values",
        f"{_DECLARE}; or use `self.params.get_constant` if it is meant to stay fixed",
    ),
    "redrawn": ("a random Symbol is not a Parameter and is drawn again at every call", _DECLARE),
    "unlisted": (
        "`collect_params()` misses a Parameter that does not come from `self.params.get`",
        "make it with `self.params.get(name, shape=...)`",
    ),
}
_SAFE_FORMS = {
    "log": "keep its input above 0: use `F.log_softmax` or a loss that takes logits, or add 1e-8",
    "div": "the divisor reaches 0: add 1e-8 to it",
    "exp": "it overflows: subtract the maximum first, or use `F.softmax` or `F.log_softmax`",
    "acos": "its slope is infinite at -1 and 1: clip its input to `(-1 + 1e-6, 1 - 1e-6)`",
}
_SPELLINGS = {"clamp": "`clip`", "max": "`maximum`", "min": "`minimum`", "linear": "a Dense layer", "acos": "`arccos`"}


class Gluon(Torch):
    unregistered = _UNREGISTERED
    safe_forms = Torch.safe_forms | _SAFE_FORMS
    graphless = "this is why backward raised that the loss is not in a computational graph"
    demanded = "this is why the Trainer raised that a gradient has not been updated by backward"
    allow_unused = "if that is meant, pass `ignore_stale_grad=True` to `step`; else `--trace-from` will show the line"
    hiding_places = "a block under `static_alloc`, a custom op, or another thread"
    from_output = "compute the loss from the block's output, inside `with autograd.record():`"
    listing = "collect_params()"
    thaw = 'set `grad_req` back to "write", and `lr_mult` above 0, for `{}`'
    thaw_them = 'set their `grad_req` to "write", and their `lr_mult` above 0'
    thaw_part = 'call `collect_params().setattr("grad_req", "write")` on the part that should train'
    stop_drift = 'set their `grad_req` to "null", which `{}` skips'
    run_backward = "call `{}.backward()` before this step"
    clear = "call `collect_params().zero_grad()`"
    clear_by_hand = 'zero each gradient, or use `grad_req="write"`,'
    list_afresh = "pass `[p.grad() for p in params.values()]`"
    check_data = "check the data with `numpy.isfinite`, and mend it there"
    half_overflows = half_rounds = 'keep the weights in float32, or give the optimizer `"multi_precision": True`'
    build_optimizer = "build a `gluon.Trainer` and call its `step` after `backward()`, or add them to your own update"
    add_here = "along with what it has here"
    keep_tensors = "change the values in place with `set_data`"
    step = "step(batch_size)"
    straight_through = "{h} + F.BlockGrad({h}.{op}() - {h})"
    tanh = "F.tanh"
    set_rate = "set `learning_rate` above 0"
    change_rate = "call `set_learning_rate`"
    check_schedule = "check the scheduler's arguments: it counts updates, not epochs"
    update_in_place = update_and_clear = "update in place: `w[:] = w - rate * w.grad`"

    def true_copy(self, text: str, use: str) -> str:
        return f"keep `{text or 'p.data()'}.copy()`"

    def op(self, name: str) -> str:
        return _SPELLINGS.get(name) or super().op(name)

    def cause(self, blocker: Blocker) -> str:
        if blocker.kind != "disabled":
            return super().cause(blocker)
        return "recording is paused here" if blocker.op == "pause" else "this runs outside `autograd.record()`"

    def fix(self, blocker: Blocker) -> str:
        x, name = operand(blocker), blocker.op
        if blocker.node:
            return "mend the code that made this graph, or take an output from before the op with `get_internals()`"
        if blocker.kind == "disabled":
            inside = "inside `with autograd.record():`" if name != "pause" else "out of this block"
            return f'move the forward pass and the loss {inside}; if they are not to be trained, set `grad_req="null"`'
        if blocker.kind == "discrete":
            return self._relax(name, x)
        if blocker.kind == "zero":
            return self._revive(blocker, x)
        if name in ("asnumpy", "asscalar"):
            return f"keep `{x}` an NDArray and go on with MXNet's ops; convert only a value that is printed or logged"
        return {
            "attach_grad": "remove this call: `attach_grad` on a result starts a new graph there",
            "deepcopy": "call `collect_params().reset_ctx(ctx)` on the copy, which gives it gradients again",
            "copy": "compute with the value itself, as in `F.FullyConnected(x, weight)`, instead of `set_data`",
            "autograd.grad": "pass `create_graph=True`",
            "grad": "take the gradient with `autograd.grad(..., create_graph=True)`",
        }.get(name, f"use `{x}` itself, without {self.op(name)}")

    def _relax(self, name: str, x: str) -> str:
        if name == "sample":
            return "draw the noise apart from the weights, as in `mean + std * F.random.normal_like(std)`"
        if name in COMPARISONS:
            return "use a soft gate such as `F.sigmoid(k * (x - threshold))`, or `gradwhy.ste` around the hard one"
        if name in INTEGERS:
            return f"keep `{x}` a float; to round it and still train, use `gradwhy.ste(F.round, x)`"
        return "give the loss the scores themselves: `SoftmaxCrossEntropyLoss` takes logits"

    def _revive(self, blocker: Blocker, x: str) -> str:
        if blocker.op == "relu":
            return "all its inputs are negative: use `nn.LeakyReLU` or `softrelu`; on a model's output, remove it"
        return super()._revive(blocker, x).replace("`dim`", "`axis`").replace("`softplus`", "`softrelu`")

    def futile(self, attempt: Attempt) -> tuple[str, str]:
        request = "write" if attempt.value else "null"
        text = code(attempt.site, "")
        owner, on_dict = syntax.owner(text), attempt.target == "dict" or "setattr" in syntax.calls(text)
        if attempt.target == "parameter" and not (owner and on_dict):
            return f"`{attempt.attribute}` is not `grad_req`", f'write `{owner or "p"}.grad_req = "{request}"`'
        listed = owner if owner and on_dict else f"{owner or 'block'}.collect_params()"
        why = "is not `grad_req`" if attempt.target == "parameter" else "means nothing on a block or its dict"
        return f"`{attempt.attribute}` {why}", f'call `{listed}.setattr("grad_req", "{request}")`'
