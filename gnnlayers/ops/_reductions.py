"""torch-scatter's reductions, of a matrix's rows by a CSR."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import FLOATS, accumulator, dense, modes, snapshot, wants_gradient
from gnnlayers._compiler import first_extremes
from gnnlayers._primitives import gather, scatter
from gnnlayers.graph import CSR, TARGET
from gnnlayers.ops._grouping import Grouping

_OF_TORCH = {"sum": "sum", "mul": "prod", "min": "amin", "max": "amax"}


class Reduced(NamedTuple):
    values: Tensor
    positions: Any  # of a min or a max, if they were asked for


def _of_integers(csr: CSR, rows: Tensor, reduce: str, from_zero: bool = False) -> Tensor:
    """They have no rounding, so torch's atomics give the same result in any order."""
    # The last row takes those of no group.
    index = csr.index(TARGET).long().remainder(csr.size(TARGET) + 1)[:, None].expand_as(rows)
    out = rows.new_full(
        (csr.size(TARGET) + 1, rows.shape[1]), int(reduce == "mul"), dtype=torch.int64
    )
    out.scatter_reduce_(0, index, rows.long(), _OF_TORCH[reduce], include_self=from_zero)
    return out[:-1].to(rows.dtype, copy=True)


def gathered(csr: CSR, groups: Tensor) -> Tensor:
    """Each row's group's value; 0 for a row of none."""
    if groups.dtype in FLOATS:
        return gather(csr, groups)
    return torch.cat([groups, groups.new_zeros(1, groups.shape[1])])[csr.index(TARGET)]


def _product(csr: CSR, rows: Tensor) -> Tensor:
    """SpMM has no such reducer, but torch's has a fixed order on sorted rows."""
    wide = rows.to(accumulator(rows.dtype))
    wide = wide.clone() if csr.perm is None else wide.index_select(0, csr.perm)
    if not (wide.numel() and csr.size(TARGET)):
        return rows.sum() + rows.new_ones(csr.size(TARGET), rows.shape[1])
    out = torch.segment_reduce(wide, "prod", offsets=csr.rowptr, unsafe=True, initial=1)
    return out.to(rows.dtype, copy=True)


def counts(csr: CSR) -> Tensor:
    return csr.rowptr.diff()[:, None]


def _plain(csr: CSR, rows: Tensor, reduce: str) -> Tensor:
    if rows.dtype not in FLOATS:
        return _of_integers(csr, rows, reduce)
    return _product(csr, rows) if reduce == "mul" else scatter(csr, rows, reduce)


def _mean(csr: CSR, rows: Tensor, start: Tensor | None, rounding: str) -> Tensor:
    is_float = rows.dtype in FLOATS
    if is_float and start is None:
        return scatter(csr, rows, "mean")
    total = _plain(csr, rows.to(accumulator(rows.dtype) if is_float else torch.int64), "sum")
    total = total if start is None else total + start
    mean = total.div(counts(csr).clamp(min=1), rounding_mode=None if is_float else rounding)
    return mean.to(rows.dtype)


def _first_positions(csr: CSR, rows: Tensor, extremes: Tensor) -> Tensor:
    count = rows.shape[0]
    if rows.dtype in FLOATS and rows.numel() and extremes.numel() and modes.is_eager():
        return first_extremes(csr, rows, extremes)
    numbers = torch.arange(count, device=rows.device)[:, None]
    wins = (rows == gathered(csr, extremes)) | rows.isnan()
    return count - _of_integers(csr, torch.where(wins, count - numbers, 0), "max", True)


class _Winners(torch.autograd.Function):
    """Gives values the history of the elements that they are. It saves no element."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, found: Reduced) -> Tensor:
        ctx.count = rows.shape[0]
        ctx.save_for_backward(found.positions.clone())  # the caller may edit theirs
        return found.values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        padded = dense(grad).new_zeros(ctx.count + 1, grad.shape[1])
        return padded.scatter_(0, *ctx.saved_tensors, dense(grad))[:-1], None


def _extreme(csr: CSR, rows: Tensor, reduce: str, start: Tensor | None, locates: bool) -> Reduced:
    """The first of tied rows wins, and gets the whole gradient."""
    values, count = _plain(csr, rows.detach(), reduce), rows.shape[0]
    # What is traced without a gradient may be run with one.
    tracks = rows.dtype in FLOATS and (wants_gradient(rows) or not modes.is_eager())
    positions: Any = _first_positions(csr, rows, values) if tracks or locates else None
    if tracks and modes.is_eager():
        values = _Winners.apply(rows, Reduced(values, positions))
    elif tracks:
        values = torch.nn.functional.pad(rows, (0, 0, 0, 1)).gather(0, positions)
    if start is None:
        return Reduced(values, positions)
    beats = (values < start if reduce == "min" else values > start) | values.isnan()
    beats = beats & (counts(csr) > 0)
    positions = None if positions is None else torch.where(beats, positions, count)
    return Reduced(torch.where(beats, values, start), positions)


def reduced(
    src: Tensor, grouping: Grouping, reduce: str, out: Tensor | None, locates: bool, rounding: str
) -> Reduced:
    """What `out` holds counts as one more element of each group, and is then replaced.
    `rounding` is that of a mean of integers."""
    csr, rows = grouping.csr, grouping.rows(src)
    positions: Any = None
    start = None if out is None else grouping.rows(out)
    if reduce in ("min", "max"):
        values, positions = _extreme(csr, rows, reduce, start, locates)
    elif reduce == "mean":
        values = _mean(csr, rows, start, rounding)
    elif start is None:
        values = _plain(csr, rows, reduce)
    else:
        own = _plain(csr, rows, reduce)
        values = own + start if reduce == "sum" else own * snapshot(start, own)
    values = grouping.of_groups(values)
    if locates and rows.shape[0] != (length := src.shape[grouping.dim]):  # a batch of indices
        positions = torch.where(positions < rows.shape[0], positions % max(length, 1), length)
    positions = grouping.of_groups(positions) if locates else None
    return Reduced(values if out is None else out.copy_(values), positions)
