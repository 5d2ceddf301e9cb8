"""The distinct (relation, node) pairs at an end of a typed graph's edges.

A relation's matrix meets a node once for each pair, and not for each edge.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import accumulator, core, modes
from gnnlayers.graph.build_csr import Arrays, count_below, sort
from gnnlayers.graph.csr import CSR, ENDS, SOURCE, TARGET


class Pairs(NamedTuple):
    """Sorted by relation and then by node. Where the host could not read their count, pairs of node
    -1 pad them to the number of edges."""

    node: Tensor
    relation: Tensor
    ptr: Tensor  # relation r has the pairs `ptr[r]:ptr[r + 1]`
    edges: CSR  # with a row for each pair


def pair_keys(major: Tensor, minor: Tensor, minors: int) -> Tensor:
    """The places of pairs in a table with `minors` columns; -1 where either index is."""
    return (major * minors + minor).masked_fill(major.minimum(minor) < 0, -1)


def find_pairs(
    node: Tensor, nodes: int, relation: Tensor, relations: int, *, exact: bool = False
) -> Pairs:
    """Syncs once, if it may or if `exact`."""
    readable, edges = exact or (modes.can_read(node) and modes.can_read(relation)), node.shape[0]
    wide = not readable or nodes * relations > core.MOST_ROWS
    keys = pair_keys(relation.long() if wide else relation, node, nodes)
    keys, perm = sort(keys, nodes * relations)

    before_all = keys.new_full((1,), -1)
    numbers = (keys.diff(prepend=before_all) > 0).cumsum(0, dtype=torch.int32)
    count: Any = numbers[-1].item() if readable and edges else edges
    if isinstance(count, torch.SymInt):
        torch._check(count >= 0)  # which torch 2.8 does not infer
    row = (numbers - 1).masked_fill(keys < 0, -1)
    rowptr, work, ticket, _ = CSR.of_index(row, count, is_sorted=True).arrays
    by_pair = CSR.of_index(torch.empty_like(row).scatter(0, perm.long(), row), count)
    by_pair.parts[by_pair.roles] = Arrays(rowptr, work, ticket, (perm, row))

    firsts = (keys if readable else torch.cat([keys, before_all])).index_select(0, rowptr[:-1])
    pair_relation, pair_node = (firsts // max(nodes, 1)).int(), (firsts % max(nodes, 1)).int()
    ranks = pair_relation
    if not readable:
        padding = firsts < 0
        ranks, pair_node = ranks.masked_fill(padding, relations), pair_node.masked_fill(padding, -1)
        pair_relation = pair_relation.masked_fill(padding, 0)
    return Pairs(pair_node, pair_relation, count_below(ranks, relations + 1), by_pair)


def pairs_at(adj: CSR, end: int) -> Pairs:
    """`end` is TARGET or SOURCE."""
    name, indices, sizes = adj.roles[end - 1], adj.indices, adj.sizes
    return adj.parts.get(f"{name}_pair") or adj.part(
        f"{name}_pair",
        lambda: find_pairs(indices[name], sizes[name], indices["relation"], sizes["relation"]),
    )


def pair_nodes(adj: CSR, end: int) -> CSR:
    """The pairs, as edges to their nodes."""
    return adj.part(
        f"{adj.roles[end - 1]} of pair",
        lambda: CSR.of_index(pairs_at(adj, end).node, adj.size(end)).prepare(TARGET),
    )


def pair_shares(adj: CSR, end: int, dtype: torch.dtype) -> Tensor:
    """One over each pair's number of edges, whatever the mask, as `dtype`'s accumulator."""
    dtype = accumulator(dtype)
    return adj.part(
        f"{adj.roles[end - 1]} shares " + ("64" if dtype == torch.float64 else "32"),
        lambda: pairs_at(adj, end).edges.rowptr.diff().clamp(min=1).to(dtype).reciprocal(),
    )


def with_pairs(adj: CSR, *roles: str) -> CSR:
    """The edges in roles from among "target", "source", "target_pair" and "source_pair", which go
    by the direction of `adj`."""
    found = adj.view((), adj.mask)
    found.indices, found.sizes = dict(adj.indices), dict(adj.sizes)
    for role in roles:
        end = TARGET if role.startswith("target") else SOURCE
        name = adj.roles[end - 1] + ("_pair" if role.endswith("_pair") else "")
        found.roles += (name,)
        if name not in adj.indices:
            edges = pairs_at(adj, end).edges
            found.indices[name], found.sizes[name] = edges.indices["target"], edges.sizes["target"]
            found.parts[name,] = edges.arrays
    return found


def with_all_pairs(adj: CSR) -> CSR:
    """With a pair for every node and relation, in that order. None is searched for, which saves a
    sync and most of the launches. An edge that is dropped has to be -1 in every index."""

    def build() -> CSR:
        indices, sizes, relations = dict(adj.indices), dict(adj.sizes), adj.sizes["relation"]
        for end in ENDS:
            keys = indices["relation"].add(indices[end], alpha=relations).clamp_(min=-1)
            indices[f"{end}_pair"], sizes[f"{end}_pair"] = keys, sizes[end] * relations
        return CSR(indices, sizes, ordered=adj.ordered, unchecked=adj.unchecked)

    return adj.derived("all pairs", build, adj.mask)
