"""Pooling of whole graphs. Any other name is that of `torch_geometric.nn.pool`."""

import torch_geometric.nn.pool as _stock

from gnnlayers.nn._names import forwarding as _forwarding
from gnnlayers.nn.pool.glob import global_add_pool, global_max_pool, global_mean_pool

__all__ = ["global_add_pool", "global_max_pool", "global_mean_pool"]

__getattr__, __dir__ = _forwarding(globals(), _stock)
