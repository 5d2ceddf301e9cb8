"""The pattern of a torch sparse matrix, as edges from its columns to its rows. A COO tensor
may have a third axis, of relations."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers.graph._cache import cached
from gnnlayers.graph._ptr import expand_ptr
from gnnlayers.graph.build_csr import checked_index
from gnnlayers.graph.csr import CSR


def as_matrix(name: str, value: Any, axes: int = 2, *, features: bool = False) -> Tensor:
    """A CSR matrix, or a COO one with its duplicates added up. With `features`, an entry may be a
    tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a sparse tensor, got {type(value).__name__}")
    if value.layout not in (torch.sparse_csr, torch.sparse_coo):
        raise ValueError(f"{name} must be a sparse CSR or COO tensor, got {value.layout}")
    if value.dim() - features * value.dense_dim() != axes or value.sparse_dim() != axes:
        count = "two" if axes == 2 else "three"
        raise ValueError(
            f"{name} must have {count} sparse axes and no other, got {list(value.shape)}"
        )
    return value.coalesce() if value.is_sparse and not value.is_coalesced() else value


def index_tensors(matrix: Tensor) -> tuple[Tensor, ...]:
    """COO's rows or CSR's row pointers, the columns, and perhaps the relations."""
    if matrix.is_sparse:
        return matrix._indices().unbind()
    return matrix.crow_indices(), matrix.col_indices()


def _build(
    first: Tensor, columns: Tensor, relations: Tensor | None, name: str, coo: bool, *size: int
) -> CSR:
    if coo:
        # torch takes `is_coalesced=True` on trust, so the order is not relied on.
        rows = checked_index(first, f"{name}'s rows", size[0])
    else:
        where = columns.shape[0], columns.device
        rows = expand_ptr(f"{name}'s crow_indices", first, size[0], *where, of=f"{name}'s shape")
        rows = rows if modes.can_read(rows) else rows.clamp(0, size[0] - 1)
    indices = {"target": rows, "source": checked_index(columns, f"{name}'s columns", size[1])}
    if relations is not None:
        indices["relation"] = checked_index(relations, f"{name}'s relations", size[2])
    return CSR(indices, dict(zip(indices, size, strict=False)), ordered=() if coo else ("target",))


def _by_storage(matrix: Tensor, name: str) -> CSR:
    """Matrices that differ in their values alone share one pattern."""
    first, columns, *relations = index_tensors(matrix)

    def still_holds(pattern: CSR) -> bool:
        # A sparse tensor's indices do not share the version of the tensors that it was made from.
        own = pattern.indices["target"] if matrix.is_sparse else pattern.rowptr
        differs = (own != first).any() | (pattern.indices["source"] != columns).any()
        for relation in relations:
            differs |= (pattern.indices["relation"] != relation).any()
        return not differs

    return cached(
        _build,
        [first, columns, relations[0] if relations else None],
        name,
        matrix.is_sparse,
        *matrix.shape,
        device=matrix.device,
        owners=[first.untyped_storage(), columns.untyped_storage()],
        still_holds=None if matrix.is_cpu else still_holds,  # the CPU has its checksums
    )


def pattern_of(name: str, matrix: Tensor) -> CSR:
    """The entries of what `as_matrix` gave, in their order."""
    if matrix.is_cpu:
        return _by_storage(matrix, name)
    return cached(_by_storage, [matrix], name, device=matrix.device)
