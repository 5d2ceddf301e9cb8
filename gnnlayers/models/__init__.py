"""Whole models, as plain modules that take a `Graph`."""

from gnnlayers.models.rgcn import RGCN
from gnnlayers.models.rgcn_distmult import RGCNDistMult

__all__ = ["RGCN", "RGCNDistMult"]
