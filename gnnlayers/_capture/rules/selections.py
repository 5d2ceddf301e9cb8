"""Ops whose shape or number comes from values. A selection's rows become a padded axis."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._capture.axes import Axis, fixed, joined, length
from gnnlayers._capture.dispatch import DATA_SHAPE, READS_VALUE
from gnnlayers._capture.refusal import Refusal
from gnnlayers._capture.rules.table import PaddedCall, rule


class Selection(NamedTuple):
    positions: list[Tensor]  # along each dim of the mask; anything in the padding
    axis: Axis


def _owners(call: PaddedCall, ends: Tensor, axis: Axis) -> Tensor:
    """For each row of the axis, the first of these running sums that lies beyond it."""
    rows = torch.arange(length(axis, call.padding.axes.capacities), device=ends.device)
    return torch.searchsorted(ends, rows, right=True)


def selected(call: PaddedCall, mask: Tensor, axes: list[Axis]) -> Selection:
    if not any(axes) and call.lookahead.is_constant(mask):
        return Selection([*mask.nonzero().T.contiguous()], ())
    flags = call.padding.filled(mask, axes).flatten()
    whole = axes[0] if mask.dim() == 1 else ()
    whole = whole if any(axes) else (fixed(len(flags)),)
    axis = call.lookahead.rows(flags.sum(), DATA_SHAPE, whole)
    if axis in (whole, (fixed(0),)):
        flat = torch.arange(length(axis, call.padding.axes.capacities), device=mask.device)
    else:
        flat = _owners(call, flags.cumsum(0), axis)
    steps = [math.prod(mask.shape[dim + 1 :]) for dim in range(mask.dim())]
    unraveled = (
        flat // max(step, 1) % max(size, 1) for step, size in zip(steps, mask.shape, strict=True)
    )
    return Selection([flat] if mask.dim() == 1 else [*unraveled], joined(axis))


def _is_constant(call: PaddedCall, name: str = "self") -> bool:
    return not call.is_padded() and call.lookahead.is_constant(call[name])


@rule("nonzero", always=True)
def nonzero(call: PaddedCall) -> Tensor:
    mask, axes = call["self"], call.axes("self")
    if _is_constant(call):
        return call.run()
    # Padding among the live rows would shift a position.
    if not axes or any(len(axis) > 1 for axis in axes) or call["out"] is not None:
        raise Refusal(DATA_SHAPE)
    return torch.stack(selected(call, mask != 0, axes).positions).T


@rule("_unique2", always=True)
def unique(call: PaddedCall) -> Any:
    x, axes, padding = call["self"], call.axes("self"), call.padding
    if _is_constant(call):
        return call.run()
    if x.is_floating_point() or x.dtype == torch.bool or not x.numel():
        raise Refusal(DATA_SHAPE)
    ordered, order = call.filled("self", torch.iinfo(x.dtype).max).flatten().sort()
    places = torch.arange(x.numel(), device=x.device)
    live = padding.elements(x.shape, axes) if any(axes) else x.numel()
    ends = (((ordered != ordered.roll(1)) | (places == 0)) & (places < live)).cumsum(0)
    axis = call.lookahead.rows(ends[-1], DATA_SHAPE)
    firsts = _owners(call, ends, axis)
    lasts = torch.searchsorted(ends, torch.arange(1, len(firsts) + 1, device=x.device), right=True)
    outs = (
        ordered[firsts.clamp(max=x.numel() - 1)],
        torch.empty_like(order).scatter_(0, order, ends - 1).view(x.shape),
        lasts.clamp(max=live) - firsts,
    )
    pairs = zip(outs, call.plain.result, strict=True)
    return tuple(out if plain.shape.numel() else out.new_empty(0) for out, plain in pairs)


@rule("repeat_interleave", sized="output_size", always=True)
def repeat_interleave(call: PaddedCall) -> Tensor:
    repeats, (own,) = call["repeats"], call.axes("repeats")
    if not call.moved() and _is_constant(call, "repeats"):
        return call.run()
    if len(own) > 1 or not len(repeats):
        raise Refusal(DATA_SHAPE)
    ends = call.filled("repeats").cumsum(0)
    if (size := call["output_size"]) is None:
        axis = call.lookahead.rows(ends[-1], DATA_SHAPE)
    else:
        axis = call.padding.axes.of(*call.pair("output_size")) or (fixed(size),)
    if len(axis) > 1:
        raise Refusal(DATA_SHAPE)
    return _owners(call, ends, axis).to(repeats.dtype)


@rule("_local_scalar_dense", always=True)
def item(call: PaddedCall) -> Any:
    number, kind = call["self"], type(call.plain.result)
    if kind not in (int, bool) or _is_constant(call):
        return call.run()
    axis = call.lookahead.number(number, READS_VALUE)
    return kind(length(axis, call.padding.axes.capacities))
