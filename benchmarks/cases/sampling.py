"""Sampled mini-batches of 1,024 seeds at fan-out 15, 10, 5, with 100 features gathered."""

import math
import statistics
from collections.abc import Callable
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import NodeLoader

from benchmarks import inputs
from benchmarks.harness import OURS, Case, Contest, Step
from benchmarks.machine import work_of
from gnnlayers.loader import NeighborLoader, NeighborSampler

SEEDS, FAN_OUTS, WIDTH = 1024, [15, 10, 5], 100
SCHEMAS = {6: 4, 26: 9, 80: 15}  # the node types, by the number of relations

Maker = Callable[[Data, torch.device], NeighborLoader]


def _plain(name: str, device: torch.device) -> Data:
    edges = inputs.graph(name, device)
    x = torch.randn(edges.nodes, WIDTH, device=device)
    return Data(x, edges.edge_index, y=x.argmax(1))


def _alone(loader: Any) -> Contest:
    batches = chain.from_iterable(repeat(loader))
    return Contest({OURS: lambda: [next(batches).x]}, work_of(next(batches).x))


def _by_sampler(name: str, device: torch.device) -> Contest:
    data = _plain(name, device)
    return _alone(NodeLoader(data, NeighborSampler(data, FAN_OUTS), batch_size=SEEDS, shuffle=True))


def _by_loader(name: str, device: torch.device) -> Contest:
    data = _plain(name, device)
    return _alone(NeighborLoader(data, FAN_OUTS, batch_size=SEEDS, shuffle=True, device=device))


def _typed(relations: int, data: Data, device: torch.device) -> NeighborLoader:
    """The same nodes and edges, dealt out. A node's relations share its fan-out."""
    types, typed = SCHEMAS[relations], HeteroData()
    for k in range(types):
        typed[f"t{k}"].x = data.x[k::types].contiguous()
    typed["t0"].y, nodes = data.y[::types].contiguous(), data.num_nodes // types
    for r in range(relations):
        key = f"t{(r + 1 + 2 * (r // types)) % types}", f"r{r}", f"t{r % types}"
        typed[key].edge_index = data.edge_index[:, r::relations] % nodes
    fan_outs = [math.ceil(count * types / relations) for count in FAN_OUTS]
    return NeighborLoader(typed, fan_outs, "t0", device=device)


def _timed(data: Data, device: torch.device) -> NeighborLoader:
    """A seed sees from half of the edges to all."""
    time = torch.randint(10**6, (data.num_edges,), device=device)
    timed = Data(**data.to_dict(), edge_time=time)
    limits = torch.randint(10**6 // 2, 10**6, (data.num_nodes,))
    return NeighborLoader(timed, FAN_OUTS, input_time=limits, time_attr="edge_time", device=device)


def _drawing(loader: NeighborLoader, seeds: int) -> tuple[Step, float]:
    """A step that makes a batch of random seeds, and such a batch's mean number of edges."""

    def draw() -> Any:
        return loader(torch.randint(len(loader.input_data.node), (seeds,)))

    edges = statistics.mean(draw().num_edges for _ in range(8))
    return lambda: [store.x for store in draw().node_stores], edges


def _beside_plain(make: Maker, name: str, device: torch.device) -> Contest:
    """The peer is a plain loader, with as many seeds as give it as many edges."""
    data = _plain(name, device)
    ours, edges = _drawing(make(data, device), SEEDS)
    loader, seeds = NeighborLoader(data, FAN_OUTS, device=device), SEEDS
    for _ in range(20):
        plain, plain_edges = _drawing(loader, seeds)
        if abs(plain_edges / edges - 1) < 0.03:
            break
        seeds = round(seeds * edges / plain_edges)
    else:
        raise RuntimeError(f"no plain batch of {name} has {edges:.0f} edges")

    def width(*features: Tensor) -> list[Tensor]:
        return [torch.tensor(features[0].shape[1])]  # the samples have nothing else in common

    facts = {"edges": edges, "plain_edges": plain_edges, "plain_seeds": seeds}
    return Contest({OURS: ours, "plain": plain}, work_of(*ours()), facts=facts, compared=width)


_KINDS: dict[str, Maker] = {f"{count} relations": partial(_typed, count) for count in SCHEMAS}
_KINDS["timed"] = _timed


def _cases(name: str) -> list[Case]:
    builds = {
        f"NeighborSampler {name} {SEEDS} seeds": partial(_by_sampler, name),
        f"NeighborLoader {name} {SEEDS} seeds": partial(_by_loader, name),
    }
    for kind, make in _KINDS.items():
        builds[f"NeighborLoader {name} {SEEDS} seeds, {kind}"] = partial(_beside_plain, make, name)
    return [Case(title, build, on_cpu=name == "arxiv") for title, build in builds.items()]


CASES = [*_cases("arxiv"), *_cases("products")]
