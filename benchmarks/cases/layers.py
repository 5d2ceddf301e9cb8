"""The layers beside PyG's."""

from functools import partial
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

import gnnlayers.nn
from benchmarks import inputs
from benchmarks.harness import OURS, Case, Contest, training_step
from gnnlayers import Graph


def layer_pair(name: str, device: torch.device, *args: Any, **options: Any) -> tuple[Any, Any]:
    ours, stock = (getattr(m, name)(*args, **options) for m in (gnnlayers.nn, torch_geometric.nn))
    stock.load_state_dict(ours.state_dict())
    return ours.to(device), stock.to(device)


def _trained(layer: Any) -> list[Tensor]:
    return [parameter for parameter in layer.parameters() if parameter.requires_grad]


def layer_contest(
    layers: tuple[Any, Any],
    x: Tensor,
    our_args: tuple[Any, ...],
    pyg_args: tuple[Any, ...],
    adj_t: Tensor | None = None,
) -> Contest:
    ours, stock = (layer.to(x.dtype) for layer in layers)
    upstream = torch.randn_like(x)
    calls = {
        OURS: (ours, our_args),
        f"{OURS} compiled": (torch.compile(ours, fullgraph=True), our_args),
        "PyG": (stock, pyg_args),
        "PyG compiled": (torch.compile(stock), pyg_args),
    }
    if adj_t is not None:
        calls["PyG adj_t"] = stock, (adj_t,)
    return Contest(
        {
            name: training_step(partial(layer, x, *args), [x, *_trained(layer)], upstream)
            for name, (layer, args) in calls.items()
        },
        1e-4 if x.dtype == torch.float32 else 0.3,  # PyG also sums in the half type
    )


def _hetero_linear(name: str, width: int, device: torch.device) -> Contest:
    types, ptr = inputs.row_types(name)
    layers = layer_pair("HeteroLinear", device, width, width, len(ptr) - 1)
    args = (types.to(device),)
    return layer_contest(layers, inputs.leaf(len(types), width, device=device), args, args)


def _rgcn(
    name: str, width: int, device: torch.device, dtype: torch.dtype = torch.float32, **options: int
) -> Contest:
    edges = inputs.graph(name, device)
    graph = Graph(edges.edge_index, edges.nodes, edges.edge_type, edges.relations).prepare()
    layers = layer_pair("RGCNConv", device, width, width, edges.relations, **options)
    x = inputs.leaf(edges.nodes, width, device=device, dtype=dtype)
    contest = layer_contest(layers, x, (graph,), (edges.edge_index, edges.edge_type))
    contest.facts["graph_mib"] = graph.nbytes / 2**20
    return contest


def untyped(
    layer: str,
    name: str,
    width: int,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    **options: int,
) -> Contest:
    edges = inputs.graph(name, device)
    layers = layer_pair(layer, device, width, **{"out_channels": width, **options})
    loops = getattr(layers[0], "add_self_loops", False)
    graph = Graph(edges.edge_index, edges.nodes).prepare(
        *["loops"] if loops else ["target", "source"]
    )
    x = inputs.leaf(edges.nodes, width, device=device, dtype=dtype)
    adj_t = None
    if layer == "SAGEConv":
        offsets, sources = inputs.by_target(edges)
        ones = x.new_ones(len(sources))
        adj_t = torch.sparse_csr_tensor(offsets, sources, ones, graph.size, check_invariants=False)
    contest = layer_contest(layers, x, (graph,), (edges.edge_index,), adj_t)
    contest.facts["graph_mib"] = graph.nbytes / 2**20
    return contest


def minibatch(layer: str, width: int, device: torch.device, **options: int) -> Contest:
    """Every step brings a new `edge_index`, so ours checks and sorts it."""
    edge_index, nodes = inputs.minibatch(device)
    ours, stock = layer_pair(layer, device, width, **{"out_channels": width, **options})
    x, upstream = inputs.leaf(nodes, width, device=device), torch.randn(nodes, width, device=device)

    def step(conv: Any) -> Any:
        return training_step(lambda: conv(x, edge_index.clone()), [x, *conv.parameters()], upstream)

    return Contest(
        {OURS: step(ours), "PyG": step(stock), "PyG compiled": step(torch.compile(stock))}
    )


CASES = [
    Case("HeteroLinear skewed 128", partial(_hetero_linear, "skewed", 128)),
    Case("RGCNConv fb15k237 128", partial(_rgcn, "fb15k237", 128), on_cpu=True),
    Case("RGCNConv wn18rr 128", partial(_rgcn, "wn18rr", 128), on_cpu=True),
    Case("RGCNConv am 32", partial(_rgcn, "am", 32)),
    Case("RGCNConv mag 128", partial(_rgcn, "mag", 128)),
    Case("RGCNConv fb15k237 128, 30 bases", partial(_rgcn, "fb15k237", 128, num_bases=30)),
    Case("RGCNConv fb15k237 128, 4 blocks", partial(_rgcn, "fb15k237", 128, num_blocks=4)),
    Case("RGCNConv fb15k237 128, bfloat16", partial(_rgcn, "fb15k237", 128, dtype=torch.bfloat16)),
    Case("GCNConv arxiv 128", partial(untyped, "GCNConv", "arxiv", 128), on_cpu=True),
    Case("SAGEConv arxiv 128", partial(untyped, "SAGEConv", "arxiv", 128), on_cpu=True),
    Case("SAGEConv reddit 128", partial(untyped, "SAGEConv", "reddit", 128)),
    Case("SAGEConv products 128", partial(untyped, "SAGEConv", "products", 128)),
    Case("SAGEConv minibatch 128", partial(minibatch, "SAGEConv", 128)),
]
