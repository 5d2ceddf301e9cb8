"""The arguments that layers over an untyped graph share: `x`, `edge_index`, `size` and weights."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import FLOATS, as_count, as_rows, check_shape, check_tensor, dense
from gnnlayers.graph import CSR, Graph, as_csr, stated_size
from gnnlayers.nn._adjacency import with_weights
from gnnlayers.nn._pyg import FusedConv, Plan

Pair = tuple[Tensor, Tensor | None]
Size = tuple[int | None, int | None] | None


class NeighborConv(FusedConv):
    """Goes before such a PyG layer in a layer's bases."""

    def _nodes_first(self, name: str, x: Any) -> Tensor:
        check_tensor(name, x := dense(x))
        if x.dim() < 2 or not -x.dim() <= self.node_dim < x.dim():
            raise ValueError(f"{name} must have shape [*, rows, channels], got {list(x.shape)}")
        return x if x.dim() == 2 and self.node_dim % 2 == 0 else x.movedim(self.node_dim, 0)

    def _nodes_back(self, x: Tensor) -> Tensor:
        if x.dim() == 2 and self.node_dim % 2 == 0:
            return x
        return x.movedim(0, self.node_dim).clone(memory_format=torch.contiguous_format)

    def _neighbors(
        self, plan: Plan, pair: Pair, edge_index: Any, size: Size, loops: bool = False
    ) -> tuple[CSR, Tensor, Tensor | None]:
        """The graph, for a primitive to run on; its senders' features with the nodes first; and the
        values of a sparse `adj_t`."""
        (x, target), values = pair, None
        if (
            target is x
            and size is None
            and type(x) is Tensor
            and type(edge_index) in (Tensor, Graph)
            and x.layout == getattr(edge_index, "layout", x.layout) == torch.strided
            and x.dim() == 2
            and x.dtype in FLOATS
            and plan.nodes_first
        ):  # the usual call, which leaves nothing to check
            nodes = x.shape[0], x.shape[0]
        else:
            edge_index, values = with_weights(edge_index, self.flow)
            x = as_rows("x", self._nodes_first("x", x))
            targets = None if target is None else self._nodes_first("x", target).shape[0]
            nodes = graph_size(plan, (x.shape[0], targets), edge_index, size)
        sorts = 2 if x.requires_grad and torch.is_grad_enabled() else 1
        adj = as_csr("edge_index", edge_index, nodes, x.device, "x", plan.reverse, sorts, loops)
        return adj, x, values


def graph_size(plan: Plan, counts: tuple[int, int | None], edge_index: Any, size: Size) -> Any:
    """The numbers of nodes for row 0 and for row 1.

    `counts` and `size` are of the senders and then the receivers, whatever the flow.
    """
    if size is not None and not (isinstance(size, (tuple, list)) and len(size) == 2):
        raise ValueError(f"size must be (sources, targets), got {size}")
    step = -1 if plan.reverse else 1
    rows: list[Any] = list(stated_size(edge_index))[::step]
    for end, count in enumerate(counts):
        name = "edge_index"
        if rows[end] is None and size is not None and size[end] is not None:
            name, rows[end] = "size", as_count("size", size[end])
        if count is not None:
            if rows[end] is not None and rows[end] != count:
                raise ValueError(f"x has {count} nodes at end {end}, but {name} has {rows[end]}")
            rows[end] = count
    return (rows[0], rows[0] if rows[1] is None else rows[1])[::step]


def as_pair(x: Any) -> Pair:
    if isinstance(x, Tensor):
        return x, x
    if not isinstance(x, (tuple, list)) or len(x) != 2:
        raise TypeError(f"x must be a tensor or a pair of them, got {type(x).__name__}")
    return x[0], x[1]


def checked_weight(edge_weight: Any, adj: CSR, x: Tensor, values: Tensor | None = None) -> Tensor:
    """[E] or, as PyG allows, [E, 1]; times the `values` of an `adj_t`. Integers are weights too."""
    check_tensor("edge_weight", edge_weight := dense(edge_weight), x.device)
    if edge_weight.dim() == 2 and edge_weight.shape[1] == 1:
        edge_weight = edge_weight.squeeze(1)
    check_shape("edge_weight", edge_weight, (adj.num_edges,))
    if edge_weight.is_complex():
        raise ValueError(f"edge_weight must be real, got {edge_weight.dtype}")
    return edge_weight if values is None else edge_weight * values
