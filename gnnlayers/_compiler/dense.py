"""Torch's dense ops on many narrow rows, where ours are faster."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gnnlayers._backend import modes, runs_direct
from gnnlayers._primitives import (
    MANY_ROWS,
    WIDEST_NORM,
    Factors,
    layer_norm,
    segment_matmul,
    suits_segment_matmul,
    weight_gradient,
)


def _is_usual(x: Any, *others: Any) -> bool:
    """Of calls that torch would not refuse, and that nothing records."""
    if not all(type(t) in modes.PLAIN and t.layout == torch.strided for t in (x, *others)):
        return False
    alike = all(t.dtype == x.dtype and t.device == x.device for t in others)
    return alike and x.dim() == 2 and len(x) >= MANY_ROWS and runs_direct([x, *others])


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        _is_usual(input, weight, *[bias] * (bias is not None))
        and weight.shape[1:] == input.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and suits_segment_matmul(input, weight)
    ):
        return segment_matmul(Factors(input, weight.T, bias), None)
    return functional.linear(input, weight, bias)


def map_gradients(x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Of a linear map's weight and bias."""
    if _is_usual(x, grad) and suits_segment_matmul(x, x.new_empty(x.shape[1], grad.shape[1])):
        weight, bias = weight_gradient(x, grad.contiguous())
        return weight.T, bias
    return grad.T @ x, grad.sum(0)


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    if (
        _is_usual(input, weight, bias)
        and weight.shape == bias.shape == input.shape[1:] == tuple(normalized_shape)
        and 0 < len(weight) <= WIDEST_NORM
        and not modes.any_autocast()
    ):
        return layer_norm(input, weight, bias, eps, False)
    return functional.layer_norm(input, normalized_shape, weight, bias, eps)


FASTER: dict[Any, Callable[..., Tensor]] = {
    functional.linear: linear,
    functional.layer_norm: _layer_norm,
}
