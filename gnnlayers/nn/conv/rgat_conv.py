"""`RGATConv`."""

from typing import Any, NamedTuple

import torch
import torch_geometric.nn
from torch import Tensor
from torch.nn import functional

from gnnlayers import _primitives
from gnnlayers._backend import accumulator, as_factor, autocast, cast, dense, snapshot
from gnnlayers._primitives import Message, Operand, Operands, attention, sddmm, spmm
from gnnlayers.graph import CSR, EDGE, RELATION, SOURCE, TARGET, Graph, typed_csr, with_pairs
from gnnlayers.nn._adjacency import as_edge_index, for_pyg, with_features, with_types
from gnnlayers.nn._children import is_unhooked
from gnnlayers.nn._pyg import FusedConv
from gnnlayers.nn.conv._attention_conv import checked_edge_attr
from gnnlayers.nn.conv._linears import merged_product
from gnnlayers.nn.conv._neighbor_conv import Pair, Size, as_pair, graph_size

__all__ = ["RGATConv"]

_MODS = "additive", "scaled", "f-additive", "f-scaled"
_ADDITIVE, _WITHIN = "additive-self-attention", "within-relation"


class _Terms(NamedTuple):
    values: Tensor  # [sending pairs, heads * channels]
    keys: Tensor  # [sending pairs, heads * dim]
    queries: Tensor  # [receiving pairs, heads * dim]
    edge: Tensor | None  # [edges, heads * dim]


class RGATConv(FusedConv, torch_geometric.nn.RGATConv):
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
        if (plan := self._plan(source, edge_index)) is None:
            if isinstance(edge_index, Graph) and edge_type is None:
                edge_type = edge_index.edge_type
            edge_attr = for_pyg(edge_index, None, edge_attr)[2]
            edge_index, size, edge_type = for_pyg(edge_index, size, edge_type)
            arguments = x, edge_index, edge_type, edge_attr, size, return_attention_weights
            return super().forward(*arguments)

        shared, source = source is target, self._rows(source)
        target = source if shared else self._rows(target)
        edge_attr = with_features(edge_index, self.flow, edge_attr)[1]
        graph, edge_type = with_types(edge_index, self.flow, edge_type)
        nodes = graph_size(plan, (source.shape[0], target.shape[0]), graph, size)
        given = graph, edge_type, nodes, self.num_relations, source.device
        adj, weight = typed_csr("edge_index", *given, "x", plan.reverse), self._relation_weights()
        if adj.size(RELATION) < self.num_relations:
            weight = weight[: adj.size(RELATION)]
        # Not by what is sorted already: a checkpoint's second pass must take the first one's way.
        if not isinstance(edge_index, Graph):
            adj = _primitives.cheapest_pairs(adj, weight)
        values, queries = self._products(adj, source, target, weight)
        wide, edge = accumulator(values.dtype), self._edge_scores(edge_attr, adj.num_edges)
        terms = _Terms(values, cast(values @ self.k, wide), cast(queries, wide), edge)

        returns = isinstance(return_attention_weights, bool)
        route = self._fused if self._fuses(adj, source) else self._stepwise
        out, weights = route(adj, terms, plan.reduce, returns)
        out = cast(out, self.q.dtype)
        if not self.concat:
            out = out.unflatten(1, (self.heads, self.dim * self.out_channels)).mean(1)
        out = out if self.bias is None else _primitives.with_bias(out.add, self.bias, out)
        return (out, (as_edge_index(edge_index), weights.to(out.dtype))) if returns else out

    def _rows(self, x: Any) -> Tensor:
        x = as_factor("x", dense(x), (None, self.in_channels), self.q)
        return snapshot(x, *self._parameters.values())

    def _products(
        self, adj: CSR, source: Tensor, target: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The sending pairs' values, and the receiving pairs' queries."""
        if source is target and _primitives.has_all_pairs(adj):  # so those are the same pairs
            values = _primitives.all_pair_products(adj, (SOURCE, TARGET), source, autocast(weight))
            return values, values @ self.q
        values = _primitives.pair_products(adj, SOURCE, source, autocast(weight))
        of_queries = autocast(self._query_weights(weight))
        return values, _primitives.pair_products(adj, TARGET, target, of_queries)

    def _fuses(self, adj: CSR, x: Tensor) -> bool:
        return (
            self.attention_mode == _ADDITIVE
            and self.attention_mechanism != _WITHIN
            and not (self.training and self.dropout)  # the kernel's mask is not PyG's
            # It saves calls, but a CPU pays more for each pair, and most pairs have one edge.
            and (not x.is_cpu or _primitives.has_all_pairs(adj))
        )

    def _fused(self, adj: CSR, terms: _Terms, reduce: str, returns: bool) -> tuple[Tensor, Any]:
        scores = _primitives.gather(with_pairs(adj, "target_pair"), terms.queries)
        scores = scores if terms.edge is None else scores + terms.edge
        operands = Operands(terms.values, terms.keys, edge=scores)
        given = with_pairs(adj, "target", "source_pair"), "additive", operands, self.negative_slope
        return attention(*given, self.heads, with_weights=returns, reduce=reduce)[:2]

    def _stepwise(self, adj: CSR, terms: _Terms, reduce: str, _: bool) -> tuple[Tensor, Any]:
        adj = with_pairs(adj, "target", "source_pair", "target_pair")
        adds, pair = self.attention_mode == _ADDITIVE, RELATION
        operands = Operand(terms.keys, SOURCE), Operand(terms.queries, pair)
        scores = sddmm(adj, Message("add" if adds else "mul", *operands))
        if terms.edge is not None:
            scores = scores + terms.edge if adds else scores * terms.edge
        scores = functional.leaky_relu(scores, self.negative_slope) if adds else scores
        within = self.attention_mechanism == _WITHIN
        weights = _primitives.softmax(adj.by(pair) if within else adj, scores)
        applied = functional.dropout(weights, self.dropout, self.training)

        rows = Operand(terms.values.unflatten(1, (self.heads, self.out_channels)), SOURCE)
        outs = [
            spmm(adj, Message("copy", rows, weight=Operand(own, EDGE)), reduce)
            for own in applied.unflatten(1, (self.heads, self.dim)).unbind(2)
        ]
        return (outs[0] if self.dim == 1 else torch.cat(outs, 2)).flatten(1), weights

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
        if is_unhooked(lin_edge) and lin_edge.bias is None:
            return merged_product(edge_attr, lin_edge, lin_edge.weight.T @ self.e)
        return lin_edge(edge_attr) @ self.e
