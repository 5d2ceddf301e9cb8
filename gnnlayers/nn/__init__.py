"""Drop-in layers, with the names, constructors and state dicts of those that they replace.

Every other name of `torch_geometric.nn` is here too, and is PyG's own object.
"""

import torch_geometric.nn as _stock

from gnnlayers._moved import alias_modules as _alias_modules
from gnnlayers.nn import conv, dense, norm, pool
from gnnlayers.nn._names import forwarding as _forwarding
from gnnlayers.nn.conv import *  # noqa: F403
from gnnlayers.nn.dense import *  # noqa: F403
from gnnlayers.nn.norm import *  # noqa: F403
from gnnlayers.nn.pool import *  # noqa: F403

__all__ = [*conv.__all__, *dense.__all__, *norm.__all__, *pool.__all__]

__getattr__, __dir__ = _forwarding(globals(), _stock)
_alias_modules(__name__, "conv", "dense")
