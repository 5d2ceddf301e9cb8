"""Whole models, as plain modules that take a `Graph`."""

from gnnlayers.models.gat import GAT
from gnnlayers.models.gcn import GCN
from gnnlayers.models.graph_sage import GraphSAGE
from gnnlayers.models.hgt import HGT
from gnnlayers.models.nbfnet import NBFNet
from gnnlayers.models.rgcn import RGCN
from gnnlayers.models.rgcn_distmult import RGCNDistMult

__all__ = ["GAT", "GCN", "HGT", "RGCN", "GraphSAGE", "NBFNet", "RGCNDistMult"]
