"""Calls a layer's linear children, by the segment matmul if that is faster and nothing can tell."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gnnlayers._backend import check_factor, snapshot
from gnnlayers._primitives import Factors, grouped_matmul, suits_segment_matmul
from gnnlayers.nn._children import unhooked_parameters
from gnnlayers.nn._pyg import Plan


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
