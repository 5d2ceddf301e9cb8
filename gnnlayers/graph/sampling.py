"""The one neighbor sampler, for plain, typed, timed and weighted graphs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import core, fall_back, runs_direct, why_unserved
from gnnlayers.graph.incoming import Incoming
from gnnlayers.graph.sampling_reference import Sampled, sample_in_torch


class Seeds(NamedTuple):
    """The tensors are int64."""

    ids: Tensor  # among all nodes, checked, and in the order of their types
    counts: list[int]  # of each type
    trees: Tensor | None = None  # of each seed, if it is to have neighbors of its own
    limits: Tensor | None = None  # for each tree, the latest time that its edges may have


class Hop(NamedTuple):
    fan_outs: Sequence[int]  # of each relation; -1 takes all
    key: int  # of its random numbers


def new_hops(fan_outs: Sequence[Sequence[int]]) -> list[Hop]:
    """With keys from torch's CPU generator, for which no device waits."""
    keys = torch.randint(2**62, (len(fan_outs),), device="cpu").tolist()
    return [*map(Hop, fan_outs, keys)]


class Sampling(NamedTuple):
    """At each hop, every node that the last hop found first draws from each relation into it.

    Nodes are in the order in which they were found, and a relation's edges in their targets' order.
    The hops' keys decide the draws, which are the same on every device and by either route.
    """

    edges: Incoming
    seeds: Seeds
    hops: list[Hop]
    replace: bool = False
    latest: bool = False  # whether a timed relation offers only its last edges
    hidden: Tensor | None = None  # int64, rising: the positions that count as absent

    def run(self) -> Sampled:
        if runs_direct([ids := self.seeds.ids]):
            return self.kernel()
        fall_back("gnnlayers::sample_neighbors", why_unserved(ids.device) or "it is being traced")
        return self.reference()

    def kernel(self) -> Sampled:
        nodes, edges, node_counts, edge_counts = core.on(self.seeds.ids).sample_neighbors(self)
        sizes, is_disjoint = [*map(sum, node_counts)], self.seeds.trees is not None
        by_type = nodes.unsafe_split_with_sizes(sizes * (1 + is_disjoint))
        ids, trees = by_type[: len(sizes)], by_type[len(sizes) :] if is_disjoint else None
        thirds = [size for size in map(sum, edge_counts) for _ in range(3)]
        parts = edges.unsafe_split_with_sizes(thirds)
        return Sampled(ids, trees, parts[::3], parts[1::3], parts[2::3], node_counts, edge_counts)

    def reference(self) -> Sampled:
        return sample_in_torch(self)


def select_on_host(values: Tensor, dim: int, index: Tensor, pin: bool) -> Tensor:
    """`index_select` into pinned memory or huge pages. In others, page faults are most of it."""
    shape = [*values.shape]
    shape[dim] = len(index)
    by_torch = pin or why_unserved(values.device)
    out = values.new_empty(shape, pin_memory=pin) if by_torch else core.empty(values, *shape)
    return torch.index_select(values, dim, index, out=out)
