"""Joins and splits tensors by relation, so that what no loss depends on still gets no gradient.

A model often reads one node type of its last layer. PyG leaves the other relations' gradients None,
and an optimizer then skips them, where zeros would let them decay.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import dense, modes

Owners = Sequence[Sequence[int]]  # for each tensor, the relations that read or write it


class Usage:
    def __init__(self) -> None:
        self._used: dict[int, set[int]] = {}  # in each backward pass
        self._is_known = True  # until a derivative has a history, which leads around `split`

    def join(self, tensors: Sequence[Tensor], owners: Owners | None = None) -> Tensor:
        """`torch.cat`. By default there is a tensor for each relation."""
        return _join((self, owners), *tensors)

    def split(self, rows: Tensor, counts: Sequence[int], owners: Owners) -> Sequence[Tensor]:
        """Of a tensor that nothing has saved. The parts may be edited in place."""
        return _split((self, owners, counts), rows)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Any, *tensors: Tensor) -> Tensor:
        (ctx.usage, ctx.owners), ctx.counts = given, [tensor.shape[0] for tensor in tensors]
        ctx.set_materialize_grads(False)
        return torch.cat(tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        usage, count = ctx.usage, len(ctx.counts)
        used = usage._used.get(modes.current_backward()) if usage._is_known else None
        if grad is None or used == set():
            return (None,) * (1 + count)
        # A contiguous part becomes its parameter's `grad` without a copy.
        parts = grad.contiguous().split_with_sizes(ctx.counts)
        if used is None:
            return None, *parts
        if ctx.owners is None:
            return None, *[part if k in used else None for k, part in enumerate(parts)]
        pairs = zip(parts, ctx.owners, strict=True)
        return None, *[None if used.isdisjoint(owners) else part for part, owners in pairs]


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Any, rows: Tensor) -> tuple[Tensor, ...]:
        ctx.usage, ctx.owners, ctx.counts = given
        ctx.set_materialize_grads(False)
        return tuple(rows.unsafe_split_with_sizes(ctx.counts))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[None, Tensor | None]:
        given = [k for k, grad in enumerate(grads) if grad is not None]
        ctx.usage._used[modes.current_backward()] = {r for k in given for r in ctx.owners[k]}
        ctx.usage._is_known &= not torch.is_grad_enabled()
        if not given:
            return None, None
        like = grads[given[0]]
        zeros = None if len(given) == len(grads) else dense(like).new_zeros(like.shape[1:])
        parts: list[Any] = [
            dense(grad) if zeros is None or grad is not None else zeros.expand(count, *zeros.shape)
            for grad, count in zip(grads, ctx.counts, strict=True)
        ]
        return None, torch.cat(parts)


_join, _split = modes.direct_apply(_Join), modes.direct_apply(_Split)
