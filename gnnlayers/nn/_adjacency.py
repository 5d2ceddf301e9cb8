"""The other forms of `edge_index`: a sparse `adj_t`, whose rows are the targets, and a `Graph`."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csr_tensor

from gnnlayers._backend import INTEGERS
from gnnlayers._primitives import values_of
from gnnlayers.graph import Graph, as_matrix, graph_of, pattern_of, stated_size


def is_matrix(edge_index: Any) -> bool:
    return isinstance(edge_index, Tensor) and edge_index.layout != torch.strided


def unpacked(edge_index: Any, flow: str) -> tuple[Any, Tensor | None]:
    """A sparse matrix as a `Graph` and its values. Anything else stays, and has no values."""
    if not isinstance(edge_index, Tensor) or edge_index.layout == torch.strided:
        return edge_index, None
    if flow != "source_to_target":
        raise ValueError("edge_index cannot be sparse under flow='target_to_source': transpose it")
    if edge_index.layout == torch.sparse_csc:
        edge_index = edge_index.to_sparse_csr()
    matrix = as_matrix("edge_index", edge_index, features=True)
    return graph_of(pattern_of("edge_index", matrix)), values_of(matrix)


def with_weights(edge_index: Any, flow: str) -> tuple[Any, Tensor | None]:
    """For layers whose messages a matrix's values scale."""
    graph, values = unpacked(edge_index, flow)
    if values is not None and values.dim() != 1:
        raise ValueError(f"edge_index must hold one weight an entry, got {list(edge_index.shape)}")
    return graph, values


def with_features(edge_index: Any, flow: str, edge_attr: Any) -> tuple[Any, Any]:
    """For layers that ignore a matrix's numbers, and take its vectors for a missing `edge_attr`."""
    graph, values = unpacked(edge_index, flow)
    stand_in = edge_attr is None and values is not None and values.dim() > 1
    return graph, values if stand_in else edge_attr


def with_types(edge_index: Any, flow: str, edge_type: Any) -> tuple[Any, Any]:
    """For layers that take a matrix's integers for a missing `edge_type`."""
    graph, values = unpacked(edge_index, flow)
    stand_in = edge_type is None and values is not None and not values.is_floating_point()
    return graph, values if stand_in else edge_type


def types_on(device: torch.device, types: Any) -> Any:
    """PyG only indexes with these, so they may be on the host, as its `HGTConv`'s are."""
    return types.to(device) if isinstance(types, Tensor) and types.is_cpu else types


def matrix_like(adj_t: Tensor, edge_index: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """These edges' values as a matrix of the size of `adj_t`, and the order of its entries."""
    order = (edge_index[1] * adj_t.shape[1] + edge_index[0]).argsort(stable=True)
    build = to_torch_coo_tensor if adj_t.is_sparse else to_torch_csr_tensor
    entries = edge_index.flip(0)[:, order], values[order]
    return build(*entries, tuple(adj_t.shape[:2]), is_coalesced=True), order


def _as_long(index: Any) -> Any:
    """PyG takes other integers too, but torch's scatter then has wrong gradients."""
    is_index = (
        isinstance(index, Tensor) and index.layout == torch.strided and index.dtype in INTEGERS
    )
    return index.long().resolve_neg() if is_index else index


def for_pyg(
    edge_index: Any, size: Any = None, values: Any = None, axis: int = 0
) -> tuple[Any, ...]:
    """`edge_index`, `size` and per-edge `values` without a `Graph` and its masked edges."""
    if not isinstance(edge_index, Graph):
        return _as_long(edge_index), size, _as_long(values)
    values = _as_long(values)
    keep, given = edge_index.mask, size or (None, None)
    ends = [own if own is not None else given[i] for i, own in enumerate(stated_size(edge_index))]
    if keep is None:
        return edge_index.edge_index, ends, values
    (kept,) = keep.nonzero(as_tuple=True)
    values = None if values is None else values.index_select(axis, kept)
    return edge_index.edge_index[:, kept], ends, values


def as_edge_index(edge_index: Any) -> Tensor:
    return edge_index.edge_index if isinstance(edge_index, Graph) else edge_index
