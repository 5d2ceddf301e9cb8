"""What SpMM and SDDMM compute for each edge. csrc/common/messages.h has the same types."""

from typing import NamedTuple

from torch import Tensor

from gnnlayers._backend import OptTensor, accumulator
from gnnlayers.graph import EDGE, TARGET


class Operand(NamedTuple):
    """A tensor of which each edge reads a row: its own, its target's, source's or relation's."""

    data: OptTensor
    by: int

    @staticmethod
    def weighting(weight: Tensor | None, like: Tensor, by: int = EDGE) -> "Operand":
        """A vector or None, as the weight of messages like these."""
        if weight is None:
            return ABSENT
        weight = weight.to(accumulator(like.dtype))
        return Operand(weight if like.dim() == 2 else weight[:, None], by)

    def swapped(self, role: int) -> "Operand":
        """For `adj.by(role)`."""
        by = self.by
        return Operand(self.data, TARGET + role - by) if by in (TARGET, role) else self


ABSENT = Operand(None, EDGE)


class Message(NamedTuple):
    """`weight * combine(lhs, rhs)`, with a combine of combines.py.

    `lhs` and `rhs` are [rows, outer, inner] and alike in dtype. `weight` is [rows, outer] in that
    dtype's accumulator. An axis of size 1 broadcasts. All three may leave `outer` out, and so then
    does the result.
    """

    combine: str
    lhs: Operand
    rhs: Operand = ABSENT
    weight: Operand = ABSENT

    def swapped(self, role: int) -> "Message":
        operands = [
            op if op.by == EDGE else op.swapped(role) for op in (self.lhs, self.rhs, self.weight)
        ]
        return Message(self.combine, *operands)


class BackwardMask(NamedTuple):
    """Turns a gradient into that of a forward `message`, which the kernel computes again rather
    than storing it for each edge. A constant to autograd."""

    message: Message = Message("copy", ABSENT)
    extreme: Operand = ABSENT  # only an element that equals it passes a gradient on
    derivative: str = ""  # "lhs" or "rhs", to apply the combine's derivative by that

    def swapped(self, role: int) -> "BackwardMask":
        if self.message.lhs.data is None:
            return self
        return BackwardMask(self.message.swapped(role), self.extreme.swapped(role), self.derivative)


class Epilogue(NamedTuple):
    """Ends a sum or a mean of [rows, C] as `row_scale * sum + (1 + eps) * addend`."""

    row_scale: Tensor | None = None  # [rows] in the accumulator's type; a constant to autograd
    addend: OptTensor = None  # [rows, C] or [C]
    eps: Tensor | None = None  # [1]


NO_MASK, NO_EPILOGUE = BackwardMask(), Epilogue()
