"""Torch's dense ops on many narrow rows, where ours are faster."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gnnlayers._backend import modes, runs_direct
from gnnlayers._primitives import (
    MANY_ROWS,
    WIDEST_NORM,
    Factors,
    layer_norm,
    segment_matmul,
    suits_segment_matmul,
)


def is_tall(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 1 and max(value.shape[:2]) >= MANY_ROWS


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


class TallOps(TorchFunctionMode):
    """For the rest of a layer's `forward`, which mostly is linear maps of its nodes and edges."""

    def __init__(self) -> None:
        super().__init__()
        self._hooks = modes.saved_tensors_hooks()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A checkpoint in the layer runs its part again without this mode, and expects the same ops.
        if func in FASTER and modes.saved_tensors_hooks() == self._hooks:
            func = FASTER[func]
        return func(*args, **kwargs or {})
