"""`GCNConv`."""

from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from gnnlayers._backend.edits import snapshot
from gnnlayers._backend.kernels import accumulator
from gnnlayers._backend.modes import outside_inference
from gnnlayers.graph import Graph
from gnnlayers.nn._adjacency import with_weights
from gnnlayers.nn._linears import apply_linears
from gnnlayers.nn._neighbour_conv import NeighbourConv, checked_weight, for_pyg
from gnnlayers.ops._bias import with_bias
from gnnlayers.ops._row_sum import row_sum

__all__ = ["GCNConv"]


class GCNConv(NeighbourConv, torch_geometric.nn.GCNConv):
    """The graph convolution of Kipf and Welling, with PyG's constructor:

        out[i] = bias + AGGR over edges e = (j, i) of w[e] / sqrt(d[j] * d[i]) * lin(x[j])

    where `d` is the weighted in-degree, after each node has been given exactly one loop.

    >>> GCNConv(8, 4)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 4])
    """

    _cached_edge_index: Any

    def forward(
        self, x: Tensor, edge_index: Tensor | Graph, edge_weight: Tensor | None = None
    ) -> Tensor:
        """
        Args:
            x: [*, N, in_channels].
            edge_index: Integers [2, E], a `Graph`, or a sparse `adj_t`, whose values replace
                `edge_weight`.
            edge_weight: [E], differentiable.
        """
        if isinstance(x, tuple | list) or self._falls_back(x, edge_index):
            edge_index, _, edge_weight = for_pyg(edge_index, None, edge_weight)
            return super().forward(x, edge_index, edge_weight)

        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        (projected,), normalize = apply_linears((self.lin, x)), self.normalize
        if normalize and (self.cached or self._cached_edge_index is not None):
            edge_index, edge_weight = self._cached(projected, edge_index, edge_weight, x.dtype)
            normalize = False
        edge_index, values = with_weights(edge_index, self.flow)
        neighbours, rows = self._neighbours((projected, projected), edge_index, None)
        weight = edge_weight if values is None else values
        weight = checked_weight(weight, neighbours.num_edges, rows.device)
        if not normalize:
            if weight is not None and not rows.requires_grad:  # or else PyG saves it too
                weight = snapshot(weight)
            out = self._nodes_back(neighbours.reduce(rows, self._reducer(), weight))
            out = out if weight is None else out.to(x.dtype)
            return out if self.bias is None else with_bias(out.add, self.bias, out)

        wide = accumulator(rows.dtype)
        weight = None if weight is None else weight.to(wide)
        if self.add_self_loops:
            # As in PyG, `improved` has no effect without edge weights, and a matrix's loops grow.
            fill = 2.0 if self.improved else 1.0
            neighbours, weight = neighbours.with_loops(weight, fill, adds=values is not None)
        edges, reducer, bias = neighbours.edges(rows), self._reducer(), self.bias
        scale = neighbours.inverse_root_degree(weight, wide)
        alike = rows is projected and rows.dtype == x.dtype == (x if bias is None else bias).dtype
        if alike and neighbours.sums_rows(rows, reducer, weight):
            return row_sum(
                edges, rows, mean=reducer == "mean", before=scale, after=scale, start=bias
            )
        # The target's factor is not negative, so it can follow any of the reducers.
        out = self._nodes_back(neighbours.reduce(rows, reducer, weight, scale))
        scale = scale.to(x.dtype).view(-1, *[1] * (out.dim() - 1 - self.node_dim % out.dim()))
        if bias is None:
            return out * scale
        return with_bias(lambda bias: bias.addcmul(out, scale), bias, out)

    def _cached(self, x: Tensor, edge_index: Any, edge_weight: Any, dtype: torch.dtype) -> Any:
        """The normalised edges of the first call, in PyG's form, which its code may read too."""
        if self._cached_edge_index is None:
            graph, values = with_weights(edge_index, self.flow)
            neighbours, _ = self._neighbours((x, x), graph, None)
            weight = checked_weight(edge_weight, neighbours.num_edges, x.device)
            edge_index, _, weight = for_pyg(edge_index, None, weight)
            options = self.improved, self.add_self_loops, self.flow, accumulator(dtype)

            def normalise() -> Any:
                edges, norm = gcn_norm(edge_index.clone(), weight, neighbours.num_targets, *options)
                return edges, norm.to(dtype) if values is None else None

            self._cached_edge_index = outside_inference(normalise)
        return self._cached_edge_index
