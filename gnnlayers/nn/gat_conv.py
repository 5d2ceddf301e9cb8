"""`GATConv`."""

import math
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend.kernels import accumulator
from gnnlayers.graph import Graph
from gnnlayers.nn._adjacency import with_features
from gnnlayers.nn._attention_conv import LoopedAttentionConv, checked_edge_attr
from gnnlayers.nn._children import is_bare
from gnnlayers.nn._linears import apply_linears, merged_product
from gnnlayers.nn._neighbour_conv import Pair, Size, as_pair, for_pyg
from gnnlayers.ops._attend_reference import Operands
from gnnlayers.ops._checks import cast
from gnnlayers.ops._neighbours import Neighbours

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
        if self._falls_back(source, edge_index):
            edge_index, size, edge_attr = for_pyg(edge_index, size, edge_attr)
            size = size if size is not None and None not in size else None
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)

        graph, edge_attr = with_features(edge_index, self.flow, edge_attr)
        neighbours, batch = self._graph_of(pair, graph, size), source.shape[:-2]
        lin, lin_edge, residual = self.lin, self.lin_edge, self._residual(target)
        calls = [(self.lin_src if lin is None else lin, source)]
        shared = lin is not None and (x is source or (target is source and is_bare(lin)))
        if target is not None and not shared:
            calls.append((self.lin_dst if lin is None else lin, target))
        # First, so that a GPU is busy while the host groups a new graph.
        projected = apply_linears(*calls)
        if edge_attr is not None and lin_edge is not None:
            edge_attr = checked_edge_attr(edge_attr, neighbours.num_edges, batch, lin_edge)
        neighbours, edge_attr = self._looped(neighbours, None if lin_edge is None else edge_attr)

        value = self._by_head(projected[0], batch)
        wide, atts = accumulator(value.dtype), (self.att_src, self.att_dst)

        def by_edge_or_node(scores: Tensor) -> Tensor:
            return scores.to(wide).expand(*batch, -1, -1).movedim(-2, 0).flatten(1)

        edge = (
            None if edge_attr is None else by_edge_or_node(self._edge_scores(edge_attr, neighbours))
        )
        if target is not None and len(projected) == 1:
            att = cast(torch.cat(atts), wide)
            att = att.repeat(1, math.prod(batch), 1) if batch else att
            operands = Operands(value, edge=edge, att=att)
        else:
            ends = zip(projected, atts, strict=False)
            scores = [by_edge_or_node(self._dots(rows, att)) for rows, att in ends]
            operands = Operands(value, scores[0], None if target is None else scores[1], edge)
        rest = batch, residual, edge_index, neighbours, atts[0].dtype, return_attention_weights
        return self._result("additive", operands, *rest)

    def _dots(self, rows: Tensor, att: Tensor) -> Tensor:
        return (rows.unflatten(-1, (self.heads, self.out_channels)) * att[0]).sum(-1)

    def _edge_scores(self, edge_attr: Tensor, looped: Neighbours) -> Tensor:
        if is_bare(self.lin_edge) and self.lin_edge.bias is None:
            # The two linear maps are merged, so no edge is projected.
            return merged_product(
                edge_attr, self.lin_edge, self._dots(self.lin_edge.weight.T, self.att_edge)
            )
        return self._dots(self._projected_edges(edge_attr, looped), self.att_edge)
