"""Whole models, as plain modules that take a `Graph`."""

from gnnlayers.models.gcn import GCN
from gnnlayers.models.nbfnet import NBFNet
from gnnlayers.models.rgcn import RGCN
from gnnlayers.models.rgcn_distmult import RGCNDistMult

__all__ = ["GCN", "RGCN", "NBFNet", "RGCNDistMult"]
