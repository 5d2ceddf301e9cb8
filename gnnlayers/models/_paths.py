"""A beam search for the paths on which a score rests."""

from typing import NamedTuple

import torch
from torch import Tensor


class _Beam(NamedTuple):
    """Paths from one node, a row each. The shorter ones start with -1."""

    weight: Tensor  # [P]
    nodes: Tensor  # [P, steps + 1]
    edges: Tensor  # [P, steps]

    def select(self, rows: Tensor) -> "_Beam":
        return _Beam(*(values[rows] for values in self))


def heaviest_paths(
    edge_index: Tensor, weights: Tensor, source: int, target: int, width: int
) -> list[tuple[float, list[int]]]:
    """Up to `width` paths that visit no node twice, as their weights and their edges.

    A path crosses one edge in each of the last so many layers, and sums their `weights`
    [layers, E]. It crosses none of weight 0.
    """
    beam = _Beam(weights.new_zeros(1), edge_index.new_full((1, 1), source), edge_index[:1, :0])
    for layer in weights:
        longer = _best_by_end(_extended(beam, edge_index, layer), width)
        # The query enters at its source anew in every layer, so a path may start in any.
        nodes = edge_index.new_full((1, longer.nodes.shape[1]), -1)
        start = _Beam(weights.new_zeros(1), nodes, nodes[:, 1:].clone())
        nodes[0, -1] = source
        beam = _Beam(*map(torch.cat, zip(longer, start, strict=True)))
    found = longer.select(longer.nodes[:, -1] == target)
    paths = [[edge for edge in path if edge >= 0] for path in found.edges.tolist()]
    return list(zip(found.weight.tolist(), paths, strict=True))


def _extended(beam: _Beam, edge_index: Tensor, weights: Tensor) -> _Beam:
    """Every path, by every edge from its end to a node that is new to it."""
    (edges,) = weights.nonzero(as_tuple=True)
    ends, by_end = beam.nodes[:, -1].sort()
    starts = edge_index[0, edges]
    first = torch.searchsorted(ends, starts)
    counts = torch.searchsorted(ends, starts, right=True) - first
    own = torch.repeat_interleave(counts)
    before, edge = beam.select(by_end[first[own] + _rank_among_equals(own)]), edges[own]
    reached = edge_index[1, edge, None]
    nodes, path = torch.cat([before.nodes, reached], 1), torch.cat([before.edges, edge[:, None]], 1)
    return _Beam(before.weight + weights[edge], nodes, path).select(
        (before.nodes != reached).all(1)
    )


def _best_by_end(beam: _Beam, width: int) -> _Beam:
    order = beam.weight.argsort(stable=True, descending=True)
    ends, by_end = beam.nodes[order, -1].sort(stable=True)
    return beam.select(order[by_end][_rank_among_equals(ends) < width])


def _rank_among_equals(ordered: Tensor) -> Tensor:
    return torch.arange(len(ordered), device=ordered.device) - torch.searchsorted(ordered, ordered)
