"""Small training steps, with their batching and fused Adam, averaged over an epoch."""

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch.nn.functional import cross_entropy, l1_loss
from torch_geometric.data import Data

import gnnlayers
from benchmarks import inputs, molecule_models
from benchmarks.harness import OURS, Case, Contest, Step
from benchmarks.machine import work_of

_MOST_GRAPHS, _MOST_STEPS = 10_240, 40
_COMPARED_STEPS, _TOLERANCE = 4, 2e-2  # Adam turns rounding into whole steps, and runs drift apart


def _epoch(model: Any, loss: Callable[..., Tensor], batches: Iterable[Any], captured: bool) -> Step:
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def step(batch: Any) -> Tensor:
        optimizer.zero_grad()
        found = loss(model, batch)
        found.backward()
        optimizer.step()
        return found.detach()

    run = gnnlayers.capture(model, optimizer)(step) if captured else step
    return lambda: [torch.stack([run(batch) for batch in batches][:_COMPARED_STEPS])]


def _lenient(step: Step) -> Step:
    def run() -> Sequence[Tensor]:
        with gnnlayers.strict(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return step()

    return run


def _loaders(size: int) -> tuple[list[Data], Callable[..., Any]]:
    graphs = inputs.molecules(min(_MOST_GRAPHS, size * _MOST_STEPS))

    def loader(kind: Any, **options: Any) -> Any:
        return kind(graphs, size, True, generator=torch.Generator().manual_seed(0), **options)

    return graphs, loader


def _molecules(name: str, size: int, device: torch.device) -> Contest:
    stock, (graphs, loader) = getattr(molecule_models, name)().to(device), _loaders(size)

    def loss(model: Any, batch: Any) -> Tensor:
        return l1_loss(model(batch).flatten(), batch.y)

    def ours(captured: bool) -> Step:
        model = gnnlayers.accelerate(copy.deepcopy(stock))
        return _epoch(model, loss, loader(gnnlayers.loader.DataLoader, device=device), captured)

    batches = loader(torch_geometric.loader.DataLoader)
    steps = {
        OURS: _lenient(ours(True)) if name == "DenseReadout" else ours(True),
        f"{OURS} without capture": ours(False),
        "PyG": _epoch(stock, lambda model, batch: loss(model, batch.to(device)), batches, False),
    }
    rows = sum(graph.num_nodes for graph in graphs) // len(batches)
    weights = sum(p.numel() for p in stock.layers.parameters() if p.dim() == 2)
    work = work_of(*stock.parameters(), products=3 * rows * weights)
    return Contest(steps, work, _TOLERANCE, steps_in_call=len(batches))


def _loader_alone(size: int, device: torch.device) -> Contest:
    graphs, loader = _loaders(size)
    ours = loader(gnnlayers.loader.DataLoader, device=device)
    theirs = loader(torch_geometric.loader.DataLoader)
    steps: dict[str, Step] = {
        OURS: lambda: [batch.edge_index for batch in ours][-1:],
        "PyG": lambda: [batch.to(device).edge_index for batch in theirs][-1:],
    }
    work = work_of(*[tensor for graph in graphs[:size] for _, tensor in graph])
    return Contest(steps, work, steps_in_call=len(ours))


def _full_batch(device: torch.device) -> Contest:
    """Two layers of 8 heads of 8, on Cora's sizes. Without dropout, so that the losses agree."""
    edges, features, classes = inputs.graph("cora", device), 1433, 7
    data = Data(torch.rand(edges.nodes, features, device=device), edges.edge_index)
    data.y = torch.randint(classes, (edges.nodes,), device=device)
    data.train_mask = torch.arange(edges.nodes, device=device) < 140
    stock = torch_geometric.nn.GAT(features, 64, 2, classes, heads=8, act="elu").to(device)

    def loss(model: Any, data: Any) -> Tensor:
        return cross_entropy(
            model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask]
        )

    batches = [data] * _MOST_STEPS
    steps = {
        name: _epoch(gnnlayers.accelerate(copy.deepcopy(stock)), loss, batches, name == OURS)
        for name in (OURS, f"{OURS} without capture")
    }
    steps["PyG"] = _epoch(stock, loss, batches, False)
    work = work_of(data.x, products=2 * edges.nodes * features * 64)
    return Contest(steps, work, _TOLERANCE, steps_in_call=len(batches))


CASES = [
    Case("GINE 32, a batch", partial(_molecules, "GINE", 32)),
    Case("GINE 128, a batch", partial(_molecules, "GINE", 128), on_cpu=True),
    Case("GINE 1024, a batch", partial(_molecules, "GINE", 1024)),
    *(
        Case(f"{name} 128, a batch", partial(_molecules, name, 128))
        for name in ("VirtualNode", "Gated", "DenseReadout")
    ),
    Case("The loader alone 128, a batch", partial(_loader_alone, 128), on_cpu=True),
    Case("GAT on cora, a batch", _full_batch),
]
