"""A torch sparse `adj_t` in place of `edge_index`. Its rows are the targets."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csr_tensor

from gnnlayers.graph import Graph
from gnnlayers.graph._sparse import as_matrix, pattern_of
from gnnlayers.ops._sparse_values import values_of


def is_matrix(edge_index: Any) -> bool:
    return isinstance(edge_index, Tensor) and edge_index.layout != torch.strided


def unpacked(edge_index: Any, flow: str) -> tuple[Any, Tensor | None]:
    """A sparse matrix as a `Graph` and its values. Anything else stays, and has no values."""
    if not is_matrix(edge_index):
        return edge_index, None
    if flow != "source_to_target":
        raise ValueError("edge_index cannot be sparse under flow='target_to_source': transpose it")
    if edge_index.layout == torch.sparse_csc:
        edge_index = edge_index.to_sparse_csr()
    matrix = as_matrix("edge_index", edge_index, features=True)
    return Graph._of(pattern_of("edge_index", matrix)), values_of(matrix)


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
