"""R-GCN's aggregation: reduce for each (target, relation) pair, multiply by type, sum by target.

`reduce` is sum, mean, min or max. Operands may have more sources and relations than the graph.
"""

from typing import Any

import torch
from torch import Tensor

from gnnlayers import graph
from gnnlayers._backend import accumulator, autocast, modes, wants_gradient
from gnnlayers._primitives.matmul import Factors, Rows, segment_matmul
from gnnlayers._primitives.message import ABSENT, Message, Operand
from gnnlayers._primitives.root_weight import WithRootWeight
from gnnlayers._primitives.sddmm import gather
from gnnlayers._primitives.spmm import scatter, spmm
from gnnlayers.graph import CSR, EDGE, RELATION, SOURCE, TARGET, pairs_at, with_pairs

_MOST_OF_ALL_PAIRS = {False: 1 << 25, True: 1 << 16}  # elements, by whether they are on a CPU
_MOST_PAIRS_AN_EDGE = 8


def cheapest_pairs(adj: CSR, weight: Tensor) -> CSR:
    """`adj`, or that with all pairs if their few products cost less than the search."""
    if weight.dim() != 3 or not modes.is_eager():
        return adj
    pairs = max(adj.sizes["source"], adj.sizes["target"]) * weight.shape[0]
    small = pairs * max(*weight.shape[1:], 1) <= _MOST_OF_ALL_PAIRS[weight.is_cpu]
    return (
        graph.with_all_pairs(adj)
        if small and 0 < pairs <= _MOST_PAIRS_AN_EDGE * adj.num_edges
        else adj
    )


def has_all_pairs(adj: CSR) -> bool:
    return "source_pair" in adj.sizes


def all_pair_products(adj: CSR, ends: tuple[int, ...], x: Tensor, weight: Tensor) -> Tensor:
    """`x[node] @ weight[relation]` for every node and relation, for the edges to read at `ends`."""

    def without_edges() -> Tensor:
        nodes = x.new_ones(x.shape[0] + 1, 1, dtype=torch.bool)  # -1 names the last
        for end in ends:
            nodes.index_fill_(0, adj.index(end).long(), False)
        return nodes[:-1]

    # A NaN in a row that no edge reads must not reach the weight's gradient.
    name = " or ".join([adj.roles[end - 1] for end in ends])
    x = x.masked_fill(adj.part(f"{name} without edges", without_edges), 0)
    relations, _, width = weight.shape
    return (x @ weight.transpose(0, 1).flatten(1)).view(x.shape[0] * relations, width)


def pair_products(adj: CSR, end: int, x: Tensor, weight: Tensor) -> Tensor:
    """`x[node] @ weight[relation]` for each pair at that end of the edges."""
    if has_all_pairs(adj):
        return all_pair_products(adj, (end,), x, weight)
    ptr, nodes = pairs_at(adj, end).ptr, Rows.of(graph.pair_nodes(adj, end))
    return segment_matmul(Factors(x, weight), ptr, nodes)


def _shares(adj: CSR, like: Tensor) -> Tensor:
    """One over each (target, relation) pair's number of edges."""
    if adj.mask is None:
        return graph.pair_shares(adj, TARGET, like.dtype)
    ones = like.new_ones(1, dtype=accumulator(like.dtype)).expand(adj.num_edges)
    return scatter(with_pairs(adj, "target_pair"), ones).clamp(min=1).reciprocal()


def _reduce(
    adj: CSR, x: Tensor, origin: str, onto: str, reduce: str, edge_weight: Tensor | None
) -> Tensor:
    """The rows of `x`, which belong to `origin`, along the edges; see `with_pairs`."""
    roles, weight = [onto, origin], ABSENT
    if edge_weight is not None:
        edge_weight = edge_weight.to(accumulator(x.dtype))
        if reduce == "mean":
            pair = pairs_at(adj, TARGET).edges.index(TARGET)
            edge_weight = edge_weight * _shares(adj, x).index_select(0, pair.clamp(min=0))
        weight = Operand(edge_weight, EDGE)
    elif reduce == "mean":
        roles += [] if onto == "target_pair" else ["target_pair"]
        weight = Operand(_shares(adj, x), TARGET if onto == "target_pair" else RELATION)
    message = Message("copy", Operand(x, SOURCE), weight=weight)
    return spmm(with_pairs(adj, *roles), message, "sum" if reduce == "mean" else reduce)


def _cut(tensor: Tensor, rows: int) -> Tensor:
    return tensor if tensor.shape[0] == rows else tensor[:rows]


def _narrows(weight: Tensor) -> bool:
    """Whether multiplying first leaves the edges much less to carry."""
    return 2 * weight.shape[-1] <= weight.shape[-2]


def relational_sum(
    adj: CSR, x: Tensor, weight: Tensor, reduce: str, edge_weight: Tensor | None
) -> Tensor:
    """`out[i] = sum over r of (reduce over edges (j, r, i) of edge_weight * x[j]) @ weight[r]`.

    x is [sources, in], and weight [relations, in, out] or [relations, blocks, in, out].
    """
    x, weight = _cut(x, adj.size(SOURCE)), _cut(autocast(weight), adj.size(RELATION))
    if reduce in ("sum", "mean"):
        x = autocast(x)  # an extreme is still chosen in x's own precision
        if _narrows(weight):
            narrow = pair_products(adj, SOURCE, x, weight)
            return _reduce(adj, narrow, "source_pair", "target", reduce, edge_weight)
    reduced = autocast(_reduce(adj, x, "source", "target_pair", reduce, edge_weight))
    ptr, targets = pairs_at(adj, TARGET).ptr, Rows.of(graph.pair_nodes(adj, TARGET))
    return segment_matmul(Factors(reduced, weight), ptr, scatter=targets)


def with_root_weight(
    adj: CSR, x: Tensor, weight: Tensor, root: Tensor, bias: Tensor | None, reduce: str
) -> Tensor | None:
    """`relational_sum + x @ root + bias` in one primitive; None for an unusual call."""
    if not (
        reduce in ("sum", "mean")
        and not _narrows(weight)
        and not modes.any_autocast()
        and adj.sizes["source"] == adj.sizes["target"] == x.shape[0]
        and x.dtype == root.dtype == (x if bias is None else bias).dtype
        and root.numel() > 0
    ):
        return None
    to_pairs = with_pairs(adj, "target_pair", "source")
    to_pairs.prepare(TARGET, SOURCE if wants_gradient(x) else TARGET)
    pairs = graph.pair_nodes(adj, TARGET), pairs_at(adj, TARGET).ptr
    shares, weight = _shares(adj, x) if reduce == "mean" else None, _cut(weight, adj.size(RELATION))
    return WithRootWeight(to_pairs, *pairs, shares, x, weight, root, bias).run()[0]


def _ids_of(node: Tensor, ids: Tensor | None) -> Tensor:
    if ids is None:
        return node
    return torch.where(node < 0, -1, ids.index_select(0, node.clamp(min=0)))


def _table_rows(relation: Tensor, node: Tensor, ids: Any, relations: int, known: int) -> CSR:
    """Each pair's row in a table [relations * ids]."""
    rows = graph.pair_keys(relation, _ids_of(node, ids), known)
    return CSR.of_index(rows, relations * known).prepare(TARGET)


def _by_id(relation: Tensor, node: Tensor, ids: Any, relations: int, known: int) -> list[CSR]:
    """The pairs by their ids, and in that order by their relations."""
    by_id = CSR.of_index(_ids_of(node, ids), known)
    return [by_id, CSR.of_index(relation.index_select(0, by_id.perm), relations).prepare(TARGET)]


def relational_lookup(
    adj: CSR,
    ids: Tensor | None,
    weight: Tensor,
    comp: Tensor | None,
    reduce: str,
    edge_weight: Tensor | None,
) -> Tensor:
    """Reduces rows `ids[j]` of `weight[r]`, or with bases of `comp[r] @ weight`.

    `ids` is checked int32, or None if a node's id is its number.
    """
    pairs, device = pairs_at(adj, SOURCE), weight.device
    key = [pairs.relation, pairs.node, ids]
    sizes = (weight if comp is None else comp).shape[0], weight.shape[1]
    if comp is None:
        in_table = graph.cached(_table_rows, key, *sizes, device=device, constant=True)
        rows = gather(in_table, weight.flatten(0, 1))
    else:
        # An id's rows in all bases are one small matrix, so the mixed table is never built.
        by_id, by_relation = graph.cached(_by_id, key, *sizes, device=device, constant=True)
        named = Rows.of(by_relation), Rows(by_id.perm, by_id.num_edges)
        rows = segment_matmul(Factors(comp, weight.transpose(0, 1)), by_id.rowptr, *named)
    if reduce in ("sum", "mean"):
        return _reduce(adj, rows, "source_pair", "target", reduce, edge_weight)
    extremes = _reduce(adj, rows, "source_pair", "target_pair", reduce, edge_weight)
    return scatter(graph.pair_nodes(adj, TARGET), extremes)
