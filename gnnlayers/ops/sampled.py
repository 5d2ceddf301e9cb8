"""Elementwise arithmetic on rows that are picked by index, without copies of those rows."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers.graph._arguments import sampled_indices
from gnnlayers.graph._checks import check_index
from gnnlayers.graph._groupings import Edges
from gnnlayers.ops._broadcast import broadcast
from gnnlayers.ops._checks import as_rows
from gnnlayers.ops._edges import reduce_edges, wants_gradient
from gnnlayers.ops._message import EDGE, Message, Operand

__all__ = ["sampled_add", "sampled_div", "sampled_mul", "sampled_sub"]


def _sampled(op: str, left: Tensor, right: Tensor, left_index: Any, right_index: Any) -> Tensor:
    left = as_rows("left", left)
    right = as_rows("right", right, like=left)
    if left.dtype != right.dtype:  # under autocast, where elementwise ops promote
        dtype = torch.promote_types(left.dtype, right.dtype)
        left, right = left.to(dtype), right.to(dtype)

    indices: list[Tensor | None] = []
    grouped: dict[str, bool] = {}
    names, counts, sides = [], [], []
    for name, data, index in (("left", left, left_index), ("right", right, right_index)):
        if index is not None:
            name = f"{name}_index"
            check_index(name, index, (None,), data.device)
            grouped["target" if grouped else "source"] = wants_gradient(data)
        indices.append(index)
        names.append(name)
        counts.append((data if index is None else index).shape[0])
        sides.append(EDGE if index is None else len(grouped))
    if counts[0] != counts[1]:
        raise ValueError(f"{names[0]} and {names[1]} must be equally long, got {counts}")

    edges = Edges(counts[:1], [None])
    if grouped:
        edges = sampled_indices(indices, [left.shape[0], right.shape[0]]).edges(grouped, None)

    def combine(lhs: Tensor, rhs: Tensor, shape: list[int]) -> Tensor:
        message = Message(op, Operand(lhs, sides[0]), Operand(rhs, sides[1]))
        return reduce_edges(edges, message, EDGE, shape=shape)

    return broadcast(("left", "right"), left, right, combine)


def sampled_add(
    left: Tensor, right: Tensor, left_index: Tensor | None = None, right_index: Tensor | None = None
) -> Tensor:
    """`left[left_index] + right[right_index]`. Without an index, an operand gives its rows in turn.

    Args:
        left, right: [rows, *]. The axes after the first broadcast, counted from the last.
        left_index, right_index: Integers [M]. Their groupings are cached.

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
