"""A `ptr`, whose segment s is the rows `ptr[s]:ptr[s + 1]`."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import Primitive, as_index, check_index, check_tensor, modes, primitive
from gnnlayers.graph._cache import cached
from gnnlayers.graph._ranges import check_size
from gnnlayers.graph.build_csr import count_below
from gnnlayers.graph.csr import CSR, TARGET


def _check_values(ptr: Tensor, name: str, rows: int) -> None:
    check_size(name, rows)
    first, last, decreases = modes.read(torch.stack([ptr[0], ptr[-1], (ptr[1:] < ptr[:-1]).any()]))
    if decreases:
        raise ValueError(f"{name} must not decrease")
    if first != 0 or last != rows:
        raise ValueError(f"{name} must run from 0 to {rows}, got {first} to {last}")


def _placed(ptr: Tensor, name: str, rows: int, device: torch.device) -> Tensor:
    if modes.is_capturing(device):
        raise ValueError(f"{name} must be on {device} while a CUDA graph is captured")
    _check_values(ptr, name, rows)
    copy = ptr.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
    return copy.to(device, non_blocking=True)


@primitive("check_ptr")
class CheckPtr(Primitive):
    """Checks a CPU `ptr` when the traced program runs, and copies it to the rows' device."""

    ptr: Tensor
    name: str
    rows: int
    device: torch.device

    def allocate(self) -> list[Tensor]:
        return [self.ptr.new_empty(self.ptr.shape, dtype=torch.int32, device=self.device)]

    def kernel(self) -> list[Tensor]:
        return [_placed(self.ptr, self.name, self.rows, self.device)]

    def reference(self) -> list[Tensor]:
        return [self.ptr.to(self.device, torch.int32, copy=True)]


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
    if type(ptr) not in modes.PLAIN or modes.is_traced() or modes.is_batched(ptr):
        return CheckPtr(ptr, name, rows, device).run()[0]
    return cached(_placed, [ptr], name, rows, device, device=device)


def expand_ptr(
    name: str, ptr: Tensor, count: int, edges: int, device: torch.device, *, of: str
) -> Tensor:
    """The sorted index that a graph's `ptr` of `count` segments stands for."""
    on_host = ptr.is_cpu
    ptr = checked_ptr(name, ptr, count, edges, device, of=of)
    if not on_host and modes.can_read(ptr):
        _check_values(ptr, name, edges)  # building a graph may sync anyway
    return count_below(ptr, edges, or_equal=True) - 1


def _segments(ptr: Tensor, name: str, rows: int, device: torch.device) -> CSR:
    count, on_host = ptr.shape[0] - 1, ptr.is_cpu
    ptr = checked_ptr(name, ptr, count, rows, device, of=name)
    segment = count_below(ptr, rows, or_equal=True) - 1
    # A binary search is monotone whatever it searches, so even a bad `ptr` gives sorted keys.
    keys = torch.where(segment >= count, -1, segment.clamp(min=0 if count else -1))
    csr = CSR.of_index(keys, count, is_sorted=True).prepare(TARGET)
    return csr if on_host else csr.view(csr.roles, segment >= 0)


def segments(name: str, ptr: Any, rows: int, device: torch.device) -> CSR:
    """Rows as edges to their segments. Rows that a GPU's `ptr` misses are dropped."""
    check_index(name, ptr, (None,))
    if ptr.shape[0] == 0:
        raise ValueError(f"{name} must not be empty: it begins with 0")
    return cached(_segments, [ptr], name, rows, device, device=device)
