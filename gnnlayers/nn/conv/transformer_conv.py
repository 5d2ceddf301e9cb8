"""`TransformerConv`."""

import math
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor
from torch.nn.functional import linear

from gnnlayers._backend import accumulator, autocast, check_float, modes, snapshot
from gnnlayers._primitives import Operands, attention
from gnnlayers.graph import Graph
from gnnlayers.nn._adjacency import as_edge_index, for_pyg, with_features
from gnnlayers.nn._children import is_unhooked, unhooked_parameters
from gnnlayers.nn.conv._attention_conv import AttentionConv, checked_edge_attr
from gnnlayers.nn.conv._linears import apply_linears
from gnnlayers.nn.conv._neighbor_conv import Pair, as_pair

__all__ = ["TransformerConv"]


class TransformerConv(AttentionConv, torch_geometric.nn.TransformerConv):
    """The graph transformer, with PyG's constructor. With f = lin_edge(edge_attr), for each head:

        score[e] = lin_query(x[i]) . (lin_key(x[j]) + f[e]) / sqrt(out_channels)
        out[i] = lin_skip(x[i]) + sum over edges e = (j, i) of softmax(score)[e]
                 * (lin_value(x[j]) + f[e])

    >>> TransformerConv(8, 4, heads=2)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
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
            edge_attr: [E, edge_dim], or with the batch axes of `x`. Without `edge_dim`, it must
                broadcast to [E, heads, out_channels] and is added to the values alone.
            return_attention_weights: If it is a bool, even False as in PyG, the result comes with
                `(edge_index, weights [*, E, heads])`, before dropout.
        """
        pair = source, target = as_pair(x)
        if (plan := self._plan(source, edge_index)) is None:
            edge_index, _, edge_attr = for_pyg(edge_index, None, edge_attr)
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        graph, edge_attr = with_features(edge_index, self.flow, edge_attr)
        if target is None:
            raise ValueError("x[1] must be a tensor: the queries are the targets' features")
        if edge_attr is None and self.lin_edge is not None:
            raise ValueError("edge_attr is missing: the layer was built with edge_dim")

        adj, batch = self._graph_of(plan, pair, graph, None), source.shape[:-2]
        calls = [(self.lin_query, target), (self.lin_key, source), (self.lin_value, source)]
        if self.root_weight and is_unhooked(self.lin_skip):  # a lazy one draws its values last
            calls.append((self.lin_skip, target))
        projected = apply_linears(plan, *calls)
        query, key, value = [self._rows(autocast(rows), batch) for rows in projected[:3]]
        edge: Any = None
        added = None
        if self.lin_edge is not None:
            edge_attr = checked_edge_attr(edge_attr, adj.num_edges, batch, self.lin_edge)
            edge = self._rows(autocast(self.lin_edge(edge_attr)), batch)
        elif edge_attr is not None:
            added = self._unprojected(edge_attr, adj.num_edges, value, math.prod(batch))

        wanted = isinstance(return_attention_weights, bool)
        operands, scale = Operands(value, key, query, edge), self.out_channels**-0.5
        options: Any = dict(self._options(plan, batch), with_weights=wanted, added=added)
        attended = attention(adj, "dot", operands, scale, **options)
        out = self._joined(attended.out, batch)
        if out.is_cuda and torch.is_autocast_enabled("cuda"):
            out = out.to(accumulator(out.dtype))  # as PyG's, whose sums autocast widens there
        if self.root_weight:
            out = self._mixed(out, projected[3] if len(projected) > 3 else self.lin_skip(target))
        if not wanted:
            return out
        return out, (as_edge_index(edge_index), self._weights(attended.weights, batch, out.dtype))

    def _mixed(self, out: Tensor, skip: Tensor) -> Tensor:
        if self.lin_beta is None:
            return out + skip
        weight, bias = unhooked_parameters(self.lin_beta) or (None, None)
        is_wide = out.dtype == skip.dtype == accumulator(out.dtype) and out.shape == skip.shape
        if weight is None or not is_wide or modes.any_autocast():
            gate = self.lin_beta(torch.cat([out, skip, out - skip], -1)).sigmoid()
            return gate * skip + (1 - gate) * out
        # The same, with a third of the passes over the rows.
        of_out, of_skip, of_gap = weight.chunk(3, 1)
        gate = linear(out, of_out + of_gap, bias) + linear(skip, of_skip - of_gap)
        return out.lerp(skip, gate.sigmoid())

    def _unprojected(self, edge_attr: Tensor, edges: int, value: Tensor, copies: int) -> Tensor:
        check_float("edge_attr", edge_attr, None, value.device)
        shape = edges, self.heads, self.out_channels
        sizes = zip(edge_attr.shape[::-1], shape[::-1], strict=False)
        if edge_attr.dim() > 3 or any(size not in (1, wanted) for size, wanted in sizes):
            raise ValueError(
                f"edge_attr must broadcast to {list(shape)} in a layer without edge_dim, "
                f"got {list(edge_attr.shape)}"
            )
        added = snapshot(edge_attr, *self.parameters(), value).to(value.dtype).expand(shape)
        return added if copies == 1 else added.repeat(1, copies, 1)
