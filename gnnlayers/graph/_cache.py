"""Remembers what was built from index tensors, for as long as they live and stay the same."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from gnnlayers._backend import are_readable, core, modes, plain_index, unwrapped, why_unserved

Value = TypeVar("Value")

# Entries go with their tensors. The bounds are for data sets that keep many graphs alive. The
# newest entries stay whatever they take, since one call may need them all.
_CAPACITY, _ALWAYS_KEPT = 256, 4
_HOST_BYTES, _SHARE_OF_GPU = 256 << 20, 1 / 8


@dataclass(slots=True)
class _Entry:
    stamps: list[Hashable]
    value: Any
    device: torch.device
    watchers: list[weakref.ref[Any]]
    nbytes: int | None = None  # None after each use, which may sort it another way


_entries: dict[Hashable, _Entry] = {}  # least recently used first
_offers: dict[int, _Entry] = {}  # by their tensors' ids
_trimming = threading.Lock()
_enabled = True


def clear_cache() -> None:
    """Forgets the sorted copies of all plain tensors. A `Graph` keeps its own."""
    _entries.clear()
    _offers.clear()


def set_cache_enabled(enabled: bool) -> None:
    """Turns the cache on or off for the process. Off, a plain tensor is sorted at every call."""
    global _enabled
    _enabled = enabled
    if not enabled:
        clear_cache()


def _stamp(tensor: Tensor) -> Hashable | None:
    """What changes when the tensor does; None if a change might not show."""
    data = inner = tensor if type(tensor) is Tensor else unwrapped(tensor)
    # PyG's `EdgeIndex` and its rows have one version, and the tensor inside it another.
    if data is not tensor and tensor._base is not None:
        inner = unwrapped(tensor._base)
    versioned = not tensor.is_inference() and (inner is tensor or not inner.is_inference())
    version = (tensor._version, inner._version) if versioned else None
    if data.layout != torch.strided:
        return version if type(data) in modes.PLAIN else None
    if not are_readable([data]):
        return None
    # NumPy, `.data` and collectives write without counting. A checksum costs a GPU a sync, though.
    if data.is_cpu or not versioned or modes.is_distributed():
        if data.device not in core.SERVED and why_unserved(data.device):
            return None
        return version, core.on(data).checksum(data), data.shape, data.dtype
    return version, data.data_ptr(), data.shape, data.stride(), data.dtype


def _nbytes(value: Any) -> int:
    if isinstance(value, (tuple, list)):
        return sum(map(_nbytes, value))
    return getattr(value, "nbytes", 0)


@cache
def _most_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return _HOST_BYTES
    return _SHARE_OF_GPU * torch.cuda.get_device_properties(device).total_memory


def _trim(device: torch.device) -> bool:
    """Forgets the oldest entries if they are too many or too large, and says if the latter."""
    with _trimming:
        room, newest_first = _most_bytes(device), list(_entries.items())[::-1]
        for key, _ in newest_first[_CAPACITY:]:
            _entries.pop(key, None)
        for key, entry in newest_first[_ALWAYS_KEPT:_CAPACITY]:
            if entry.device == device:
                if entry.nbytes is None:
                    entry.nbytes = _nbytes(entry.value)
                room -= entry.nbytes
                if room < 0:
                    _entries.pop(key, None)
        return room < 0


def cached(
    build: Callable[..., Value],
    tensors: Sequence[Any],
    *arguments: Any,
    device: torch.device,
    owners: Sequence[Any] | None = None,
    still_holds: Callable[[Value], bool] | None = None,
    constant: bool = False,
    hints: Sequence[Any] = (),
) -> Value:
    """`build(*tensors, *arguments, *hints)`, which lives on `device` and refers to no argument.

    `tensors` are as the caller gave them, and `build` gets their `plain_index`. For tensors that
    are new views at each call, `owners` are the objects that last instead. `constant` ones are the
    library's own, and never change. A result serves whatever the `hints`.
    """
    on_gpu = device.type == "cuda"
    if not modes.is_eager() or not _enabled or (on_gpu and modes.stream_is_capturing()):
        return build(*[t if t is None else plain_index(t) for t in tensors], *arguments, *hints)
    stamps = []
    for tensor in tensors:
        stamps.append(() if constant or tensor is None else _stamp(tensor))
    owners = owners or tensors
    # An entry serves the stream that built it, since another might read it unfinished.
    key = build, *map(id, owners), arguments, on_gpu and modes.current_stream(device.index)
    entry = _entries.pop(key, None)
    if (
        entry is not None
        and entry.stamps == stamps
        and (not still_holds or still_holds(entry.value))
    ):
        _entries[key], entry.nbytes = entry, None
        return entry.value

    del entry  # frees what is stale before its successor is made
    given = []
    for tensor, stamp in zip(tensors, stamps, strict=True):
        is_plain = tensor is None or (type(tensor) is Tensor and stamp is not None)
        given.append(tensor if is_plain else plain_index(tensor))
    value = modes.outside_inference(partial(build, *given, *arguments, *hints))
    if None not in stamps:
        evict = _entries.pop
        watchers = [weakref.ref(o, lambda _: evict(key, None)) for o in owners if o is not None]
        _entries[key] = _Entry(stamps, value, device, watchers)
        if len(_entries) > _ALWAYS_KEPT and _trim(device):
            core.release_freed_memory(device)
    return value


def offer(index: Tensor, value: Any) -> None:
    """Leaves what a builder can use in place of reading this plain tensor. That is cheaper than an
    entry, so a batch whose index no layer sees costs next to nothing."""
    if _enabled and (index.is_cpu or not modes.is_distributed()):  # or its stamp would sync
        key, withdraw = id(index), _offers.pop
        watcher = weakref.ref(index, lambda _: withdraw(key, None))
        _offers[key] = _Entry([_stamp(index)], value, index.device, [watcher])


def offered(index: Tensor) -> Any:
    """What `offer` left, if the tensor is as it was then; else None."""
    if not modes.is_eager() or (entry := _offers.get(id(index))) is None:
        return None
    if modes.is_capturing(entry.device) or entry.stamps != [_stamp(index)]:
        return None
    return entry.value
