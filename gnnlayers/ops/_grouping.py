"""Brings torch-scatter's arguments to the kernels' form: a matrix, and a CSR of its rows.

The axes along which an index varies become the rows, and all the others the columns.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import (
    FLOATS,
    INTEGERS,
    as_count,
    check_index,
    check_shape,
    check_tensor,
    dense,
    modes,
    reshaped_result,
)
from gnnlayers.graph import (
    CSR,
    cached,
    check_inferred,
    check_ranges,
    check_size,
    checked_index,
    count_below,
    index_csr,
    inferred_sizes,
)


class Grouping(NamedTuple):
    csr: CSR  # an edge from each row to its group
    dim: int
    order: list[int]  # of the axes: those of a batch of indices, `dim`, and the columns'
    shape: Sequence[int]  # of the elements
    groups: int  # along `dim`

    def _arranged(self, along_dim: int) -> list[int]:
        return [along_dim if axis == self.dim else self.shape[axis] for axis in self.order]

    def rows(self, tensor: Tensor) -> Tensor:
        """Of the elements or of the groups."""
        sizes, leading = self._arranged(tensor.shape[self.dim]), self.order.index(self.dim) + 1
        shape = math.prod(sizes[:leading]), math.prod(sizes[leading:])
        return tensor.permute(self.order).reshape(shape)

    def _restored(self, rows: Tensor, along_dim: int) -> Tensor:
        if self.order == [0, 1] and self.dim == 0:
            return rows
        if self.order == sorted(self.order):
            return reshaped_result(rows, self._arranged(along_dim))
        out = rows.view(self._arranged(along_dim)).movedim([*range(len(self.order))], self.order)
        return out.clone(memory_format=torch.contiguous_format)

    def of_groups(self, rows: Tensor) -> Tensor:
        return self._restored(rows, self.groups)

    def of_elements(self, rows: Tensor) -> Tensor:
        return self._restored(rows, self.shape[self.dim])


def as_values(name: str, value: Any, needs_floats: bool = False) -> Tensor:
    check_tensor(name, value := dense(value))
    if value.dtype not in FLOATS and (needs_floats or value.dtype not in (*INTEGERS, torch.bool)):
        wanted = "floating-point" if needs_floats else "real"
        raise ValueError(f"{name} must be {wanted}, got {value.dtype}")
    if value.dim() == 0:
        raise ValueError(f"{name} must have an axis to group along")
    return value


def check_out(out: Any, like: Tensor, dim: int, size: int | None) -> None:
    """It is as `like`, but for its size along `dim`."""
    check_tensor("out", out, like.device)
    check_shape("out", out, (*like.shape[:dim], size, *like.shape[dim + 1 :]))
    if out.dtype != like.dtype:
        raise ValueError(f"out must be {like.dtype} like src, got {out.dtype}")


def as_dim(dim: Any, axes: int) -> int:
    if not isinstance(dim, int) or not -axes <= dim < axes:
        raise ValueError(f"dim must be an integer in [{-axes}, {axes}), got {dim!r}")
    return dim % axes


def last_axis(name: str, index: Any, src: Tensor) -> int:
    """Along which the segment ops group."""
    check_tensor(name, index, src.device)
    if not 1 <= index.dim() <= src.dim():
        raise ValueError(f"{name} must have from 1 to {src.dim()} axes like src, got {index.dim()}")
    return index.dim() - 1


def _spread(name: str, index: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """A vector lies along `dim`. Any other index lines up with the first axes."""
    before = dim if index.dim() == 1 else 0
    sizes = [*[1] * before, *index.shape, *[1] * (len(shape) - before - index.dim())]
    if len(sizes) > len(shape) or any(a != 1 and a != b for a, b in zip(sizes, shape, strict=True)):
        raise ValueError(
            f"{name} must broadcast to {list(shape)} for dim {dim}, got {list(index.shape)}"
        )
    return index.view(sizes).expand(shape)


def _batched(spread: Tensor, dim: int) -> tuple[Tensor, list[int]]:
    """The index as [batch, its size along `dim`], and the order of the axes."""
    others = [axis for axis in range(spread.dim()) if axis != dim]
    varying = [a for a in others if spread.shape[a] != 1 and spread.stride(a) != 0]
    order = [*varying, dim, *[axis for axis in others if axis not in varying]]
    spread = spread.permute(order)
    batch, length = math.prod(spread.shape[: len(varying)]), spread.shape[len(varying)]
    if 0 in spread.shape[len(varying) + 1 :]:  # no columns, so no value of it matters
        return spread.new_full((batch, length), -1, dtype=torch.int64), order
    first_column: Any = ..., *[0] * (len(others) - len(varying))
    return spread[first_column].reshape(batch, length), order


def _numbered_apart(groups: Tensor, count: int) -> CSR:
    """Of [batch, elements], in which -1 is no group."""
    starts = torch.arange(groups.shape[0], device=groups.device)[:, None] * count
    keys = torch.where(groups < 0, -1, groups + starts).flatten().int()
    return CSR.of_index(keys, groups.shape[0] * count)


def _inferred_size(index: Tensor) -> int:
    if modes.is_traced() and not modes.is_jit_traced():
        raise ValueError("dim_size must be given under tracing or capture")
    (size,) = inferred_sizes([index])
    check_inferred("index", size, index.numel(), "give dim_size")
    return size


def by_index(shape: Sequence[int], index: Any, dim: int, groups: Any, device: Any) -> Grouping:
    """Of elements in that shape. By default there is a group for each number up to the largest."""
    check_index("index", index, (None,) * getattr(index, "ndim", 1), device)
    batched, order = _batched(_spread("index", index, shape, dim), dim)
    groups = cached(_inferred_size, [index], device=device) if groups is None else groups
    groups = as_count("dim_size", groups)
    if 0 in shape:
        csr = _numbered_apart(batched, groups)
    elif len(batched) != 1:
        check_size("dim_size", len(batched) * groups)
        checked = checked_index(batched.flatten(), "index", groups)
        csr = _numbered_apart(checked.view(batched.shape), groups)
    else:  # the cache knows the caller's own tensor
        own = index if index.numel() == shape[dim] else batched
        csr = index_csr("index", own, own.shape, groups, device)
    return Grouping(csr, dim, order, shape, groups)


def _of_ptr(indptr: Tensor, shape: Sequence[int], dim: int) -> Grouping:
    length, groups = shape[dim], max(indptr.shape[-1] - 1, 0)
    wanted = (*shape[:dim], indptr.shape[-1], *shape[dim + 1 :])
    batched, order = _batched(_spread("indptr", indptr, wanted, dim), dim)
    if indptr.is_cpu and modes.can_read(indptr) and indptr.numel():
        if (indptr.diff() < 0).any():
            raise ValueError("indptr must not decrease")
        check_ranges(["indptr"], [indptr], [length + 1])
    batch, offsets = batched.shape
    check_size("indptr", batch * offsets)
    numbers = torch.arange(batch, device=indptr.device)[:, None]
    passed = count_below((batched + numbers * length).flatten(), batch * length, or_equal=True)
    found = passed.view(batch, length) - numbers * offsets - 1
    csr = _numbered_apart(found.masked_fill(found >= groups, -1), groups)
    return Grouping(csr, dim, order, shape, groups)


def by_ptr(shape: Sequence[int], indptr: Any, dim: int, device: Any) -> Grouping:
    """Elements before its first offset or behind its last are in no group."""
    check_index("indptr", indptr, (None,) * (dim + 1), device)
    return cached(_of_ptr, [indptr], tuple(shape), dim, device=device)
