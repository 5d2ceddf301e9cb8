"""`RGATConv`."""

from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor
from torch.nn import functional

from gnnlayers._backend.kernels import accumulator
from gnnlayers.graph import Graph
from gnnlayers.graph._arguments import typed_graph
from gnnlayers.graph._groupings import Edges
from gnnlayers.nn._adjacency import with_features, with_types
from gnnlayers.nn._attention_conv import as_edge_index, checked_edge_attr
from gnnlayers.nn._neighbour_conv import NeighbourConv, Pair, Size, as_pair, for_pyg
from gnnlayers.nn._pyg import is_bare
from gnnlayers.ops._bias import with_bias
from gnnlayers.ops._checks import as_factor, autocast
from gnnlayers.ops._edges import reduce_edges
from gnnlayers.ops._message import EDGE, Message, Operand
from gnnlayers.ops._relational import pair_products
from gnnlayers.ops.softmax import softmax_over

__all__ = ["RGATConv"]

_MODS = "additive", "scaled", "f-additive", "f-scaled"
_SOURCE_PAIR = 2


class RGATConv(NeighbourConv, torch_geometric.nn.RGATConv):
    """Relational graph attention, with PyG's constructor. By default, over the edges e = (j, r, i):

        score[e] = leaky_relu(x[i] @ weight[r] @ q + x[j] @ weight[r] @ k)
        out[i] = bias + sum of softmax(score)[e] * x[j] @ weight[r]

    Each product is taken once for a distinct (node, relation) pair.

    >>> conv = RGATConv(8, 4, num_relations=2)
    >>> conv(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]]), torch.tensor([0, 1])).shape
    torch.Size([3, 4])
    """

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.constant_(self.l2, 1 / self.out_channels)  # PyG leaves it unwritten

    def _why_unfused(self, edge_index: Any) -> str | None:
        return f"mod is {self.mod!r}" if self.mod in _MODS else super()._why_unfused(edge_index)

    def forward(
        self,
        x: Tensor | Pair,
        edge_index: Tensor | Graph,
        edge_type: Tensor | None = None,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """
        Args:
            x: [N, in_channels], or a pair for sources and targets.
            edge_index: Integers [2, E], a `Graph`, or a sparse `adj_t`.
            edge_type: Integers [E], unless the `Graph` has them.
            edge_attr: [E, edge_dim].
            size: The numbers of sources and targets.
            return_attention_weights: If it is a bool, even False as in PyG, the result comes with
                `(edge_index, weights [E, heads * dim])`, before dropout.
        """
        source, target = as_pair(x)
        if self._falls_back(source, edge_index):
            if isinstance(edge_index, Graph) and edge_type is None:
                edge_type = edge_index.edge_type
            edge_attr = for_pyg(edge_index, None, edge_attr)[2]
            edge_index, size, edge_type = for_pyg(edge_index, size, edge_type)
            given = x, edge_index, edge_type, edge_attr, size, return_attention_weights
            return super().forward(*given)

        source, target = (
            as_factor("x", v, (None, self.in_channels), self.q) for v in (source, target)
        )
        edge_attr = with_features(edge_index, self.flow, edge_attr)[1]
        graph, edge_type = with_types(edge_index, self.flow, edge_type)
        counts = self._size_of((source.shape[0], target.shape[0]), graph, size)
        groupings, mask = typed_graph(
            "edge_index", graph, edge_type, counts, self.num_relations, source.device, "x"
        )
        sender, receiver = ("source", "target")[:: -1 if self.flow == "target_to_source" else 1]
        weight = self._relation_weights()[: groupings.sizes["relation"]]
        values = pair_products(groupings, sender, source, autocast(weight))
        queries = pair_products(groupings, receiver, target, autocast(self._query_weights(weight)))

        # The softmax is over side 1.
        within = self.attention_mechanism == "within-relation"
        sides = [receiver, f"{sender}_pair", f"{receiver}_pair"][:: -1 if within else 1]
        edges = groupings.edges(dict.fromkeys(sides, True), mask)
        node, pair = (3, 1) if within else (1, 3)
        weights = softmax_over(edges, self._scores(edges, values, queries, pair, edge_attr))
        applied = functional.dropout(weights, self.dropout, self.training)

        rows = Operand(values.unflatten(1, (self.heads, self.out_channels)), _SOURCE_PAIR)
        outs = [
            reduce_edges(
                edges, Message("copy", rows, None, Operand(w, EDGE)), node, self._reducer()
            )
            for w in applied.unflatten(1, (self.heads, self.dim)).unbind(2)
        ]
        out = (outs[0] if self.dim == 1 else torch.cat(outs, 2)).to(self.q.dtype)
        out = out.flatten(1) if self.concat else out.mean(1)
        out = out if self.bias is None else with_bias(out.add, self.bias, out)
        if not isinstance(return_attention_weights, bool):
            return out
        return out, (as_edge_index(edge_index), weights.to(out.dtype))

    def _relation_weights(self) -> Tensor:
        if self.num_bases is None:
            return self.weight
        return (self.att @ self.basis.flatten(1)).unflatten(1, self.basis.shape[1:])

    def _query_weights(self, weight: Tensor) -> Tensor:
        if self.num_blocks is None:
            return weight @ self.q
        return (weight @ self.q.unflatten(0, (self.num_blocks, -1))).flatten(1, 2)

    def _scores(
        self, edges: Edges, values: Tensor, queries: Tensor, pair: int, edge_attr: Tensor | None
    ) -> Tensor:
        wide, adds = accumulator(values.dtype), self.attention_mode == "additive-self-attention"
        ends = Operand((values @ self.k).to(wide), _SOURCE_PAIR), Operand(queries.to(wide), pair)
        scores = reduce_edges(edges, Message("add" if adds else "mul", *ends), EDGE)
        if edge_attr is not None:
            lin_edge = self.lin_edge
            if lin_edge is None:
                raise ValueError("edge_attr needs a layer that was built with edge_dim")
            edge_attr = checked_edge_attr(edge_attr, edges.sizes[EDGE], torch.Size(), lin_edge)
            merges = is_bare(lin_edge) and lin_edge.bias is None
            own = (
                edge_attr @ (lin_edge.weight.T @ self.e) if merges else lin_edge(edge_attr) @ self.e
            )
            scores = scores + own if adds else scores * own
        return functional.leaky_relu(scores, self.negative_slope) if adds else scores
