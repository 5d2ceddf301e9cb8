"""Takes the values out of a sparse matrix and puts others into its pattern, differentiably.

Torch's own ways build a dense matrix in backward, or have no second derivative.
"""

from typing import Any

import torch
from torch import Tensor

from gnnlayers.graph import as_matrix, index_tensors, pattern_of


def _assemble(like: Tensor, values: Tensor) -> Tensor:
    if like.is_sparse:
        return torch.sparse_coo_tensor(
            like._indices(), values, like.shape, is_coalesced=True, check_invariants=False
        )
    rowptr, columns = index_tensors(like)
    return torch.sparse_csr_tensor(rowptr, columns, values, like.shape, check_invariants=False)


def _coordinates(name: str, matrix: Tensor) -> tuple[Tensor, ...]:
    indices = pattern_of(name, matrix).indices
    return tuple(indices[name] for name in ("target", "source", "relation")[: matrix.dim()])


def _keys(matrix: Tensor) -> Tensor:
    keys, *rest = _coordinates("a sparse gradient", matrix)
    for size, index in zip(matrix.shape[1:], rest, strict=True):
        keys = keys.long() * size + index
    return keys


def _values_at(like: Tensor, matrix: Tensor) -> Tensor:
    """The values of a dense or sparse matrix at the entries of `like`."""
    if matrix.layout == torch.strided:
        return matrix[_coordinates("mask", like)]
    if matrix.layout != torch.sparse_csr:
        matrix = matrix if matrix.is_sparse else matrix.to_sparse()
        matrix = as_matrix("a sparse gradient", matrix, like.dim())
    values = values_of(matrix)
    pairs = zip(index_tensors(like), index_tensors(matrix), strict=True)
    if like.layout == matrix.layout and all(a.is_set_to(b) for a, b in pairs):
        return values
    wanted, (keys, order) = _keys(like), _keys(matrix).sort()
    if len(keys) == 0:
        return values.new_zeros(wanted.shape)
    places = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    return torch.where(keys[places] == wanted, values[order[places]], 0)


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        ctx.like = matrix.detach()
        return ctx.like.values().clone()  # a view of a sparse tensor cannot be given a history

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return with_values(ctx.like, grad)


class _Matrix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, like: Tensor, values: Tensor) -> Tensor:
        ctx.like = like
        return _assemble(like, values.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _values_at(ctx.like, grad)


def values_of(matrix: Tensor) -> Tensor:
    tracked = matrix.requires_grad and torch.is_grad_enabled()
    return _Values.apply(matrix) if tracked else matrix.values()


def with_values(like: Tensor, values: Tensor) -> Tensor:
    """A matrix with the layout and the pattern of `like`."""
    if values.requires_grad and torch.is_grad_enabled():
        return _Matrix.apply(like.detach(), values)
    return _assemble(like, values.contiguous())
