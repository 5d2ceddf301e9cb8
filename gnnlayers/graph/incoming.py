"""The form in which the sampler sees a graph: the incoming edges of all relations in one CSR.

Nodes are numbered type after type. Each relation has a row for each node of its target type, in
which the edges are in order of time. A plain graph has one type and one relation.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import MOST_ROWS
from gnnlayers.graph._arguments import incoming_edges
from gnnlayers.graph.build_csr import checked_index, count_below, sort
from gnnlayers.graph.graph import Graph


class EdgeList(NamedTuple):
    """One relation's edges, as they were given."""

    name: str  # of their argument
    edge_index: Tensor
    source_type: int
    target_type: int
    time: Tensor | None = None  # int64
    weight: Tensor | None = None  # float64, from 0 to 1


class Relation(NamedTuple):
    source_type: int
    target_type: int
    row_shift: int = 0  # from a target's id among all nodes to its row
    is_timed: bool = False


class Incoming(NamedTuple):
    node_ptr: list[int]  # where each type begins among all nodes; last, their number
    relations: list[Relation]  # in the order of their sources' types
    rowptr: Tensor
    col: Tensor  # the source at each position, among all nodes
    perm: Tensor | None  # the edge, among its relation's; None if that is the position
    time: Tensor | None = None
    weight: Tensor | None = None

    @staticmethod
    def of_graph(graph: Graph) -> "Incoming":
        """On the arrays that the graph keeps."""
        adj, rows = incoming_edges(graph)
        source, perm = adj.indices["source"], rows.perm
        col = source if perm is None else rows.part("col", lambda: source.index_select(0, perm))
        return Incoming([0, graph.size[1]], [Relation(0, 0)], rows.rowptr, col, perm)

    @staticmethod
    def of_lists(
        node_counts: Sequence[int], lists: Sequence[EdgeList], device: torch.device
    ) -> "Incoming":
        """The lists are in the order of their sources' types. All have weights, or none."""
        node_ptr = [0, *accumulate(node_counts)]
        row_ptr = [0, *accumulate(node_counts[edges.target_type] for edges in lists)]
        edge_ptr = [0, *accumulate(edges.edge_index.shape[1] for edges in lists)]
        if (most := max(node_ptr[-1], row_ptr[-1], edge_ptr[-1])) > MOST_ROWS:
            raise ValueError(
                f"data may have at most {MOST_ROWS} nodes, edges, and targets of all edge types "
                f"together, got {most}"
            )

        def room(size: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=device)

        total, relations = edge_ptr[-1], []
        rowptr, col, perm = (room(size, torch.int32) for size in (row_ptr[-1] + 1, total, total))
        time = room(total, torch.int64) if any(e.time is not None for e in lists) else None
        weight = room(total, torch.float64) if any(e.weight is not None for e in lists) else None
        for r, edges in enumerate(lists):
            ends = edges.source_type, edges.target_type
            source, target = (
                checked_index(index.to(device), f"{edges.name}[{row}]", node_counts[end])
                for row, (index, end) in enumerate(zip(edges.edge_index, ends, strict=True))
            )
            own, rows = slice(edge_ptr[r], edge_ptr[r + 1]), node_counts[edges.target_type]
            target, order = _sorted(target, edges.time, rows)
            rowptr[row_ptr[r] : row_ptr[r + 1] + 1] = count_below(target, rows + 1) + own.start
            col[own], perm[own] = source[order] + node_ptr[edges.source_type], order
            for joined, values in ((time, edges.time), (weight, edges.weight)):
                if joined is not None and values is not None:
                    joined[own] = values.to(device)[order]
            shift = row_ptr[r] - node_ptr[edges.target_type]
            relations.append(Relation(*ends, shift, edges.time is not None))
        return Incoming(node_ptr, relations, rowptr, col, perm, time, weight)


def _sorted(target: Tensor, time: Tensor | None, rows: int) -> Sequence[Tensor]:
    """The targets in order, with ties in order of time; and that order."""
    if time is None:
        return sort(target, rows)
    by_time = sort(time.to(target.device).contiguous())[1]
    target, order = sort(target[by_time], rows)
    return target, by_time[order]


def expand_spans(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For every element of spans of these sizes, its span and its place in that."""
    span, starts = torch.repeat_interleave(sizes), sizes.cumsum(0) - sizes
    return span, torch.arange(len(span), device=sizes.device) - starts[span]


class EdgeFinder:
    """Finds the positions of one relation's edges by their ends. It works on the host, where the
    seeds are, so a GPU never waits for it."""

    def __init__(self, edges: Incoming, relation: int) -> None:
        source_type, target_type, row_shift, _ = edges.relations[relation]
        first_row, past_row = (edges.node_ptr[target_type + k] + row_shift for k in (0, 1))
        rowptr = edges.rowptr[first_row : past_row + 1].cpu().long()
        self._first, self._stride = int(rowptr[0]), edges.node_ptr[-1]
        source = edges.col[self._first : int(rowptr[-1])].cpu() - edges.node_ptr[source_type]
        target = torch.repeat_interleave(rowptr.diff())
        self._keys, self._order = sort(target * self._stride + source)

    def positions(self, source: Tensor, target: Tensor) -> Tensor:
        """Of all edges between these pairs."""
        keys = (target * self._stride + source).unique()
        first, past = (torch.searchsorted(self._keys, keys, right=side) for side in (False, True))
        pair, place = expand_spans(past - first)
        return self._order[first[pair] + place].long() + self._first
