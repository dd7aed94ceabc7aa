"""What gradwhy knows about torch's ops by name. All else is learned from their results."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from gradwhy.observe.trace.vocabulary import names

_SCALER_FILE = torch.amp.GradScaler.update.__code__.co_filename

# These give no warning, and call nothing that is hooked.
QUIET = names(
    """shape size dim ndim ndimension numel nelement dtype device layout requires_grad is_cuda is_cpu is_meta is_mps
    is_sparse is_nested is_quantized is_floating_point is_complex is_contiguous stride is_leaf grad_fn
    _set_grad_enabled"""
)
# Reading these tells nothing about values. Torch sets `_backward_hooks` while it holds the lock on a view's node.
METADATA = QUIET | names(
    """storage_offset data_ptr element_size untyped_storage storage names len hash repr format bool
    reduce_ex retain_grad register_post_accumulate_grad_hook retains_grad get_device _version _base
    _record_function_exit _record_function_enter_new _has_compatible_shallow_copy_type _parse_to backward
    _backward_hooks"""
)
# These take only a shape or a dtype from their tensors.
SHAPE_ONLY = names(
    """zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros new_ones new_empty
    new_full new"""
)
FIRST_ONLY = names("type_as view_as expand_as reshape_as to")
UNINITIALISED = names("empty empty_like new_empty empty_strided new resize")

COLLECTIVES = names(
    """all_reduce all_gather all_gather_into_tensor all_gather_single all_to_all all_to_all_single reduce_scatter
    reduce_scatter_tensor reduce_scatter_single send isend"""
)

EXITS = names("item tolist numpy array __float__ __int__ __index__ complex_number dlpack")
CONSTRUCTORS = names("tensor as_tensor asarray new_tensor scalar_tensor full")
CUTS = names("detach data deepcopy") | CONSTRUCTORS
VIEWS = names(
    """data detach numpy array view view_as reshape flatten ravel squeeze unsqueeze t T mT transpose permute getitem
    select narrow as_tensor asarray"""
)

# Backward nodes that only add up gradients. If zero leaves one of them, its parts cancelled.
SUMMING_NODES = ("AddBackward", "SubBackward", "ExpandBackward", "RepeatBackward", "AccumulateGrad")
# Those that hand on the same numbers in another shape.
RESHAPING_NODES = names("TBackward0 TransposeBackward0 PermuteBackward0 ViewBackward0 UnsafeViewBackward0")
# Backward nodes whose op, or its derivative, is not finite everywhere, with a test on what the node saved.
HAZARDS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "LogBackward0": lambda saved: saved["self"] <= 0,
    "Log2Backward0": lambda saved: saved["self"] <= 0,
    "Log10Backward0": lambda saved: saved["self"] <= 0,
    "Log1PBackward0": lambda saved: saved["self"] <= -1,
    "AcosBackward0": lambda saved: saved["self"].abs() > 1,
    "AsinBackward0": lambda saved: saved["self"].abs() > 1,
    "AtanhBackward0": lambda saved: saved["self"].abs() >= 1,
    "DivBackward0": lambda saved: saved["other"] == 0,
    "PowBackward0": lambda saved: ~(saved["self"] ** saved["exponent"]).isfinite(),
    "StdBackward0": lambda saved: ~saved["result"].isfinite(),
    "SqrtBackward0": lambda saved: ~saved["result"].isfinite(),
    "RsqrtBackward0": lambda saved: ~saved["result"].isfinite(),
    "ExpBackward0": lambda saved: ~saved["result"].isfinite(),
    "ReciprocalBackward0": lambda saved: ~saved["result"].isfinite(),
}
# Those whose derivative can be infinite where their value is finite.
STEEP_NODES = names("SqrtBackward0 AcosBackward0 AsinBackward0 PowBackward0 Atan2Backward0")
# Those of ops that have no steep spot, and hand on a NaN from any element. `nll_loss` does after its `log_softmax`.
SPREADING_NODES = RESHAPING_NODES | names(
    """AccumulateGrad AddmmBackward0 MmBackward0 ConvolutionBackward0 NativeBatchNormBackward0 NativeLayerNormBackward0
    ReluBackward0 LeakyReluBackward0 GeluBackward0 SiluBackward0 TanhBackward0 SigmoidBackward0 LogSoftmaxBackward0
    AddBackward0 SubBackward0 MulBackward0 DivBackward0 NegBackward0 MeanBackward0 SumBackward0 MseLossBackward0
    NllLossBackward0 BinaryCrossEntropyWithLogitsBackward0"""
)

_SYNONYMS = {
    "subtract": "sub",
    "rsub": "sub",
    "multiply": "mul",
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "negative": "neg",
    "clip": "clamp",
    "float": "__float__",
    "int": "__int__",
    "complex": "complex_number",
    "index": "__index__",
}
_OPERATORS = names("add sub mul div truediv floordiv pow matmul mod and or xor")


def is_scalers(frame: FrameType | None) -> bool:
    """Whether it is a gradient scaler's, whose ops are no part of the model."""
    return frame is not None and frame.f_code.co_filename == _SCALER_FILE


class Spec:
    """An op's plain name, and whether it writes to its first argument."""

    __slots__ = ("assigns", "each", "ignored", "name", "quiet", "swapped", "writes")

    def __init__(self, function: Any) -> None:
        name: str = getattr(function, "__name__", "op")
        self.each = name.startswith("_foreach_")  # the same op on every tensor of a list
        name = name.removeprefix("_foreach_")
        self.assigns = name == "__set__"
        self.writes = self.assigns
        self.swapped = name in ("__rsub__", "rsub")
        if name in ("__get__", "__set__"):
            descriptor = function.__self__
            name = getattr(getattr(descriptor, "fget", descriptor), "__name__", "op")
        elif name.startswith("__"):
            name = name.strip("_")
            self.writes = name == "setitem" or (name[0] == "i" and name[1:] in _OPERATORS)
            name = name[1:] if name[0] in "ir" and name[1:] in _OPERATORS else name
            name = _SYNONYMS.get(name, name)
        else:
            self.writes = name.endswith("_")
            name = name.removesuffix("_")
            is_cast = name in ("float", "int", "index", "complex")  # as a special method, each leaves torch
            name = name if is_cast else _SYNONYMS.get(name, name)
        self.name = name
        self.ignored = name in METADATA and not (name == "requires_grad" and self.writes)
        self.quiet = self.ignored and name in QUIET
