"""The layers beside PyG's."""

from functools import partial
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

import gnnlayers.nn
from benchmarks import inputs
from benchmarks.harness import OURS, Case, Contest, training_step
from benchmarks.machine import Work, work_of
from benchmarks.timing import MIB
from gnnlayers import Graph


def layer_pair(name: str, device: torch.device, *args: Any, **options: Any) -> tuple[Any, Any]:
    ours, stock = (getattr(m, name)(*args, **options) for m in (gnnlayers.nn, torch_geometric.nn))
    stock.load_state_dict(ours.state_dict())
    return ours.to(device), stock.to(device)


def pairs_of(edges: inputs.TypedEdges) -> int:
    """How many distinct (target, relation) pairs there are."""
    return len((edges.edge_index[1] * edges.relations + edges.edge_type).unique())


def layer_work(layer: Any, x: Tensor, edges: int, typed_products: int = 0) -> Work:
    """Each of the layer's matrices meets each row of `x` three times, and so do the typed ones."""
    matrices = sum(
        weight.numel() for weight in layer.parameters() if weight.shape == (x.shape[1],) * 2
    )
    gathers = {"GATv2Conv": 4, "TransformerConv": 6, "HGTConv": 6}.get(type(layer).__name__, 2)
    read = x, x, *layer.parameters()  # the upstream gradient is as large as x
    products = 3 * (len(x) * matrices + typed_products)
    return work_of(*read, edges=edges, gathers=gathers, row=x.shape[1], products=products)


def layer_contest(
    layers: tuple[Any, Any],
    x: Tensor,
    our_args: tuple[Any, ...],
    pyg_args: tuple[Any, ...],
    adj_t: Tensor | None = None,
    typed_products: int = 0,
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
    graph = our_args[0] if isinstance(our_args[0], Graph) else None
    return Contest(
        {
            name: training_step(partial(layer, x, *args), [x, *layer.parameters()], upstream)
            for name, (layer, args) in calls.items()
        },
        layer_work(ours, x, graph.num_edges if graph else 0, typed_products),
        1e-4 if x.dtype == torch.float32 else 0.3,  # PyG also sums in the half type
        {"graph_mib": graph.nbytes / MIB} if graph else {},
    )


def _hetero_linear(name: str, width: int, device: torch.device) -> Contest:
    types, ptr = inputs.row_types(name)
    layers = layer_pair("HeteroLinear", device, width, width, len(ptr) - 1)
    args = (types.to(device),)
    x = inputs.leaf(len(types), width, device=device)
    return layer_contest(layers, x, args, args, typed_products=x.numel() * width)


def _rgcn(
    name: str, width: int, device: torch.device, dtype: torch.dtype = torch.float32, **options: int
) -> Contest:
    edges = inputs.graph(name, device)
    graph = Graph(edges.edge_index, edges.nodes, edges.edge_type, edges.relations).prepare()
    layers = layer_pair("RGCNConv", device, width, width, edges.relations, **options)
    x = inputs.leaf(edges.nodes, width, device=device, dtype=dtype)
    products = pairs_of(edges) * width**2 // options.get("num_blocks", 1)
    return layer_contest(layers, x, (graph,), (edges.edge_index, edges.edge_type), None, products)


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
    return layer_contest(layers, x, (graph,), (edges.edge_index,), adj_t)


def minibatch(layer: str, width: int, device: torch.device, **options: int) -> Contest:
    """Every step brings a new `edge_index`, so ours checks and sorts it."""
    edge_index, nodes = inputs.minibatch(device)
    ours, stock = layer_pair(layer, device, width, **{"out_channels": width, **options})
    x, upstream = inputs.leaf(nodes, width, device=device), torch.randn(nodes, width, device=device)

    def step(conv: Any) -> Any:
        return training_step(lambda: conv(x, edge_index.clone()), [x, *conv.parameters()], upstream)

    return Contest(
        {OURS: step(ours), "PyG": step(stock), "PyG compiled": step(torch.compile(stock))},
        layer_work(ours, x, edge_index.shape[1]),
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
