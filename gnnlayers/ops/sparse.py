"""Products of torch's sparse CSR and COO matrices with dense ones."""

from typing import Any

from torch import Tensor

from gnnlayers import _primitives
from gnnlayers._backend import (
    accumulator,
    as_choice,
    as_factor,
    as_rows,
    autocast,
    cast,
    check_factor,
)
from gnnlayers._primitives import ABSENT, Message, Operand, flat_rows, sddmm, spmm
from gnnlayers.graph import EDGE, SOURCE, TARGET, as_matrix, pattern_of

__all__ = ["generalized_spmm", "masked_matmul", "sparse_matmul"]


def _multiply(sparse: Any, name: str, dense: Any, reduce: str, mul: str) -> Tensor:
    sparse = as_matrix("sparse", sparse)
    dense, values = autocast(as_rows(name, dense, sparse.shape[1])), _primitives.values_of(sparse)
    check_factor("sparse", values, None, dense)
    adj, combine, rhs, weight = pattern_of("sparse", sparse), "copy", ABSENT, ABSENT
    if mul == "add":
        combine, rhs = "add", Operand(values.to(dense.dtype)[:, None], EDGE)
    else:
        weight = Operand(cast(values, accumulator(dense.dtype)), EDGE)

    def run(rows: Tensor) -> Tensor:
        message = Message(combine, Operand(rows, SOURCE), rhs, weight)
        return spmm(adj, message, reduce, finite_empty=reduce != "sum", split_ties=False)

    return flat_rows(dense, run)


def sparse_matmul(sparse: Tensor, dense: Tensor) -> Tensor:
    """`sparse @ dense`. The gradient of `sparse` has its layout and its pattern.

    Args:
        sparse: CSR or COO, [M, K].
        dense: [K, *].

    >>> sparse = torch.tensor([[1.0, 2], [0, 3]]).to_sparse()
    >>> sparse_matmul(sparse, torch.tensor([[1.0], [10]])).tolist()
    [[21.0], [30.0]]
    """
    out = _primitives.multiply_directly(sparse, dense)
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
    dots = sddmm(
        pattern_of("mask", mask), Message("copy", Operand(y.mT, SOURCE)), Operand(x, TARGET)
    )
    return _primitives.with_values(mask, dots.to(x.dtype))
