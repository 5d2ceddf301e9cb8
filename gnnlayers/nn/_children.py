"""Whether a layer may skip calling a child, and use its parameters instead."""

import torch
from torch_geometric.nn import Linear

from gnnlayers._backend import modes
from gnnlayers._backend.tensors import has_unusual_parameter


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether a call runs more than its class's `forward`."""
    return modes.has_hooks(module) or "forward" in module.__dict__


def is_bare(module: torch.nn.Module, kind: type = Linear) -> bool:
    """Whether calling the module does nothing but what its `kind` does with plain parameters."""
    return type(module) is kind and not is_hooked(module) and not has_unusual_parameter(module)
