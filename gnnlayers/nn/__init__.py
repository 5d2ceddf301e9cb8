"""Drop-in layers, with the names, constructors and state dicts of those that they replace."""

from gnnlayers.nn.gcn_conv import GCNConv
from gnnlayers.nn.generalized_relational_conv import GeneralizedRelationalConv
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
    "GeneralizedRelationalConv",
    "HeteroDictLinear",
    "HeteroLinear",
    "RGCNConv",
    "SAGEConv",
]
