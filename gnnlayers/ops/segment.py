"""Reductions of rows, by segment and by index."""

from torch import Tensor

from gnnlayers._backend.edits import snapshot
from gnnlayers.graph._arguments import grouped_index, segments
from gnnlayers.graph._checks import as_count
from gnnlayers.graph._groupings import Edges
from gnnlayers.ops._broadcast import flat_rows
from gnnlayers.ops._checks import as_choice, as_rows
from gnnlayers.ops._edges import reduce_edges
from gnnlayers.ops._message import EDGE, Message, Operand

__all__ = ["scatter_add", "segment_reduce"]


def _reduce_rows(edges: Edges, x: Tensor, reducer: str) -> Tensor:
    return flat_rows(
        x, lambda rows: reduce_edges(edges, Message("copy", Operand(rows, EDGE)), 1, reducer)
    )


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
    edges = segments("offsets", offsets, x.shape[0], x.device)
    return _reduce_rows(edges, snapshot(x) if op in ("min", "max") else x, op)


def scatter_add(x: Tensor, idx: Tensor, m: int) -> Tensor:
    """`out[i] = sum of x[r] where idx[r] == i`, in a fixed order, and 0 where there is none.

    Args:
        x: [M, *].
        idx: Integers [M] in [0, m), in any order. Their grouping is cached.
        m: The number of rows of the result.

    >>> scatter_add(torch.tensor([1.0, 2, 3]), torch.tensor([2, 0, 2]), 3).tolist()
    [2.0, 0.0, 4.0]
    """
    x = as_rows("x", x)
    index = grouped_index("idx", idx, x.shape[:1], as_count("m", m), x.device)
    return _reduce_rows(Edges.of_index(*index), x, "sum")
