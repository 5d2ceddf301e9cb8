"""Products of torch's sparse CSR and COO matrices with dense ones."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import kernels, modes
from gnnlayers._backend.kernels import accumulator
from gnnlayers._backend.modules import SERVED
from gnnlayers._backend.tensors import are_readable
from gnnlayers.graph._cache import cached
from gnnlayers.graph._sparse import as_matrix, pattern_of
from gnnlayers.ops._broadcast import flat_rows
from gnnlayers.ops._checks import as_choice, as_factor, as_rows, autocast, check_factor
from gnnlayers.ops._edges import dot_edges, reduce_edges, wants_gradient
from gnnlayers.ops._message import EDGE, Message, Operand
from gnnlayers.ops._sparse_values import values_of, with_values

__all__ = ["generalized_spmm", "masked_matmul", "sparse_matmul"]

_ROW, _COLUMN = 1, 2


def _multiply(sparse: Any, name: str, dense: Any, reducer: str, mul: str) -> Tensor:
    sparse = as_matrix("sparse", sparse)
    dense, values = autocast(as_rows(name, dense, sparse.shape[1])), values_of(sparse)
    check_factor("sparse", values, (None,), dense)
    sides = {"target": True, "source": wants_gradient(dense)}
    edges = pattern_of("sparse", sparse).edges(sides, None)
    rhs = weight = None
    if mul == "add":
        rhs = Operand(values.to(dense.dtype)[:, None], EDGE)
    else:
        weight = Operand(values.to(accumulator(dense.dtype)), EDGE)

    def run(rows: Tensor) -> Tensor:
        message = Message("copy" if rhs is None else "add", Operand(rows, _COLUMN), rhs, weight)
        return reduce_edges(
            edges, message, _ROW, reducer, finite_empty=reducer != "sum", split_ties=False
        )

    return flat_rows(dense, run)


def _layout(sparse: Tensor) -> Any:
    pattern = pattern_of("sparse", as_matrix("sparse", sparse))
    return pattern.edges({"target": True, "source": False}, None).grouped_by(_ROW)


def _multiply_directly(sparse: Any, dense: Any) -> Tensor | None:
    """A GPU's float32 product without gradients, at half of the general route's host time, which
    on a graph of a million edges is longer than the kernel's. None for any other call."""
    if not (
        modes.is_eager()
        and type(sparse) is type(dense) is Tensor
        and dense.is_cuda  # the CPU checks the indices at each call
        and sparse.layout == torch.sparse_csr
        and dense.layout == torch.strided
        and sparse.dtype == dense.dtype == torch.float32
        and (device := dense.device) == sparse.device
        and device in SERVED
        and len(shape := dense.shape) == len(size := sparse.shape) == 2
        and size[1] == shape[0]
        and not ((sparse.requires_grad or dense.requires_grad) and torch.is_grad_enabled())
        and not modes.any_autocast()
        and are_readable([dense, values := sparse.values()])
    ):
        return None
    grouping, rows_of = cached(_layout, [sparse], device=device)
    reads = [(dense, rows_of[_COLUMN]), None, (values, rows_of[EDGE]), None]
    out = dense.new_empty(size[0], shape[1])
    kernels.reduce((reads, "copy", "", None, (shape[1],)), "sum", grouping, [out])
    return out


def sparse_matmul(sparse: Tensor, dense: Tensor) -> Tensor:
    """`sparse @ dense`. The gradient of `sparse` has its layout and its pattern.

    Args:
        sparse: CSR or COO, [M, K].
        dense: [K, *].

    >>> sparse = torch.tensor([[1.0, 2], [0, 3]]).to_sparse()
    >>> sparse_matmul(sparse, torch.tensor([[1.0], [10]])).tolist()
    [[21.0], [30.0]]
    """
    out = _multiply_directly(sparse, dense)
    return _multiply(sparse, "dense", dense, "sum", "mul") if out is None else out


def generalized_spmm(sparse: Tensor, input: Tensor, sum: str = "add", mul: str = "mul") -> Tensor:
    """`out[i] = sum over the entries (i, j) of mul(sparse[i, j], input[j])`.

    As in TorchDrug, an empty row's min is the dtype's largest finite number and its max the most
    negative one, and each of several tied extremes gets the whole gradient.

    Args:
        sparse: CSR or COO, [M, K]. Duplicate entries of a COO matrix are added up first.
        input: [K, *].
        sum: add, min or max.
        mul: mul or add.

    >>> sparse = torch.tensor([[1.0, 2], [0, 3]]).to_sparse()
    >>> generalized_spmm(sparse, torch.tensor([[1.0], [10]]), sum="min", mul="add").tolist()
    [[2.0], [13.0]]
    """
    sum = as_choice("sum", sum, ("add", "min", "max"))
    mul = as_choice("mul", mul, ("mul", "add"))
    return _multiply(sparse, "input", input, "sum" if sum == "add" else sum, mul)


def masked_matmul(x: Tensor, y: Tensor, mask: Tensor) -> Tensor:
    """`x @ y` at the entries of `mask`, as a sparse matrix in its layout.

    Args:
        x: [M, K].
        y: [K, N]. The transposed view of an [N, K] tensor is read in place; any other is copied.
        mask: CSR or COO, [M, N]. Its values do not matter.

    >>> x = torch.tensor([[1.0, 2], [3, 4]])
    >>> masked_matmul(x, x.T, torch.eye(2).to_sparse()).values().tolist()
    [5.0, 25.0]
    """
    mask = as_matrix("mask", mask)
    x = as_factor("x", x, (mask.shape[0], None))
    y = as_factor("y", y, (x.shape[1], mask.shape[1]), x)
    if mask.device != x.device:
        raise ValueError(f"mask must be on {x.device} like x, got {mask.device}")
    sides = {"target": wants_gradient(x), "source": wants_gradient(y)}
    edges = pattern_of("mask", mask).edges(sides, None)
    dots = dot_edges(edges, Message("copy", Operand(y.mT, _COLUMN)), Operand(x, _ROW))
    return with_values(mask, dots.to(x.dtype))
