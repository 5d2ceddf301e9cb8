"""Broadcasts two operands' rows as DGL does, onto the one or two axes that a kernel has.

An axis is either in both operands or in only one. Axes of one kind merge into one, and in the rare
case that more kinds remain than the kernel has axes, Python loops over the smallest.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Takes the operands and a message's shape, and gives the result in that shape.
Run = Callable[[Tensor, Tensor, list[int]], Tensor]


def broadcast(
    names: Sequence[str], lhs: Tensor, rhs: Tensor, run: Run, dot: bool = False
) -> Tensor:
    """`run` on [rows, *] operands. With `dot`, it sums over their last axis, which stays as 1."""
    if lhs.dim() == rhs.dim() == 2 and lhs.shape[1] == rhs.shape[1]:
        out = run(lhs, rhs, [lhs.shape[1]])
        return out[:, None] if dot else out
    count = max(lhs.dim(), rhs.dim(), 2) - 1
    left, right = ([1] * (count + 1 - t.dim()) + list(t.shape[1:]) for t in (lhs, rhs))
    clash = any(a != b and a != 1 and b != 1 for a, b in zip(left, right, strict=True))
    if clash or (dot and left[-1] != right[-1]):
        rule = "equal in the last axis and otherwise " if dot else ""
        raise ValueError(
            f"{names[0]} and {names[1]} must be {rule}equal or 1 in each axis after the first, "
            f"counted from the last, got {list(lhs.shape)} and {list(rhs.shape)}"
        )
    full = [b if a == 1 else a for a, b in zip(left, right, strict=True)]

    by_kind: dict[tuple[bool, bool], list[int]] = {}
    for axis in range(count - dot):
        if full[axis] != 1:
            kind = bool(left[axis] == 1), bool(right[axis] == 1)
            by_kind[kind] = [*by_kind.pop(kind, []), axis]  # so that the last axis stays last
    groups = [*by_kind.values(), [count - 1]] if dot else [*by_kind.values()] or [[0]]
    merged = [axis for group in groups for axis in group]
    order = [axis for axis in range(count) if axis not in merged] + merged

    def merge(tensor: Tensor, sizes: list[int]) -> Tensor:
        tensor = tensor.reshape(tensor.shape[0], *sizes).permute(0, *[axis + 1 for axis in order])
        return tensor.reshape(tensor.shape[0], *[_size(sizes, group) for group in groups])

    shape = [_size(full, group) for group in groups]
    out = _run_merged(merge(lhs, left), merge(rhs, right), shape, run, dot)
    if dot:
        full[-1] = 1
    out = out.reshape(out.shape[0], *[full[axis] for axis in order])
    out = out.permute(0, *[order.index(axis) + 1 for axis in range(count)]).contiguous()
    return out.squeeze(1) if lhs.dim() == rhs.dim() == 1 else out


def _size(sizes: list[int], axes: list[int]) -> int:
    return math.prod([sizes[axis] for axis in axes])


def _run_merged(lhs: Tensor, rhs: Tensor, shape: list[int], run: Run, dot: bool) -> Tensor:
    if len(shape) <= 2:
        return run(lhs, rhs, shape)
    looped = shape[: len(shape) - dot]
    axis = looped.index(min(looped))
    if shape[axis] == 0:  # nothing to loop over, and nothing that expanding would cost
        lhs, rhs = (t.expand(-1, *shape).flatten(1, -2) for t in (lhs, rhs))
        return run(lhs, rhs, list(lhs.shape[1:]))
    slices = [t.unbind(axis + 1) for t in (lhs, rhs)]
    rest = shape[:axis] + shape[axis + 1 :]
    outs = [
        _run_merged(slices[0][i % len(slices[0])], slices[1][i % len(slices[1])], rest, run, dot)
        for i in range(shape[axis])
    ]
    return torch.stack(outs, axis + 1)


def flat_rows(tensor: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
    """`run` on a tensor [rows, *] as a matrix."""
    if tensor.dim() == 2:
        return run(tensor)
    out = run(tensor.reshape(tensor.shape[0], math.prod(tensor.shape[1:])))
    return out.view(out.shape[0], *tensor.shape[1:])
