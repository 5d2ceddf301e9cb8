"""A way to build and to call every convolution of `torch_geometric.nn`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

_EDGE_WIDTH, _RELATIONS = 8, 4

# Those that cannot run here, and what they lack.
LEFT_OUT = {
    **dict.fromkeys(["CuGraphGATConv", "CuGraphRGCNConv", "CuGraphSAGEConv"], "cugraph-ops"),
    **dict.fromkeys(["DynamicEdgeConv", "GravNetConv", "XConv"], "a nearest-neighbor extension"),
    "FusedGATConv": "dgNN",
    "PANConv": "torch-sparse",
    "SplineConv": "a spline extension",
    "MeshCNNConv": "a mesh, with four neighbors for each edge",
}


class Recipe(NamedTuple):
    make: Callable[[int], nn.Module]  # at a width
    arguments: str = "x edge_index"  # by their names in `arguments_of`


def _perceptron(given: int, out: int) -> nn.Module:
    return nn.Sequential(nn.Linear(given, out), nn.Tanh(), nn.Linear(out, out))


def _square(name: str, *args: Any, **options: Any) -> Callable[[int], nn.Module]:
    return lambda width: getattr(pyg, name)(width, width, *args, **options)


def _heads(name: str) -> Callable[[int], nn.Module]:
    return lambda width: getattr(pyg, name)(width, width // 4, heads=4)


_TYPES = ["a"], [("a", "to", "a")]
_FEATURES, _TYPED, _DICTS = (
    "x edge_index edge_attr",
    "x edge_index edge_type",
    "x_dict edge_index_dict",
)
_SQUARE = """ARMAConv ClusterGCNConv EGConv FiLMConv GCNConv GeneralConv GraphConv LEConv MFConv
    MixHopConv ResGatedGraphConv SAGEConv SGConv TAGConv"""
_SCALERS = ["identity", "amplification", "attenuation"]

RECIPES = {
    **{name: Recipe(_square(name)) for name in _SQUARE.split()},
    **{
        name: Recipe(_heads(name))
        for name in ("GATConv", "GATv2Conv", "TransformerConv", "SuperGATConv")
    },
    **{
        name: Recipe(_square(name, _RELATIONS), _TYPED)
        for name in ("RGCNConv", "FastRGCNConv", "RGATConv")
    },
    "AGNNConv": Recipe(lambda w: pyg.AGNNConv()),
    "APPNP": Recipe(lambda w: pyg.APPNP(3, 0.1)),
    "AntiSymmetricConv": Recipe(lambda w: pyg.AntiSymmetricConv(w)),
    "CGConv": Recipe(lambda w: pyg.CGConv(w, _EDGE_WIDTH), _FEATURES),
    "ChebConv": Recipe(_square("ChebConv", 3)),
    "DNAConv": Recipe(lambda w: pyg.DNAConv(w, heads=2), "x_layers edge_index"),
    "DirGNNConv": Recipe(lambda w: pyg.DirGNNConv(pyg.GraphConv(w, w))),
    "EdgeConv": Recipe(lambda w: pyg.EdgeConv(_perceptron(2 * w, w))),
    "FAConv": Recipe(lambda w: pyg.FAConv(w), "x x edge_index"),
    "FeaStConv": Recipe(_square("FeaStConv", heads=2)),
    "GCN2Conv": Recipe(lambda w: pyg.GCN2Conv(w, 0.1), "x x edge_index"),
    "GENConv": Recipe(_square("GENConv", learn_t=True)),
    "GINConv": Recipe(lambda w: pyg.GINConv(_perceptron(w, w))),
    "GINEConv": Recipe(lambda w: pyg.GINEConv(_perceptron(w, w), edge_dim=_EDGE_WIDTH), _FEATURES),
    "GMMConv": Recipe(_square("GMMConv", _EDGE_WIDTH, 2), _FEATURES),
    "GPSConv": Recipe(lambda w: pyg.GPSConv(w, pyg.GraphConv(w, w)), "x edge_index batch"),
    "GatedGraphConv": Recipe(lambda w: pyg.GatedGraphConv(w, 2)),
    "HANConv": Recipe(_square("HANConv", _TYPES, heads=4), _DICTS),
    "HEATConv": Recipe(
        _square("HEATConv", _RELATIONS, _RELATIONS, 4, _EDGE_WIDTH, 4),
        "x edge_index node_type edge_type edge_attr",
    ),
    "HGTConv": Recipe(_square("HGTConv", _TYPES, heads=4), _DICTS),
    "HeteroConv": Recipe(lambda w: pyg.HeteroConv({_TYPES[1][0]: pyg.GraphConv(w, w)}), _DICTS),
    "HypergraphConv": Recipe(_square("HypergraphConv")),
    "LGConv": Recipe(lambda w: pyg.LGConv()),
    "NNConv": Recipe(lambda w: pyg.NNConv(w, 4, nn.Linear(_EDGE_WIDTH, 4 * w)), _FEATURES),
    "PDNConv": Recipe(_square("PDNConv", _EDGE_WIDTH, 8), _FEATURES),
    "PNAConv": Recipe(_square("PNAConv", ["mean", "min", "max", "std"], _SCALERS, torch.ones(9))),
    "PPFConv": Recipe(lambda w: pyg.PPFConv(_perceptron(w + 4, w)), "x pos normal edge_index"),
    "PointGNNConv": Recipe(
        lambda w: pyg.PointGNNConv(_perceptron(w, 3), _perceptron(w + 3, w), _perceptron(w, w)),
        "x pos edge_index",
    ),
    "PointNetConv": Recipe(lambda w: pyg.PointNetConv(_perceptron(w + 3, w)), "x pos edge_index"),
    "PointTransformerConv": Recipe(_square("PointTransformerConv"), "x pos edge_index"),
    "SSGConv": Recipe(_square("SSGConv", 0.1, 2)),
    "SignedConv": Recipe(_square("SignedConv", True), "x edge_index edge_index"),
    "SimpleConv": Recipe(lambda w: pyg.SimpleConv()),
    "WLConv": Recipe(lambda w: pyg.WLConv(), "node_type edge_index"),
    "WLConvContinuous": Recipe(lambda w: pyg.WLConvContinuous()),
}


def arguments_of(
    recipe: Recipe, edge_index: Tensor, nodes: int, width: int, dtype: torch.dtype
) -> list[Any]:
    device, edges = edge_index.device, edge_index.shape[1]

    def leaf(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    makers: dict[str, Callable[[], Any]] = {
        "x": lambda: leaf(nodes, width),
        "x_layers": lambda: leaf(nodes, 2, width),
        "x_dict": lambda: {"a": leaf(nodes, width)},
        "pos": lambda: leaf(nodes, 3),
        "normal": lambda: leaf(nodes, 3).detach(),
        "batch": lambda: torch.arange(nodes, device=device) // 32,
        "node_type": lambda: torch.randint(_RELATIONS, (nodes,), device=device),
        "edge_index": lambda: edge_index,
        "edge_index_dict": lambda: {_TYPES[1][0]: edge_index},
        "edge_attr": lambda: leaf(edges, _EDGE_WIDTH),
        "edge_type": lambda: torch.randint(_RELATIONS, (edges,), device=device),
    }
    return [makers[name]() for name in recipe.arguments.split()]
