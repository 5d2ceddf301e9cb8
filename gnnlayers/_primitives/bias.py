"""A bias whose gradient is a matrix-vector product.

On a GPU, torch's sum over many rows takes four times as long, and a large workspace.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import modes, wants_gradient

_LEAST_ELEMENTS = 1 << 22  # below this, the extra host time is the larger cost


def column_sums(grad: Tensor) -> Tensor:
    # A record has a kernel of its own for the plain sum.
    if modes.may_reach(grad.numel(), _LEAST_ELEMENTS) and not modes.is_replayed():
        with torch.autocast(grad.device.type, enabled=False):
            return torch.mv(grad.T, grad.new_ones(grad.shape[0]))
    return grad.sum(0)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, bias: Tensor) -> Tensor:
        ctx.mark_dirty(out)  # or the result would be a view that may not be changed in place
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, column_sums(grad)


_attach = modes.direct_apply(_Attach)


def with_bias(add: Callable[[Any], Tensor], bias: Tensor | None, rows: Tensor) -> Tensor:
    """`add(bias)`, which adds it to each row of a new tensor with as many rows as `rows`."""
    if (
        bias is not None
        and rows.dim() == 2
        and (rows.shape[0] * bias.shape[0] >= _LEAST_ELEMENTS) is True  # not of a dynamic size
        and modes.is_eager()
        and wants_gradient(bias)
    ):
        return _attach(add(bias.detach()), bias)
    return add(bias)
