"""Turns the index arguments of ops and layers into checked, grouped ones, through the cache."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._backend.kernels import Grouping
from gnnlayers.graph import _checks
from gnnlayers.graph._cache import cached
from gnnlayers.graph._group import group
from gnnlayers.graph.graph import Graph


def _group_index(index: Tensor, name: str, bound: int) -> tuple[Tensor, Tensor, Grouping]:
    index = _checks.checked_index(index.reshape(-1), name, bound)
    return index, *group(index, bound)


def grouped_index(
    name: str, index: Any, shape: tuple[int | None, ...], bound: int, device: torch.device
) -> tuple[Tensor, Tensor, Grouping]:
    """A flat int32 copy of an index into `bound` rows, sorted too, and its grouping."""
    index = _checks.as_index(name, index, shape, device)
    return cached(_group_index, [index], name, bound, device=device)


def types_from_ptr(ptr: Tensor, num_relations: int, edges: int, device: torch.device) -> Tensor:
    """The `edge_type` that `edge_type_ptr` stands for."""
    name = "edge_type_ptr"
    on_host = ptr.is_cpu
    ptr = _checks.checked_ptr(name, ptr, num_relations, edges, device, of="num_relations")
    if not on_host and modes.can_read(ptr):
        _checks.check_ptr_values(ptr, name, edges)  # building a graph may sync anyway
    positions = torch.arange(edges, dtype=ptr.dtype, device=device)
    return torch.searchsorted(ptr.contiguous(), positions, right=True) - 1


def _from_types(edge_index: Tensor, edge_type: Tensor, size: Any, relations: int) -> Graph:
    return Graph(edge_index, size, edge_type, relations)


def _from_ptr(edge_index: Tensor, ptr: Tensor, size: Any, relations: int) -> Graph:
    edge_type = types_from_ptr(ptr, relations, edge_index.shape[1], edge_index.device)
    return Graph(edge_index, size, edge_type, relations)


def _retyped(
    source: Tensor, target: Tensor, types: Tensor, size: Any, relations: int, is_ptr: bool
) -> Graph:
    build = _from_ptr if is_ptr else _from_types
    return build(torch.stack([source, target]), types, size, relations)


def _check_fits(graph: Graph, size: tuple[int, int], device: torch.device) -> None:
    if graph.device != device:
        raise ValueError(f"edge_index must be on {device} like x, got a Graph on {graph.device}")
    for nodes, rows, inferred in zip(graph.size, size, graph._inferred, strict=True):
        if rows < nodes or (rows > nodes and not inferred):
            raise _checks.OutOfRangeError(
                f"x has rows for {size} nodes, but edge_index is a Graph of size {graph.size}"
            )


def relational_graph(
    edge_index: Any,
    edge_type: Any,
    edge_type_ptr: Any,
    size: tuple[int, int],
    num_relations: int,
    device: torch.device,
) -> Graph:
    """The typed graph of a layer's arguments, with at most these many nodes and relations.

    Types come from `edge_type_ptr`, else from `edge_type`, else from the `Graph`.
    """
    is_ptr = edge_type_ptr is not None
    types = edge_type_ptr if is_ptr else edge_type
    if types is not None:
        types = _checks.as_index("edge_type_ptr" if is_ptr else "edge_type", types, (None,))

    if isinstance(edge_index, Graph):
        graph = edge_index
        _check_fits(graph, size, device)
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
        raise ValueError("edge_type is missing: pass it, edge_type_ptr, or a Graph that has one")
    edge_index = _checks.as_index("edge_index", edge_index, (2, None), device)
    build = _from_ptr if is_ptr else _from_types
    return cached(build, [edge_index, types], size, num_relations, device=device)
