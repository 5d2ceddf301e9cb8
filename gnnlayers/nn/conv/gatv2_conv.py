"""`GATv2Conv`."""

import math
from typing import Any

import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend import accumulator, autocast, cast
from gnnlayers._primitives import Operands
from gnnlayers.graph import Graph
from gnnlayers.nn._adjacency import for_pyg, with_features
from gnnlayers.nn._children import is_unhooked
from gnnlayers.nn.conv._attention_conv import LoopedAttentionConv, checked_edge_attr
from gnnlayers.nn.conv._linears import apply_linears
from gnnlayers.nn.conv._neighbor_conv import Pair, as_pair

__all__ = ["GATv2Conv"]


class GATv2Conv(LoopedAttentionConv, torch_geometric.nn.GATv2Conv):
    """GATv2, with PyG's constructor. For each head:

        score[e] = att . leaky_relu(lin_l(x[j]) + lin_r(x[i]) + lin_edge(edge_attr[e]))
        out[i] = sum over edges e = (j, i) of softmax(score)[e] * lin_l(x[j])

    >>> GATv2Conv(8, 4, heads=2)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 8])
    """

    def forward(
        self,
        x: Tensor | Pair,
        edge_index: Tensor | Graph,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """
        Args:
            x: [*, N, in_channels], or a pair for sources and targets.
            edge_index: Integers [2, E], a `Graph`, or a sparse `adj_t`.
            edge_attr: [E, edge_dim], or with the batch axes of `x`.
            return_attention_weights: Whether to return `(edge_index, weights [*, E, heads])` too,
                with the self-loops and after dropout.
        """
        pair = source, target = as_pair(x)
        if (plan := self._plan(source, edge_index)) is None:
            edge_index, _, edge_attr = for_pyg(edge_index, None, edge_attr)
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        graph, edge_attr = with_features(edge_index, self.flow, edge_attr)
        if target is None:
            raise ValueError("x[1] must be a tensor: the scores depend on the targets' features")
        if edge_attr is not None and self.lin_edge is None:
            raise ValueError("edge_attr needs a layer that was built with edge_dim")

        adj, batch = self._graph_of(plan, pair, graph, None), source.shape[:-2]
        residual, calls = self._residual(target), [(self.lin_l, source), (self.lin_r, target)]
        shared = self.share_weights and (
            x is source or (source is target and is_unhooked(self.lin_l))
        )
        rows = [
            self._rows(autocast(x), batch)
            for x in apply_linears(plan, *calls[: 1 if shared else 2])
        ]
        if edge_attr is not None:
            edge_attr = checked_edge_attr(edge_attr, adj.num_edges, batch, self.lin_edge)
        adj, edge_attr = self._looped(adj, edge_attr)

        edge: Any = None
        if edge_attr is not None:
            edge = self._rows(autocast(self._projected_edges(edge_attr, adj)), batch)
        att, wide = self.att, accumulator(rows[0].dtype)
        atts = cast(att, wide).repeat(1, math.prod(batch), 1) if batch else cast(att, wide)
        operands = Operands(rows[0], target=rows[-1], edge=edge, att=atts)
        rest = batch, residual, edge_index, adj, att.dtype, return_attention_weights
        return self._result(plan, "gatv2", operands, *rest)
