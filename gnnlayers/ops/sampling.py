"""Uniform neighbor sampling, on the graph's own device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import as_index, runs_direct
from gnnlayers.graph import (
    CSR,
    Graph,
    Incoming,
    Sampling,
    Seeds,
    checked_index,
    graph_of,
    incoming_edges,
    new_hops,
)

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


def sample_neighbors(graph: Graph, seeds: Tensor, num_neighbors: Sequence[int]) -> Sample:
    """Draws, hop by hop, incoming edges of the nodes that the last hop reached first.

    Each node gets `num_neighbors[hop]` of its edges, uniformly and without replacement, or all of
    them if it has no more or the count is -1. The draws follow `torch.manual_seed`.

    >>> path = Graph(torch.tensor([[0, 1, 2], [1, 2, 3]]))
    >>> sample = sample_neighbors(path, torch.tensor([3]), [5, 5])
    >>> sample.nodes.tolist(), sample.edges.tolist()
    ([3, 2, 1], [2, 1])
    """
    incoming = Incoming.of_graph(graph)
    check_fan_outs(num_neighbors)
    ids = checked_index(as_index("seeds", seeds, (None,)), "seeds", graph.size[1])
    ids, hops = ids.to(graph.device, torch.long), new_hops([[count] for count in num_neighbors])
    call = Sampling(incoming, Seeds(ids, [len(ids)]), hops)
    found = call.kernel() if runs_direct([ids]) else call.reference()
    (nodes,), (edges,) = found.nodes, found.edges

    adj = incoming_edges(graph)[0]
    own = {"source": found.sources[0].int(), "target": found.targets[0].int()}
    if "relation" in adj.indices:
        own["relation"] = adj.indices["relation"][edges]
    sizes = adj.sizes | {"source": len(nodes), "target": len(nodes)}
    part = graph_of(CSR(own, sizes, ordered=("target",)))
    return Sample(part, nodes, edges, found.node_counts[0], found.edge_counts[0])
