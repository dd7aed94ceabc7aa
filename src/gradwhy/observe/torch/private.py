"""Every private name of torch that gradwhy relies on. `tests/test_private_names.py` pins each."""

import contextlib
import functools
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

_C: Any = torch._C

COMPILER_MODULE = "torch._dynamo.eval_frame"
COMPILED_NODE = "CompiledFunctionBackward"
STATE_DICT_FUNCTION = "_save_to_state_dict"
CALL_FUNCTION = "_call_impl"

OBSERVE = "observe at all"
TRACE = "follow ops, and so name their lines"
COMPILE = "observe a program that uses `torch.compile`"
FUNCTIONAL = "follow `torch.func.grad`"
BATCH = "batch its measurements on a device"
EXPLAIN = "explain gradients"

# The names that each ability needs, below `torch`.
NEEDS = {
    OBSERVE: """_C.DisableTorchFunction _C._DisableTorchDispatch _C._are_functorch_transforms_active
        _C._get_tracing_state _C._get_dispatch_mode _C._TorchDispatchModeKey _C._len_torch_dispatch_stack
        _C._len_torch_function_stack Tensor._version""",
    TRACE: """_C._get_function_stack_at _C._pop_torch_function_stack _C._push_on_torch_function_stack
        _C._autograd._get_sequence_nr _C._is_fwd_grad_enabled _C._current_graph_task_id _GLOBAL_DEVICE_CONTEXT
        Tensor._is_view jit._builtins._register_builtin""",
    COMPILE: """_C._dynamo.eval_frame.set_code_exec_strategy _C._dynamo.eval_frame._FrameAction
        _C._dynamo.eval_frame._FrameExecStrategy""",
    FUNCTIONAL: "_functorch.eager_transforms.grad_and_value_impl",
    BATCH: "_foreach_norm",
    EXPLAIN: "_C._autograd._unsafe_set_version_counter _C._autograd.SavedTensor.unpack_hook Tensor._base",
}


def _find(name: str) -> Any:
    found: Any = torch
    for attribute in name.split("."):
        found = getattr(found, attribute, None)
    return found


LOST = {ability: name for ability, names in NEEDS.items() for name in names.split() if _find(name) is None}
if TRACE in LOST:
    LOST[EXPLAIN] = LOST[TRACE]


def loss_of(ability: str) -> str:
    return f"torch {torch.__version__} has no `{LOST[ability]}`, so gradwhy cannot {ability}"


without_overrides = _find("_C.DisableTorchFunction")
next_sequence_number: Callable[[], int] = _find("_C._autograd._get_sequence_nr") or int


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
        or _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None
        or _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None
    )


def has_any_mode() -> bool:
    return bool(_C._len_torch_function_stack() or _C._len_torch_dispatch_stack())


def norms(tensors: list[Tensor], order: float) -> list[Tensor]:
    """Of tensors of one dtype on one device, in one call. Squares would overflow in half precision."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    if BATCH in LOST:
        return [torch.linalg.vector_norm(tensor, order, dtype=wide) for tensor in tensors]
    return list(torch._foreach_norm(tensors, order, dtype=wide if order == 2 else None))


def has_dispatch_mode() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def without_dispatch_modes() -> Any:
    return _C._DisableTorchDispatch()


def in_custom_function() -> bool:
    """`Function.forward` turns forward-mode gradients off too, which `no_grad` does not."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_autograd_engine() -> bool:
    return TRACE not in LOST and bool(_C._current_graph_task_id() != -1)


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def saved_tensors(node: Any) -> dict[str, Any]:
    """What a node saved for backward. Those behind an unpack hook are left out: reading them reruns a checkpoint."""
    saved = {}
    for attribute in dir(node) if EXPLAIN not in LOST else ():
        if attribute.startswith("_saved_"):
            raw = getattr(node, "_raw" + attribute, None)
            if not isinstance(raw, tuple) and getattr(raw, "unpack_hook", None) is None:
                saved[attribute.removeprefix("_saved_")] = getattr(node, attribute)
    return saved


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


def edge_of(tensor: Tensor) -> tuple[Any, int]:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(tensor).node, 0


def one_recomputation() -> Any:
    """Outside the engine, a checkpoint would otherwise run its forward again for every tensor that it saved."""
    return getattr(torch.utils.checkpoint, "GraphExecGroup", contextlib.nullcontext)()


def has_forward_hooks(modules: list[nn.Module]) -> bool:
    shared = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(shared) or any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def set_version(tensor: Tensor, number: int) -> None:
    if version(tensor) != number:
        _C._autograd._unsafe_set_version_counter((tensor,), (number,))


def version(tensor: Tensor) -> int:
    return (tensor if type(tensor) is Tensor else local_shard(tensor))._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def local_shard(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def sharded_original(frame: FrameType) -> Tensor | None:
    """The sharded parameter for which FSDP, in this frame, is making a gathered one."""
    return frame.f_locals["self"].sharded_param if frame.f_code.co_name == "init_unsharded_param" else None


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values() if tensor.layout is torch.sparse_coo else tensor.values()


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return dict(vars(module).get("_parameters", {}).items())


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return dict(vars(module).get("_buffers", {}).items())


def own_children(module: nn.Module) -> dict[str, Any]:
    return dict(vars(module).get("_modules", {}).items())


def is_bookkeeping(attribute: str) -> bool:
    """Attributes in which torch itself keeps a module's tensors and hooks."""
    return attribute in ("_parameters", "_buffers", "_modules", "_flat_weights") or "_hooks" in attribute


def never_compile(function: Any, *, callees: bool) -> None:
    """After a graph break, the compiler would otherwise take our frames for the user's."""
    if COMPILE in LOST:
        return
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


def script_as(function: Callable[..., Any], operator: str) -> None:
    """Let TorchScript compile a replacement of ours as the operator that it stands for."""
    if TRACE not in LOST:
        torch.jit._builtins._register_builtin(function, operator)


def functional_gradient() -> tuple[ModuleType, str]:
    """Where `torch.func.grad` and `grad_and_value` both end: (func, argnums, has_aux, args, kwargs)."""
    return torch._functorch.eager_transforms, "grad_and_value_impl"


def variable_metaclass() -> type:
    return type(torch.autograd.Variable)
