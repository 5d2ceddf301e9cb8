"""Drop-in layers, with the names, constructors and state dicts of those that they replace.

Every other name of `torch_geometric.nn` is here too, and is PyG's own object.
"""

from typing import Any as _Any

import torch_geometric.nn as _stock

from gnnlayers.nn.gat_conv import GATConv
from gnnlayers.nn.gatv2_conv import GATv2Conv
from gnnlayers.nn.gcn_conv import GCNConv
from gnnlayers.nn.generalized_relational_conv import GeneralizedRelationalConv
from gnnlayers.nn.gin_conv import GINConv, GINEConv
from gnnlayers.nn.hetero_dict_linear import HeteroDictLinear
from gnnlayers.nn.hetero_linear import HeteroLinear
from gnnlayers.nn.hgt_conv import HGTConv
from gnnlayers.nn.rgat_conv import RGATConv
from gnnlayers.nn.rgcn_conv import FastRGCNConv, RGCNConv
from gnnlayers.nn.sage_conv import SAGEConv
from gnnlayers.nn.transformer_conv import TransformerConv

__all__ = [
    "FastRGCNConv",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "GINEConv",
    "GeneralizedRelationalConv",
    "HGTConv",
    "HeteroDictLinear",
    "HeteroLinear",
    "RGATConv",
    "RGCNConv",
    "SAGEConv",
    "TransformerConv",
]


def __getattr__(name: str) -> _Any:
    if name.startswith("_") or not hasattr(_stock, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_stock, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *(name for name in dir(_stock) if not name.startswith("_"))})
