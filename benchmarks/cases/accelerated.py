"""What `accelerate` makes of layers that gnnlayers lacks, and of models of many types."""

import copy
import string
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch_geometric import nn as pyg

import gnnlayers
from benchmarks import inputs
from benchmarks import message_layers as own
from benchmarks.harness import OURS, Case, Contest, Step
from benchmarks.machine import work_of

_PNA = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"], torch.ones(32)
# Each one's maker, and what its third argument is.
MESSAGE_LAYERS: dict[str, tuple[Callable[[int], Any], str | None]] = {
    "GraphConv": (lambda w: pyg.GraphConv(w, w), None),
    "APPNP": (lambda w: pyg.APPNP(10, 0.1), None),
    "CompGCN": (own.CompGCN, "types"),
    "BondGCN": (own.BondGCN, "features"),
    "ResGatedGraphConv": (lambda w: pyg.ResGatedGraphConv(w, w), None),
    "FiLMConv": (lambda w: pyg.FiLMConv(w, w), None),
    "CGConv": (pyg.CGConv, None),
    "CosineAttention": (own.CosineAttention, None),
    "GENConv": (lambda w: pyg.GENConv(w, w, learn_t=True), None),
    "PNAConv": (lambda w: pyg.PNAConv(w, w, *_PNA, towers=4, divide_input=True), None),
    "GatedGCN": (own.GatedGCN, "features"),
    "EdgeConv": (lambda w: pyg.EdgeConv(pyg.MLP([2 * w, w, w], norm=None)), None),
    "EGNN": (own.EGNN, "positions"),
    "MeshBlock": (own.MeshBlock, "features"),
}
# With a width, and whether it runs on a CPU too. On the last two the aim is to lose nothing.
_GRAPHS = ("arxiv", 128, False), ("wn18rr", 64, True), ("cora", 128, True), ("zinc", 128, True)
# Node types, edge types, nodes of a type and edges of a type: batches from relational databases.
_SCHEMAS = {
    "small": (4, 6, 8_000, 20_000),
    "medium": (9, 26, 4_000, 6_000),
    "large": (15, 80, 2_000, 3_000),
}


def _contest(stock: Any, arguments: Callable[[], list[Any]], edges: int, compiles: bool) -> Contest:
    with torch.no_grad():
        upstream = [torch.randn_like(out) for out in tree_leaves(stock(*arguments()))]
    given = [t for t in tree_leaves(arguments()) if t.requires_grad]

    def step_of(model: Any) -> Step:
        wanting = [*given, *model.parameters()]

        def step() -> list[Tensor]:
            outs = tree_leaves(model(*arguments()))
            return [*map(Tensor.detach, outs), *torch.autograd.grad(outs, wanting, upstream)]

        return step

    def compared(*results: Tensor) -> list[Tensor]:
        """A bias before a norm has a gradient of zero, so the parameters' count as one."""
        count = len(upstream) + len(given)
        flat = [result.flatten() for result in results[count:]]
        return [*results[:count], *([torch.cat(flat)] if flat else [])]

    steps = {OURS: step_of(gnnlayers.accelerate(copy.deepcopy(stock))), "PyG": step_of(stock)}
    if compiles:
        steps["PyG compiled"] = step_of(torch.compile(stock))
    work = work_of(*upstream, *given, edges=edges, gathers=2, row=upstream[0].shape[1])
    return Contest(steps, work, 2e-2, compared=compared)  # rounding moves some extremes' gradients


def further_arguments(name: str, edges: inputs.TypedEdges, x: Tensor) -> list[Tensor]:
    """Of one of the `MESSAGE_LAYERS`, behind `x` and `edge_index`."""
    third, count = MESSAGE_LAYERS[name][1], edges.edge_index.shape[1]
    if third == "types":
        return [torch.randint(own.CompGCN.RELATIONS, (count,), device=x.device)]
    shape = (count, x.shape[1]) if third == "features" else (edges.nodes, 3)
    return [] if third is None else [inputs.leaf(*shape, device=x.device, dtype=x.dtype)]


def _message(name: str, graph: str, width: int, device: torch.device) -> Contest:
    edges = inputs.graph(graph, device)
    x = inputs.leaf(edges.nodes, width, device=device)
    given = [x, edges.edge_index, *further_arguments(name, edges, x)]
    stock = MESSAGE_LAYERS[name][0](width).to(device)
    return _contest(stock, lambda: given, edges.edge_index.shape[1], True)


class _TwoLayers(torch.nn.Module):
    def __init__(self, make: Callable[[], Any]) -> None:
        super().__init__()
        self.convs = torch.nn.ModuleList([make(), make()])

    def forward(self, x: Any, edge_index: Any) -> Any:
        for conv in self.convs:
            x = conv(x, edge_index)
            x = {key: rows.relu() for key, rows in x.items()} if isinstance(x, dict) else x.relu()
        return x


def _tables(layer: str, way: str, schema: str, device: torch.device, width: int = 128) -> Contest:
    """Every step brings new `edge_index` tensors."""
    types, relations, nodes, count = _SCHEMAS[schema]
    names = string.ascii_lowercase[:types]  # `to_hetero` would mix up t1 and t11
    x = {name: torch.randn(nodes, width, device=device) for name in names}
    edges = {
        (names[(k + 1 + k // types) % types], f"r{k}", names[k % types]): torch.randint(
            nodes, (2, count), device=device
        )
        for k in range(relations)
    }

    def conv() -> Any:
        if layer == "SAGE":
            return pyg.SAGEConv((width, width), width)
        return pyg.GATConv((width, width), width // 4, heads=4, add_self_loops=False)

    if way == "to_hetero":
        stock = pyg.to_hetero(_TwoLayers(conv), ([*x], [*edges]))
    else:
        stock = _TwoLayers(lambda: pyg.HeteroConv({key: conv() for key in edges}))

    def arguments() -> list[Any]:
        return [x, {key: edge_index.clone() for key, edge_index in edges.items()}]

    return _contest(stock.to(device), arguments, relations * count, False)


CASES = [
    *(
        Case(f"{name} {graph} {width}, accelerated", partial(_message, name, graph, width), on_cpu)
        for graph, width, on_cpu in _GRAPHS
        for name in MESSAGE_LAYERS
    ),
    *(
        Case(
            f"{way} of {layer}, {schema} schema, accelerated",
            partial(_tables, layer, way, schema),
            True,
        )
        for way in ("HeteroConv", "to_hetero")
        for layer in ("SAGE", "GAT")
        for schema in _SCHEMAS
    ),
]
