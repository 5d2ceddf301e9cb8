"""torch-scatter's ops on sorted elements. They group along the last axis of their index."""

from typing import Any

from torch import Tensor

from gnnlayers._backend import as_choice, modes
from gnnlayers.ops._grouping import Grouping, as_values, by_index, by_ptr, check_out, last_axis
from gnnlayers.ops._reductions import Reduced, gathered, reduced

__all__ = [
    "gather_coo",
    "gather_csr",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]


_REDUCERS = "sum", "mean", "min", "max"


def _coo(src: Any, index: Any, out: Any, size: Any, reduce: str, locates: bool = False) -> Reduced:
    dim = last_axis("index", index, src := as_values("src", src))
    if out is not None:
        check_out(out, src, dim, None)
    grouping = by_index(src.shape, index, dim, size if out is None else out.shape[dim], src.device)
    return reduced(src, grouping, reduce, out, locates, "trunc")


def _csr(src: Any, indptr: Any, out: Any, reduce: str, locates: bool = False) -> Reduced:
    dim = last_axis("indptr", indptr, src := as_values("src", src))
    grouping = by_ptr(src.shape, indptr, dim, src.device)
    if out is not None:
        check_out(out, src, dim, grouping.groups)
    found = reduced(src, grouping, reduce, None, locates, "trunc")
    return found if out is None else found._replace(values=out.copy_(found.values))


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """`scatter` along the last axis of `index`, by sum, mean, min or max. The mean of integers is
    rounded toward zero.

    >>> segment_coo(torch.tensor([[1, 2], [3, 4], [5, 6]]), torch.tensor([0, 0, 1])).tolist()
    [[4, 6], [5, 6]]
    """
    return _coo(src, index, out, dim_size, as_choice("reduce", reduce, _REDUCERS)).values


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """See `segment_coo`."""
    return segment_coo(src, index, out, dim_size, "sum")


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """See `segment_coo`."""
    return segment_coo(src, index, out, dim_size, "mean")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """With the positions, as `scatter_min` gives them."""
    return _coo(src, index, out, dim_size, "min", locates=True)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """With the positions, as `scatter_max` gives them."""
    return _coo(src, index, out, dim_size, "max", locates=True)


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """`out[s] = REDUCE of src[indptr[s]:indptr[s + 1]]`, by sum, mean, min or max.

    Leading axes of `indptr` broadcast to those of `src`. `out` is only written. Empty groups, ties
    and integers are as in `segment_coo`. An `indptr` on a GPU is not checked.

    >>> segment_csr(torch.tensor([1.0, 2, 3]), torch.tensor([0, 0, 2, 3]), reduce="max").tolist()
    [0.0, 2.0, 3.0]
    """
    return _csr(src, indptr, out, as_choice("reduce", reduce, _REDUCERS)).values


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """See `segment_csr`."""
    return segment_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """See `segment_csr`."""
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """With the positions, as `scatter_min` gives them."""
    return _csr(src, indptr, out, "min", locates=True)


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """With the positions, as `scatter_max` gives them."""
    return _csr(src, indptr, out, "max", locates=True)


segment_add_coo, segment_add_csr = segment_sum_coo, segment_sum_csr


def _gather(src: Tensor, grouping: Grouping, out: Any) -> Tensor:
    if out is not None:
        check_out(out, src, grouping.dim, grouping.shape[grouping.dim])
    found = grouping.of_elements(gathered(grouping.csr, grouping.rows(src)))
    return found if out is None else out.copy_(found)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """`out[j] = src[index[j]]`, along the last axis of `index`. Its gradient has a fixed order.

    >>> gather_coo(torch.tensor([1.0, 2]), torch.tensor([0, 0, 1])).tolist()
    [1.0, 1.0, 2.0]
    """
    dim = last_axis("index", index, src := as_values("src", src))
    shape = *src.shape[:dim], index.shape[-1], *src.shape[dim + 1 :]
    return _gather(src, by_index(shape, index, dim, src.shape[dim], src.device), out)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """`out[indptr[s]:indptr[s + 1]] = src[s]`, and 0 elsewhere. Without `out` it reads its size.

    >>> gather_csr(torch.tensor([1.0, 2]), torch.tensor([0, 2, 3])).tolist()
    [1.0, 1.0, 2.0]
    """
    dim = last_axis("indptr", indptr, src := as_values("src", src))
    if src.shape[dim] != max(indptr.shape[-1] - 1, 0):
        raise ValueError(f"indptr must have {src.shape[dim] + 1} offsets, got {indptr.shape[-1]}")
    if out is not None:
        check_out(out, src, dim, None)
        length = out.shape[dim]
    else:
        length = max([0, *modes.read(indptr.flatten()[-1:].long())])
    shape = *src.shape[:dim], length, *src.shape[dim + 1 :]
    return _gather(src, by_ptr(shape, indptr, dim, src.device), out)
