"""R-GCN's aggregation: reduce for each (target, relation) pair, multiply by type, sum by target."""

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._backend.kernels import Grouping, accumulator
from gnnlayers.graph import Graph
from gnnlayers.graph._cache import cached
from gnnlayers.graph._group import group, pair_keys
from gnnlayers.graph._groupings import Groupings
from gnnlayers.ops._checks import autocast
from gnnlayers.ops._edges import gather_rows, reduce_edges, wants_gradient
from gnnlayers.ops._message import EDGE, Message, Operand
from gnnlayers.ops._rooted import rooted_relations
from gnnlayers.ops._typed import Rows, typed_matmul

_MOST_OF_ALL_PAIRS = {False: 1 << 25, True: 1 << 16}  # elements, by whether they are on a CPU
_MOST_PAIRS_AN_EDGE = 8


def _ids_of(node: Tensor, ids: Tensor | None) -> Tensor:
    return (
        node if ids is None else torch.where(node < 0, -1, ids.index_select(0, node.clamp(min=0)))
    )


def _table_rows(
    relation: Tensor, node: Tensor, ids: Tensor | None, relations: int, known_ids: int
) -> tuple[Tensor, Tensor, Grouping]:
    """Each pair's row in a table [relations * ids], and that index's grouping."""
    row = pair_keys(relation, _ids_of(node, ids), known_ids)
    return row, *group(row, relations * known_ids)


def _by_id(
    relation: Tensor, node: Tensor, ids: Tensor | None, relations: int, known_ids: int
) -> tuple[Grouping, Rows]:
    """The pairs grouped by id, and their relations in that order."""
    _, by_id = group(_ids_of(node, ids), known_ids)
    relation = relation.index_select(0, by_id.order)
    return by_id, Rows(relation, relations, group(relation, relations)[1])


def _nodes_of_pairs(groupings: Groupings, end: str) -> Rows:
    return Rows(groupings.pairs(end).node, groupings.sizes[end], groupings.pairs_by_node(end)[1])


def cheapest_pairs(groupings: Groupings, weight: Tensor) -> Groupings:
    """`groupings`, or those with all pairs if their few products cost less than the search."""
    if weight.dim() != 3 or not modes.is_eager():
        return groupings
    pairs = max(groupings.sizes["source"], groupings.sizes["target"]) * weight.shape[0]
    small = pairs * max(*weight.shape[1:], 1) <= _MOST_OF_ALL_PAIRS[weight.is_cpu]
    if small and 0 < pairs <= _MOST_PAIRS_AN_EDGE * groupings.indices["source"].shape[0]:
        return groupings.with_all_pairs()
    return groupings


def pair_products(groupings: Groupings, end: str, x: Tensor, weight: Tensor) -> Tensor:
    """`x[node] @ weight[relation]` for each pair at that end of the edges."""
    if (pairs := groupings.sizes.get(f"{end}_pair")) is not None:
        # A NaN in a row that no edge reads must not reach the weight's gradient.
        x = x.masked_fill(groupings.without_edges(end)[:, None], 0)
        return (x @ weight.transpose(0, 1).flatten(1)).view(pairs, weight.shape[2])
    return typed_matmul(x, groupings.pairs(end).ptr, weight, gather=_nodes_of_pairs(groupings, end))


class RelationalSum:
    """`out[i] = sum over r of (reduce over edges (j, r, i) of edge_weight * x[j]) @ weight[r]`.

    `reducer` is sum, mean, min or max. Arguments are already checked, and may have more sources
    and relations than the graph. With `reverse`, edges run from row 1 to row 0.
    """

    def __init__(
        self, graph: Graph, reducer: str, edge_weight: Tensor | None, reverse: bool
    ) -> None:
        self._groupings, self._mask = graph._groupings.for_call(), graph._mask
        self._source, self._target = ("target", "source") if reverse else ("source", "target")
        self._source_pair, self._target_pair = f"{self._source}_pair", f"{self._target}_pair"
        self._reducer, self._edge_weight = reducer, edge_weight
        self._linear = reducer in ("sum", "mean")

    def of_features(self, x: Tensor, weight: Tensor) -> Tensor:
        """x is [sources, in], and weight [relations, in, out] or [relations, blocks, in, out]."""
        x, weight = self._cut(x, self._source), self._cut(autocast(weight), "relation")
        if self._linear:
            x = autocast(x)  # an extreme is still chosen in x's own precision
        if self._narrows(weight):
            narrow = pair_products(self._groupings, self._source, x, weight)
            return self._reduce(narrow, self._source_pair, self._target)
        reduced = autocast(self._reduce(x, self._source, self._target_pair))
        ptr = self._groupings.pairs(self._target).ptr
        return typed_matmul(
            reduced, ptr, weight, scatter=_nodes_of_pairs(self._groupings, self._target)
        )

    def _narrows(self, weight: Tensor) -> bool:
        """Whether multiplying first leaves the edges much less to carry."""
        return self._linear and 2 * weight.shape[-1] <= weight.shape[-2]

    def with_root(
        self, x: Tensor, weight: Tensor, root: Tensor, bias: Tensor | None
    ) -> Tensor | None:
        """`of_features(x, weight) + x @ root + bias` in one op; None for an unusual call."""
        groupings, sizes = self._groupings, self._groupings.sizes
        if not (
            self._linear
            and self._edge_weight is None
            and not self._narrows(weight)
            and not modes.any_autocast()
            and sizes["source"] == sizes["target"] == x.shape[0]
            and x.dtype == root.dtype == (x if bias is None else bias).dtype
            and root.numel() > 0
        ):
            return None
        edges = groupings.edges(
            {self._target_pair: True, self._source: wants_gradient(x)}, self._mask
        )
        return rooted_relations(
            [x, self._cut(weight, "relation"), root, bias],
            edges,
            self._shares(x) if self._reducer == "mean" else None,
            groupings.pairs(self._target).ptr,
            _nodes_of_pairs(groupings, self._target),
        )

    def of_ids(self, ids: Tensor | None, weight: Tensor, comp: Tensor | None) -> Tensor:
        """Reduces rows `ids[j]` of `weight[r]`, or with bases of `comp[r] @ weight`.

        `ids` is checked int32, or None if a node's id is its number.
        """
        pairs = self._groupings.pairs(self._source)
        relations = (weight if comp is None else comp).shape[0]
        key, sizes = [pairs.relation, pairs.node, ids], (relations, weight.shape[1])
        if comp is None:
            index = cached(_table_rows, key, *sizes, device=weight.device, constant=True)
            rows = gather_rows(weight.flatten(0, 1), *index)
        else:
            # An id's rows in all bases are one small matrix, so the mixed table is never built.
            (order, ptr, _), gather = cached(
                _by_id, key, *sizes, device=weight.device, constant=True
            )
            scatter = Rows(order, order.shape[0])
            rows = typed_matmul(comp, ptr, weight.transpose(0, 1), gather=gather, scatter=scatter)
        if self._linear:
            return self._reduce(rows, self._source_pair, self._target)
        extremes = self._reduce(rows, self._source_pair, self._target_pair)
        edges = self._groupings.pairs_as_edges(self._target)
        message = Message("copy", Operand(extremes, EDGE))
        return reduce_edges(edges, message, 1)

    def _cut(self, tensor: Tensor, side: str) -> Tensor:
        size = self._groupings.sizes[side]
        return tensor if tensor.shape[0] == size else tensor[:size]

    def _shares(self, like: Tensor) -> Tensor:
        """One over each (target, relation) pair's number of edges."""
        if self._mask is None:
            return self._groupings.pair_shares(self._target, like.dtype)
        edges = self._groupings.edges({self._target_pair: True}, self._mask)
        ones = like.new_ones(1, dtype=accumulator(like.dtype)).expand(edges.sizes[EDGE], 1)
        counts = reduce_edges(edges, Message("copy", Operand(ones, EDGE)), 1)
        return counts.flatten().clamp(min=1).reciprocal()

    def _reduce(self, x: Tensor, origin: str, onto: str) -> Tensor:
        """Reduces the rows of `x`, which lie on side `origin`, along the edges onto side `onto`."""
        sides = {onto: True, origin: wants_gradient(x)}
        weight, weight_side = self._edge_weight, EDGE
        if weight is not None:
            weight = weight.to(accumulator(x.dtype))
            if self._reducer == "mean":
                pair = self._groupings.pairs(self._target).of_edge
                weight = weight * self._shares(x).index_select(0, pair.clamp(min=0))
        elif self._reducer == "mean":
            sides.setdefault(self._target_pair, False)
            weight, weight_side = self._shares(x), 1 if onto == self._target_pair else 3
        weighting = None if weight is None else Operand(weight, weight_side)
        message = Message("copy", Operand(x, 2), None, weighting)
        edges = self._groupings.edges(sides, self._mask)
        return reduce_edges(edges, message, 1, "sum" if self._linear else self._reducer)
