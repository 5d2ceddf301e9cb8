"""Elementwise arithmetic on rows that are picked by index, without copies of those rows."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import as_rows, check_index
from gnnlayers._primitives import Message, Operand, broadcast, sddmm
from gnnlayers.graph import EDGE, SOURCE, TARGET, sampled_csr

__all__ = ["sampled_add", "sampled_div", "sampled_mul", "sampled_sub"]


def _sampled(op: str, left: Tensor, right: Tensor, left_index: Any, right_index: Any) -> Tensor:
    left = as_rows("left", left)
    right = as_rows("right", right, like=left)
    if left.dtype != right.dtype:  # under autocast, where elementwise ops promote
        dtype = torch.promote_types(left.dtype, right.dtype)
        left, right = left.to(dtype), right.to(dtype)

    names, counts = [], []
    for name, data, index in (("left", left, left_index), ("right", right, right_index)):
        if index is not None:
            check_index(name := f"{name}_index", index, (None,), data.device)
        names.append(name)
        counts.append((data if index is None else index).shape[0])
    if counts[0] != counts[1]:
        raise ValueError(f"{names[0]} and {names[1]} must be equally long, got {counts}")
    if left_index is None and right_index is None:
        return broadcast(("left", "right"), left, right, lambda a, b, _: getattr(torch, op)(a, b))

    adj = sampled_csr([left_index, right_index], [left.shape[0], right.shape[0]], left.device)
    of_left = EDGE if left_index is None else TARGET
    of_right = EDGE if right_index is None else TARGET if left_index is None else SOURCE

    def combine(lhs: Tensor, rhs: Tensor, shape: list[int]) -> Tensor:
        return sddmm(adj, Message(op, Operand(lhs, of_left), Operand(rhs, of_right)), shape=shape)

    return broadcast(("left", "right"), left, right, combine)


def sampled_add(
    left: Tensor, right: Tensor, left_index: Tensor | None = None, right_index: Tensor | None = None
) -> Tensor:
    """`left[left_index] + right[right_index]`. Without an index, an operand gives its rows in turn.

    Args:
        left: [rows, *].
        right: Likewise. The axes after the first broadcast, counted from the last.
        left_index: Integers [M]. Their sorting is cached.
        right_index: Likewise.

    >>> sampled_add(torch.tensor([1.0, 2]), torch.ones(3), torch.tensor([1, 1, 0])).tolist()
    [3.0, 3.0, 2.0]
    """
    return _sampled("add", left, right, left_index, right_index)


def sampled_sub(
    left: Tensor, right: Tensor, left_index: Tensor | None = None, right_index: Tensor | None = None
) -> Tensor:
    """`left[left_index] - right[right_index]`; see `sampled_add`."""
    return _sampled("sub", left, right, left_index, right_index)


def sampled_mul(
    left: Tensor, right: Tensor, left_index: Tensor | None = None, right_index: Tensor | None = None
) -> Tensor:
    """`left[left_index] * right[right_index]`; see `sampled_add`."""
    return _sampled("mul", left, right, left_index, right_index)


def sampled_div(
    left: Tensor, right: Tensor, left_index: Tensor | None = None, right_index: Tensor | None = None
) -> Tensor:
    """`left[left_index] / right[right_index]`; see `sampled_add`."""
    return _sampled("div", left, right, left_index, right_index)
