"""The linear layers. Any other name is that of `torch_geometric.nn.dense`."""

import torch_geometric.nn.dense as _stock

from gnnlayers.nn._names import forwarding as _forwarding
from gnnlayers.nn.dense.hetero_dict_linear import HeteroDictLinear
from gnnlayers.nn.dense.hetero_linear import HeteroLinear

__all__ = ["HeteroDictLinear", "HeteroLinear"]

__getattr__, __dir__ = _forwarding(globals(), _stock)
