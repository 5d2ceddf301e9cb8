"""`RGATConv`."""

from typing import Any, NamedTuple

import torch
import torch_geometric.nn
from torch import Tensor
from torch.nn import functional

from gnnlayers._backend.edits import snapshot
from gnnlayers._backend.kernels import accumulator
from gnnlayers._backend.tensors import dense
from gnnlayers.graph import Graph
from gnnlayers.graph._arguments import typed_graph
from gnnlayers.graph._groupings import Groupings
from gnnlayers.nn._adjacency import with_features, with_types
from gnnlayers.nn._attention_conv import as_edge_index, checked_edge_attr
from gnnlayers.nn._children import is_bare
from gnnlayers.nn._linears import merged_product
from gnnlayers.nn._neighbour_conv import NeighbourConv, Pair, Size, as_pair, for_pyg
from gnnlayers.ops._attend import attend
from gnnlayers.ops._attend_reference import Operands
from gnnlayers.ops._bias import with_bias
from gnnlayers.ops._checks import as_factor, autocast, cast
from gnnlayers.ops._edges import reduce_edges
from gnnlayers.ops._message import EDGE, Message, Operand
from gnnlayers.ops._relational import cheapest_pairs, pair_products
from gnnlayers.ops.softmax import softmax_over

__all__ = ["RGATConv"]

_MODS = "additive", "scaled", "f-additive", "f-scaled"
_ADDITIVE, _WITHIN = "additive-self-attention", "within-relation"
_SOURCE_PAIR = 2

_Ends = tuple[str, str]  # the sending side and the receiving one


class _Terms(NamedTuple):
    values: Tensor  # [sending pairs, heads, channels]
    keys: Tensor  # [sending pairs, heads * dim]
    queries: Tensor  # [receiving pairs, heads * dim]
    edge: Tensor | None  # [edges, heads * dim]


class RGATConv(NeighbourConv, torch_geometric.nn.RGATConv):
    """Relational graph attention, with PyG's constructor. By default, over the edges e = (j, r, i):

        score[e] = leaky_relu(x[i] @ weight[r] @ q + x[j] @ weight[r] @ k)
        out[i] = bias + sum of softmax(score)[e] * x[j] @ weight[r]

    Each product is taken once for a (node, relation) pair.

    >>> conv = RGATConv(8, 4, num_relations=2)
    >>> conv(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]]), torch.tensor([0, 1])).shape
    torch.Size([3, 4])
    """

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.constant_(self.l2, 1 / self.out_channels)  # PyG leaves it unwritten

    def _why_unfused(self, x: Any, edge_index: Any) -> str | None:
        return f"mod is {self.mod!r}" if self.mod in _MODS else super()._why_unfused(x, edge_index)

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

        shared, source = source is target, self._rows(source)
        target = source if shared else self._rows(target)
        edge_attr = with_features(edge_index, self.flow, edge_attr)[1]
        graph, edge_type = with_types(edge_index, self.flow, edge_type)
        counts = self._size_of((source.shape[0], target.shape[0]), graph, size)
        groupings, mask = typed_graph(
            "edge_index", graph, edge_type, counts, self.num_relations, source.device, "x"
        )
        sender, receiver = ("source", "target")[:: -1 if self.flow == "target_to_source" else 1]
        weight, relations = self._relation_weights(), groupings.sizes["relation"]
        weight = weight if relations == self.num_relations else weight[:relations]
        # Not by what is grouped already: a checkpoint's second pass must take the first one's way.
        if not isinstance(edge_index, Graph):
            groupings = cheapest_pairs(groupings, weight)
        values = pair_products(groupings, sender, source, autocast(weight))
        queries = pair_products(groupings, receiver, target, autocast(self._query_weights(weight)))
        wide = accumulator(values.dtype)
        terms = _Terms(
            values.unflatten(1, (self.heads, self.out_channels)),
            cast(values @ self.k, wide),
            cast(queries, wide),
            self._edge_scores(edge_attr, groupings.indices["source"].shape[0]),
        )

        returns = isinstance(return_attention_weights, bool)
        route = self._fused if self._fuses(groupings, source) else self._stepwise
        out, weights = route(groupings, mask, (sender, receiver), terms, returns)
        out = cast(out, self.q.dtype)
        out = out.flatten(1) if self.concat else out.mean(1)
        out = out if self.bias is None else with_bias(out.add, self.bias, out)
        return (out, (as_edge_index(edge_index), weights.to(out.dtype))) if returns else out

    def _rows(self, x: Any) -> Tensor:
        x = as_factor("x", dense(x), (None, self.in_channels), self.q)
        return snapshot(x, *self._parameters.values())

    def _fuses(self, groupings: Groupings, x: Tensor) -> bool:
        return (
            self.attention_mode == _ADDITIVE
            and self.attention_mechanism != _WITHIN
            and not (self.training and self.dropout)  # the kernel's mask is not PyG's
            # It saves calls, but a CPU pays more for each pair, and most pairs have one edge.
            and (not x.is_cpu or "source_pair" in groupings.sizes)
        )

    def _fused(
        self, groupings: Groupings, mask: Tensor | None, ends: _Ends, terms: _Terms, returns: bool
    ) -> tuple[Tensor, Any]:
        sender, receiver = ends
        by_pair = groupings.edges({f"{receiver}_pair": True}, mask)
        scores = reduce_edges(by_pair, Message("copy", Operand(terms.queries, 1)), EDGE)
        scores = scores if terms.edge is None else scores + terms.edge
        return attend(
            groupings.edges({receiver: True, f"{sender}_pair": True}, mask),
            "additive",
            Operands(terms.values, terms.keys, edge=scores),
            self.negative_slope,
            with_weights=returns,
            reducer=self._reducer(),
        )[:2]

    def _stepwise(
        self, groupings: Groupings, mask: Tensor | None, ends: _Ends, terms: _Terms, _: bool
    ) -> tuple[Tensor, Any]:
        # The softmax is over side 1.
        (sender, receiver), within = ends, self.attention_mechanism == _WITHIN
        sides = [receiver, f"{sender}_pair", f"{receiver}_pair"][:: -1 if within else 1]
        edges = groupings.edges(dict.fromkeys(sides, True), mask)
        node, pair = (3, 1) if within else (1, 3)

        adds = self.attention_mode == _ADDITIVE
        operands = Operand(terms.keys, _SOURCE_PAIR), Operand(terms.queries, pair)
        scores = reduce_edges(edges, Message("add" if adds else "mul", *operands), EDGE)
        if terms.edge is not None:
            scores = scores + terms.edge if adds else scores * terms.edge
        scores = functional.leaky_relu(scores, self.negative_slope) if adds else scores
        weights = softmax_over(edges, scores)
        applied = functional.dropout(weights, self.dropout, self.training)

        rows, reducer = Operand(terms.values, _SOURCE_PAIR), self._reducer()
        outs = [
            reduce_edges(edges, Message("copy", rows, None, Operand(w, EDGE)), node, reducer)
            for w in applied.unflatten(1, (self.heads, self.dim)).unbind(2)
        ]
        return outs[0] if self.dim == 1 else torch.cat(outs, 2), weights

    def _relation_weights(self) -> Tensor:
        if self.num_bases is None:
            return self.weight
        return (self.att @ self.basis.flatten(1)).unflatten(1, self.basis.shape[1:])

    def _query_weights(self, weight: Tensor) -> Tensor:
        if self.num_blocks is None:
            return weight @ self.q
        return (weight @ self.q.unflatten(0, (self.num_blocks, -1))).flatten(1, 2)

    def _edge_scores(self, edge_attr: Tensor | None, edges: int) -> Tensor | None:
        if edge_attr is None:
            return None
        if (lin_edge := self.lin_edge) is None:
            raise ValueError("edge_attr needs a layer that was built with edge_dim")
        edge_attr = checked_edge_attr(edge_attr, edges, torch.Size(), lin_edge)
        if is_bare(lin_edge) and lin_edge.bias is None:
            return merged_product(edge_attr, lin_edge, lin_edge.weight.T @ self.e)
        return lin_edge(edge_attr) @ self.e
