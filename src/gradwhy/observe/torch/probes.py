"""The measurements of `common.probes.Probes`, and a few more, on torch's tensors."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gradwhy.evidence import Parameter
from gradwhy.observe import sites
from gradwhy.observe.common.probes import BUCKETS, SAMPLE_SIZE, Fingerprint, sample_stride
from gradwhy.observe.torch import private
from gradwhy.store import DTYPES
from gradwhy.tape import Copy

_detach = Tensor.detach
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MEASURABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


_work = 0


def take_work() -> int:
    global _work
    work, _work = _work, 0
    return work


def describe(tensor: Tensor, record: Parameter) -> None:
    if not nn.parameter.is_lazy(tensor):
        record.shape, record.empty = tuple(tensor.shape), not count(tensor)
    record.sharded = private.local_shard(tensor) is not tensor
    record.dtype = _dtype(tensor)


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def in_forward() -> bool:
    return any(frame.f_code.co_name == private.CALL_FUNCTION for frame in sites.frames())


def is_declared(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


def count(tensor: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) else private.local_shard(tensor).numel()


def size_in_bytes(tensor: Tensor) -> int:
    return count(tensor) * tensor.element_size()


def anchor(tensor: Tensor) -> object:
    return tensor


version = private.version


def plain(tensor: Tensor) -> Tensor | None:
    """The real numbers that this process holds of a tensor, outside the graph."""
    global _work
    if type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        tensor = private.local_shard(tensor)
        if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
            return None
    if tensor.is_meta or tensor.is_nested or tensor.is_mkldnn:
        return None
    tensor = _detach(tensor)
    if tensor.layout is not torch.strided:
        tensor = private.sparse_values(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    _work += 1000 + tensor.numel()
    # A sharded model frees the memory under a tensor and keeps its shape.
    return tensor if tensor.dtype in _MEASURABLE and tensor.numel() and tensor.data_ptr() else None


def largest(tensor: Tensor) -> float | None:
    values = plain(tensor)
    if values is None:
        return None
    low, high = torch.aminmax(values)
    return max(-low.item(), high.item()) + 0.0


def total(tensor: Tensor) -> float | None:
    """The sum, which is not finite if any element is not."""
    values = plain(tensor)
    if values is None:
        return None
    result = values.item() if values.numel() == 1 else values.sum().item()
    if math.isfinite(result):
        return result
    size = largest(values)  # finite elements can overflow their sum
    return size if size is not None and math.isfinite(size) else result


def _flat(values: Tensor) -> Tensor:
    if not values.is_contiguous():  # such as channels-last, which would otherwise be copied whole
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return values.reshape(-1)


def _sample(flat: Tensor) -> NDArray[Any]:
    stride = sample_stride(flat.numel())
    dtype = torch.float64 if flat.dtype is torch.float64 else torch.float32
    return (flat[::stride] if stride > 1 else flat).to("cpu", dtype, copy=True).numpy()


def sample(tensor: Tensor) -> NDArray[Any] | None:
    values = plain(tensor)
    return None if values is None or tensor.layout is not torch.strided else _sample(_flat(values))


def fingerprint(tensor: Tensor) -> Fingerprint | None:
    values = plain(tensor)
    if values is None:
        return None
    flat, integers = _flat(values), _INTEGERS[values.element_size()]
    checksum = int(flat.contiguous().view(integers).sum(dtype=integers)) if flat.numel() > SAMPLE_SIZE else 0
    return Fingerprint(_sample(flat), checksum)


def address(tensor: Tensor) -> int:
    """Of its storage, or 0."""
    values = plain(tensor)
    return 0 if values is None else values.untyped_storage().data_ptr()


def norm(tensor: Tensor) -> float:
    values = plain(tensor.coalesce() if tensor.is_sparse else tensor)
    if values is None:
        return math.nan
    result = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)).item()
    if not 1e-15 < result < 1e15 and (size := largest(values)):  # squares underflow and overflow
        result = size * torch.linalg.vector_norm(values.cpu().double() / size).item()
    return result if math.isfinite(result) else math.inf


def elements(tensor: Tensor) -> NDArray[Any] | None:
    values = plain(tensor)
    if values is None:
        return None
    return values.to("cpu", torch.promote_types(values.dtype, torch.float32), copy=True).reshape(-1).numpy()


def buckets(tensor: Tensor) -> NDArray[Any] | None:
    values = plain(tensor)
    if values is None:
        return None
    flat = _flat(values)
    rows = flat[: flat.numel() - flat.numel() % BUCKETS].view(-1, BUCKETS)
    sums = sum(part.cpu().sum(0, dtype=torch.float64) for part in rows.split(512))
    return np.concatenate([np.asarray(sums), flat[rows.numel() :].cpu().double().numpy()])


def copy(tensor: Tensor) -> Copy | None:
    tensor = private.local_shard(tensor)
    if _dtype(tensor) not in DTYPES or tensor.layout is not torch.strided or (plain(tensor) is None and tensor.numel()):
        return None
    values = _detach(tensor)
    values = values.view(torch.int16) if values.dtype is torch.bfloat16 else values
    bits = np.empty(values.shape, _dtype(values))
    torch.from_numpy(bits).copy_(values)
    return Copy(_dtype(tensor), bits)


def node_of(tensor: Tensor) -> Any:
    """Its `grad_fn`. Asking raises for a view that was taken under `no_grad` and whose base has since been written."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def is_trainable_leaf(tensor: Tensor) -> bool:
    return tensor.requires_grad and node_of(tensor) is None and not private.is_view(tensor)
