"""Torch's dense ops on many narrow rows, where ours are faster."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gnnlayers._backend import modes, runs_direct, wants_gradient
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


class _Normalize(torch.autograd.Function):
    """Torch's own backward goes over the rows three times as often."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, eps: float) -> Tensor:
        norm, ctx.dim, ctx.eps = torch.linalg.vector_norm(x, 2, dim, True), dim, eps
        ctx.save_for_backward(x, norm)
        return x / norm.clamp_min(eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, norm = ctx.saved_tensors
        norm = torch.linalg.vector_norm(x, 2, ctx.dim, True) if torch.is_grad_enabled() else norm
        divisor = norm.clamp_min(ctx.eps)
        along = (grad * x).sum(ctx.dim, keepdim=True) / divisor / divisor * (norm >= ctx.eps)
        return torch.addcmul(grad, x, along, value=-1) / divisor, None, None


def _normalize(
    input: Tensor, p: Any = 2.0, dim: Any = 1, eps: float = 1e-12, out: Any = None
) -> Tensor:
    is_usual = out is None and p == 2 and type(dim) is int and eps > 0 and wants_gradient(input)
    is_wide = input.dtype in (torch.float32, torch.float64) and input.layout == torch.strided
    if (
        is_usual
        and is_wide
        and input.dim() > 1
        and len(input) >= MANY_ROWS
        and runs_direct([input])
    ):
        return _Normalize.apply(input, dim, eps)
    return functional.normalize(input, p, dim, eps, out)


FASTER: dict[Any, Callable[..., Tensor]] = {
    functional.linear: linear,
    functional.layer_norm: _layer_norm,
    functional.normalize: _normalize,
}
