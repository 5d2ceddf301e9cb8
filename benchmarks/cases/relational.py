"""Relational spmm and NBFNet's layer, beside their unfused formulas."""

from functools import partial

import torch
from torch import Tensor

from benchmarks import inputs
from benchmarks.harness import OURS, Case, Contest, training_step
from benchmarks.machine import work_of
from benchmarks.timing import MIB
from gnnlayers import Graph, ops
from gnnlayers.nn import GeneralizedRelationalConv

_WIDTH = 32


def _prepared(edges: inputs.TypedEdges) -> Graph:
    graph = Graph(edges.edge_index, edges.nodes, edges.edge_type, edges.relations)
    return graph.prepare("target", "source", "relation")


def _messages(edges: inputs.TypedEdges, relation: Tensor, x: Tensor) -> Tensor:
    return x.index_select(1, edges.edge_index[0]) * relation.index_select(1, edges.edge_type)


def _rspmm(name: str, batch: int, device: torch.device) -> Contest:
    edges = inputs.graph(name, device)
    graph = _prepared(edges)
    relation = inputs.leaf(batch, edges.relations, _WIDTH, device=device)
    x = inputs.leaf(batch, edges.nodes, _WIDTH, device=device)

    def by_torch() -> Tensor:
        return torch.zeros_like(x).index_add(1, edges.edge_index[1], _messages(edges, relation, x))

    forwards = {OURS: lambda: ops.rspmm(graph, relation, x), "torch": by_torch}
    upstream = torch.randn_like(x)
    steps = {name: training_step(f, [relation, x], upstream) for name, f in forwards.items()}
    work = work_of(x, relation, upstream, edges=graph.num_edges, gathers=4, row=batch * _WIDTH)
    return Contest(steps, work)


def _principal(messages: Tensor, target: Tensor, boundary: Tensor) -> Tensor:
    degree = 1 + target.bincount(minlength=boundary.shape[1])[:, None].to(boundary.dtype)
    index = target[:, None].expand_as(messages)
    mean = boundary.index_add(1, target, messages) / degree
    squares = boundary.square().index_add(1, target, messages.square()) / degree
    extremes = [boundary.scatter_reduce(1, index, messages, kind) for kind in ("amax", "amin")]
    statistics = torch.stack([mean, *extremes, (squares - mean.square()).clamp(min=1e-6).sqrt()], 3)
    scale = degree.log() / degree.log().mean()
    scalers = torch.cat([torch.ones_like(scale), scale, 1 / scale.clamp(min=0.01)], 1)
    return (statistics.flatten(2)[..., None] * scalers[:, None]).flatten(2)


def unfused(
    layer: GeneralizedRelationalConv,
    edges: inputs.TypedEdges,
    x: Tensor,
    query: Tensor,
    boundary: Tensor,
) -> Tensor:
    relation = layer.relation_linear(query).view(len(query), -1, _WIDTH)
    messages, target = _messages(edges, relation, x), edges.edge_index[1]
    if layer.aggregate_func == "pna":
        update = _principal(messages, target, boundary)
    else:
        update = boundary.index_add(1, target, messages)
    assert layer.layer_norm is not None
    return layer.layer_norm(layer.linear(torch.cat([x, update], 2))).relu()


def _layer(name: str, batch: int, aggregate: str, device: torch.device) -> Contest:
    edges = inputs.graph(name, device)
    graph = _prepared(edges)
    sizes = _WIDTH, _WIDTH, edges.relations, _WIDTH
    layer = GeneralizedRelationalConv(*sizes, aggregate_func=aggregate, layer_norm=True).to(device)
    x, boundary = (inputs.leaf(batch, edges.nodes, _WIDTH, device=device) for _ in range(2))
    query = inputs.leaf(batch, _WIDTH, device=device)
    forwards = {
        OURS: lambda: layer(x, query, boundary, graph),
        "torch": lambda: unfused(layer, edges, x, query, boundary),
    }
    leaves, upstream = [x, query, boundary, *layer.parameters()], torch.randn_like(x)
    steps = {name: training_step(forward, leaves, upstream) for name, forward in forwards.items()}
    # The formula splits the gradient of tied extremes, and rounding flips a few ReLUs.
    compared = (lambda out, *grads: [out]) if aggregate == "pna" else (lambda *results: results)
    work = work_of(
        *leaves,
        upstream,
        edges=graph.num_edges,
        gathers=16 if aggregate == "pna" else 4,
        row=batch * _WIDTH,
        products=3 * x.numel() * (5 if aggregate == "pna" else 2) * _WIDTH,
    )
    return Contest(steps, work, 2e-3, {"graph_mib": graph.nbytes / MIB}, compared)


_BATCHES = {"fb15k237": 64, "wn18rr": 64, "yago310": 8}

CASES = [
    *[Case(f"rspmm {g} {b} x 32", partial(_rspmm, g, b)) for g, b in _BATCHES.items()],
    Case("rspmm fb15k237 8 x 32", partial(_rspmm, "fb15k237", 8), on_cpu=True),
    *[
        Case(f"GeneralizedRelationalConv PNA {g} {b} x 32", partial(_layer, g, b, "pna"))
        for g, b in _BATCHES.items()
    ],
    Case(
        "GeneralizedRelationalConv PNA wn18rr 4 x 32",
        partial(_layer, "wn18rr", 4, "pna"),
        on_cpu=True,
    ),
    Case("GeneralizedRelationalConv sum fb15k237 64 x 32", partial(_layer, "fb15k237", 64, "sum")),
]
