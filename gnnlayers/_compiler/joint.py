"""One backward pass for several results of the same tensors.

Autograd would write each result's gradient of a tensor whole, and then add those up. That is dear
for a tensor with a row for each edge, or for one of which each result reads only a slice.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import dense, modes, strict, unasked


class Term(NamedTuple):
    key: Any  # which says how the result was made
    grad: Tensor
    result: Tensor | None = None  # if it was to be saved


# Of the terms of those results that have a gradient, and the saved tensors: each tensor's gradient.
Backward = Callable[[list[Term], Sequence[Tensor]], Sequence[Tensor | None]]
# For each backward pass that is under way, the terms by their results' numbers.
_Waiting = dict[int, dict[int, Term]]


class Joint:
    def __init__(self, tensors: Sequence[Tensor], backward: Backward, saves: bool) -> None:
        self._waiting: _Waiting = {}
        self._count, self._token = 0, _join((backward, self._waiting, saves), *tensors)

    def adopt(self, result: Tensor, key: Any, saves: bool = False) -> Tensor:
        """Gives a history to a result that has none."""
        self._count += 1
        return _adopt((result, saves, key, self._count, self._waiting), self._token)


class _Join(torch.autograd.Function):
    """Its token is every result's input, so its backward runs after all of theirs."""

    @staticmethod
    def forward(ctx: Any, given: Any, *tensors: Tensor) -> Tensor:
        ctx.differentiate, ctx.waiting, saves = given
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors if saves else ())
        return tensors[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Tensor | None, ...]:
        if not (terms := ctx.waiting.pop(modes.current_backward(), None)):
            return (None,) * len(ctx.needs_input_grad)
        with strict(False), unasked():
            return None, *ctx.differentiate([terms[k] for k in sorted(terms)], ctx.saved_tensors)


class _Adopt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Any, token: Tensor) -> Tensor:
        result, saves, ctx.key, ctx.number, ctx.waiting = given
        ctx.save_for_backward(*[result] * saves)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None]:
        if grad is not None:
            terms = ctx.waiting.setdefault(modes.current_backward(), {})
            terms[ctx.number] = Term(ctx.key, dense(grad), *ctx.saved_tensors)
        return None, None


_join, _adopt = modes.direct_apply(_Join), modes.direct_apply(_Adopt)
