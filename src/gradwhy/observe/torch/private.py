"""Every private name of torch that gradwhy relies on. `tests/observe/test_private_names.py` pins each."""

import functools
import operator
import weakref
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from gradwhy.errors import UnsupportedError
from gradwhy.evidence.losses import Kind

_C: Any = torch._C

COMPILER_MODULE = "torch._dynamo.eval_frame"
FLAT_MODULE = "torch.distributed.fsdp._flat_param"
MODULE_CAST = "_apply"  # where `to`, `double` and their like end
FLAT_VIEWS = "_use_unsharded_views"  # the method with which FSDP1 puts views of a flat parameter into the model
COMPILED_NODE = "CompiledFunctionBackward"
BROADCAST_NODE = "BroadcastBackward"
STATE_DICT_FUNCTION = "_save_to_state_dict"
CALL_FUNCTION = "_call_impl"

# Below `torch`. Without any one of them, nothing is observed.
NEEDS = """_C.DisableTorchFunction _C._DisableTorchDispatch _C._are_functorch_transforms_active _C._get_tracing_state
    _C._get_dispatch_mode _C._TorchDispatchModeKey _C._len_torch_dispatch_stack _C._len_torch_function_stack
    _C._get_function_stack_at _C._pop_torch_function_stack _C._push_on_torch_function_stack _C._is_fwd_grad_enabled
    _C._current_graph_task_id _C._autograd._get_sequence_nr _C._autograd._unsafe_set_version_counter
    _C._autograd.SavedTensor.unpack_hook _C._dynamo.eval_frame.set_code_exec_strategy _C._dynamo.eval_frame._FrameAction
    _C._dynamo.eval_frame._FrameExecStrategy _GLOBAL_DEVICE_CONTEXT _foreach_norm Tensor._version Tensor._is_view
    Tensor._base jit._builtins._get_builtin_table _functorch.eager_transforms.grad_and_value_impl
    utils.data._utils.worker.WorkerInfo _C._nn.cross_entropy_loss _C._nn.nll_loss_nd _C._nn.binary_cross_entropy
    _C._nn.mse_loss _C._nn.l1_loss _C._nn.smooth_l1_loss _C._nn.huber_loss _VF.dropout
    utils.data.dataloader._BaseDataLoaderIter utils.data._utils.fetch._MapDatasetFetcher"""

for _name in NEEDS.split():
    try:
        operator.attrgetter(_name)(torch)
    except AttributeError:
        raise UnsupportedError(f"torch {torch.__version__} cannot be observed, as it has no `{_name}`") from None

without_overrides = _C.DisableTorchFunction
without_dispatch_modes = _C._DisableTorchDispatch
LOADER_WORKER = torch.utils.data._utils.worker.WorkerInfo  # one is built in each worker of a `DataLoader`, as it starts
# Where `torch.func.grad` and `grad_and_value` both end: (func, argnums, has_aux, args, kwargs).
FUNCTIONAL_GRADIENT = torch._functorch.eager_transforms, "grad_and_value_impl"
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
in_function_transform: Callable[[], bool] = _C._are_functorch_transforms_active
has_dispatch_mode: Callable[[], int] = _C._len_torch_dispatch_stack
has_function_mode: Callable[[], int] = _C._len_torch_function_stack
is_view = Tensor._is_view
own_version: Callable[[Tensor], int] = operator.attrgetter("_version")  # of a tensor that is no subclass
_RECORDING_MODES = _C._TorchDispatchModeKey.FAKE, _C._TorchDispatchModeKey.PROXY


def mode_stack() -> list[Any]:
    return [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]


def set_mode_stack(modes: list[Any]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def default_device_mode() -> object:
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def in_transform() -> bool:
    """Whether ops are being recorded or rewritten: by vmap, by the JIT's tracer, or with fake tensors."""
    return bool(
        _C._are_functorch_transforms_active()
        or _C._get_tracing_state() is not None
        or (has_dispatch_mode() and any(_C._get_dispatch_mode(key) is not None for key in _RECORDING_MODES))
    )


def norms(tensors: list[Tensor], order: float) -> list[Tensor]:
    """Of tensors of one dtype on one device, in one call. Squares would overflow in half precision."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return list(torch._foreach_norm(tensors, order, dtype=wide if order == 2 else None))


def in_custom_function() -> bool:
    """`Function.forward` turns forward-mode gradients off too, which `no_grad` does not."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_autograd_engine() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def saved_tensors(node: Any) -> dict[str, Any]:
    """What a node saved for backward. Those behind an unpack hook are left out: reading them reruns a checkpoint."""
    saved = {}
    for attribute in dir(node):
        if attribute.startswith("_saved_"):
            raw = getattr(node, "_raw" + attribute, None)
            if not isinstance(raw, tuple) and getattr(raw, "unpack_hook", None) is None:
                saved[attribute.removeprefix("_saved_")] = getattr(node, attribute)
    return saved


def exponent(node: Any) -> float:
    """Of a power with a number. Unlike a saved tensor, it outlives backward."""
    return float(node._saved_exponent.real)


@functools.cache
def _raw_attributes(kind: Any) -> list[str]:
    return [attribute for attribute in dir(kind) if attribute.startswith("_raw_saved_")]


def _raw_saved(node: Any) -> list[Any]:
    try:
        values = [getattr(node, attribute) for attribute in _raw_attributes(node.__class__)]
    except RuntimeError:  # an earlier backward has freed them
        return []
    return [raw for value in values for raw in (value if isinstance(value, tuple) else [value]) if raw is not None]


def held_tensors(node: Any) -> list[Tensor]:
    return [raw.data for raw in _raw_saved(node) if isinstance(raw.data, Tensor)]


def unpack_hooks(node: Any) -> list[Any]:
    return [raw.unpack_hook for raw in _raw_saved(node) if raw.unpack_hook is not None]


def saved_reduction(node: Any) -> int:
    """A loss function's: 1 is the mean, 2 the sum."""
    return int(getattr(node, "_saved_reduction", 0))


def input_layouts(node: Any) -> list[tuple[tuple[int, ...], torch.dtype]]:
    return [(tuple(layout.shape), layout.dtype) for layout in node._input_metadata]


def function_of(node: Any) -> type:
    return node._forward_cls  # type: ignore[no-any-return]


def one_recomputation() -> Any:
    """Outside the engine, a checkpoint would otherwise run its forward again for every tensor that it saved."""
    return torch.utils.checkpoint.GraphExecGroup()


def has_forward_hooks(modules: list[nn.Module]) -> bool:
    shared = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(shared) or any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def has_hooks(tensor: Tensor) -> bool:
    return tensor.retains_grad or tensor._backward_hooks is not None


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def set_version(tensor: Tensor, number: int) -> None:
    if version(tensor) != number:
        _C._autograd._unsafe_set_version_counter((tensor,), (number,))


def outdate_node(view: Tensor) -> None:
    """Have torch make it for a version that is past, so that it will make another."""
    current = own_version(view)
    try:
        set_version(view, current - 1)
        view.grad_fn  # noqa: B018
    finally:
        set_version(view, current)


def version(tensor: Tensor) -> int:
    return (tensor if type(tensor) is Tensor else local_shard(tensor))._version


def local_shard(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def inner_tensors(tensor: Any) -> list[Tensor]:
    """Of a wrapper subclass."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    return [part for name in names if isinstance(part := getattr(tensor, name), Tensor)]


def sharded_original(frame: FrameType) -> Tensor | None:
    """The sharded parameter for which FSDP, in this frame, is making a gathered one."""
    return frame.f_locals["self"].sharded_param if frame.f_code.co_name == "init_unsharded_param" else None


def flattened_attributes(flat: Any) -> list[tuple[nn.Module, str]]:
    return [(info.module, info.param_name) for info in flat._param_infos]


def flattened_shapes(flat: Any) -> list[torch.Size]:
    return list(flat._shapes)


def flattened_parameters(flat: Any) -> list[Tensor]:
    """None are kept without `use_orig_params`."""
    return list(flat._params or ())


def own_shard(flat: Any) -> Tensor | None:
    """None before the first forward pass."""
    return getattr(flat, "_local_shard", None)


def is_gathered(flat: Any) -> bool:
    return bool(flat.shape != flat._local_shard.shape)


def span_in_shard(flat: Any, index: int) -> slice:
    info = flat._shard_param_infos[index]
    return slice(info.offset_in_shard, info.offset_in_shard + info.numel_in_shard) if info.in_shard else slice(0, 0)


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values() if tensor.layout is torch.sparse_coo else tensor.values()


def _own(registry: str, module: nn.Module) -> dict[str, Any]:
    return dict(vars(module).get(registry, {}).items())


own_parameters = functools.partial(_own, "_parameters")
own_buffers = functools.partial(_own, "_buffers")
own_children = functools.partial(_own, "_modules")


def filled_by_transformers(tensor: Tensor) -> bool:
    """`from_pretrained` marks each weight that it has loaded. `tests/libraries/test_model_findings.py` pins it."""
    return vars(tensor).get("_is_hf_initialized") is True


def is_bookkeeping(attribute: str) -> bool:
    """Attributes in which torch itself keeps a module's tensors and hooks."""
    return attribute in ("_parameters", "_buffers", "_modules", "_flat_weights") or "_hooks" in attribute


def never_compile(function: Any, *, callees: bool) -> None:
    """After a graph break, the compiler would otherwise take our frames for the user's."""
    frames = _C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if callees else default))


def compile_context(module: ModuleType) -> Any:
    return module.OptimizeContext


def compile_was_used(module: ModuleType) -> bool:
    return bool(module.TorchPatcher.patch.cache_info().currsize)


def around_compiled_calls(context: Any, enter: Callable[[], Callable[[], None]]) -> Callable[[], None]:
    """Returns what undoes it."""
    hooks = context.enter_exit_hooks
    hooks.append(enter)
    return lambda: hooks.remove(enter)


def script_like(replacement: Callable[..., Any], original: Callable[..., Any]) -> None:
    """TorchScript knows some functions as operators, by their ids. It must not try to compile ours in their place."""
    table = torch.jit._builtins._get_builtin_table()
    if id(original) in table:
        table[id(replacement)] = table[id(original)]
        weakref.finalize(replacement, table.pop, id(replacement), None)


def skips_by_itself(optimizer: Any) -> bool:
    """A scaler steps a fused optimizer even on overflow, and that then does nothing."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def in_autocast() -> bool:
    """Whether any block is open, on whatever device. Its cache of casts lasts until the outermost one ends."""
    torch.autocast_increment_nesting()
    return bool(torch.autocast_decrement_nesting())


def is_cast(node: Any) -> bool:
    return bool(node.name() == "ToCopyBackward0")


def loss_operators() -> list[tuple[Any, str, Kind, int]]:
    """Where the functions of `nn.functional` end, and the place of their reduction. Their own warnings come before."""
    return [
        (_C._nn, "cross_entropy_loss", "cross-entropy", 3),
        (_C._nn, "nll_loss_nd", "cross-entropy", 3),
        (_C._nn, "binary_cross_entropy", "binary", 3),
        (torch, "binary_cross_entropy_with_logits", "binary", 4),
        (_C._nn, "mse_loss", "squared", 2),
        (_C._nn, "l1_loss", "absolute", 2),
        (_C._nn, "smooth_l1_loss", "huber", 2),
        (_C._nn, "huber_loss", "huber", 2),
    ]


def mode_operators() -> list[tuple[Any, str]]:
    """Where dropout, BatchNorm and the recurrent layers end, with their `training` flag as an argument."""
    dropouts = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    names = [*dropouts, *(f"{name}_" for name in dropouts), "lstm", "gru"]
    fused = [(torch, "_transformer_encoder_layer_fwd"), (torch, "_native_multi_head_attention")]  # only in eval mode
    return [(torch, "batch_norm"), *fused, *((torch._VF, name) for name in names)]


def called_module(frame: FrameType) -> nn.Module | None:
    """If this is the frame in which torch calls one."""
    return frame.f_locals.get("self") if frame.f_code.co_qualname == f"Module.{CALL_FUNCTION}" else None


def loader_iterator() -> type:
    return torch.utils.data.dataloader._BaseDataLoaderIter


def loader_parts(iterator: Any) -> tuple[Any, Any, int]:
    """Its data set, the sampler of its rows, and its number of workers."""
    sampler = iterator._index_sampler
    return iterator._dataset, getattr(sampler, "sampler", sampler), iterator._num_workers


def batches_yielded(iterator: Any) -> int:
    return int(iterator._num_yielded)


def row_fetcher() -> type:
    """Its `fetch` makes one batch from a data set that is indexed."""
    return torch.utils.data._utils.fetch._MapDatasetFetcher
