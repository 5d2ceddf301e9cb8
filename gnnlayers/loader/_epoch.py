"""One pass over a data set: drawing its batches' indices, and gathering them."""

import itertools
from collections.abc import Iterator, Sized
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils import data
from torch_geometric.data import Batch

from gnnlayers._backend import modes
from gnnlayers.graph import Groups, note_groups
from gnnlayers.loader._pack import Pack

_GRAPHS_AHEAD = 1 << 16
# They draw all their random numbers before their first index, or after their last.
_SETTLED = (
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


def _is_settled(sampler: Any) -> bool:
    if type(sampler) is data.RandomSampler:
        once = not sampler.replacement and len(sampler) <= len(sampler.data_source)
        return once or sampler.generator is None
    return type(sampler) in _SETTLED or type(sampler) in (list, range)


def windows(batch_sampler: Any, batches: Iterator[Any]) -> Iterator[list[Any]]:
    """As many batches at a time as can be drawn ahead without moving a random number."""
    if type(batch_sampler) is data.BatchSampler and _is_settled(batch_sampler.sampler):
        size, sampler = batch_sampler.batch_size, cast(Sized, batch_sampler.sampler)
        full = itertools.islice(batches, len(sampler) // size)
        while window := [*itertools.islice(full, _GRAPHS_AHEAD // size + 1)]:
            yield window
    for batch in batches:
        yield [[*batch]]


def gathered(pack: Pack, drawn: Iterator[list[Any]], pin: bool) -> Iterator[Any]:
    side = torch.cuda.Stream(pack.device) if pack.is_pinned else None
    for window in drawn:
        selected = pack.counters.select(window, pack.device)
        if side is not None:
            yield from _copied_ahead(pack, selected, side)
            continue
        for selection, ids in selected:
            yield pack.batch(selection, ids, pack.gather(selection, pin))


def _copied_ahead(pack: Pack, selected: list[Any], side: torch.cuda.Stream) -> Iterator[Any]:
    """The GPU reads the next batch from pinned memory while the caller's stream works on this."""

    def start(place: int) -> tuple[list[Tensor], torch.cuda.Event]:
        with torch.cuda.stream(side):
            return pack.gather(selected[place][0]), side.record_event()

    coming = start(0)
    for place, (selection, ids) in enumerate(selected, 1):
        (tensors, ready), stream = coming, torch.cuda.current_stream(pack.device)
        stream.wait_event(ready)
        for tensor in tensors:
            tensor.record_stream(stream)
        if place < len(selected):
            coming = start(place)
        yield pack.batch(selection, ids, tensors)


def as_device(device: Any) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be a device such as 'cuda', got {device!r}") from None


def moved(item: Any, device: torch.device | None) -> Any:
    """What PyG's collate made, on the device, and with its `batch` vectors noted."""
    if isinstance(item, Batch):
        known = [(store, _groups_in(store)) for store in item.stores]
        item = item if device is None else item.to(device, non_blocking=device.type == "cuda")
        for store, found in known:
            for name, groups in found.items():
                if not store[name].is_inference():
                    note_groups(store[name], groups)
        return item
    if device is None:
        return item
    if isinstance(item, dict):
        return {key: moved(value, device) for key, value in item.items()}
    if isinstance(item, list | tuple):
        values = [moved(value, device) for value in item]
        return type(item)(*values) if hasattr(item, "_fields") else values
    return item.to(device) if hasattr(item, "to") else item


def _groups_in(store: Any) -> dict[str, Groups]:
    found = {}
    for name, index in store.items():
        if name == "batch" or name.endswith("_batch"):
            ptr = store.get(name.removesuffix("batch") + "ptr")
            if isinstance(index, Tensor) and isinstance(ptr, Tensor) and index.dim() == 1:
                largest = int(index.max()) if len(index) else -1
                if largest < len(ptr) - 1 == store._parent().num_graphs:
                    found[name] = Groups(len(ptr) - 1, largest)
    return found


class Epoch(Iterator[Any]):
    """Makes each batch outside of inference mode, whose tensors would not show an edit."""

    def __init__(self, batches: Iterator[Any], loader: Any) -> None:
        self._next, self._loader = partial(next, batches), loader

    def __next__(self) -> Any:
        return modes.outside_inference(self._next)

    def __len__(self) -> int:
        return len(self._loader)
