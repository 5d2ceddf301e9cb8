"""Checks of index arguments. What the host cannot read is made harmless on the device instead."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import kernels, modes
from gnnlayers._backend.modules import SERVED, why_unserved
from gnnlayers._backend.op import Op, Tensors
from gnnlayers._backend.tensors import are_readable, plain_index
from gnnlayers.graph._cache import cached

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class OutOfRangeError(IndexError, ValueError):
    """An index names a row that does not exist. PyG raises one base or the other for that."""


def check_tensor(name: str, value: Any, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor, got {value.layout}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other arguments, got {value.device}")


def check_shape(name: str, value: Tensor, shape: Sequence[int | None]) -> None:
    """None in `shape` allows any size."""
    sizes = value.shape
    fits = len(sizes) == len(shape)
    for size, wanted in zip(sizes, shape):  # noqa: B905
        if wanted is not None and wanted != size:
            fits = False
    if not fits:
        expected = ", ".join(["*" if size is None else str(size) for size in shape])
        raise ValueError(f"{name} must have shape [{expected}], got {list(value.shape)}")


def check_index(
    name: str, value: Any, shape: Sequence[int | None], device: torch.device | None = None
) -> None:
    """Of an integer argument that goes to the cache, which has to see the caller's own object."""
    check_tensor(name, value, device)
    if value.dtype not in INTEGERS:
        raise ValueError(f"{name} must hold integers, got {value.dtype}")
    check_shape(name, value, shape)


def as_index(
    name: str, value: Any, shape: Sequence[int | None], device: torch.device | None = None
) -> Tensor:
    """An integer argument as a plain tensor."""
    check_index(name, value, shape, device)
    return plain_index(value)


def as_count(name: str, value: Any) -> Any:
    if not isinstance(value, int | torch.SymInt) and not modes.is_jit_traced():
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if value < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return value


def value_ranges(indices: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The least and greatest value of each vector or matrix row, with one sync.

    All have the same length. Without elements, a range is (0, -1).
    """
    matrices = [index if index.dim() == 2 else index[None] for index in indices]
    count = sum([matrix.shape[0] for matrix in matrices])
    if indices[0].numel() == 0:
        return [(0, -1)] * count
    lows, highs = zip(*[matrix.aminmax(dim=1) for matrix in matrices], strict=True)
    ends = modes.read(torch.cat(lows + highs))
    return list(zip(ends[:count], ends[count:], strict=True))


def _check_bound(name: str, bound: int) -> None:
    if bound > kernels.MOST_ROWS:
        raise ValueError(f"{name} may refer to at most {kernels.MOST_ROWS} rows, got {bound}")


def check_range(name: str, value_range: tuple[int, int], bound: int) -> None:
    low, high = value_range
    _check_bound(name, bound)
    if low < 0 or high >= bound:
        raise OutOfRangeError(f"{name} must lie in [0, {bound}), got {low if low < 0 else high}")


def own_copy(index: Tensor) -> Tensor:
    return index.to(torch.int32, copy=True, memory_format=torch.contiguous_format)


def _copy_by_kernel(indices: list[Tensor], rows: int) -> tuple[Tensor, list[int]] | None:
    first = indices[0]
    if first.device not in SERVED and why_unserved(first.device):
        return None
    for index in indices:
        if index.element_size() < 4:
            return None
    if not are_readable(indices) or modes.is_transformed():
        return None
    copy = kernels.empty(first, rows, first.shape[-1], dtype=torch.int32)
    ends = kernels.copy_indices(indices, copy)
    return (copy, ends) if max(ends) <= kernels.MOST_ROWS else None


def copies_and_ranges(indices: list[Tensor]) -> tuple[Sequence[Tensor], list[tuple[int, int]]]:
    """`own_copy` of each vector or matrix row, and bounds on its values for `check_range`."""
    rows = sum([index.shape[0] if index.dim() == 2 else 1 for index in indices])
    if (found := _copy_by_kernel(indices, rows)) is not None:
        return found[0].unbind(), [(0, end - 1) for end in found[1]]
    copies = [
        own_copy(row) for index in indices for row in (index if index.dim() == 2 else [index])
    ]
    return copies, value_ranges(indices)


class _Bound(NamedTuple):
    name: str
    bound: int


class _CheckIndex(Op[_Bound]):
    """For calls that must not sync: raises on the CPU, and elsewhere turns a bad index into -1."""

    differentiable = False

    def allocate(self, values: Tensors, indices: Tensors, options: _Bound) -> list[Tensor]:
        return [values[0].new_empty(values[0].shape, dtype=torch.int32)]

    def kernel(self, values: Tensors, indices: Tensors, options: _Bound) -> list[Tensor]:
        if not values[0].is_cpu:
            return self.reference(values, indices, options)
        check_range(options.name, value_ranges(values)[0], options.bound)
        return [own_copy(values[0])]

    def reference(self, values: Tensors, indices: Tensors, options: _Bound) -> list[Tensor]:
        index = values[0].long()
        return [torch.where((index >= 0) & (index < options.bound), index, -1).int()]


_check_index = _CheckIndex("check_index", _Bound)


def checked_index(index: Tensor, name: str, bound: int) -> Tensor:
    """An int32 copy of a vector whose values must lie in [0, bound)."""
    if not modes.can_read(index):
        if not modes.is_traced() and modes.is_batched(index):
            check_range(name, value_ranges([modes.all_samples(index).flatten()])[0], bound)
        return _check_index([index], [], _Bound(name, bound))[0]
    (copy,), (value_range,) = copies_and_ranges([index])
    check_range(name, value_range, bound)
    return copy


def traced_end(index: Tensor) -> Any:
    """The largest value plus one, of an index that `can_read` refuses."""
    if torch.compiler.is_compiling() or modes.is_capturing(index.device):
        raise ValueError("size and num_relations must be given under tracing or capture")
    end = torch.nn.functional.pad(modes.all_samples(index).flatten().long() + 1, (0, 1)).max()
    return end if modes.is_jit_traced() else int(end)


def as_ids(
    name: str, value: Any, shape: Sequence[int | None], bound: int, device: torch.device
) -> Tensor:
    """An int64 index for torch's own lookups. On a GPU their assertion stands in for the check of
    its range, which would sync."""
    ids = as_index(name, value, shape, device)
    if ids.is_cpu and modes.can_read(ids):
        check_range(name, value_ranges([ids.flatten()])[0], bound)
    return ids.long()


def check_ptr_values(ptr: Tensor, name: str, rows: int) -> None:
    _check_bound(name, rows)
    first, last, decreases = modes.read(torch.stack([ptr[0], ptr[-1], (ptr[1:] < ptr[:-1]).any()]))
    if decreases:
        raise ValueError(f"{name} must not decrease")
    if first != 0 or last != rows:
        raise ValueError(f"{name} must run from 0 to {rows}, got {first} to {last}")


class _Placement(NamedTuple):
    name: str
    rows: int
    device: torch.device


def _place_ptr(ptr: Tensor, name: str, rows: int, device: torch.device) -> Tensor:
    if modes.is_capturing(device):
        raise ValueError(f"{name} must be on {device} while a CUDA graph is captured")
    check_ptr_values(ptr, name, rows)
    return own_copy(ptr).to(device, non_blocking=True)


class _PlacePtr(Op[_Placement]):
    """Checks a CPU `ptr` when the traced program runs, and copies it to the rows' device."""

    differentiable = False

    def allocate(self, values: Tensors, indices: Tensors, options: _Placement) -> list[Tensor]:
        return [values[0].new_empty(values[0].shape, dtype=torch.int32, device=options.device)]

    def kernel(self, values: Tensors, indices: Tensors, options: _Placement) -> list[Tensor]:
        return [_place_ptr(values[0], *options)]

    def reference(self, values: Tensors, indices: Tensors, options: _Placement) -> list[Tensor]:
        return [own_copy(values[0]).to(options.device)]


_place_ptr_op = _PlacePtr("place_ptr", _Placement)


def checked_ptr(
    name: str, ptr: Any, segments: int, rows: int, device: torch.device, *, of: str
) -> Tensor:
    """`ptr` on `device`. One on the CPU is checked; one on a GPU is left to the kernels' guards.

    `of` names the argument that gave the number of segments.
    """
    usual = type(ptr) is Tensor and ptr.dtype == torch.int64 and ptr.layout == torch.strided
    if not (usual and ptr.dim() == 1):
        ptr = as_index(name, ptr, (None,))
    if ptr.numel() != segments + 1:
        raise ValueError(
            f"{name} must have {segments + 1} entries, since {of} gives {segments} segments, "
            f"got {ptr.shape[0]}"
        )
    if not ptr.is_cpu:
        check_tensor(name, ptr, device)
        return ptr if ptr.dtype in (torch.int64, torch.int32) else ptr.int()
    if modes.is_traced() or type(ptr) not in modes.PLAIN or modes.is_batched(ptr):
        return _place_ptr_op([ptr], [], _Placement(name, rows, device))[0]
    return cached(_place_ptr, [ptr], name, rows, device, device=device)
