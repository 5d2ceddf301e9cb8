"""Norms by graph. Any other name is that of `torch_geometric.nn.norm`."""

import torch_geometric.nn.norm as _stock

from gnnlayers.nn._names import forwarding as _forwarding
from gnnlayers.nn.norm.graph_norm import GraphNorm
from gnnlayers.nn.norm.graph_size_norm import GraphSizeNorm
from gnnlayers.nn.norm.instance_norm import InstanceNorm
from gnnlayers.nn.norm.layer_norm import LayerNorm
from gnnlayers.nn.norm.mean_subtraction_norm import MeanSubtractionNorm
from gnnlayers.nn.norm.pair_norm import PairNorm

__all__ = [
    "GraphNorm",
    "GraphSizeNorm",
    "InstanceNorm",
    "LayerNorm",
    "MeanSubtractionNorm",
    "PairNorm",
]

__getattr__, __dir__ = _forwarding(globals(), _stock)
