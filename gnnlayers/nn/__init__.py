"""Drop-in layers: each subclasses PyG's under the same name, and keeps its state dict."""

from gnnlayers.nn.gcn_conv import GCNConv
from gnnlayers.nn.gin_conv import GINConv, GINEConv
from gnnlayers.nn.hetero_dict_linear import HeteroDictLinear
from gnnlayers.nn.hetero_linear import HeteroLinear
from gnnlayers.nn.rgcn_conv import FastRGCNConv, RGCNConv
from gnnlayers.nn.sage_conv import SAGEConv

__all__ = [
    "FastRGCNConv",
    "GCNConv",
    "GINConv",
    "GINEConv",
    "HeteroDictLinear",
    "HeteroLinear",
    "RGCNConv",
    "SAGEConv",
]
