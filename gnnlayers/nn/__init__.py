"""Drop-in layers, with the names, constructors and state dicts of those that they replace."""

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
