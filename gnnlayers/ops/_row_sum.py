"""The sum that layers spend their time in, as an op that is its own derivative:

    out[i] = start[i] + after[i] * sum over the edges (j, i) of before[j] * x[j]

It needs no pass before or after the reduce kernel, and less host time than `reduce_edges`. `before`
and `after` are constants in the accumulator's type. With GIN's `epsilon`, the start is
`(1 + epsilon) * x`. Arguments are already checked.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gnnlayers._backend import kernels
from gnnlayers._backend.kernels import accumulator
from gnnlayers._backend.op import Op, Saved, Tensors
from gnnlayers.graph._groupings import Edges
from gnnlayers.ops._bias import column_sums
from gnnlayers.ops._edges import reduce_edges
from gnnlayers.ops._message import EDGE, Message, Operand

_MANY_READS = 64  # of each row, from which on scaling it first beats fetching its factor each time


def write_row_sum(
    edges: Edges,
    onto: int,
    x: Tensor,
    before: Any,
    after: Any,
    start: Any,
    outs: list[Tensor],
    epsilon: Tensor | None = None,
) -> None:
    """From the rows of side 1 or 2 onto the other. With a second output, the sum is a mean."""
    grouping, rows = edges.grouped_by(onto)
    origin, mask = rows[3 - onto], edges.tensors[0]
    # A half type would round the scaled rows.
    if before is not None and grouping[0] >= _MANY_READS * x.shape[0] and x.dtype == before.dtype:
        x, before = x * before[:, None], None
    reads = [(x, origin), None, None if before is None else (before, origin), None]
    terms = reads, "copy", "", None if mask is None else (mask, rows[EDGE]), x.shape[1:]
    if start is not None:
        start = start if start.dim() == 2 else start.unsqueeze(0), None
    reducer = "mean" if len(outs) > 1 else "sum"
    kernels.reduce(terms, reducer, grouping, outs, 0, after, start, epsilon)


class _Options(NamedTuple):
    sizes: list[int]
    onto: int
    mean: bool


class _RowSum(Op[_Options]):
    """values: x, and start or epsilon. indices: before, after, and the edges'. A mean gives its
    shares too."""

    def allocate(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        x, rows = values[0], options.sizes[options.onto]
        outs = [kernels.empty(x, rows, x.shape[1])]
        if options.mean:
            outs.append(x.new_empty(rows, dtype=accumulator(x.dtype)))
        return outs

    def kernel(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        outs, edges = self.allocate(values, indices, options), Edges(options.sizes, indices[2:])
        x, start, epsilon = values
        start = start if epsilon is None else x
        write_row_sum(edges, options.onto, x, indices[0], indices[1], start, outs, epsilon)
        return outs

    def reference(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        (x, start, epsilon), (before, after, *edges), (sizes, onto, mean) = values, indices, options
        start = start if epsilon is None else (1 + epsilon) * x
        weight = None if before is None else Operand(before, 3 - onto)
        message = Message("copy", Operand(x, 3 - onto), None, weight)
        out = reduce_edges(Edges(sizes, edges), message, onto, "mean" if mean else "sum")
        out = out if after is None else out * after[:, None]
        return [(out if start is None else out + start).to(x.dtype)]

    def keep(
        self, values: Tensors, outputs: Tensors, needs: Sequence[bool], options: _Options
    ) -> Tensors:
        return [values[0] if needs[2] else None, None, values[2], *outputs[1:]]

    def backward(self, grads: Tensors, saved: Saved, options: _Options) -> list[Tensor | None]:
        grad, (before, after, *edges) = grads[0], saved.indices
        x, _, epsilon = saved.values
        result: list[Tensor | None] = [None, None, None]
        if grad is not None and saved.needs[0]:
            if options.mean:
                shares = saved.outputs[0].detach()
                after = shares if after is None else after * shares
            back = _Options(options.sizes, 3 - options.onto, False)
            result[0] = _row_sum([grad, None, epsilon], [after, before, *edges], back)[0]
        if grad is not None and saved.needs[1]:
            result[1] = grad if len(saved.shapes[1]) == 2 else column_sums(grad)
        if grad is not None and saved.needs[2]:
            result[2] = (grad * x).sum().view(1)
        return result


_row_sum = _RowSum("row_sum", _Options)


def row_sum(
    edges: Edges,
    x: Tensor,
    *,
    mean: bool = False,
    before: Tensor | None = None,
    after: Tensor | None = None,
    start: Tensor | None = None,
    epsilon: Tensor | None = None,
) -> Tensor:
    """From side 2 onto side 1. `x` is [rows, C > 0]. In its dtype, `start` is [rows, C] or [C], and
    `epsilon` [1]."""
    indices = [before, after, *edges.tensors]
    return _row_sum([x, start, epsilon], indices, _Options(edges.sizes, 1, mean))[0]
