"""`scatter`, beside torch's `scatter_reduce`."""

from functools import partial

import torch
from torch import Tensor

from benchmarks import inputs
from benchmarks.harness import OURS, Case, Contest, training_step
from benchmarks.machine import work_of
from gnnlayers.ops import scatter


def _scatter(reduce: str, graph: str, width: int, device: torch.device) -> Contest:
    edges = inputs.graph(graph, device)
    index, nodes = edges.edge_index[1].clone(), edges.nodes
    src = inputs.leaf(len(index), width, device=device)
    upstream = torch.randn(nodes, width, device=device)

    def by_torch() -> Tensor:
        spread, name = index[:, None].expand_as(src), "amax" if reduce == "max" else reduce
        return src.new_zeros(nodes, width).scatter_reduce(
            0, spread, src, name, include_self=reduce == "sum"
        )

    forwards = {
        OURS: lambda: scatter(src, index, 0, None, nodes, reduce),
        f"{OURS} with its sort": lambda: scatter(src, index.clone(), 0, None, nodes, reduce),
        "torch": by_torch,
    }
    steps = {name: training_step(forward, [src], upstream) for name, forward in forwards.items()}
    return Contest(steps, work_of(src, upstream), 2e-3)  # torch shares a tie's gradient


CASES = [
    Case(f"scatter {reduce} {graph} 128", partial(_scatter, reduce, graph, 128), graph == "wn18rr")
    for graph in ("arxiv", "wn18rr")
    for reduce in ("sum", "mean", "max")
]
