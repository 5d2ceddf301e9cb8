"""`GATConv`."""

import math
from typing import Any

import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend import accumulator, autocast
from gnnlayers._primitives import Operands
from gnnlayers.graph import CSR, Graph
from gnnlayers.nn._adjacency import for_pyg, with_features
from gnnlayers.nn._children import is_unhooked
from gnnlayers.nn.conv._attention_conv import LoopedAttentionConv, checked_edge_attr
from gnnlayers.nn.conv._linears import apply_linears, merged_product
from gnnlayers.nn.conv._neighbor_conv import Pair, Size, as_pair

__all__ = ["GATConv"]


class GATConv(LoopedAttentionConv, torch_geometric.nn.GATConv):
    """Graph attention, with PyG's constructor. With h = lin(x), for each head:

        score[e] = leaky_relu(att_src . h[j] + att_dst . h[i] + att_edge . lin_edge(edge_attr[e]))
        out[i] = sum over edges e = (j, i) of softmax(score)[e] * h[j]

    >>> GATConv(8, 4, heads=2)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 8])
    """

    def forward(
        self,
        x: Tensor | Pair,
        edge_index: Tensor | Graph,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """
        Args:
            x: [*, N, in_channels], or a pair for sources and targets, whose second may be None.
            edge_index: Integers [2, E], a `Graph`, or a sparse `adj_t`.
            edge_attr: [E, edge_dim], or with the batch axes of `x`. Ignored without `edge_dim`.
            size: The numbers of sources and targets, where nothing else gives them.
            return_attention_weights: Whether to return `(edge_index, weights [*, E, heads])` too,
                with the self-loops and after dropout.
        """
        pair = source, target = as_pair(x)
        if (plan := self._plan(source, edge_index)) is None:
            edge_index, size, edge_attr = for_pyg(edge_index, size, edge_attr)
            size = size if size is not None and None not in size else None
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)

        graph, edge_attr = with_features(edge_index, self.flow, edge_attr)
        adj, batch = self._graph_of(plan, pair, graph, size), source.shape[:-2]
        lin, lin_edge, residual = self.lin, self.lin_edge, self._residual(target)
        calls = [(self.lin_src if lin is None else lin, source)]
        shared = lin is not None and (x is source or (target is source and is_unhooked(lin)))
        if target is not None and not shared:
            calls.append((self.lin_dst if lin is None else lin, target))
        projected = apply_linears(plan, *calls)
        if edge_attr is not None and lin_edge is not None:
            edge_attr = checked_edge_attr(edge_attr, adj.num_edges, batch, lin_edge)
        adj, edge_attr = self._looped(adj, None if lin_edge is None else edge_attr)

        value, atts = self._rows(autocast(projected[0]), batch), (self.att_src, self.att_dst)

        def scalars(scores: Tensor) -> Tensor:
            return self._rows(scores.to(accumulator(value.dtype)), batch).flatten(1)

        edge: Any = None if edge_attr is None else scalars(self._edge_scores(edge_attr, adj))
        if target is not None and len(projected) == 1:
            att, other = [att.repeat(1, math.prod(batch), 1) for att in atts] if batch else atts
            operands = Operands(value, edge=edge, att=att, att_target=other)
        else:
            scores = [scalars(self._dots(*end)) for end in zip(projected, atts, strict=False)]
            operands = Operands(value, *scores)._replace(edge=edge)
        rest = batch, residual, edge_index, adj, atts[0].dtype, return_attention_weights
        return self._result(plan, "additive", operands, *rest)

    def _dots(self, rows: Tensor, att: Tensor) -> Tensor:
        return (rows.unflatten(-1, (self.heads, self.out_channels)) * att[0]).sum(-1)

    def _edge_scores(self, edge_attr: Tensor, looped: CSR) -> Tensor:
        if is_unhooked(self.lin_edge) and self.lin_edge.bias is None:
            # The two linear maps are merged, so no edge is projected.
            return merged_product(
                edge_attr, self.lin_edge, self._dots(self.lin_edge.weight.T, self.att_edge)
            )
        return self._dots(self._projected_edges(edge_attr, looped), self.att_edge)
