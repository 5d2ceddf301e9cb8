"""GINE's usual call as one op, in less host time than `reduce_edges` and the ops around it:

    out[i] = (1 + epsilon) * x[i] + sum over the edges e = (j, i) of relu(x[j] + edge_attr[e])

Arguments are already checked.
"""

from typing import Any, NamedTuple

from torch import Tensor

from gnnlayers._backend import kernels
from gnnlayers._backend.fused import FusedOp
from gnnlayers._backend.op import Tensors
from gnnlayers.graph._groupings import Edges
from gnnlayers.ops._edges import reduce_edges
from gnnlayers.ops._message import EDGE, SOURCE, TARGET, Message, Operand


class _Options(NamedTuple):
    sizes: list[int]


def _terms(edges: Edges, rows: Tensors, values: Tensors, grad: Any = None) -> kernels.Terms:
    """The messages; or their gradients, which are `grad` behind them as a gate."""
    reads: list[Any] = [(values[0], rows[SOURCE]), (values[1], rows[EDGE]), None, None]
    mask, shape = None if edges.mask is None else (edges.mask, rows[EDGE]), values[0].shape[1:]
    if grad is None:
        return reads, "rectify", "", mask, shape
    return [(grad, rows[TARGET]), None, None, None, *reads], "copy", "rectify", mask, shape


class _Rectified(FusedOp[_Options]):
    """values: x, edge_attr and epsilon. indices: the edges'."""

    def allocate(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        return [kernels.empty(values[0], *values[0].shape)]

    def kernel(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        outs, edges = self.allocate(values, indices, options), Edges(options.sizes, indices)
        grouping, rows = edges.grouped_by(TARGET)
        terms = _terms(edges, rows, values)
        kernels.reduce(terms, "sum", grouping, outs, 0, None, (values[0], None), values[2])
        return outs

    def reference(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        x, edge_attr, epsilon = values
        message = Message("rectify", Operand(x, SOURCE), Operand(edge_attr, EDGE))
        return [reduce_edges(Edges(options.sizes, indices), message, TARGET) + (1 + epsilon) * x]

    def gradients(
        self, values: Tensors, grad: Tensor, indices: Tensors, options: _Options, outs: Tensors
    ) -> None:
        (by_x, by_edge, by_epsilon), edges = outs, Edges(options.sizes, indices)
        if by_edge is not None:
            kernels.map_edges(_terms(edges, edges.indices(), values, grad), grad.dtype, by_edge)
        if by_x is not None:
            grouping, rows = edges.grouped_by(SOURCE)
            terms: kernels.Terms = (
                _terms(edges, rows, values, grad)
                if by_edge is None
                else ([(by_edge, rows[EDGE]), None, None, None], "copy", "", None, grad.shape[1:])
            )
            kernels.reduce(terms, "sum", grouping, [by_x], 0, None, (grad, None), values[2])
        if by_epsilon is not None:
            by_epsilon.copy_((grad * values[0]).sum())


_rectified = _Rectified("rectified_sum", _Options)


def rectified_sum(edges: Edges, x: Tensor, edge_attr: Tensor, epsilon: Tensor) -> Tensor:
    """From side 2 onto side 1, which are the same nodes. In one dtype, `x` is [nodes, C > 0],
    `edge_attr` [E, C] and `epsilon` [1]."""
    return _rectified([x, edge_attr, epsilon], edges.tensors, _Options(edges.sizes))[0]
