"""The norm kernel as an op: a layer norm of narrow rows, and perhaps a ReLU."""

from typing import NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import kernels
from gnnlayers._backend.fused import FusedOp
from gnnlayers._backend.kernels import accumulator
from gnnlayers._backend.op import Tensors

WIDEST = 128

_ROWS_IN_PART, _MOST_PARTS = 64, 4096


class _Options(NamedTuple):
    epsilon: float
    rectifies: bool


def _parts(x: Tensor) -> int:
    return min(x.shape[0] // _ROWS_IN_PART + 1, _MOST_PARTS)


class _Normalise(FusedOp[_Options]):
    """values: x [rows, width], and the scale and the shift in its accumulator's type."""

    def allocate(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        return [kernels.empty(values[0], *values[0].shape)]

    def kernel(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        outs = self.allocate(values, indices, options)
        kernels.normalise(values, None, *options, _parts(values[0]), outs[0], None)
        return outs

    def reference(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        x, scale, shift = values
        out = torch.layer_norm(x.to(scale.dtype), scale.shape, scale, shift, options.epsilon)
        return [(out.relu() if options.rectifies else out).to(x.dtype)]

    def gradients(
        self, values: Tensors, grad: Tensor, indices: Tensors, options: _Options, outs: Tensors
    ) -> None:
        x, parts = values[0], _parts(values[0])
        out = kernels.empty(x, *x.shape) if outs[0] is None else outs[0]
        sums = values[1].new_empty(parts, 2, x.shape[1])
        kernels.normalise(values, grad, *options, parts, out, sums)
        for k in (0, 1):
            if outs[k + 1] is not None:
                torch.sum(sums[:, k], 0, out=outs[k + 1])


_normalise = _Normalise("normalise", _Options)


def normalise(x: Tensor, scale: Tensor, shift: Tensor, epsilon: float, rectifies: bool) -> Tensor:
    """Of x [rows, width], where the width is from 1 to `WIDEST`."""
    wide = accumulator(x.dtype)
    return _normalise([x, scale.to(wide), shift.to(wide)], [], _Options(epsilon, rectifies))[0]
