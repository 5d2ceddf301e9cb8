"""Whether a layer may skip calling a child, and use its parameters instead."""

from typing import Any

import torch
from torch_geometric.nn import Linear

from gnnlayers._backend import has_unusual_parameter, modes


def unhooked_parameters(module: Any, kind: Any = Linear) -> tuple[Any, Any] | None:
    """Its weight and bias, if calling it does nothing but what its `kind` does with plain ones."""
    if type(module) is not kind or modes.is_hooked(module):
        return None
    if "weight" in (own := module._parameters) and "bias" in own:
        weight, bias = own["weight"], own["bias"]  # without the calls of `__getattr__`
    else:
        weight, bias = module.weight, module.bias
    for value in (weight, bias):
        if value is not None and (type(value) not in modes.PLAIN or value.layout != torch.strided):
            return None if has_unusual_parameter(module) else (weight, bias)
    return weight, bias


def is_unhooked(module: torch.nn.Module, kind: type = Linear) -> bool:
    return unhooked_parameters(module, kind) is not None
