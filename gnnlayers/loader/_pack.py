"""A data set in flat tensors, and the `Batch` objects that are made from them."""

import copy
import math
import weakref
from collections.abc import Callable, Collection, Iterator, MutableMapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch

from gnnlayers._backend import MOST_ROWS
from gnnlayers.graph import (
    MOST_INCREMENTS,
    Field,
    Groups,
    PackedCSR,
    Selection,
    gather_fields,
    note_groups,
    offer,
)
from gnnlayers.loader._columns import Column, Store, UnpackableError
from gnnlayers.loader._counters import ONES, Counters

_SHARE_OF_GPU = 1 / 4  # of its free memory, which the model needs too


class _Attribute(NamedTuple):
    store: int  # its place among the batch's stores
    name: str
    field: int = -1  # its place among the fields, if it is a tensor
    objects: list[Any] | None = None  # each graph's value, if it is not


class _Part(NamedTuple):
    """What PyG needs of an attribute to take a batch apart again."""

    key: Any  # of its store
    name: str
    counter: int
    increments: np.ndarray | None  # counters, in the shape of `__inc__`; -1 for zeros


class _LazyDict(MutableMapping[Any, Any]):
    """A dict that is made when it is first read, which for most batches is never."""

    def __init__(self, make: Callable[[], dict[Any, Any]]) -> None:
        self._make = make

    @cached_property
    def _dict(self) -> dict[Any, Any]:
        return self._make()

    def __getitem__(self, key: Any) -> Any:
        return self._dict[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._dict[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._dict[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._dict)

    def __len__(self) -> int:
        return len(self._dict)

    def __reduce__(self) -> Any:
        return dict, (self._dict,)


def _slices(part: _Part, selection: Selection) -> Tensor:
    return selection.offsets(part.counter).clone()


def _increments(part: _Part, selection: Selection) -> Tensor | None:
    if part.increments is None:
        return None
    zeros = torch.zeros_like(selection.offsets(ONES))
    offsets = [zeros if by < 0 else selection.offsets(by) for by in part.increments.flat]
    return torch.stack(offsets, 1)[:-1].view(selection.graphs, *part.increments.shape)


def _by_part(of: Callable[..., Any], parts: list[_Part], selection: Selection) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for part in parts:
        own = found if part.key is None else found.setdefault(part.key, {})
        own[part.name] = of(part, selection)
    return found


class Pack:
    """Makes batches on `device`. Its tensors are there too, or pinned if they are too large."""

    def __init__(
        self, first: Any, stores: list[Store], graphs: int, followed: Collection[str], device: Any
    ) -> None:
        self.counters, self.device = Counters(graphs), device
        self._blank = Batch(_base_cls=type(first)).stores_as(first)
        self._fields: list[Field] = []
        self._attributes: list[_Attribute] = []
        self._parts: list[_Part] = []
        self._csrs: dict[int, PackedCSR] = {}  # by the fields that they sort
        self._batch_vectors: list[int] = []

        places = {store._key: place for place, store in enumerate(self._blank.stores)}
        for key, columns, nodes in stores:
            for name, column in columns.items():
                self._add_column(places[key], key, name, column)
                if name in followed and name != "num_nodes":
                    self._add_groups(places[key], f"{name}_", column.sizes)
            if nodes is not None:
                self._add_groups(places[key], "", nodes)
        self.is_pinned = False
        if device.type == "cuda":
            self._upload()

    def _add_field(self, store: int, name: str, field: Field) -> int:
        self._attributes.append(_Attribute(store, name, len(self._fields)))
        self._fields.append(field)
        return len(self._fields) - 1

    def _add_groups(self, store: int, prefix: str, sizes: np.ndarray) -> None:
        items = self.counters.add(sizes)
        batch = self._add_field(store, f"{prefix}batch", Field(None, torch.int64, items, (ONES,)))
        self._add_field(
            store, f"{prefix}ptr", Field(None, torch.int64, ONES, (items,), closed=True)
        )
        self._batch_vectors.append(batch)
        if sizes.sum() <= MOST_ROWS:
            ptr = torch.from_numpy(np.append(0, sizes.cumsum()))
            self._csrs[batch] = PackedCSR.of_batch(ptr, items, ONES)

    def _add_column(self, store: int, key: Any, name: str, column: Column) -> None:
        values, sizes, axis, steps = column
        if steps is None:
            self._attributes.append(_Attribute(store, name, objects=values))
            self._parts += [] if name == "num_nodes" else [_Part(key, name, ONES, None)]
            return
        counter, increments = self.counters.add(sizes), ()
        counters = np.array(-1)
        if steps.ndim > 1 or steps.any():
            row = (*values.shape[:axis], 1, *values.shape[axis + 1 :])
            _check_increments(name, values.dtype, row, steps.shape[1:])
            each = [self.counters.add(step) for step in steps.reshape(len(steps), -1).T]
            counters = np.array(each).reshape(steps.shape[1:])
            spread = np.broadcast_to(counters, row) if counters.size > 1 else counters
            increments = tuple(spread.ravel().tolist())
            values = values.long() if steps.ndim > 1 else values  # as adding a vector does
        values = values.cpu().resolve_conj().resolve_neg().contiguous()
        before, after = tuple(values.shape[:axis]), tuple(values.shape[axis + 1 :])
        field = Field(values, values.dtype, counter, increments, before, after)
        place = self._add_field(store, name, field)
        self._parts.append(_Part(key, name, counter, counters))
        is_edges = "edge_index" in name and increments and (before, after) == ((2,), ())
        if is_edges and (csr := self._sorted(values, counter, increments[0], increments[-1])):
            self._csrs[place] = csr

    def _sorted(self, edge_index: Tensor, edges: int, *ends: int) -> PackedCSR | None:
        """None if an edge leaves its graph, which is for the layers to judge."""
        counts, starts = self.counters.counts, self.counters.starts
        size = [int(counts[end].sum()) for end in ends]
        if max(edge_index.shape[1], *size) > MOST_ROWS:
            return None
        whole = np.empty(edge_index.shape, np.int32)
        for local, joined, end in zip(edge_index.numpy(), whole, ends, strict=True):
            bounds = counts[end].astype(np.int32).repeat(counts[edges])
            if (local < 0).any() or (local >= bounds).any():
                return None
            np.add(local, starts[end].astype(np.int32).repeat(counts[edges]), out=joined)
        roles = {"target": ends[1], "source": ends[0]}
        return PackedCSR.of_edges(torch.from_numpy(whole), edges, roles, size)

    def _upload(self) -> None:
        fields = self._fields + [f for csr in self._csrs.values() for f in csr.fields.values()]
        nbytes = sum(field.source.nbytes for field in fields if field.source is not None)
        self.is_pinned = nbytes > _SHARE_OF_GPU * torch.cuda.mem_get_info(self.device)[0]

        def place(field: Field) -> Field:
            if (source := field.source) is not None:
                source = source.pin_memory() if self.is_pinned else source.to(self.device)
            return field._replace(source=source)

        self._fields = [*map(place, self._fields)]
        self._csrs = {key: csr.placed(place) for key, csr in self._csrs.items()}
        # Torch's allocators do not know which streams are still to read these.
        weakref.finalize(self, _drain, self.device, self._fields, self._csrs).atexit = False

    def gather(self, selection: Selection, pin: bool = False) -> list[Tensor]:
        return gather_fields(self._fields, selection, pin)

    def _csr(self, field: int, selection: Selection, sizes: dict[str, int]) -> Any:
        return self._csrs[field].gather(selection, sizes)

    def batch(self, selection: Selection, ids: np.ndarray, tensors: list[Tensor]) -> Any:
        """Of what `gather` gave."""
        batch = copy.copy(self._blank)
        stores = batch.stores
        for place, name, field, objects in self._attributes:
            value: Any = tensors[field] if objects is None else [objects[i] for i in ids.tolist()]
            if name == "num_nodes":
                stores[place]._num_nodes, value = value, sum(value)
            stores[place]._mapping[name] = value
        vars(stores[0]).update(
            _num_graphs=selection.graphs,
            _slice_dict=_LazyDict(partial(_by_part, _slices, self._parts, selection)),
            _inc_dict=_LazyDict(partial(_by_part, _increments, self._parts, selection)),
        )
        for field in self._batch_vectors:
            sizes, largest = self.counters.counts[self._fields[field].counter], len(ids) - 1
            while largest >= 0 and not sizes[ids[largest]]:
                largest -= 1
            note_groups(tensors[field], Groups(selection.graphs, largest))
        for field in self._csrs:
            offer(tensors[field], partial(self._csr, field, selection))
        return batch


def _check_increments(name: str, dtype: torch.dtype, row: Any, shape: Any) -> None:
    if dtype not in (torch.int64, torch.int32):
        raise UnpackableError(f"{name} is incremented, but is {dtype}")
    fits = len(shape) <= len(row)
    fits = fits and all(size in (1, own) for size, own in zip(shape[::-1], row[::-1]))  # noqa: B905
    if not fits or (math.prod(shape) != 1 and not 0 < math.prod(row) <= MOST_INCREMENTS):
        raise UnpackableError(f"the __inc__ of {name} has the shape {list(shape)}")


def _drain(device: torch.device, *kept: Any) -> None:
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(device)
