"""`GINConv` and `GINEConv`."""

from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend.edits import snapshot
from gnnlayers._backend.tensors import dense
from gnnlayers.graph import Graph
from gnnlayers.graph._checks import check_shape, check_tensor
from gnnlayers.nn._adjacency import with_features, with_weights
from gnnlayers.nn._neighbour_conv import (
    NeighbourConv,
    Pair,
    Size,
    as_pair,
    checked_weight,
    for_pyg,
    scaled_weight,
)
from gnnlayers.ops._neighbours import Neighbours
from gnnlayers.ops._rectified import rectified_sum
from gnnlayers.ops._row_sum import row_sum

__all__ = ["GINConv", "GINEConv"]


def _add_own(out: Tensor, target: Tensor | None, eps: Tensor) -> Tensor:
    return out if target is None else torch.addcmul(out, dense(target), 1 + eps)


def _kernel_adds_own(pair: Pair, rows: Tensor, eps: Tensor, reducer: str, weight: Any) -> bool:
    return (
        pair[1] is pair[0]
        and Neighbours.sums_rows(rows, reducer, weight)
        and (eps.shape, eps.dtype, eps.device) == ((1,), rows.dtype, rows.device)
    )


class GINConv(NeighbourConv, torch_geometric.nn.GINConv):
    """The graph isomorphism network's layer, with PyG's constructor:

        out[i] = nn((1 + eps) * x[i] + AGGR over edges (j, i) of x[j])

    >>> GINConv(torch.nn.Linear(8, 4))(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 4])
    """

    def forward(
        self,
        x: Tensor | Pair,
        edge_index: Tensor | Graph,
        size: Size = None,
        *,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """The arguments are those of `SAGEConv`."""
        pair = as_pair(x)
        if self._falls_back(pair[0], edge_index, edge_weight=edge_weight):
            return super().forward(x, *for_pyg(edge_index, size)[:2])
        edge_index, values = with_weights(edge_index, self.flow)
        neighbours, rows = self._neighbours(pair, edge_index, size)
        weight = scaled_weight(edge_weight, values, neighbours.num_edges, rows)
        eps, reducer = self.eps, self._reducer()
        if _kernel_adds_own(pair, rows, eps, reducer, weight):
            out = row_sum(neighbours.edges(rows), rows, mean=reducer == "mean", epsilon=eps)
            return self.nn(self._nodes_back(out))
        rows = snapshot(rows, weight) if reducer in ("min", "max") else rows
        out = self._nodes_back(neighbours.reduce(rows, reducer, weight))
        return self.nn(_add_own(out, pair[1], eps))


class GINEConv(NeighbourConv, torch_geometric.nn.GINEConv):
    """`GINConv` with edge features, with PyG's constructor. No message is ever stored:

        out[i] = nn((1 + eps) * x[i] + AGGR over edges e = (j, i) of relu(x[j] + lin(edge_attr[e])))

    >>> conv = GINEConv(torch.nn.Linear(8, 4), edge_dim=5)
    >>> conv(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]]), torch.randn(2, 5)).shape
    torch.Size([3, 4])
    """

    def forward(
        self,
        x: Tensor | Pair,
        edge_index: Tensor | Graph,
        edge_attr: Tensor | None = None,
        size: Size = None,
        *,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """`edge_attr` is [*, E, edge_dim], or as wide as `x`. The others are as in `SAGEConv`."""
        pair = as_pair(x)
        if self._falls_back(pair[0], edge_index, edge_weight=edge_weight):
            edge_index, size, edge_attr = for_pyg(edge_index, size, edge_attr, self.node_dim)
            return super().forward(x, edge_index, edge_attr, size)
        edge_index, edge_attr = with_features(edge_index, self.flow, edge_attr)
        neighbours, rows = self._neighbours(pair, edge_index, size)
        weight = checked_weight(edge_weight, neighbours.num_edges, rows.device)

        check_tensor("edge_attr", edge_attr := dense(edge_attr), rows.device)
        features = self._nodes_first(
            "edge_attr", edge_attr if self.lin is None else self.lin(edge_attr)
        )
        if self.lin is None and features.shape[-1] != rows.shape[-1]:
            raise ValueError(
                f"edge_attr must have {rows.shape[-1]} channels like x, got {features.shape[-1]}; "
                "or set edge_dim"
            )
        eps, reducer = self.eps, self._reducer()
        rows = snapshot(rows, features, weight, eps)
        if self.lin is None:  # not of a data set's own, which would take a row for each edge
            features = snapshot(features)
        if features.shape[0] == 1:
            features = features.expand(neighbours.num_edges, *features.shape[1:])
        check_shape("edge_attr", features, (neighbours.num_edges, *features.shape[1:]))
        alike = features.dtype == rows.dtype and features.shape[1:] == rows.shape[1:]
        if alike and reducer == "sum" and _kernel_adds_own(pair, rows, eps, reducer, weight):
            out = rectified_sum(neighbours.edges(rows), rows, features, eps)
            return self.nn(self._nodes_back(out))
        dtype = torch.promote_types(rows.dtype, features.dtype)
        out = neighbours.reduce_rectified(rows.to(dtype), features.to(dtype), reducer, weight)
        return self.nn(_add_own(self._nodes_back(out), pair[1], eps))
