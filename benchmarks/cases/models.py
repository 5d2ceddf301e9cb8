"""Whole training steps, with the loss and Adam, beside PyG's models or the unfused formula."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks import inputs
from benchmarks.cases.layers import pairs_of
from benchmarks.cases.relational import unfused
from benchmarks.harness import OURS, Case, Contest, Step
from benchmarks.machine import work_of
from gnnlayers import Graph, accelerate
from gnnlayers.models import NBFNet

_WIDTH, _LAYERS = 128, 3
_TOLERANCE = 1e-2  # rounding flips a few ReLUs


def _optimizer_step(model: Any, arguments: Sequence[Any], labels: Tensor) -> Step:
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step() -> Sequence[Tensor]:
        optimizer.zero_grad()
        logits = model(*arguments)
        # Torch's own mean over many rows runs in a single block of a GPU.
        cross_entropy(logits, labels, reduction="none").mean().backward()
        optimizer.step()
        return [logits.detach()]

    return step


class _RGCN(torch.nn.Module):
    def __init__(self, relations: int) -> None:
        super().__init__()
        layers = [torch_geometric.nn.RGCNConv(_WIDTH, _WIDTH, relations) for _ in range(_LAYERS)]
        self.convs = torch.nn.ModuleList(layers)

    def forward(self, x: Tensor, *graph: Any) -> Tensor:
        for depth, conv in enumerate(self.convs):
            x = conv(x.relu() if depth else x, *graph)
        return x


def _classifier(model: str, name: str, device: torch.device, **options: Any) -> Contest:
    edges, typed = inputs.graph(name, device), model == "R-GCN"
    types = [edges.edge_type] if typed else []
    graph = Graph(edges.edge_index, edges.nodes, edges.edge_type if typed else None).prepare()
    x = torch.randn(edges.nodes, _WIDTH, device=device)
    labels = torch.randint(_WIDTH, (edges.nodes,), device=device)
    stock = (
        _RGCN(edges.relations)
        if typed
        else getattr(torch_geometric.nn, model)(_WIDTH, _WIDTH, _LAYERS, **options)
    ).to(device)

    plain = x, edges.edge_index, *types
    contenders: dict[str, tuple[Callable[[Any], Any], Sequence[Any]]] = {
        OURS: (accelerate, (x, graph)),
        f"{OURS} compiled": (lambda m: torch.compile(accelerate(m), fullgraph=True), (x, graph)),
        "PyG": (lambda m: m, plain),
        "PyG compiled": (torch.compile, plain),
    }
    steps = {
        contender: _optimizer_step(convert(copy.deepcopy(stock)), arguments, labels)
        for contender, (convert, arguments) in contenders.items()
    }
    rows = edges.nodes * (2 if model == "GraphSAGE" else 1) + (pairs_of(edges) if typed else 0)
    work = work_of(
        x,
        *stock.parameters(),
        edges=graph.num_edges,
        gathers=2 * _LAYERS - 1,
        row=_WIDTH,
        products=(3 * _LAYERS - 1) * rows * _WIDTH**2,  # x needs no gradient
    )
    return Contest(steps, work, _TOLERANCE)


def _nbfnet(name: str, batch: int, device: torch.device, prune: bool = False) -> Contest:
    """Six layers of 32 with PNA, which rank each answer among 32 others."""
    edges = inputs.graph(name, device)
    graph = Graph(edges.edge_index, edges.nodes, edges.edge_type, edges.relations)
    graph.prepare("target", "source", "relation")
    ours = NBFNet(edges.relations, prune=prune).to(device)
    peer = copy.deepcopy(ours)
    peer.prune = False
    for layer in [] if prune else peer.layers:
        layer.forward = lambda *given, layer=layer, **_: unfused(layer, edges, *given[:3])
    candidates = torch.randint(edges.nodes, (batch, 33), device=device)
    arguments = graph, edges.edge_index[0, :batch], edges.edge_type[:batch], candidates
    answers = torch.zeros(batch, dtype=torch.long, device=device)
    steps = {
        contender: _optimizer_step(model, arguments, answers)
        for contender, model in ((OURS, ours), ("unpruned" if prune else "torch", peer))
    }
    if prune:  # which has no floor, since its work depends on the queries
        return Contest(steps, work_of(*ours.parameters()), _TOLERANCE)
    layers, width = len(ours.layers), ours.query.embedding_dim
    work = work_of(
        *ours.parameters(),
        edges=graph.num_edges,
        gathers=4 * layers,
        row=batch * width,
        products=3 * layers * batch * edges.nodes * 5 * width**2,
    )
    return Contest(steps, work, _TOLERANCE)


CASES = [
    Case("GCN arxiv step", partial(_classifier, "GCN", "arxiv")),
    Case("GraphSAGE arxiv step", partial(_classifier, "GraphSAGE", "arxiv"), on_cpu=True),
    Case("GAT arxiv step", partial(_classifier, "GAT", "arxiv", heads=8), on_cpu=True),
    Case("R-GCN wn18rr step", partial(_classifier, "R-GCN", "wn18rr"), on_cpu=True),
    Case("NBFNet fb15k237 16 step", partial(_nbfnet, "fb15k237", 16)),
    Case("NBFNet wn18rr 2 step", partial(_nbfnet, "wn18rr", 2), on_cpu=True),
    Case("NBFNet fb15k237 16 pruned", partial(_nbfnet, "fb15k237", 16, prune=True), on_cpu=True),
    Case("NBFNet wn18rr 16 pruned", partial(_nbfnet, "wn18rr", 16, prune=True), on_cpu=True),
]
