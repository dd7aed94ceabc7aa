"""The measurements of `measure.Measures`, and a few more, on torch's tensors."""

import ctypes
import math
import sys
import zlib
from types import FrameType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gradwhy.evidence import Parameter
from gradwhy.observe.measure import BUCKETS, Fingerprint, Work, largest_in, subset_of, subset_stride
from gradwhy.observe.torch import homes, nodes, private
from gradwhy.store import DTYPES
from gradwhy.store.buffer import Copy

SMALL = 1 << 20  # elements; above that torch's threads win
DIGESTED = 4096  # values that stand for a tensor in its digest
ORDINARY = {Tensor, nn.Parameter}  # the classes that add nothing to an op

_Memory: Any = ctypes.c_char * (8 * SMALL)
_NUMPY: dict[torch.dtype, np.dtype[Any]] = {torch.float32: np.dtype("f4"), torch.float64: np.dtype("f8")}
_detach = Tensor.detach
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MEASURABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}

work = Work()


def describe(tensor: Tensor, record: Parameter) -> None:
    if not nn.parameter.is_lazy(tensor):
        record.shape, record.empty = tuple(tensor.shape), not count(tensor)
    record.sharded = private.local_shard(tensor) is not tensor
    if (home := homes.known.get(tensor)) is not None:
        record.shape, record.sharded, record.empty = home.shape, home.sharded, False
    record.dtype = _dtype(homes.values_of(tensor))


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def in_forward() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != private.CALL_FUNCTION:
        frame = frame.f_back
    return frame is not None


def is_declared(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


def count(tensor: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) else private.local_shard(homes.values_of(tensor)).numel()


def size_in_bytes(tensor: Tensor) -> int:
    return count(tensor) * tensor.element_size()


def on_host(tensor: Tensor) -> bool:
    return (homes.values_of(tensor) if homes.in_use else tensor).is_cpu


def anchor(tensor: Tensor) -> object:
    return tensor


version = private.version


def plain(tensor: Tensor) -> Tensor | None:
    """The real numbers that this process holds of a tensor, outside the graph."""
    tensor = homes.values_of(tensor) if homes.in_use else tensor
    while type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        if (inner := _wrapped(tensor)) is None:
            return None
        tensor = inner
    if tensor.is_meta or tensor.is_nested or tensor.is_mkldnn:
        return None
    tensor = _detach(tensor)
    if tensor.layout is not torch.strided:
        tensor = private.sparse_values(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    work.add(tensor.numel())
    # A sharded model frees the memory under a tensor and keeps its shape.
    return tensor if tensor.dtype in _MEASURABLE and tensor.numel() and tensor.data_ptr() else None


def _wrapped(tensor: Tensor) -> Tensor | None:
    """The tensor inside a subclass that holds its values as they are, and not as codes."""
    if (shard := private.local_shard(tensor)) is not tensor:
        return shard
    parts = private.inner_tensors(tensor)
    return parts[0] if len(parts) == 1 and (parts[0].shape, parts[0].dtype) == (tensor.shape, tensor.dtype) else None


def _in_numpy(tensor: Tensor, in_any_order: bool = False) -> NDArray[Any] | None:
    """A small tensor's own memory: numpy measures it in half the time. `.numpy()` would forbid resizing it."""
    tensor = homes.values_of(tensor) if homes.in_use else tensor
    dtype = _NUMPY.get(tensor.dtype) if type(tensor) in ORDINARY else None
    if dtype is None or not on_host(tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    size, is_dense = tensor.numel(), tensor.is_contiguous() or (in_any_order and _is_transposed(tensor))
    # A sharded model frees the memory under a tensor, and then its address is no more than its offset.
    if not (0 < size < SMALL and is_dense and (start := tensor.data_ptr()) > tensor.storage_offset() * 8):
        return None
    work.add(size)
    return np.frombuffer(_Memory.from_address(start), dtype, size)


def _is_transposed(tensor: Tensor) -> bool:
    """As the gradient of a linear layer's weight is at first."""
    return tensor.dim() == 2 and tensor.stride() == (1, tensor.size(0))


def largest(tensor: Tensor) -> float | None:
    if (array := _in_numpy(tensor, in_any_order=True)) is not None:
        return largest_in(array)
    values = plain(tensor)
    if values is None:
        return None
    low, high = torch.aminmax(values)
    return max(-low.item(), high.item()) + 0.0


def is_zero(tensor: Tensor) -> bool:
    """The first element mostly settles it, so that a checkpoint is not read whole as it is loaded."""
    values = plain(tensor)
    return values is not None and values[(0,) * values.dim()].item() == 0 and largest(values) == 0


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


def spread(values: Tensor) -> Tensor:
    return _flat(values)[:: subset_stride(values.numel())]


def checksum(values: Tensor) -> Tensor:
    integers = _INTEGERS[values.element_size()]
    return _flat(values).contiguous().view(integers).sum(dtype=integers)


def _to_numpy(values: Tensor) -> NDArray[Any]:
    return values.to("cpu", torch.promote_types(values.dtype, torch.float32), copy=True).reshape(-1).numpy()


def subset(tensor: Tensor) -> NDArray[Any] | None:
    if (array := _in_numpy(tensor)) is not None:
        return subset_of(array)
    values = plain(tensor)
    return None if values is None or tensor.layout is not torch.strided else _to_numpy(spread(values))


def fingerprint(tensor: Tensor) -> Fingerprint | None:
    if (array := _in_numpy(tensor)) is not None:
        return Fingerprint.of(array)
    values = plain(tensor)
    return None if values is None else Fingerprint(_to_numpy(spread(values)), int(checksum(values)))


def digest(tensor: Tensor) -> tuple[int, int] | None:
    """Of a batch of any dtype: its size and a checksum, which a view or a copy keeps. None if it holds one value."""
    is_readable = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not is_readable or tensor.is_meta or tensor.is_complex() or tensor.is_quantized or not tensor.numel():
        return None
    flat = _detach(tensor).reshape(-1)
    work.add(len(flat))
    if len(flat) > 1 and (flat == flat[0]).all():
        return None
    # The largest of each run of values, because a sample of a one-hot batch would hold only zeros.
    run = len(flat) // DIGESTED + 1
    peaks = flat[: len(flat) - len(flat) % run].view(-1, run).amax(1) if run > 1 else flat
    return len(flat), zlib.crc32(peaks.cpu().double().contiguous().numpy().tobytes())


def address(tensor: Tensor) -> int:
    """Of its storage, or 0."""
    found = storage(tensor)
    return 0 if found is None else found.data_ptr()


def storage(tensor: Tensor) -> torch.UntypedStorage | None:
    """The one that holds its values. A sparse tensor has none of its own."""
    values = plain(tensor)
    return None if values is None else values.untyped_storage()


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
    return None if values is None else _to_numpy(values)


def bucket_sums(values: Tensor) -> Tensor:
    flat, wide = _flat(values), torch.float32 if values.is_mps else torch.float64
    rows = flat[: flat.numel() - flat.numel() % BUCKETS].view(-1, BUCKETS)
    sums, part = flat.new_zeros(BUCKETS, dtype=wide), flat.new_empty((min(len(rows), 512), BUCKETS), dtype=wide)
    for some in rows.split(512):  # into one buffer: a new one for each would leave the heap in pieces
        sums += part[: len(some)].copy_(some).sum(0)
    return torch.cat([sums, flat[rows.numel() :].to(wide)])


def buckets(tensor: Tensor) -> NDArray[Any] | None:
    values = plain(tensor)
    return None if values is None else _to_numpy(bucket_sums(values))


def copy(tensor: Tensor) -> Copy | None:
    home = homes.known.get(tensor)
    tensor = homes.values_of(tensor) if home is not None and home.sharded else private.local_shard(tensor)
    if _dtype(tensor) not in DTYPES or tensor.layout is not torch.strided or (plain(tensor) is None and tensor.numel()):
        return None
    values = _detach(tensor)
    values = values.view(torch.int16) if values.dtype is torch.bfloat16 else values
    bits = np.empty(values.shape, _dtype(values))
    torch.from_numpy(bits).copy_(values)
    return Copy(_dtype(tensor), bits)


def is_mapped(tensor: Tensor) -> bool:
    """Large, and in memory that is not torch's own. It may be a file, which reading would load whole."""
    values = plain(tensor) if count(tensor) > SMALL else None
    return values is not None and not values.untyped_storage().resizable()


def is_trainable_leaf(tensor: Tensor) -> bool:
    return tensor.requires_grad and nodes.node_of(tensor) is None and not private.is_view(tensor)
