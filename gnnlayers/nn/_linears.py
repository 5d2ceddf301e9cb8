"""Calls a layer's linear children, by the typed matmul if that is faster and nothing can tell."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._backend.edits import snapshot
from gnnlayers.nn._children import is_bare
from gnnlayers.ops._checks import check_factor
from gnnlayers.ops._typed import multiply_each

_MANY_ROWS, _NARROW, _LEAST_ON_CPU = 1 << 14, 256, 16


def suits_typed_matmul(x: Tensor, weight: Tensor) -> bool:
    """Of many narrow float32 rows, torch's product loses time to page faults on the CPU, and on a
    GPU to its bias gradient and to leaving the tensor cores idle."""
    return (
        x.dim() == 2
        and modes.may_reach(x.shape[0], _MANY_ROWS)
        and modes.is_for_speed()
        and x.dtype == weight.dtype == torch.float32
        and max(weight.shape) <= _NARROW
        and not (x.is_cpu and max(weight.shape) < _LEAST_ON_CPU)
        and not modes.any_autocast()
    )


def apply_linears(*calls: tuple[Any, Tensor]) -> list[Tensor]:
    """`linear(x)` for each (linear, x)."""
    direct = True
    for linear, x in calls:
        # A lazy one still has its hook, and only torch multiplies sparse features.
        weight = linear.weight if is_bare(linear) and x.layout == torch.strided else None
        if weight is not None:
            check_factor("x", x, (*x.shape[:-1], weight.shape[1]), weight)
        direct = direct and weight is not None and suits_typed_matmul(x, weight)
    if direct:
        return multiply_each([(x, linear.weight.T, linear.bias) for linear, x in calls])
    return [linear(x) for linear, x in calls]


def merged_product(x: Tensor, linear: Any, merged: Tensor) -> Tensor:
    """`x @ merged`, in place of `linear(x)` and a further product. A frozen one does not save x."""
    return (x if linear.weight.requires_grad else snapshot(x, merged)) @ merged
