"""Matrix products in which rows of different types meet different matrices."""

from collections.abc import Sequence

from torch import Tensor

from gnnlayers import _primitives
from gnnlayers._backend import as_factor
from gnnlayers._primitives import Factors
from gnnlayers.graph import checked_ptr, index_csr

__all__ = ["gather_mm", "grouped_matmul", "segment_matmul"]


def _factors(x: Tensor, name: str, weight: Tensor, bias: Tensor | None) -> Factors:
    weight = as_factor(name, weight, (None, x.shape[1], None), x)
    if bias is not None:
        bias = as_factor("bias", bias, (weight.shape[0], weight.shape[2]), x)
    return Factors(x, weight, bias)


def segment_matmul(
    inputs: Tensor, ptr: Tensor, other: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`out[i] = inputs[i] @ other[t] + bias[t]` for the rows `ptr[t] <= i < ptr[t + 1]`.

    Args:
        inputs: [M, K].
        ptr: Integers [T + 1] that rise from 0 to M, on the CPU or on the device of `inputs`. One on
            a GPU is never read back: rows that it does not cover give zeros.
        other: [T, K, N]. An empty segment's matrix has a zero gradient.
        bias: [T, N].

    >>> other = torch.tensor([[[1.0]], [[10.0]]])
    >>> segment_matmul(torch.ones(3, 1), torch.tensor([0, 2, 3]), other).tolist()
    [[1.0], [1.0], [10.0]]
    """
    x = as_factor("inputs", inputs, (None, None))
    factors = _factors(x, "other", other, bias)
    ptr = checked_ptr("ptr", ptr, other.shape[0], x.shape[0], x.device, of="other")
    return _primitives.segment_matmul(factors, ptr)


def gather_mm(a: Tensor, b: Tensor, *, idx_b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`out[i] = a[i] @ b[idx_b[i]] + bias[idx_b[i]]`, without a matrix or a copy for each row.

    Args:
        a: [M, K].
        b: [T, K, N]. A matrix that no row names has a zero gradient.
        idx_b: Integers [M] in [0, T), in any order. Their sorting is cached.
        bias: [T, N].

    >>> b = torch.tensor([[[1.0]], [[10.0]]])
    >>> gather_mm(torch.ones(3, 1), b, idx_b=torch.tensor([1, 0, 1])).tolist()
    [[10.0], [1.0], [10.0]]
    """
    x = as_factor("a", a, (None, None))
    factors = _factors(x, "b", b, bias)
    types = index_csr("idx_b", idx_b, x.shape[:1], b.shape[0], x.device)
    return _primitives.unsorted_matmul(factors, types)


def grouped_matmul(
    inputs: Sequence[Tensor],
    others: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
) -> list[Tensor]:
    """`[inputs[i] @ others[i] + biases[i] for i in ...]`, where every product has its own shape.

    Args:
        inputs: Matrices [M_i, K_i], all of one dtype and device.
        others: Matrices [K_i, N_i].
        biases: Vectors [N_i], or None for a product without one.

    >>> inputs = [torch.ones(1, 2), torch.ones(1, 3)]
    >>> outs = grouped_matmul(inputs, [torch.ones(2, 1), torch.eye(3)])
    >>> [out.tolist() for out in outs]
    [[[2.0]], [[1.0, 1.0, 1.0]]]
    """
    biases = [None] * len(inputs) if biases is None else biases
    for name, tensors in (("others", others), ("biases", biases)):
        if len(tensors) != len(inputs):
            raise ValueError(
                f"{name} must have {len(inputs)} items like inputs, got {len(tensors)}"
            )
    factors: list[Factors] = []
    for i, (x, other, bias) in enumerate(zip(inputs, others, biases, strict=True)):
        x = as_factor(f"inputs[{i}]", x, (None, None), factors[0].x if factors else None)
        other = as_factor(f"others[{i}]", other, (x.shape[1], None), x)
        if bias is not None:
            bias = as_factor(f"biases[{i}]", bias, other.shape[1:], x)
        factors.append(Factors(x, other, bias))
    return [*_primitives.grouped_matmul(factors)]
