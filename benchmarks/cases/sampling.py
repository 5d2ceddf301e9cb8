"""Mini-batches from PyG's `NodeLoader` on our sampler, features and labels gathered."""

from functools import partial
from itertools import chain, repeat

import torch
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader

from benchmarks import inputs
from benchmarks.harness import OURS, Case, Contest
from benchmarks.machine import work_of
from gnnlayers.loader import NeighborSampler


def _batches(name: str, device: torch.device) -> Contest:
    edges = inputs.graph(name, device)
    x = torch.randn(edges.nodes, 100, device=device)
    data = Data(x, edges.edge_index, y=x.argmax(1))
    loader = NodeLoader(data, NeighborSampler(data, [15, 10, 5]), batch_size=1024, shuffle=True)
    batches = chain.from_iterable(repeat(loader))
    return Contest({OURS: lambda: [next(batches).x]}, work_of(next(batches).x))


CASES = [
    Case("NeighborSampler arxiv 1024 seeds", partial(_batches, "arxiv"), on_cpu=True),
    Case("NeighborSampler products 1024 seeds", partial(_batches, "products")),
]
