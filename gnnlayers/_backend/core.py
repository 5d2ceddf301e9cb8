"""The way into the compiled core, whose kernels `_cpu.pyi` lists, and the memory that it writes."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._backend.modules import SERVED, module_for
from gnnlayers._backend.tensors import FLOATS

if TYPE_CHECKING:
    from gnnlayers._backend._cpu import Kernels

# Rows and edges are counted in int32, with room for the work list's extra items.
MOST_ROWS = 2**31 - 2**24

_HUGE_BYTES = 4 << 20

_pinned: dict[str, Tensor] = {}


def on(like: Tensor) -> "Kernels":
    """The kernels for the device and the dtype of `like`, on the current stream."""
    dtype, device = FLOATS.get(like.dtype, 0), like.get_device()
    if device < 0:
        return module_for("cpu").Kernels((like, dtype, 0, 0, torch.get_num_threads(), None))
    guard = None if device == modes.current_device() else torch.cuda.device(device)
    return module_for("cuda").Kernels((like, dtype, device, modes.current_stream(device), 0, guard))


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An output on the device of `like`."""
    # By position, torch would first try the tuple as one integer, which takes a third of the time.
    out = like.new_empty(size=shape, dtype=dtype)
    if out.is_cpu and type(out) is Tensor and out.nbytes >= _HUGE_BYTES and modes.can_read(out):
        module_for("cpu").prefer_huge_pages(out.data_ptr(), out.nbytes)
    return out


def empty_like(tensor: Tensor) -> Tensor:
    return empty(tensor, *tensor.shape)


def release_freed_memory(device: torch.device) -> None:
    """Call after dropping large tensors for good. A GPU's go back to torch's allocator."""
    if device.type == "cpu" and device in SERVED:
        module_for("cpu").release_freed_memory()


def work_length(rows: int, edges: int, fine: bool = False) -> int:
    """Of a GPU's work list, in int32; see csrc/common/csr.h."""
    chunk = module_for("cuda").FINE_CHUNK if fine else module_for("cuda").CHUNK
    return 4 * (rows + 2 * ((edges + chunk - 1) // chunk))


def capability(device: int) -> int:
    """That a GPU's kernels are chosen by, as 86 for 8.6."""
    return module_for("cuda").capability(device)


def reports() -> Tensor:
    """The host memory in which every GPU says what its `build_csr` has found."""
    if not _pinned:
        size = module_for("cuda").REPORT_BYTES
        fresh = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        _pinned.setdefault("reports", fresh)  # of two threads, both get the first one's
    return _pinned["reports"]


def is_in_range(ticket: int, like: Tensor) -> bool:
    """Waits for a `build_csr`'s range check. False may also mean that its report is gone."""
    return module_for("cuda" if like.is_cuda else "cpu").is_in_range(ticket)
