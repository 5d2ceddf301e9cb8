"""`SAGEConv`."""

import torch_geometric.nn
from torch import Tensor
from torch.nn import functional

from gnnlayers._backend import modes
from gnnlayers.graph import Graph
from gnnlayers.nn._neighbour_conv import (
    NeighbourConv,
    Pair,
    Size,
    as_pair,
    checked_weight,
    for_pyg,
)
from gnnlayers.nn._pyg import is_bare_linear
from gnnlayers.ops._neighbours import Neighbours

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
            edge_index: Integers [2, E], or a `Graph`.
            size: The numbers of sources and targets, where nothing else gives them.
            edge_weight: [E], differentiable. It scales each message; a mean still divides by the
                number of edges.
        """
        source, target = as_pair(x)
        if self._falls_back(source, edge_index, edge_weight=edge_weight):
            return super().forward(x, *for_pyg(edge_index, size)[:2])
        if self.project and hasattr(self, "lin"):
            source = self.lin(source).relu()
        neighbours, rows = self._neighbours((source, target), edge_index, size)
        weight = checked_weight(edge_weight, neighbours.num_edges, rows.device)

        out = self._mapped_neighbours(neighbours, rows, weight)
        if self.root_weight and target is not None:
            out = self._add_root(out, target)
        return functional.normalize(out, dim=-1) if self.normalize else out

    def _mapped_neighbours(
        self, neighbours: Neighbours, x: Tensor, weight: Tensor | None
    ) -> Tensor:
        lin, reducer = self.lin_l, self._reducer()
        linear = reducer in ("sum", "mean") and self.node_dim == -2 and is_bare_linear(lin)
        if not linear or 2 * lin.out_channels > x.shape[-1] or x.shape[0] > neighbours.num_targets:
            return lin(self._nodes_back(neighbours.reduce(x, reducer, weight)))
        # Narrowing first leaves the edges much less to carry.
        out = self._nodes_back(neighbours.reduce(functional.linear(x, lin.weight), reducer, weight))
        return out if lin.bias is None else out + lin.bias.to(out.dtype)

    def _add_root(self, out: Tensor, target: Tensor) -> Tensor:
        # Nothing else has seen `out`, so the product can add to it and save a pass over memory.
        if (
            modes.is_eager()
            and not modes.any_autocast()
            and target.dim() == out.dim() == 2
            and target.shape[0] == out.shape[0]
            and is_bare_linear(self.lin_l)
            and is_bare_linear(self.lin_r)
            and self.lin_r.bias is None
        ):
            return out.addmm_(target, self.lin_r.weight.T)
        return out + self.lin_r(target)
