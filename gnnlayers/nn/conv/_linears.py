"""Calls a layer's linear children, by the segment matmul if that is faster and nothing can tell."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gnnlayers._backend import FLOATS, autocast, check_factor, modes, runs_direct, snapshot, unasked
from gnnlayers._primitives import Factors, grouped_matmul, suits_segment_matmul
from gnnlayers.nn._children import unhooked_parameters
from gnnlayers.nn._pyg import Plan

# Of linear maps with few rows, by whether they are on a CPU, which has no launches to spare.
_FEWEST_GROUPED = {False: 5, True: math.inf}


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


def grouped_linears(linears: Sequence[Any], xs: Sequence[Any]) -> Sequence[Tensor]:
    """Each one's `linear(x)`, by one grouped matmul if that is faster and nothing can tell."""
    if modes.is_eager() and (factors := _factors(linears, xs)) is not None:
        with unasked():
            return grouped_matmul(factors)
    return [linear(x) for linear, x in zip(linears, xs, strict=True)]


def _factors(linears: Sequence[Any], xs: Sequence[Any]) -> list[Factors] | None:
    calls = []
    for linear, x in zip(linears, xs, strict=True):
        parameters = unhooked_parameters(linear) or unhooked_parameters(linear, torch.nn.Linear)
        is_matrix = type(x) in modes.PLAIN and x.layout == torch.strided and x.dim() == 2
        if parameters is None or not is_matrix or x.shape[1] != parameters[0].shape[1]:
            return None
        calls.append((x, *parameters))
    spares_launches = len(calls) >= _FEWEST_GROUPED[xs[0].is_cpu]
    if not (spares_launches or any(suits_segment_matmul(x, weight) for x, weight, _ in calls)):
        return None
    found = [
        Factors(autocast(x), autocast(weight).T, bias if bias is None else autocast(bias))
        for x, weight, bias in calls
    ]
    tensors = [tensor for factors in found for tensor in factors if tensor is not None]
    is_alike = len({(tensor.dtype, tensor.device) for tensor in tensors}) == 1
    return found if is_alike and tensors[0].dtype in FLOATS and runs_direct(tensors) else None
