"""torch-scatter's `scatter` and what is made of it, with its names, arguments and rules."""

from typing import Any, cast

import torch
from torch import Tensor

from gnnlayers._backend import accumulator, as_choice, snapshot
from gnnlayers._primitives import Message, Operand, sddmm, softmax
from gnnlayers._primitives import scatter as scatter_rows
from gnnlayers.graph import CSR, EDGE, TARGET
from gnnlayers.ops import segment
from gnnlayers.ops._grouping import Grouping, as_dim, as_values, by_index, check_out
from gnnlayers.ops._reductions import Reduced, counts, reduced

__all__ = [
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
]


def _grouped(src: Tensor, index: Any, dim: Any, out: Any, dim_size: Any) -> Grouping:
    dim = as_dim(dim, src.dim())
    if out is not None:
        check_out(out, src, dim, None)
    return by_index(src.shape, index, dim, dim_size if out is None else out.shape[dim], src.device)


def _scatter(
    src: Any, index: Any, dim: Any, out: Any, dim_size: Any, reduce: str, locates: bool = False
) -> Reduced:
    src = as_values("src", src)
    return reduced(src, _grouped(src, index, dim, out, dim_size), reduce, out, locates, "floor")


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """`out[i] = REDUCE of src[j] where index[j] == i`, along the axis `dim`, in a fixed order.

    Args:
        src: Floats or integers.
        index: Integers that broadcast to `src`. A vector lies along `dim`, and any other shape
            lines up with the first axes. The sorting of a vector is cached.
        out: Counts as one more element of each group, but not in a mean's divisor. It is
            overwritten and returned.
        dim_size: The number of groups; by default that of `out`, or the largest index plus one.
        reduce: sum, mul, mean, min or max. An empty product is 1, and any other empty group 0. The
            mean of integers is rounded down. The first of tied extremes gets the gradient.

    >>> scatter(torch.tensor([1.0, 2, 3]), torch.tensor([2, 0, 2]), reduce="mean").tolist()
    [2.0, 0.0, 2.0]
    """
    reduce = as_choice("reduce", reduce, ("sum", "mul", "mean", "min", "max"))
    return _scatter(src, index, dim, out, dim_size, reduce).values


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """See `scatter`."""
    return scatter(src, index, dim, out, dim_size, "sum")


def scatter_add(
    x: Any = None,
    idx: Any = None,
    m: int | None = None,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    src: Any = None,
    index: Any = None,
    dim: int | None = None,
) -> Tensor:
    """Both DGL's op of this name and torch-scatter's, which is `scatter_sum`.

    `scatter_add(x, idx, m)` with a positive m and no other argument is DGL's: it adds up the rows
    of x by `idx`, into m rows. Any other call is torch-scatter's, whose third argument is `dim`.

    >>> x, index = torch.tensor([1.0, 2, 3]), torch.tensor([2, 0, 2])
    >>> scatter_add(x, index, 4).tolist(), scatter_add(x, index, dim=0).tolist()
    ([2.0, 0.0, 4.0, 0.0], [2.0, 0.0, 4.0])
    """
    for first, second, name in ((x, src, "src"), (idx, index, "index"), (m, dim, "dim")):
        if first is not None and second is not None:
            raise TypeError(f"{name} is given twice")
    is_dgls = m is not None and all(each is None for each in (out, dim_size, src, index))
    if is_dgls and not (type(m) is int and m <= 0):
        try:
            return segment.scatter_add(x, idx, cast(int, m))
        except ValueError as error:
            if type(m) is int and m < getattr(x, "ndim", 0):
                error.args = (f"{error}; if {m} is meant as an axis, write dim={m}",)
            raise
    axis = next(each for each in (m, dim, -1) if each is not None)
    return scatter_sum(src if x is None else x, index if idx is None else idx, axis, out, dim_size)


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """See `scatter`. It has no second derivative."""
    return scatter(src, index, dim, out, dim_size, "mul")


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """See `scatter`."""
    return scatter(src, index, dim, out, dim_size, "mean")


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """See `scatter_max`."""
    return _scatter(src, index, dim, out, dim_size, "min", locates=True)


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """As `scatter`, with each winner's position along `dim`, or `src.size(dim)` if there is none.

    >>> [t.tolist() for t in scatter_max(torch.tensor([-3, -1, -2]), torch.tensor([0, 0, 2]))]
    [[-1, 0, -2], [1, 3, 2]]
    """
    return _scatter(src, index, dim, out, dim_size, "max", locates=True)


def _wide_rows(src: Any, index: Any, dim: Any, out: Any, dim_size: Any) -> tuple[Grouping, Tensor]:
    src = as_values("src", src, needs_floats=True)
    grouping = _grouped(src, index, dim, out, dim_size)
    return grouping, grouping.rows(src).to(accumulator(src.dtype))


def _less(csr: CSR, rows: Tensor, of_groups: Tensor) -> Tensor:
    return sddmm(csr, Message("sub", Operand(rows, EDGE), Operand(of_groups, TARGET)))


def _shift(csr: CSR, rows: Tensor) -> Tensor:
    """Each group's largest, to take off before an `exp`. An infinite one would make a NaN."""
    return scatter_rows(csr, rows.detach(), "max").nan_to_num(torch.nan, 0, 0)


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax within each group of `scatter`. A group that is all -inf gives zeros.

    >>> scatter_softmax(torch.zeros(3), torch.tensor([2, 0, 2])).tolist()
    [0.5, 1.0, 0.5]
    """
    grouping, rows = _wide_rows(src, index, dim, None, dim_size)
    out = softmax(grouping.csr, snapshot(rows))
    return grouping.of_elements(out.to(src.dtype, copy=out.requires_grad))


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`, with `eps` added to each group's sum."""
    grouping, rows = _wide_rows(src, index, dim, None, dim_size)
    shifted = _less(csr := grouping.csr, rows, _shift(csr, rows))
    out = _less(csr, shifted, (scatter_rows(csr, shifted.exp()) + eps).log())
    return grouping.of_elements(out.to(src.dtype))


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """`log(sum of exp(src))` for each group of `scatter`; 0 for one that is empty or all -inf."""
    grouping, rows = _wide_rows(src, index, dim, out, dim_size)
    shift = _shift(csr := grouping.csr, rows)
    total = scatter_rows(csr, _less(csr, rows, shift).exp_())
    found, is_empty = (total + eps).log() + shift, total == 0
    if out is None:
        return grouping.of_groups(found.masked_fill(is_empty, 0).to(src.dtype))
    start = grouping.rows(out).to(rows.dtype, copy=True)
    return out.copy_(grouping.of_groups(torch.where(is_empty, start, start.logaddexp(found))))


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The standard deviation of each group of `scatter`, with 1e-6 added to its divisor.

    `out` gains the squared deviations, and what it held counts among them.
    """
    src = as_values("src", src)
    src = src if src.is_floating_point() or out is not None else src.to(torch.get_default_dtype())
    grouping, rows = _wide_rows(src, index, dim, out, dim_size)
    deviations = _less(csr := grouping.csr, rows, scatter_rows(csr, rows, "mean"))
    squares = scatter_rows(csr, deviations.square())
    if out is not None:
        squares = squares + grouping.rows(out)
        out.copy_(grouping.of_groups(squares.clone()))
    variance = squares / ((counts(csr) - int(unbiased)).clamp(min=1).to(rows.dtype) + 1e-6)
    # The root has no derivative at 0, which a group of one element has.
    root = variance.masked_fill(variance == 0, 1).sqrt().masked_fill(variance == 0, 0)
    return grouping.of_groups(root.to(src.dtype))
