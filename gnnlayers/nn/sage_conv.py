"""`SAGEConv`."""

from functools import partial

import torch
import torch_geometric.nn
from torch import Tensor
from torch.nn import functional

from gnnlayers._backend import modes
from gnnlayers.graph import Graph
from gnnlayers.nn._adjacency import with_weights
from gnnlayers.nn._linears import suits_typed_matmul
from gnnlayers.nn._neighbour_conv import (
    NeighbourConv,
    Pair,
    Size,
    as_pair,
    for_pyg,
    scaled_weight,
)
from gnnlayers.nn._pyg import is_bare
from gnnlayers.ops._bias import with_bias
from gnnlayers.ops._checks import autocast, check_factor
from gnnlayers.ops._neighbours import Neighbours
from gnnlayers.ops._typed import multiply_each

__all__ = ["SAGEConv"]


class SAGEConv(NeighbourConv, torch_geometric.nn.SAGEConv):
    """GraphSAGE, with PyG's constructor:

        out[i] = lin_l(AGGR over edges (j, i) of x[j]) + lin_r(x[i])

    >>> SAGEConv(8, 4)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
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
        """
        Args:
            x: [*, N, in_channels], or a pair for sources and targets, whose second may be None.
            edge_index: Integers [2, E], a `Graph`, or a sparse `adj_t` of edge weights.
            size: The numbers of sources and targets, where nothing else gives them.
            edge_weight: [E], differentiable. It scales each message; a mean still divides by the
                number of edges.
        """
        source, target = as_pair(x)
        if self._falls_back(source, edge_index, edge_weight=edge_weight):
            return super().forward(x, *for_pyg(edge_index, size)[:2])
        if self.project and hasattr(self, "lin"):
            source = self.lin(source).relu()
        edge_index, values = with_weights(edge_index, self.flow)
        neighbours, rows = self._neighbours((source, target), edge_index, size)
        weight = scaled_weight(edge_weight, values, neighbours.num_edges, rows)

        if target is not None and self._adds_in_place(rows, target, neighbours):
            out = self._accumulated(neighbours, rows, weight, target)
        else:
            out = self.lin_l(self._nodes_back(neighbours.reduce(rows, self._reducer(), weight)))
            if self.root_weight and target is not None:
                out = out + self.lin_r(target)
        return functional.normalize(out, dim=-1) if self.normalize else out

    def _adds_in_place(self, x: Tensor, target: Tensor, neighbours: Neighbours) -> bool:
        """Whether nothing can tell if the two linear maps' weights are used directly."""
        return (
            self.root_weight
            and not modes.is_transformed()
            and x.dim() == target.dim() == 2
            and self.node_dim % 2 == 0
            and target.shape[0] == neighbours.num_targets
            and is_bare(self.lin_l)
            and is_bare(self.lin_r)
            and self.lin_r.bias is None
        )

    def _accumulated(
        self, neighbours: Neighbours, x: Tensor, weight: Tensor | None, target: Tensor
    ) -> Tensor:
        left, right, reducer = self.lin_l.weight, self.lin_r.weight, self._reducer()
        check_factor("x", x, (None, left.shape[1]), left)
        check_factor("x", target, (None, right.shape[1]), right)
        bias, rows = self.lin_l.bias, target.shape[0]
        # Narrowing first leaves the edges much less to carry.
        narrows = reducer in ("sum", "mean") and 2 * x.shape[0] * left.shape[0] <= rows * x.shape[1]
        # A compiled graph copies what `addmm_` adds to, so it gains nothing by working in place.
        apart = x.is_cpu or torch.compiler.is_compiling()
        if not narrows and apart and all(suits_typed_matmul(target, w) for w in (left, right)):
            reduced = neighbours.reduce(x, reducer, weight)
            out, own = multiply_each([(reduced, left.T, bias), (target, right.T, None)])
            return out.add_(own)
        # The root term comes first, so that a GPU is busy while the host groups a new graph.
        out = with_bias(partial(functional.linear, target, right), bias, target)
        if narrows:
            return out.add_(neighbours.reduce(functional.linear(x, left), reducer, weight))
        return out.addmm_(autocast(neighbours.reduce(x, reducer, weight)), autocast(left).T)
