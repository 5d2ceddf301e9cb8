"""A data set's attributes, each joined over all graphs, and how PyG would batch them."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.storage import NodeStorage
from tqdm import tqdm  # type: ignore[import-untyped]

_QUIET_SECONDS = 2
_GRAPHS_AT_ONCE = 4096
_ATOMS = str, bytes, int, float, np.ndarray, np.generic, type(None)


class UnpackableError(Exception):
    """Says why a data set is left to PyG's collate."""


class Column(NamedTuple):
    values: Any  # a tensor, or a list of what is neither a tensor nor a number
    sizes: np.ndarray  # of each graph's part, along `axis`
    axis: int = 0
    increments: np.ndarray | None = None  # [graphs, *], by `__inc__`; None if PyG does not ask it


class Store(NamedTuple):
    """What `Data` has one of, and `HeteroData` one for each type."""

    key: Any
    columns: dict[str, Column]
    nodes: np.ndarray | None  # of each graph, if the store gets a `batch` vector


def progress(total: int) -> Any:
    return tqdm(total=total, desc="Packing", unit=" graphs", delay=_QUIET_SECONDS, leave=False)


def batched_names(store: Any, excluded: Collection[str]) -> list[str]:
    return [name for name in store if name not in excluded and name != "ptr"]


def has_batch_vector(store: Any) -> bool:
    return isinstance(store, NodeStorage) and store.can_infer_num_nodes


def _only(found: Iterable[Any], what: str) -> Any:
    if len(distinct := set(found)) != 1:
        raise UnpackableError(f"the graphs differ in {what}")
    return distinct.pop()


def _is_atomic(value: Any) -> bool:
    """Whether PyG leaves it as it is, and `to(device)` finds nothing in it."""
    if type(value) in (list, tuple):
        return all(map(_is_atomic, value))
    return isinstance(value, _ATOMS)


def check_plain(name: str, value: Any) -> None:
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
        raise UnpackableError(f"{name} is not a plain, dense tensor")
    if value.requires_grad or value.is_quantized or value.is_meta:
        raise UnpackableError(f"{name} requires a gradient, is quantized or has no values")


def _integers(name: str, found: list[Any]) -> np.ndarray:
    if isinstance(found[0], Tensor):
        _only((getattr(item, "shape", None) for item in found), f"the shape of {name}")
        array = torch.stack(found).detach().cpu().numpy()
    else:
        array = np.array(found)
    if array.dtype != np.int64 or (array < 0).any():
        raise UnpackableError(f"{name} is not an int64 of 0 or more")
    return array


def _increments(name: str, values: list[Any], graphs: list[Any], stores: list[Any]) -> np.ndarray:
    given = zip(graphs, values, stores, strict=True)
    found = [graph.__inc__(name, value, store) for graph, value, store in given]
    return _integers(f"the __inc__ of {name}", found)


def _tensors(name: str, values: list[Any], graphs: list[Any], stores: list[Any]) -> Column:
    for value in values:
        check_plain(name, value)
    given = zip(graphs, values, stores, strict=True)
    axes = (graph.__cat_dim__(name, value, store) for graph, value, store in given)
    axis = _only(axes, f"the __cat_dim__ of {name}")
    _only(((v.dtype, v.device, v.dim()) for v in values), f"the dtype, device or axes of {name}")
    if axis is None or values[0].dim() == 0:
        values = [value.unsqueeze(0) for value in values]
    shapes = np.array([value.shape for value in values])
    if not isinstance(axis := axis or 0, int) or not -shapes.shape[1] <= axis < shapes.shape[1]:
        raise UnpackableError(f"the __cat_dim__ of {name} is not one of its axes")
    axis %= shapes.shape[1]
    if np.delete(shapes != shapes[0], axis, 1).any():
        raise UnpackableError(f"the graphs differ in the shape of {name}")
    increments = _increments(name, values, graphs, stores)
    return Column(torch.cat(values, axis), shapes[:, axis].copy(), axis, increments)


def object_column(name: str, values: list[Any]) -> Column:
    if name == "num_nodes":
        if not all(type(value) is int and value >= 0 for value in values):
            raise UnpackableError("num_nodes is not an int of 0 or more")
    elif any(isinstance(value, int | float) or not _is_atomic(value) for value in values):
        raise UnpackableError(f"{name} is not always a tensor, a number, a string or a list")
    return Column(values, np.ones(len(values), np.int64))


def _column(name: str, graphs: list[Any], stores: list[Any]) -> Column:
    values = [store[name] for store in stores]
    if name == "num_nodes" or not isinstance(values[0], Tensor | int | float):
        return object_column(name, values)
    if isinstance(values[0], Tensor):
        return _tensors(name, values, graphs, stores)
    _only(map(type, values), f"the type of {name}")
    increments = _increments(name, values, graphs, stores)
    return Column(torch.tensor(values, device="cpu"), np.ones(len(values), np.int64), 0, increments)


def _read(graphs: list[Any], layout: dict[Any, Any], excluded: Collection[str]) -> list[Store]:
    by_key: dict[Any, list[Any]] = {key: [] for key in layout}
    for graph in graphs:
        if len(stores := graph.stores) != len(layout):
            raise UnpackableError("the graphs differ in their node or edge types")
        for store in stores:
            if store._mapping.keys() != layout.get(store._key):
                raise UnpackableError("the graphs differ in their attributes")
            by_key[store._key].append(store)
    found = []
    for key, stores in by_key.items():
        columns = {n: _column(n, graphs, stores) for n in batched_names(stores[0], excluded)}
        nodes = None
        if has_batch_vector(stores[0]):
            nodes = _integers("num_nodes", [store.num_nodes or 0 for store in stores])
        found.append(Store(key, columns, nodes))
    return found


def _form(column: Column) -> Any:
    """What the parts of a column have to agree in."""
    values, _, axis, increments = column
    if increments is None:
        return None
    others = values.shape[:axis], values.shape[axis + 1 :]
    return values.dtype, values.device, others, increments.shape[1:]


def _joined(name: str, parts: list[Column]) -> Column:
    _only(map(_form, parts), f"the type or the shape of {name}")
    sizes, axis = np.concatenate([part.sizes for part in parts]), parts[0].axis
    if parts[0].increments is None:
        return Column([value for part in parts for value in part.values], sizes)
    increments = np.concatenate([part.increments for part in parts])
    return Column(torch.cat([part.values for part in parts], axis), sizes, axis, increments)


def read_graphs(graphs: Sequence[Any], excluded: Collection[str]) -> list[Store]:
    """By asking each graph what PyG's collate would ask it."""
    kind = type(first := graphs[0])
    if not issubclass(kind, Data | HeteroData) or issubclass(kind, Batch):
        raise UnpackableError(f"its items are of type {kind.__name__}")
    layout = {store._key: set(store) for store in first.stores}
    parts = []
    with progress(len(graphs)) as bar:
        for start in range(0, len(graphs), _GRAPHS_AT_ONCE):
            some = [graphs[i] for i in range(start, min(start + _GRAPHS_AT_ONCE, len(graphs)))]
            _only([kind, *map(type, some)], "their classes")
            parts.append(_read(some, layout, excluded))
            bar.update(len(some))
    found = []
    for stores in zip(*parts, strict=True):
        key, names, nodes = stores[0].key, [*stores[0].columns], stores[0].nodes
        # Each part is freed as soon as it is copied.
        columns = {n: _joined(n, [store.columns.pop(n) for store in stores]) for n in names}
        nodes = None if nodes is None else np.concatenate([store.nodes for store in stores])
        found.append(Store(key, columns, nodes))
    return found
