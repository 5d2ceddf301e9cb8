"""Ops that move rows about: views, slices and concatenation."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._capture.axes import Axes, Axis, Span, fixed, joined
from gnnlayers._capture.refusal import Refusal
from gnnlayers._capture.rules.table import MIXES_ROWS, PaddedCall, rule

_RESHAPES = "reshapes nodes or edges in a way that would mix padding with them"
_SLICES = "picks nodes or edges by a position that moves with their number"


@rule("alias t transpose permute unsqueeze squeeze expand stack", sized="size")
def rearrange(call: PaddedCall) -> Any:
    return call.run()


def _scaled(axis: Axis, times: int, over: int) -> Axis:
    if any(span.scale * times % over or span.extra * times % over for span in axis):
        raise Refusal(_RESHAPES)
    return tuple(
        Span(base, scale * times // over, extra * times // over) for base, scale, extra in axis
    )


def _between(shape: Sequence[int], dims: Sequence[int]) -> list[int]:
    """How many elements the other dims have before, between and behind these."""
    ends = itertools.pairwise([-1, *dims, len(shape)])
    return [math.prod(shape[first + 1 : last]) for first, last in ends]


@rule("view _unsafe_view _reshape_alias", sized="size stride")
def view(call: PaddedCall) -> Tensor:
    out, axes, plain = call.run(), call.axes("self"), call.plain.result.shape
    old = [dim for dim, axis in enumerate(axes) if axis]
    new = [dim for dim, size in enumerate(out.shape) if size != plain[dim]]
    before, after = _between(call["self"].shape, old), _between(out.shape, new)
    if out.numel() == 0:
        return out
    if len(old) == len(new) == 1 and before[0] % after[0] == 0:
        axis = joined(_scaled(axes[old[0]], before[1], after[1]) * (before[0] // after[0]))
        call.padding.axes.declare(axis)
    elif len(old) == len(new) == 1 and after[0] % before[0] == 0:
        own = call.padding.axes.of(plain[new[0]], out.shape[new[0]])
        if joined(_scaled(own, after[1], before[1]) * (after[0] // before[0])) != axes[old[0]]:
            raise Refusal(_RESHAPES)
    elif before != after or [call["self"].shape[d] for d in old] != [out.shape[d] for d in new]:
        raise Refusal(_RESHAPES)
    return out


@rule("as_strided", sized="size")
def as_strided(call: PaddedCall) -> Tensor:
    """Autograd's way back through an edited view. It may pick columns, or the first rows."""
    base, out, (rows, *others) = call["self"], call.run(), call.axes("self")
    axes = call.padding.axes.of_shape(call.plain.result.shape, out.shape)
    steps = [(size - 1) * stride for size, stride in zip(out.shape, out.stride(), strict=True)]
    last = out.storage_offset() - base.storage_offset() + sum(steps[any(axes) :])
    if len(rows) != 1 or any(others) or not base.is_contiguous() or any(axes[1:]):
        raise Refusal(_SLICES)
    elements = _scaled(rows, base.stride(0), 1)
    if any(axes) and (_scaled(axes[0], out.stride(0), 1) != elements or last >= out.stride(0)):
        raise Refusal(_SLICES)
    call.padding.axes.limits.add((fixed(last + 1), elements[0]))
    return out


@rule("cat")
def cat(call: PaddedCall) -> Tensor:
    out, spans = call.run(), list[Span]()
    for item, tensor in enumerate(call["tensors"]):
        if tensor.dim() == out.dim():  # torch skips an empty vector
            spans += call.axes("tensors", item)[call["dim"]] or [fixed(tensor.shape[call["dim"]])]
    call.padding.axes.declare(joined(spans))
    return out


@rule("repeat", sized="repeats")
def repeat(call: PaddedCall) -> Tensor:
    tensor, (plain, repeats) = call["self"], call.pair("repeats")
    for dim, axis in enumerate(call.axes("self"), -tensor.dim()):
        if axis and plain[dim] != repeats[dim]:
            raise Refusal(_RESHAPES)
        call.padding.axes.declare(joined(axis * repeats[dim]))
    return call.run()


@rule("constant_pad_nd")
def constant_pad(call: PaddedCall) -> Tensor:
    for place, rows in enumerate(call["pad"]):
        if rows and call.axes("self")[-1 - place // 2]:
            raise Refusal(_SLICES)
    return call.run()


def _bounds(size: int, start: int | None, end: int | None) -> tuple[int, int]:
    first, last, _ = slice(start, end).indices(size)
    return first, max(first, last)


def _check_slice(axes: Axes, axis: Axis, plain: tuple[int, int], padded: tuple[int, int]) -> None:
    """Allows whole spans, or a run of one span's rows that starts at a fixed place."""
    start, end = zip(plain, padded, strict=True)
    borders = [(0, 0), *[axes.pair(axis[:k]) for k in range(1, len(axis) + 1)]]
    if start in borders and end in borders:
        axes.declare(joined(axis[borders.index(start) : borders.index(end)]))
        return
    last = axes.of(*end) or (fixed(end[0]),)
    if start[0] != start[1] or len(last) > 1 or end[1] > borders[1][1]:
        raise Refusal(_SLICES)
    axes.limits |= {(fixed(start[0]), last[0]), (last[0], axis[0])}
    axes.declare(joined([last[0]._replace(extra=last[0].extra - start[0])]))


@rule("slice slice_backward", sized="start end input_sizes", always=True)
def slice_(call: PaddedCall) -> Tensor:
    shapes = (
        call.pair("input_sizes") if call["self"] is None else [t.shape for t in call.pair("self")]
    )
    sizes = [shape[call["dim"]] for shape in shapes]
    plain, padded = map(_bounds, sizes, call.pair("start"), call.pair("end"))
    if axis := call.padding.axes.of(*sizes):
        if call["step"] != 1:
            raise Refusal(_SLICES)
        _check_slice(call.padding.axes, axis, plain, padded)
    elif plain != padded or {"start", "end"} & {*call.moved()}:
        _check_table_slice(call, sizes[0], plain, padded)
    if call["self"] is not None:
        return call.run()
    if [plain, padded] == [(0, size) for size in sizes] and call["step"] == 1:
        return call["grad_output"].clone(memory_format=torch.contiguous_format)
    # The slice's padding would land on live rows behind it.
    return call.run(grad_output=call.filled("grad_output", 0, [call.dim("grad_output")]))


def _check_table_slice(call: PaddedCall, size: int, *bounds: tuple[int, int]) -> None:
    """As `table[:num_nodes]`, which must have room for the padded rows too."""
    ends = call.pair("end")
    if "start" in call.moved() or max(ends) > size or min(ends) < 0 or call["step"] != 1:
        raise Refusal(_SLICES)
    _check_slice(call.padding.axes, call.padding.axes.of(*ends), *bounds)


@rule("split_with_sizes unsafe_split_with_sizes", sized="split_sizes")
def split(call: PaddedCall) -> Any:
    if axis := call.axes("self")[call["dim"]]:
        ends = [itertools.accumulate(sizes, initial=0) for sizes in call.pair("split_sizes")]
        for plain, padded in zip(*map(itertools.pairwise, ends), strict=True):
            _check_slice(call.padding.axes, axis, plain, padded)
    elif call.moved():
        raise Refusal(_SLICES)
    return call.run()


@rule("select select_backward", sized="input_sizes")
def select(call: PaddedCall) -> Tensor:
    shapes = (
        call.pair("input_sizes") if call["self"] is None else [t.shape for t in call.pair("self")]
    )
    if axis := call.padding.axes.of(*[shape[call["dim"]] for shape in shapes]):
        if call["index"] < 0:
            raise Refusal(_SLICES)
        call.padding.axes.limits.add((fixed(call["index"] + 1), axis[0]))
    return call.run()


@rule(
    """unbind split unsafe_split sort topk kthvalue mode median cumprod cummax cummin logcumsumexp
    flip roll glu glu_backward linalg_cross"""
)
def along_other_dims(call: PaddedCall) -> Any:
    dims, axes = call["dims"] if call["dim"] is None else [call["dim"]], call.axes("self")
    if not dims or any(axes[dim] for dim in dims):
        raise Refusal(MIXES_ROWS)
    return call.run()


@rule("cumsum")
def cumsum(call: PaddedCall) -> Tensor:
    """Padding that comes last reaches no live row."""
    return call.run() if len(call.axes("self")[call["dim"]]) == 1 else along_other_dims(call)
