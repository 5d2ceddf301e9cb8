"""A layer norm of narrow rows, and perhaps a ReLU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gnnlayers._backend import ByName, FusedPrimitive, accumulator, core, primitive

WIDEST_NORM = 128

_ROWS_IN_PART, _MOST_PARTS = 64, 4096


@primitive("layer_norm")
class LayerNorm(FusedPrimitive):
    x: Tensor  # [rows, width]
    weight: Tensor  # in its accumulator's type, as is the bias
    bias: Tensor
    eps: float
    relu: bool

    def _parts(self) -> int:
        return min(self.x.shape[0] // _ROWS_IN_PART + 1, _MOST_PARTS)

    def allocate(self) -> list[Tensor]:
        return [core.empty_like(self.x)]

    def kernel(self) -> list[Tensor]:
        (out,) = self.allocate()
        core.on(out).layer_norm(self, None, self._parts(), out, None)
        return [out]

    def reference(self) -> list[Tensor]:
        weight = self.weight
        out = torch.layer_norm(self.x.to(weight.dtype), weight.shape, weight, self.bias, self.eps)
        return [(out.relu() if self.relu else out).to(self.x.dtype)]

    def gradients(self, grad: Tensor, needs: Sequence[str], outputs: list[Tensor]) -> ByName:
        (d_x,), sums = self.allocate(), self.weight.new_empty(self._parts(), 2, self.x.shape[1])
        core.on(d_x).layer_norm(self, grad, self._parts(), d_x, sums)
        d_weight, d_bias = sums.sum(0)
        return {"x": d_x, "weight": d_weight, "bias": d_bias}


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, relu: bool) -> Tensor:
    """Of x [rows, width], where the width is from 1 to `WIDEST_NORM`."""
    wide = accumulator(x.dtype)
    return LayerNorm(x, weight.to(wide), bias.to(wide), eps, relu).run()[0]
