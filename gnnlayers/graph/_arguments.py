"""Turns the index arguments of ops and layers into checked, grouped ones, through the cache."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._backend.kernels import Grouping
from gnnlayers.graph import _checks
from gnnlayers.graph._cache import cached
from gnnlayers.graph._group import count_below, group, group_sorted
from gnnlayers.graph._groupings import Edges, Groupings
from gnnlayers.graph.graph import Graph


def _group_index(index: Tensor, name: str, bound: int) -> tuple[Tensor, Tensor, Grouping]:
    index = _checks.checked_index(index.reshape(-1), name, bound)
    return index, *group(index, bound)


def grouped_index(
    name: str, index: Any, shape: tuple[int | None, ...], bound: int, device: torch.device
) -> tuple[Tensor, Tensor, Grouping]:
    """A flat int32 copy of an index into `bound` rows, sorted too, and its grouping."""
    _checks.check_index(name, index, shape, device)
    return cached(_group_index, [index], name, bound, device=device, owners=_owners([index]))


def _owners(indices: list[Tensor | None]) -> list[Any] | None:
    """`edge_index[0]` is a new tensor at each use, so its entry follows `edge_index`."""
    if modes.is_traced():
        return None
    owners: list[Any] = []
    for index in indices:
        base = None if index is None else index._base
        if index is None or base is None or base.shape != (2, index.numel()):
            owners.append(index)
        else:
            owners += [base, None] if index.storage_offset() == 0 else [None, base]
    return owners


def _sample(left: Tensor | None, right: Tensor | None, *rows: int) -> Groupings:
    indices: dict[str, Tensor] = {}
    sizes = {}
    for name, index, size in (("left_index", left, rows[0]), ("right_index", right, rows[1])):
        if index is not None:
            side = "target" if indices else "source"
            indices[side], sizes[side] = _checks.checked_index(index, name, size), size
    return Groupings(indices, sizes)


def sampled_indices(indices: list[Tensor | None], rows: list[int]) -> Groupings:
    """`left_index` and `right_index`, or the one that is given, as "source" and "target"."""
    device = next(iter([index.device for index in indices if index is not None]))
    return cached(_sample, indices, *rows, device=device, owners=_owners(indices)).for_call()


def _segments(ptr: Tensor, name: str, rows: int, device: torch.device) -> Edges:
    count, on_host = ptr.shape[0] - 1, ptr.is_cpu
    ptr = _checks.checked_ptr(name, ptr, count, rows, device, of=name)
    segment = _segment_of_rows(ptr, rows)
    # A binary search is monotone whatever it searches, so even a bad `ptr` gives sorted keys.
    keys = torch.where(segment >= count, -1, segment.clamp(min=0 if count else -1))
    edges = Edges.of_index(keys, *group_sorted(keys, count))
    return edges if on_host else Edges(edges.sizes, [segment >= 0, *edges.tensors[1:]])


def segments(name: str, ptr: Any, rows: int, device: torch.device) -> Edges:
    """Rows as edges whose side 1 is their segment. Rows that a GPU's `ptr` misses are dropped."""
    _checks.check_index(name, ptr, (None,))
    if ptr.shape[0] == 0:
        raise ValueError(f"{name} must not be empty: it begins with 0")
    return cached(_segments, [ptr], name, rows, device, device=device)


def _segment_of_rows(ptr: Tensor, rows: int) -> Tensor:
    return count_below(ptr, rows, or_equal=True) - 1


def expand_ptr(
    name: str, ptr: Tensor, count: int, edges: int, device: torch.device, *, of: str
) -> Tensor:
    """The sorted index that a graph's `ptr` of `count` segments stands for."""
    on_host = ptr.is_cpu
    ptr = _checks.checked_ptr(name, ptr, count, edges, device, of=of)
    if not on_host and modes.can_read(ptr):
        _checks.check_ptr_values(ptr, name, edges)  # building a graph may sync anyway
    return _segment_of_rows(ptr, edges)


def _from_types(edge_index: Tensor, edge_type: Tensor, size: Any, relations: int) -> Graph:
    return Graph(edge_index, size, edge_type, relations)


def _from_ptr(edge_index: Tensor, ptr: Tensor, size: Any, relations: int) -> Graph:
    edges, device = edge_index.shape[1], edge_index.device
    edge_type = expand_ptr("edge_type_ptr", ptr, relations, edges, device, of="num_relations")
    return Graph(edge_index, size, edge_type, relations)


def _retyped(
    source: Tensor, target: Tensor, types: Tensor, size: Any, relations: int, is_ptr: bool
) -> Graph:
    build = _from_ptr if is_ptr else _from_types
    return build(torch.stack([source, target]), types, size, relations)


def _check_fits(
    name: str, graph: Graph, size: tuple[int, int], device: torch.device, of: str
) -> None:
    if graph.device != device:
        raise ValueError(f"{name} must be on {device} like {of}, got a Graph on {graph.device}")
    if graph.size == size:
        return
    for nodes, rows, inferred in zip(graph.size, size, graph._inferred, strict=True):
        if rows < nodes or (rows > nodes and not inferred):
            raise _checks.OutOfRangeError(
                f"{of} has rows for {size} nodes, but {name} is a Graph of size {graph.size}"
            )


def stated_size(graph: Any) -> tuple[int | None, int | None]:
    """The numbers of sources and targets that a `Graph` or an `EdgeIndex` was given."""
    if isinstance(graph, Graph):
        (sources, targets), inferred = graph.size, graph._inferred
        return None if inferred[0] else sources, None if inferred[1] else targets
    return graph.sparse_size() if hasattr(graph, "sparse_size") else (None, None)


def plain_graph(
    name: str, graph: Any, size: tuple[int | None, int | None], device: torch.device, *, of: str
) -> tuple[Groupings, Tensor | None]:
    """The groupings and the mask of a `Graph` or an `edge_index` among these many nodes.

    A size of None is left to the graph. `of` names the argument that the sizes come from.
    """
    if not isinstance(graph, Graph):
        if not isinstance(graph, Tensor):
            raise TypeError(f"{name} must be a Graph or a tensor, got {type(graph).__name__}")
        stated = stated_size(graph)
        size = stated[0] if size[0] is None else size[0], stated[1] if size[1] is None else size[1]
        _checks.check_index(name, graph, (2, None), device)
        return cached(Graph, [graph], size, device=device)._groupings.for_call(), None
    own = graph.size
    wanted = own[0] if size[0] is None else size[0], own[1] if size[1] is None else size[1]
    _check_fits(name, graph, wanted, device, of)
    groupings = graph._groupings.for_call()
    return groupings if wanted == own else groupings.resized(*wanted), graph._mask


def relational_graph(
    edge_index: Any,
    edge_type: Any,
    edge_type_ptr: Any,
    size: tuple[int, int],
    num_relations: int,
    device: torch.device,
    name: str = "edge_index",
    of: str = "x",
) -> Graph:
    """The typed graph of a layer's arguments, with at most these many nodes and relations.

    Types come from `edge_type_ptr`, else from `edge_type`, else from the `Graph`.
    """
    is_ptr = edge_type_ptr is not None
    types = edge_type_ptr if is_ptr else edge_type
    if types is not None:
        _checks.check_index("edge_type_ptr" if is_ptr else "edge_type", types, (None,))

    if isinstance(edge_index, Graph):
        graph = edge_index
        _check_fits(name, graph, size, device, of)
        if types is not None:
            indices = graph._groupings.indices
            tensors = [indices["source"], indices["target"], types]
            typed = cached(_retyped, tensors, size, num_relations, is_ptr, device=device)
            return typed._with(typed._groupings, graph._mask)
        if graph.num_relations is not None:
            if graph.num_relations > num_relations:
                raise _checks.OutOfRangeError(
                    f"edge_type must lie in [0, {num_relations}), but the Graph has "
                    f"num_relations={graph.num_relations}"
                )
            return graph
    if types is None:
        raise ValueError("edge_type is missing: pass it, or a Graph that has one")
    _checks.check_index(name, edge_index, (2, None), device)
    build = _from_ptr if is_ptr else _from_types
    return cached(build, [edge_index, types], size, num_relations, device=device)


def typed_graph(
    name: str,
    graph: Any,
    edge_type: Any,
    size: tuple[int, int],
    num_relations: int,
    device: torch.device,
    of: str = "input",
) -> tuple[Groupings, Tensor | None]:
    """The groupings and the mask of a typed graph among these many nodes, which `of` gives."""
    graph = relational_graph(graph, edge_type, None, size, num_relations, device, name, of)
    return plain_graph(name, graph, size, device, of=of)
