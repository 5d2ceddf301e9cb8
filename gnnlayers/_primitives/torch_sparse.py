"""Torch's sparse matrices: their product, and their values taken out and put in.

Torch's own ways to the values build a dense matrix in backward, or have no second derivative.
"""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import core, modes, runs_direct
from gnnlayers._primitives.message import ABSENT, NO_EPILOGUE, NO_MASK, Message, Operand
from gnnlayers.graph import EDGE, SOURCE, as_matrix, index_tensors, pattern_of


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


def multiply_directly(sparse: Any, dense: Any) -> Tensor | None:
    """A GPU's float32 `sparse @ dense` without gradients, at half of the general route's host time,
    which on a graph of a million edges is as long as the kernel's. None for any other call."""
    if not (
        type(sparse) is type(dense) is Tensor
        and dense.is_cuda
        and sparse.layout == torch.sparse_csr
        and (sparse.dtype, sparse.device) == (dense.dtype, dense.device)
        and len(shape := dense.shape) == len(size := sparse.shape) == 2
        and (size[1], dense.dtype) == (shape[0], torch.float32)
        and not ((sparse.requires_grad or dense.requires_grad) and torch.is_grad_enabled())
        and not modes.any_autocast()
        and runs_direct([values := sparse.values(), dense])
    ):
        return None
    arrays, out = pattern_of("sparse", sparse).arrays, dense.new_empty(size[0], shape[1])
    message = Message("copy", Operand(dense, SOURCE), ABSENT, Operand(values, EDGE))
    core.on(out).spmm(arrays, None, message, NO_MASK, shape[1:], "sum", NO_EPILOGUE, 0.0, [out])
    return out
