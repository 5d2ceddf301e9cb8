"""What is timed. Times are of forward and backward in float32 unless a name says otherwise."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

import gnnlayers.nn
from benchmarks import inputs
from benchmarks.harness import OURS, Case, Contest, training_step
from gnnlayers import Graph
from gnnlayers.ops import segment_matmul


def _random(*shape: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def _segment_matmul(name: str, width: int, dtype: torch.dtype, device: torch.device) -> Contest:
    _, ptr = inputs.row_types(name)
    sizes = ptr.diff().tolist()
    x = _random(sum(sizes), width, device=device, dtype=dtype)
    weight = _random(len(sizes), width, width, device=device, dtype=dtype)
    forwards: dict[str, Callable[[], Tensor]] = {
        OURS: lambda: segment_matmul(x, ptr, weight),
        "torch.mm loop": lambda: torch.cat(list(map(torch.mm, x.split(sizes), weight.unbind()))),
    }
    if find_spec("pyg_lib"):
        import pyg_lib.ops

        forwards["pyg-lib"] = lambda: pyg_lib.ops.segment_matmul(x, ptr, weight)
    ends = ptr[1:].to(device, torch.int32)
    forwards["torch grouped_mm"] = lambda: torch.nn.functional.grouped_mm(x, weight, offs=ends)

    if dtype == torch.bfloat16:
        only_forward = {n: torch.no_grad()(lambda f=f: [f()]) for n, f in forwards.items()}
        return Contest(dict(only_forward), tolerance=1e-2)
    upstream = torch.randn_like(x)
    steps = {n: training_step(f, [x, weight], upstream) for n, f in forwards.items()}
    return Contest(steps, tolerance=2e-3 if torch.backends.cuda.matmul.allow_tf32 else 1e-4)


def _grouping(name: str, device: torch.device) -> Contest:
    """Ours also checks and copies the edges, and builds the work list and the sorted sources."""
    edges = inputs.graph(name, device)
    bounds = torch.arange(edges.nodes + 1, device=device)

    def ours() -> tuple[Tensor, ...]:
        graph = Graph(edges.edge_index, edges.nodes).prepare("target")
        return graph._groupings.edges({"target": True}, None).grouped_by(1)[0][:2]

    def by_torch() -> tuple[Tensor, ...]:
        targets, order = edges.edge_index[1].sort(stable=True)
        return order, torch.searchsorted(targets, bounds)

    return Contest({OURS: ours, "torch sort": by_torch})


def _layers(name: str, device: torch.device, *args: Any, **options: Any) -> tuple[Any, Any]:
    ours, stock = (getattr(m, name)(*args, **options) for m in (gnnlayers.nn, torch_geometric.nn))
    stock.load_state_dict(ours.state_dict())
    return ours.to(device), stock.to(device)


def _layer_contest(
    layers: tuple[Any, Any], x: Tensor, our_args: tuple[Any, ...], pyg_args: tuple[Any, ...]
) -> Contest:
    ours, stock = layers
    upstream = torch.randn(x.shape[0], ours.out_channels, device=x.device)
    calls = {
        OURS: (ours, our_args),
        "PyG": (stock, pyg_args),
        "PyG compiled": (torch.compile(stock), pyg_args),
    }
    return Contest(
        {
            name: training_step(partial(layer, x, *args), [x, *layer.parameters()], upstream)
            for name, (layer, args) in calls.items()
        }
    )


def _hetero_linear(name: str, width: int, device: torch.device) -> Contest:
    types, ptr = inputs.row_types(name)
    layers = _layers("HeteroLinear", device, width, width, len(ptr) - 1)
    args = (types.to(device),)
    return _layer_contest(layers, _random(len(types), width, device=device), args, args)


def _rgcn(name: str, width: int, device: torch.device, **options: int) -> Contest:
    edges = inputs.graph(name, device)
    graph = Graph(edges.edge_index, edges.nodes, edges.edge_type, edges.relations).prepare()
    layers = _layers("RGCNConv", device, width, width, edges.relations, **options)
    x = _random(edges.nodes, width, device=device)
    contest = _layer_contest(layers, x, (graph,), (edges.edge_index, edges.edge_type))
    contest.facts["graph_mib"] = graph.nbytes / 2**20
    return contest


def _matmul_case(name: str, width: int, precision: str = "float32", on_cpu: bool = False) -> Case:
    dtype = torch.bfloat16 if precision.startswith("bfloat16") else torch.float32
    build = partial(_segment_matmul, name, width, dtype)
    return Case(f"segment_matmul {name} {width} {precision}", build, on_cpu, precision == "TF32")


CASES = [
    _matmul_case("small", 32, on_cpu=True),
    _matmul_case("few", 128),
    _matmul_case("few", 128, "TF32"),
    _matmul_case("skewed", 32),
    _matmul_case("skewed", 128),
    _matmul_case("skewed", 128, "TF32"),
    _matmul_case("many", 64, on_cpu=True),
    _matmul_case("skewed", 128, "bfloat16 forward"),
    _matmul_case("skewed", 32, "bfloat16 forward"),
    Case("grouping arxiv", partial(_grouping, "arxiv"), on_cpu=True),
    Case("grouping reddit", partial(_grouping, "reddit")),
    Case("HeteroLinear skewed 128", partial(_hetero_linear, "skewed", 128)),
    Case("RGCNConv fb15k237 128", partial(_rgcn, "fb15k237", 128), on_cpu=True),
    Case("RGCNConv wn18rr 128", partial(_rgcn, "wn18rr", 128), on_cpu=True),
    Case("RGCNConv am 32", partial(_rgcn, "am", 32)),
    Case("RGCNConv mag 128", partial(_rgcn, "mag", 128)),
    Case("RGCNConv fb15k237 128, 30 bases", partial(_rgcn, "fb15k237", 128, num_bases=30)),
    Case("RGCNConv fb15k237 128, 4 blocks", partial(_rgcn, "fb15k237", 128, num_blocks=4)),
]
