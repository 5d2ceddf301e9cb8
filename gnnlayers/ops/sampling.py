"""Uniform neighbor sampling, on the graph's own device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import as_index
from gnnlayers.graph import CSR, Graph, checked_index, graph_of, incoming_edges

__all__ = ["Sample", "sample_neighbors"]


class Sample(NamedTuple):
    """A part of a graph, whose nodes and edges are in the order of their hops."""

    graph: Graph  # over the places in `nodes`, with the edges' types
    nodes: Tensor  # ids in the whole graph, the seeds first
    edges: Tensor  # places among the whole graph's edges
    num_sampled_nodes: list[int]  # the seeds, and then those that each hop adds
    num_sampled_edges: list[int]


def check_fan_outs(num_neighbors: Sequence[int]) -> None:
    valid = isinstance(num_neighbors, Sequence) and all(
        isinstance(count, int) and count >= -1 for count in num_neighbors
    )
    if not valid:
        raise ValueError(f"num_neighbors must list counts, or -1 for all, got {num_neighbors!r}")


def _chosen(degree: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each of `count` distinct places below each degree, the degree's number and the place."""
    if count < 0 or (count > 64 and count >= degree.max()):
        owner, starts = torch.repeat_interleave(degree), degree.cumsum(0) - degree
        return owner, torch.arange(len(owner), device=degree.device) - starts[owner]
    # Floyd's algorithm takes `count` steps, however large a hub is.
    steps = torch.arange(count, device=degree.device)[:, None]
    last = (degree - count).clamp(min=0) + steps
    places = torch.randint(2**62, last.shape, device=degree.device) % (last + 1)
    for step in range(1, count):
        taken = (places[:step] == places[step]).any(0)
        torch.where(taken, last[step], places[step], out=places[step])
    owner, turn = (steps < degree).T.nonzero().unbind(1)
    return owner, places[turn, owner]


def _joined(nodes: Tensor, reached: Tensor) -> tuple[Tensor, Tensor]:
    """`nodes` followed by those that are new, and the places of `reached` among them."""
    known = len(nodes)
    ids, inverse = torch.cat([nodes, reached]).unique(return_inverse=True)
    numbers = torch.arange(known + len(ids), device=ids.device)
    place = torch.full_like(inverse[: len(ids)], known)
    place.scatter_reduce_(0, inverse[:known], numbers[:known], "amin")
    new = (place == known).nonzero()[:, 0]
    place[new] = numbers[known : known + len(new)]
    return torch.cat([nodes, ids[new]]), place[inverse[known:]]


def sample_neighbors(graph: Graph, seeds: Tensor, num_neighbors: Sequence[int]) -> Sample:
    """Draws, hop by hop, incoming edges of the nodes that the last hop reached first.

    Each node gets `num_neighbors[hop]` of its edges, uniformly and without replacement, or all of
    them if it has no more or the count is -1. The draws follow `torch.manual_seed`.

    >>> path = Graph(torch.tensor([[0, 1, 2], [1, 2, 3]]))
    >>> sample = sample_neighbors(path, torch.tensor([3]), [5, 5])
    >>> sample.nodes.tolist(), sample.edges.tolist()
    ([3, 2, 1], [2, 1])
    """
    adj, incoming = incoming_edges(graph)
    perm, rowptr = incoming.perm, incoming.rowptr
    check_fan_outs(num_neighbors)
    nodes = checked_index(as_index("seeds", seeds, (None,)), "seeds", graph.size[1])
    nodes, indices = nodes.to(graph.device), adj.indices
    hops, added, done = [(nodes[:0].long(),) * 3], [len(nodes)], 0
    for count in num_neighbors:
        frontier = nodes[done:]
        first = rowptr[frontier].long()
        owner, place = _chosen(rowptr[frontier + 1] - first, count if len(frontier) else 0)
        edges = first[owner] + place if perm is None else perm[first[owner] + place].long()
        target, done = owner + done, len(nodes)
        nodes, source = _joined(nodes, indices["source"][edges])
        hops.append((source, target, edges))
        added.append(len(nodes) - done)

    source, target, edges = (torch.cat(parts) for parts in zip(*hops, strict=True))
    own, sizes = {"source": source.int(), "target": target.int()}, dict(adj.sizes)
    if "relation" in indices:
        own["relation"] = indices["relation"][edges]
    sizes["source"] = sizes["target"] = len(nodes)
    part = graph_of(CSR(own, sizes, ordered=("target",)))
    return Sample(part, nodes.long(), edges, added, [len(hop[0]) for hop in hops[1:]])
