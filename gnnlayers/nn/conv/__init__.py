"""The convolutions. Any other name is that of `torch_geometric.nn.conv`."""

import torch_geometric.nn.conv as _stock

from gnnlayers.nn._names import forwarding as _forwarding
from gnnlayers.nn.conv.gat_conv import GATConv
from gnnlayers.nn.conv.gatv2_conv import GATv2Conv
from gnnlayers.nn.conv.gcn_conv import GCNConv
from gnnlayers.nn.conv.generalized_relational_conv import GeneralizedRelationalConv
from gnnlayers.nn.conv.gin_conv import GINConv, GINEConv
from gnnlayers.nn.conv.hetero_conv import HeteroConv
from gnnlayers.nn.conv.hgt_conv import HGTConv
from gnnlayers.nn.conv.rgat_conv import RGATConv
from gnnlayers.nn.conv.rgcn_conv import FastRGCNConv, RGCNConv
from gnnlayers.nn.conv.sage_conv import SAGEConv
from gnnlayers.nn.conv.transformer_conv import TransformerConv

__all__ = [
    "FastRGCNConv",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "GINEConv",
    "GeneralizedRelationalConv",
    "HGTConv",
    "HeteroConv",
    "RGATConv",
    "RGCNConv",
    "SAGEConv",
    "TransformerConv",
]

__getattr__, __dir__ = _forwarding(globals(), _stock)
