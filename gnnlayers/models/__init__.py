"""Whole models, as plain modules that take a `Graph`, or for whole graphs a PyG `Batch`."""

from gnnlayers.models._bellman_ford import Explanation
from gnnlayers.models.gat import GAT
from gnnlayers.models.gcn import GCN
from gnnlayers.models.gin import GIN, GINE
from gnnlayers.models.graph_sage import GraphSAGE
from gnnlayers.models.hgt import HGT
from gnnlayers.models.nbfnet import NBFNet
from gnnlayers.models.pna import PNA
from gnnlayers.models.rgcn import RGCN
from gnnlayers.models.rgcn_distmult import RGCNDistMult
from gnnlayers.models.ultra import ULTRA

__all__ = [
    "GAT",
    "GCN",
    "GIN",
    "GINE",
    "HGT",
    "PNA",
    "RGCN",
    "ULTRA",
    "Explanation",
    "GraphSAGE",
    "NBFNet",
    "RGCNDistMult",
]
