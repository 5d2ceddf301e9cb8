"""The attention ops beside their unfused formulas, and the attention layers beside PyG's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu
from torch_geometric.utils import softmax

from benchmarks import inputs
from benchmarks.cases.layers import (
    layer_contest,
    layer_pair,
    layer_work,
    minibatch,
    pairs_of,
    untyped,
)
from benchmarks.harness import OURS, Case, Contest, training_step
from benchmarks.machine import work_of
from benchmarks.timing import MIB
from gnnlayers import Graph, ops

_HEADS, _WIDTH = 4, 32
# Of a layer with a leaky ReLU: rounding puts a few of its inputs on the other side of the kink.
_KINKED = 1e-2


def _weighted(edge_index: Tensor, scores: Tensor, value: Tensor) -> Tensor:
    source, target = edge_index
    weights = softmax(scores, target, num_nodes=len(value))
    return torch.zeros_like(value).index_add(0, target, weights[..., None] * value[source])


def _dot(edge_index: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = (query[edge_index[1]] * key[edge_index[0]]).sum(-1) * _WIDTH**-0.5
    return _weighted(edge_index, scores, value)


def _gatv2(edge_index: Tensor, x_src: Tensor, x_dst: Tensor, att: Tensor) -> Tensor:
    scores = (leaky_relu(x_src[edge_index[0]] + x_dst[edge_index[1]], 0.2) * att).sum(-1)
    return _weighted(edge_index, scores, x_src)


def _op(score: str, name: str, device: torch.device) -> Contest:
    edges = inputs.graph(name, device)
    graph = Graph(edges.edge_index, edges.nodes).prepare("target", "source")
    rows = edges.nodes, edges.nodes, edges.nodes if score == "dot" else 1
    leaves = [inputs.leaf(count, _HEADS, _WIDTH, device=device) for count in rows]
    forwards = {
        OURS: partial(getattr(ops, f"{score}_attention"), graph, *leaves),
        "torch": partial(_dot if score == "dot" else _gatv2, edges.edge_index, *leaves),
    }
    upstream = torch.randn_like(leaves[0])
    steps = {name: training_step(forward, leaves, upstream) for name, forward in forwards.items()}
    gathers = 6 if score == "dot" else 4
    work = work_of(*leaves, upstream, edges=graph.num_edges, gathers=gathers, row=_HEADS * _WIDTH)
    return Contest(steps, work, facts={"graph_mib": graph.nbytes / MIB})


def _layer(layer: str, name: str, heads: int, device: torch.device, **options: Any) -> Contest:
    options |= {"out_channels": 128 // heads, "heads": heads}
    build = partial(minibatch, layer) if name == "minibatch" else partial(untyped, layer, name)
    contest = build(128, device, **options)
    contest.tolerance = max(contest.tolerance, _KINKED)
    # A key's bias changes no weight, so its gradient is rounding alone.
    if layer == "TransformerConv":
        contest.compared = lambda *results: [*results[:3], *results[4:]]
    return contest


def _hgt(name: str, device: torch.device) -> Contest:
    edges = inputs.graph(name, device)
    graphs = {
        ("node", f"r{r}", "node"): edges.edge_index[:, edges.edge_type == r]
        for r in range(edges.relations)
    }
    ours, stock = layer_pair("HGTConv", device, 128, 128, (["node"], list(graphs)), _HEADS)
    x = inputs.leaf(edges.nodes, 128, device=device)
    upstream = torch.randn_like(x)

    def forward(conv: torch.nn.Module) -> Tensor:
        return conv({"node": x}, graphs)["node"]

    return Contest(
        {
            name: training_step(partial(forward, conv), [x, *conv.parameters()], upstream)
            for name, conv in ((OURS, ours), ("PyG", stock))
        },
        # The keys, queries and values have one matrix between them.
        layer_work(
            ours, x, len(edges.edge_type), 3 * x.numel() * 128 + 2 * pairs_of(edges) * 128 * _WIDTH
        ),
    )


def _rgat(name: str, device: torch.device) -> Contest:
    edges = inputs.graph(name, device)
    graph = Graph(edges.edge_index, edges.nodes, edges.edge_type, edges.relations).prepare()
    layers = layer_pair("RGATConv", device, 128, 128, edges.relations)
    x = inputs.leaf(edges.nodes, 128, device=device)
    plain, products = (edges.edge_index, edges.edge_type), pairs_of(edges) * 128**2
    contest = layer_contest(layers, x, (graph,), plain, None, products)
    contest.tolerance = _KINKED
    return contest


CASES = [
    *[
        Case(f"{score}_attention {name} 4 x 32", partial(_op, score, name))
        for score in ("dot", "gatv2")
        for name in ("arxiv", "reddit", "products")
    ],
    *[
        Case(f"GATConv {name} 8 x 16", partial(_layer, "GATConv", name, 8), name == "arxiv")
        for name in ("cora", "arxiv", "minibatch", "reddit", "products")
    ],
    Case(
        "GATConv arxiv 8 x 16, bfloat16",
        partial(_layer, "GATConv", "arxiv", 8, dtype=torch.bfloat16),
    ),
    Case("GATv2Conv arxiv 4 x 32", partial(_layer, "GATv2Conv", "arxiv", 4)),
    Case("TransformerConv arxiv 4 x 32", partial(_layer, "TransformerConv", "arxiv", 4)),
    Case("HGTConv wn18rr 4 x 32", partial(_hgt, "wn18rr")),
    Case("RGATConv wn18rr 128", partial(_rgat, "wn18rr")),
]
