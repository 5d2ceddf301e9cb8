"""Which data sets can be packed, how each is read, and whether it has changed since."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.data.separate import separate
from torch_geometric.data.storage import N_KEYS, EdgeStorage

from gnnlayers.loader._columns import (
    Column,
    Store,
    UnpackableError,
    batched_names,
    check_plain,
    has_batch_vector,
    object_column,
    read_graphs,
)

_WATCHED_GRAPHS = 64


def _inherits(dataset: Any, base: type, *methods: str) -> bool:
    own = type(dataset)
    names = "__getitem__", "__getitems__", *methods
    return isinstance(dataset, base) and all(
        getattr(own, name, None) is getattr(base, name, None) for name in names
    )


class _Stored(Sequence[Any]):
    """Some graphs of an `InMemoryDataset`, whose own `get` would keep an object for each."""

    def __init__(self, dataset: Any, ids: Sequence[int]) -> None:
        self.dataset, self.ids = dataset, ids

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, i: Any) -> Any:
        data, slices = self.dataset._data, self.dataset.slices
        if self.dataset.len() == 1:
            return data
        place, kept = self.ids[i] % self.dataset.len(), getattr(self.dataset, "_data_list", None)
        if kept and kept[place] is not None:
            return kept[place]
        return separate(type(data), data, place, slices, decrement=False)

    def keeps_others(self) -> bool:
        """Whether the objects that `get` has kept, and prefers, are no views of the tensors."""
        kept = [g for g in getattr(self.dataset, "_data_list", None) or () if g is not None]
        whole = _storages(self.dataset._data)
        return any(_storages(graph) != whole for graph in _some(kept))


def _some(graphs: Sequence[Any]) -> list[Any]:
    return [*graphs[:: len(graphs) // _WATCHED_GRAPHS + 1], *graphs[-1:]]


def _storages(graph: Any) -> dict[Any, int | None]:
    return {
        (store._key, name): value.untyped_storage().data_ptr() if _is_dense(value) else None
        for store in graph.stores
        for name, value in store.items()
    }


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided


def graphs_of(dataset: Any) -> Sequence[Any]:
    """Of a data set that gives the same graph for an index each time, and holds them all."""
    if _inherits(dataset, list) or _inherits(dataset, tuple):
        return dataset
    if _inherits(dataset, Subset):
        whole = graphs_of(dataset.dataset)
        if isinstance(whole, _Stored):
            return _Stored(whole.dataset, [whole.ids[i] for i in dataset.indices])
        return [whole[i] for i in dataset.indices]
    if _inherits(dataset, ConcatDataset):
        return [graph for part in dataset.datasets for graph in graphs_of(part)]
    if getattr(dataset, "transform", None) is not None:
        raise UnpackableError("it has a transform")
    if _inherits(dataset, InMemoryDataset, "get") and dataset._data is not None:
        return _Stored(dataset, dataset.indices())
    raise UnpackableError(f"a {type(dataset).__name__} may load or make its graphs on demand")


def _stored_column(name: str, values: Any, slices: Any, axis: int, ids: np.ndarray) -> Column:
    if not isinstance(slices, Tensor):
        raise UnpackableError(f"{name} is nested")
    if type(values) is list:
        return object_column(name, [values[i] for i in ids.tolist()])
    check_plain(name, values)
    ptr, axis = slices.cpu().numpy().astype(np.int64), axis % values.dim()
    starts, sizes = ptr[:-1][ids], np.diff(ptr)[ids]
    if (sizes < 0).any() or ptr.min() < 0 or ptr.max() > values.shape[axis]:
        raise UnpackableError(f"the slices of {name} do not fit it")
    shifts = starts - (sizes.cumsum() - sizes)
    if shifts.any() or sizes.sum() != values.shape[axis]:  # else the data set's own tensor serves
        rows = torch.from_numpy(shifts.repeat(sizes) + np.arange(sizes.sum()))
        values = values.index_select(axis, rows.to(values.device))
    return Column(values, sizes, axis, np.zeros(len(ids), np.int64))


def _node_counts(store: Any, columns: dict[str, Column]) -> np.ndarray:
    """By the attribute that PyG's `num_nodes` would go by."""
    if "num_nodes" in columns:
        return np.array(columns["num_nodes"].values)
    names = [name for name in store if name in N_KEYS] + [name for name in store if "node" in name]
    if "num_nodes" in store or not names or names[0] not in columns:
        raise UnpackableError("no attribute gives the number of nodes")
    if columns[names[0]].increments is None:
        raise UnpackableError("no tensor gives the number of nodes")
    return columns[names[0]].sizes


def _read_stored(graphs: _Stored, excluded: Collection[str]) -> list[Store]:
    """Without a look at each graph, which PyG's own classes do not need."""
    data, slices, first = graphs.dataset._data, graphs.dataset.slices, graphs[0]
    if type(data) not in (Data, HeteroData) or graphs.dataset.len() == 1:
        raise UnpackableError("its class has rules of its own")
    if graphs.keeps_others():
        raise UnpackableError("its graphs were replaced")
    ids, stores = np.asarray(graphs.ids, dtype=np.int64), {}
    for whole, store in zip(data.stores, first.stores, strict=True):
        columns = {}
        for name in batched_names(store, excluded):
            if name == "num_nodes":
                counts = getattr(whole, "_num_nodes", None)
                values = [None] if counts is None else [counts[i] for i in ids.tolist()]
                columns[name] = object_column(name, values)
            elif "batch" in name:
                raise UnpackableError(f"the __inc__ of {name} depends on its values")
            else:
                own = slices[name] if store._key is None else slices[store._key][name]
                axis = data.__cat_dim__(name, whole[name], whole)
                columns[name] = _stored_column(name, whole[name], own, axis, ids)
        nodes = _node_counts(store, columns) if has_batch_vector(store) else None
        stores[store._key] = Store(store._key, columns, nodes)

    for store in first.stores:
        key, columns = store._key, stores[store._key].columns
        for name, column in columns.items():
            is_index = "index" in name or (name == "face" and key is None)
            if is_index and isinstance(store, EdgeStorage) and column.increments is not None:
                ends = [None] if key is None else [key[0], key[-1]]
                if any(end not in stores or stores[end].nodes is None for end in ends):
                    raise UnpackableError("no attribute gives the number of nodes")
                sizes: Any = [stores[end].nodes for end in ends]
                increments = sizes[0] if key is None else np.stack(sizes, 1)[..., None]
                columns[name] = column._replace(increments=increments)
    return [*stores.values()]


def read(graphs: Sequence[Any], excluded: Collection[str]) -> list[Store]:
    if isinstance(graphs, _Stored):
        try:
            return _read_stored(graphs, excluded)
        except UnpackableError:
            pass  # graph by graph, it may still be packed
    return read_graphs(graphs, excluded)


class Fingerprint:
    """What a data set is made of. Of a list's graphs, only a few are looked into."""

    def __init__(self, dataset: Any) -> None:
        self._objects: list[Any] = []  # which are kept, so that no other gets their address
        self._values: list[Any] = []
        self._add(dataset)

    def _add(self, dataset: Any) -> None:
        self._objects.append(getattr(dataset, "transform", None))
        if _inherits(dataset, list) or _inherits(dataset, tuple):
            self._objects += dataset
            for graph in _some(dataset):
                self._add_graph(graph)
        elif isinstance(dataset, Subset):
            self._values.append(np.asarray(dataset.indices).tobytes())
            self._add(dataset.dataset)
        elif isinstance(dataset, ConcatDataset):
            for part in dataset.datasets:
                self._add(part)
        elif isinstance(dataset, InMemoryDataset):
            self._objects += dataset.slices, dataset._indices
            self._add_graph(dataset._data)

    def _add_graph(self, graph: Any) -> None:
        for store in graph.stores if isinstance(graph, Data | HeteroData) else []:
            for name, value in store._mapping.items():
                versioned = isinstance(value, Tensor) and not value.is_inference()
                self._objects.append(value)
                self._values.append((name, value._version if versioned else None))

    def matches(self, other: "Fingerprint") -> bool:
        if self._values != other._values or len(self._objects) != len(other._objects):
            return False
        return all(map(operator.is_, self._objects, other._objects))
