"""How a message combines its operands: in torch, each functor of csrc/common/functors.h."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class AsMessage(NamedTuple):
    """A derivative that is a message too, `combine(gradient, the other operand)`. It needs no mask,
    and has derivatives of any order."""

    combine: str
    finish: Callable[[Tensor, Tensor], Tensor] | None = None  # of the sum and the operand itself


class ByFunctor(NamedTuple):
    """A derivative that the kernels take from the functor, as a backward mask.

    A mask is a constant, which is exact to any order only if the combine is piecewise linear. Such
    a one gives `slope`, of lhs and rhs. Without it, higher derivatives run on the reference.
    """

    slope: Callable[[Tensor, Tensor], Tensor] | None = None


class Combine(NamedTuple):
    of: Callable[[Tensor, Tensor], Tensor]
    d_lhs: AsMessage | ByFunctor
    d_rhs: AsMessage | ByFunctor


def _by_divisor(total: Tensor, rhs: Tensor) -> Tensor:
    divisor = torch.where((total == 0) & (rhs == 0), 1, rhs)  # a row that no edge reads may be zero
    return -total / divisor / divisor


_PASSED, _UNLESS_CUT = AsMessage("copy"), ByFunctor(lambda lhs, rhs: ~(lhs + rhs <= 0))

COMBINES = {
    "copy": Combine(lambda lhs, rhs: lhs, _PASSED, _PASSED),
    "add": Combine(torch.add, _PASSED, _PASSED),
    "sub": Combine(torch.sub, _PASSED, AsMessage("copy", lambda total, _: -total)),
    "mul": Combine(torch.mul, AsMessage("mul"), AsMessage("mul")),
    "div": Combine(torch.div, AsMessage("div"), AsMessage("mul", _by_divisor)),
    "add_relu": Combine(lambda lhs, rhs: (lhs + rhs).relu(), _UNLESS_CUT, _UNLESS_CUT),
    "sub_exp": Combine(lambda lhs, rhs: (lhs - rhs).exp(), ByFunctor(), ByFunctor()),
}
# Those whose backward reads neither operand, and those that have no `slope`.
LINEAR = tuple(
    name
    for name, (_, *derivatives) in COMBINES.items()
    if all(isinstance(d, AsMessage) and d.combine == "copy" for d in derivatives)
)
CURVED = tuple(name for name, c in COMBINES.items() if ByFunctor() in (c.d_lhs, c.d_rhs))
