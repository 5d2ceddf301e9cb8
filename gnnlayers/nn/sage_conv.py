"""`SAGEConv`."""

from functools import partial

import torch_geometric.nn
from torch import Tensor
from torch.nn import functional

from gnnlayers._backend import modes
from gnnlayers._backend.edits import snapshot
from gnnlayers._backend.tensors import dense
from gnnlayers.graph import Graph
from gnnlayers.nn._adjacency import with_weights
from gnnlayers.nn._children import is_bare
from gnnlayers.nn._linears import suits_typed_matmul
from gnnlayers.nn._neighbour_conv import (
    NeighbourConv,
    Pair,
    Size,
    as_pair,
    for_pyg,
    scaled_weight,
)
from gnnlayers.ops._bias import with_bias
from gnnlayers.ops._checks import autocast, check_factor
from gnnlayers.ops._edges import wants_gradient
from gnnlayers.ops._neighbours import Neighbours
from gnnlayers.ops._row_sum import row_sum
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
        if self._reducer() in ("min", "max"):
            rows = self._to_save(rows, target, weight)

        if target is not None and self._adds_in_place(rows, target, neighbours):
            out = self._accumulated(neighbours, rows, weight, dense(target))
        else:
            out = self.lin_l(self._nodes_back(neighbours.reduce(rows, self._reducer(), weight)))
            if self.root_weight and target is not None:
                out = out + self.lin_r(target)
        return functional.normalize(out, dim=-1) if self.normalize else out

    def _to_save(self, x: Tensor, target: Tensor | None, other: Tensor | None) -> Tensor:
        """A snapshot of x, unless `lin_r` saves x itself."""
        weight = getattr(self.lin_r, "weight", None) if self.root_weight and x is target else None
        return x if weight is not None and weight.requires_grad else snapshot(x, other)

    def _adds_in_place(self, x: Tensor, target: Tensor, neighbours: Neighbours) -> bool:
        """Whether nothing can tell if the two linear maps' weights are used directly."""
        return (
            self.root_weight
            and modes.is_for_speed()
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
        bias, typed = (
            self.lin_l.bias,
            suits_typed_matmul(target, left) and suits_typed_matmul(target, right),
        )
        # Multiplying first pays if the edges then carry much less. At equal widths it saves a pass
        # and a tensor, unless it makes a gradient go back along the edges that had no need to.
        carried, spared = x.shape[0] * left.shape[0], target.shape[0] * x.shape[1]
        first = reducer in ("sum", "mean") and (
            2 * carried <= spared or (carried <= spared and wants_gradient(x))
        )
        if first:
            rows = self._to_save(x, target, left) if left.requires_grad else x
        else:
            rows = autocast(neighbours.reduce(x, reducer, weight))
        if typed:
            out, own = multiply_each([(rows, left.T, None), (target, right.T, bias)])
        else:
            own = with_bias(partial(functional.linear, target, right), bias, target)
            if not first:
                return own.addmm_(rows, autocast(left).T)
            out = functional.linear(rows, left)
        if first and neighbours.sums_rows(out, reducer, weight):
            return row_sum(neighbours.edges(out), out, mean=reducer == "mean", start=own)
        return own.add_(neighbours.reduce(out, reducer, weight) if first else out)
