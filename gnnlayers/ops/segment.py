"""Reductions of rows, by segment and by index."""

from torch import Tensor

from gnnlayers._backend import as_choice, as_count, as_rows, snapshot
from gnnlayers._primitives import scatter
from gnnlayers.graph import index_csr, segments

__all__ = ["scatter_add", "segment_reduce"]


def segment_reduce(op: str, x: Tensor, offsets: Tensor) -> Tensor:
    """`out[s] = op of x[offsets[s]:offsets[s + 1]]`, and 0 for an empty segment.

    Args:
        op: sum, mean, min or max. Tied extremes share their gradient evenly.
        x: [M, *].
        offsets: Integers [S + 1] that rise from 0 to M, on the CPU or on the device of `x`. One on
            a GPU is not checked: rows that it does not cover count for nothing.

    >>> segment_reduce("mean", torch.tensor([1.0, 2, 3]), torch.tensor([0, 0, 2, 3])).tolist()
    [0.0, 1.5, 3.0]
    """
    op = as_choice("op", op, ("sum", "mean", "min", "max"))
    x = as_rows("x", x)
    adj = segments("offsets", offsets, x.shape[0], x.device)
    return scatter(adj, snapshot(x) if op in ("min", "max") else x, op)


def scatter_add(x: Tensor, idx: Tensor, m: int) -> Tensor:
    """`out[i] = sum of x[r] where idx[r] == i`, in a fixed order, and 0 where there is none.

    Args:
        x: [M, *].
        idx: Integers [M] in [0, m), in any order. Their sorting is cached.
        m: The number of rows of the result.

    >>> scatter_add(torch.tensor([1.0, 2, 3]), torch.tensor([2, 0, 2]), 3).tolist()
    [2.0, 0.0, 4.0]
    """
    x = as_rows("x", x)
    return scatter(index_csr("idx", idx, x.shape[:1], as_count("m", m), x.device), x)
