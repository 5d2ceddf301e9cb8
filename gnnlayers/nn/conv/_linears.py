"""Calls a layer's linear children, by the segment matmul if that is faster and nothing can tell."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gnnlayers._backend import check_factor, modes, snapshot
from gnnlayers._primitives import Factors, grouped_matmul
from gnnlayers.nn._children import unhooked_parameters
from gnnlayers.nn._pyg import Plan

_MANY_ROWS, _NARROW, _LEAST_ON_CPU = 1 << 14, 256, 16


def suits_segment_matmul(x: Tensor, *weights: Tensor) -> bool:
    """Of many narrow float32 rows, torch's product loses time to page faults on the CPU, and on a
    GPU to its bias gradient and to leaving the tensor cores idle."""
    # A dynamic size counts as many, so that no guard recompiles.
    if x.dim() != 2 or (x.shape[0] < _MANY_ROWS) is True:
        return False
    least = _LEAST_ON_CPU if x.is_cpu else 0
    return not modes.any_autocast() and all(
        x.dtype == w.dtype == torch.float32 and least <= max(w.shape) <= _NARROW for w in weights
    )


def check_input(x: Tensor, weight: Tensor) -> None:
    check_factor("x", x, (*x.shape[:-1], weight.shape[1]), weight)


def apply_linears(plan: Plan, *calls: tuple[Any, Tensor]) -> Sequence[Tensor]:
    """`linear(x)` for each (linear, x)."""
    unhooked, suits = [], plan.for_speed
    for linear, x in calls:
        # A lazy one still has its hook, and only torch multiplies sparse features.
        if x.layout != torch.strided or (parameters := unhooked_parameters(linear)) is None:
            continue
        weight = parameters[0]
        if (x.shape[-1:], x.dtype, x.device) != (weight.shape[1:], weight.dtype, weight.device):
            check_input(x, weight)
        unhooked.append((x, *parameters))
        suits = suits and suits_segment_matmul(x, weight)
    if len(unhooked) < len(calls) or not plan.for_speed:
        return [linear(x) for linear, x in calls]
    if suits:
        return grouped_matmul([Factors(x, weight.T, bias) for x, weight, bias in unhooked])
    outs = []
    for x, weight, bias in unhooked:
        outs.append(functional.linear(x, weight, bias))
    return outs


def merged_product(x: Tensor, linear: Any, merged: Tensor) -> Tensor:
    """`x @ merged`, in place of `linear(x)` and a further product. A frozen one does not save x."""
    return (x if linear.weight.requires_grad else snapshot(x, merged)) @ merged
