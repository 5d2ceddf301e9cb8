"""A training batch norm over the rows that a mask keeps, with a ReLU and a residual if asked.

A captured step puts these two in place of torch's, below autograd, so they have no derivative.
"""

from torch import Tensor

from gnnlayers._backend import OptTensor, Primitive, accumulator, core, primitive


def _with_vectors(x: Tensor) -> list[Tensor]:
    vectors = [core.empty(x, x.shape[1], dtype=accumulator(x.dtype)) for _ in range(2)]
    return [core.empty_like(x), *vectors]


@primitive("batch_norm")
class BatchNorm(Primitive):
    """Gives `residual + relu(norm(x))`, the mean and the inverse deviation, and updates the running
    statistics. Vectors are contiguous, and in the accumulator's type."""

    x: Tensor  # [rows, width]
    mask: OptTensor  # bool [rows]; the other rows get zeros
    weight: OptTensor
    bias: OptTensor
    running_mean: OptTensor
    running_var: OptTensor
    momentum: float
    eps: float
    relu: bool = False
    residual: OptTensor = None

    def allocate(self) -> list[Tensor]:
        return _with_vectors(self.x)

    def kernel(self) -> list[Tensor]:
        outs = self.allocate()
        buffers = vars(self) | dict(zip(("out", "mean", "invstd"), outs, strict=True))
        core.on(self.x).batch_norm(self, buffers)
        return outs


@primitive("batch_norm_backward")
class BatchNormBackward(Primitive):
    """Gives the gradients of x, the weight and the bias."""

    upstream: Tensor
    x: Tensor
    mask: OptTensor
    weight: OptTensor
    mean: Tensor
    invstd: Tensor
    relu: bool = False
    bias: OptTensor = None  # for the ReLU, whose input is computed again

    def allocate(self) -> list[Tensor]:
        return _with_vectors(self.x)

    def kernel(self) -> list[Tensor]:
        outs = self.allocate()
        buffers = vars(self) | dict(zip(("out", "d_weight", "d_bias"), outs, strict=True))
        core.on(self.x).batch_norm(self, buffers)
        return outs
