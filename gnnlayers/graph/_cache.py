"""Remembers what was built from index tensors, for as long as they live and stay the same."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gnnlayers._backend import kernels, modes

Value = TypeVar("Value")

# Entries go with their tensors. The bound is for data sets that keep thousands of graphs alive.
_CAPACITY = 256


class _Entry(NamedTuple):
    stamps: list[Hashable]
    value: Any
    watchers: list[weakref.ref[Any]]


_entries: dict[Hashable, _Entry] = {}  # least recently used first
_trimming = threading.Lock()
_enabled = True


def clear_cache() -> None:
    """Forgets the groupings of all plain tensors. A `Graph` keeps its own."""
    _entries.clear()


def set_cache_enabled(enabled: bool) -> None:
    """Turns the cache on or off for the process. Off, a plain tensor is sorted at every call."""
    global _enabled
    _enabled = enabled
    if not enabled:
        clear_cache()


def _stamp(tensor: Tensor) -> Hashable | None:
    """What changes when the tensor does; None if a change might not show."""
    if type(tensor) not in modes.PLAIN:
        return None
    # Writes through NumPy or `.data` leave the version alone, and inference tensors have none.
    version = None if tensor.is_inference() else tensor._version
    if tensor.layout != torch.strided:
        return version
    if tensor.is_cpu:
        digest = kernels.checksum(tensor)  # of the values in their order, wherever they lie
        return None if digest is None else (version, digest, tensor.shape, tensor.dtype)
    if version is None:
        return None
    return version, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _new_entry(
    key: Hashable, stamps: list[Hashable], owners: Sequence[Any], build: Callable[[], Any]
) -> _Entry:
    value, evict = modes.outside_inference(build), _entries.pop
    watchers = [weakref.ref(o, lambda _: evict(key, None)) for o in owners if o is not None]
    return _Entry(stamps, value, watchers)


def cached(
    build: Callable[..., Value],
    tensors: Sequence[Tensor | None],
    *arguments: Any,
    device: torch.device,
    owners: Sequence[Any] | None = None,
    still_holds: Callable[[Value], bool] | None = None,
) -> Value:
    """`build(*tensors, *arguments)`, whose result lives on `device` and refers to no argument.

    For tensors that are new views at each call, `owners` are the objects that last instead.
    """
    # An entry serves the stream that built it, since another might read it unfinished.
    stream = modes.lasting_stream(device)
    if stream is None or not _enabled:
        return build(*tensors, *arguments)
    stamps = []
    for tensor in tensors:
        stamps.append(() if tensor is None else _stamp(tensor))
    owners = owners or tensors
    key = build, *map(id, owners), arguments, stream
    entry = _entries.pop(key, None)
    if entry is None or entry.stamps != stamps or (still_holds and not still_holds(entry.value)):
        del entry  # frees the stale groupings before new ones are made
        entry = _new_entry(key, stamps, owners, partial(build, *tensors, *arguments))
        if None in stamps:
            return entry.value
    _entries[key] = entry
    if len(_entries) > _CAPACITY:
        with _trimming:
            for stale in list(_entries)[:-_CAPACITY]:
                _entries.pop(stale, None)
    return entry.value
