"""The reduce and map kernels as ops. Arguments are already checked.

Take the scalar `sum over edges and columns of message * other`. Its derivative by `other` is
`reduce_edges`, its derivative by the weight is `dot_edges`, and those by `lhs` and `rhs` are
`reduce_edges` onto their sides. So both ops share one backward formula, to any order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import kernels
from gnnlayers._backend.kernels import Grouping, Terms
from gnnlayers._backend.op import Op, Saved, Tensors
from gnnlayers.graph._groupings import Edges
from gnnlayers.ops import _edges_reference as reference
from gnnlayers.ops._message import EDGE, Call, Gate, Message, Operand, Options, unflatten

_STATISTICS = {"moments": ("sum", "squares", "min", "max")}


def _terms(values: Tensors, indices: Tensors, options: Options, rows_of: Tensors) -> Terms:
    """A kernel's arguments, given each side's row at each of its positions."""
    reads = [
        None if value is None else (value, rows_of[side])
        for value, side in zip(values, options.sides, strict=True)
    ]
    mask = None if indices[0] is None else (indices[0], rows_of[EDGE])
    return reads, options.combine, options.gate_combine, mask


def _map(values: Tensors, indices: Tensors, options: Options, out: Tensor) -> None:
    edges = Edges(options.sizes, indices)
    rows_of = [edges.index_of(side) for side in range(len(edges.sizes))]
    kernels.map_edges(_terms(values, indices, options, rows_of), values[0].dtype, out)


class _Reduce(Op[Options]):
    def allocate(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        shape = options.sizes[options.onto], *values[0].shape[1:]
        return [kernels.empty(values[0], *shape) for _ in _statistics(options)]

    def kernel(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        outs = self.allocate(values, indices, options)
        if options.onto == EDGE:
            _map(values, indices, options, outs[0])
            return outs
        grouping, rows_of = Edges(options.sizes, indices).grouped_by(options.onto)
        bound = torch.finfo(outs[0].dtype).max if options.finite_empty else 0.0
        kernels.reduce(
            _terms(values, indices, options, rows_of), options.reducer, grouping, outs, bound
        )
        return outs

    def reference(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        return reference.reduce(unflatten(values, indices, options), options)

    def keep(
        self, values: Tensors, outputs: Tensors, needs: Sequence[bool], options: Options
    ) -> Tensors:
        if options.reducer != "sum":
            return [*values, *outputs]
        # A sum that is linear in its operands can do without them.
        linear = options.combine in ("copy", "add", "sub")
        return [None, None, *values[2:]] if linear and not needs[2] else values

    def backward(self, grads: Tensors, saved: Saved, options: Options) -> list[Tensor | None]:
        call = unflatten(saved.values, saved.indices, options)
        result: list[Tensor | None] = [None] * len(saved.needs)
        for k, (statistic, grad) in enumerate(zip(_statistics(options), grads, strict=True)):
            if grad is None:
                continue
            upstream, gate = Operand(grad, options.onto), call.gate
            if statistic in ("min", "max"):
                gate = Gate(
                    _detached(call.message), Operand(saved.outputs[k].detach(), options.onto)
                )
                if options.split_ties:
                    upstream = Operand(_share_among_ties(grad, call.edges, gate), options.onto)
            formula = _square_partials if statistic == "squares" else _partials
            partials = formula(call._replace(other=upstream, gate=gate), options.sides, saved.needs)
            result[:3] = map(_add, result, partials)
        return result


class _Dot(Op[Options]):
    def allocate(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        lhs = values[0]
        return [
            lhs.new_empty(
                options.sizes[EDGE], *lhs.shape[1:-1], dtype=kernels.accumulator(lhs.dtype)
            )
        ]

    def kernel(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        outs = self.allocate(values, indices, options)
        _map(values, indices, options, outs[0])
        return outs

    def reference(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        call = unflatten(values, indices, options)
        assert call.other is not None
        return [reference.dot(call, call.other, options)]

    def backward(self, grads: Tensors, saved: Saved, options: Options) -> list[Tensor | None]:
        call = unflatten(saved.values, saved.indices, options)
        call = call._replace(message=call.message._replace(weight=Operand(grads[0], EDGE)))
        result: list[Tensor | None] = [None] * len(saved.needs)
        result[:3] = _partials(call, options.sides, saved.needs)
        if saved.needs[3]:
            result[3] = _sum(call.edges, call.message, options.sides[3], call.gate)
        return result


_reduce = _Reduce("reduce_edges", Options)
_dot = _Dot("dot_edges", Options)


def reduce_edges(
    edges: Edges,
    message: Message,
    onto: int,
    reducer: str = "sum",
    *,
    finite_empty: bool = False,
    split_ties: bool = True,
) -> Sequence[Tensor]:
    """Reduces the messages of the edges in each row of a side, to [rows, outer, inner].

    `reducer` is sum, min, max, or moments, which has four outputs: sum, weighted sum of squares,
    min and max. A sum onto `EDGE` gives the messages themselves. An empty min or max is 0, or with
    `finite_empty` the dtype's finite extreme. Tied extremes share their gradient evenly, or without
    `split_ties` each get all of it.
    """
    return _reduce(*Call(edges, message).flatten(reducer, onto, finite_empty, split_ties))


def dot_edges(edges: Edges, message: Message, other: Operand, gate: Gate | None = None) -> Tensor:
    """`(combine(lhs, rhs) * other).sum(-1)` for each edge: [E, outer], in the accumulator."""
    return _dot(*Call(edges, message._replace(weight=None), other, gate).flatten("sum", EDGE))[0]


def gather_rows(table: Tensor, index: Tensor, keys: Tensor, grouping: Grouping) -> Tensor:
    """`table[index]`, with zeros for -1. `keys` and `grouping` are what `group` gave for it."""
    edges = Edges.of_index(index, keys, grouping)
    return _sum(edges, Message("copy", Operand(table, 1)), EDGE)


def _statistics(options: Options) -> Sequence[str]:
    return _STATISTICS.get(options.reducer, (options.reducer,))


def _sum(edges: Edges, message: Message, onto: int, gate: Gate | None = None) -> Tensor:
    return _reduce(*Call(edges, message, gate=gate).flatten("sum", onto))[0]


def _add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def _detached(message: Message) -> Message:
    operands: list[Any] = [op and Operand(op.data.detach(), op.side) for op in message[1:]]
    return Message(message.combine, *operands)


def _share_among_ties(grad: Tensor, edges: Edges, gate: Gate) -> Tensor:
    # float16 cannot count past 65,504, so ties are counted in small units.
    unit = 2.0**-14 if grad.dtype == torch.float16 else 1.0
    units = grad.new_full((grad.shape[-1],), unit).expand(grad.shape)
    ties = _sum(edges, Message("copy", Operand(units, gate.extreme.side)), gate.extreme.side, gate)
    wide = kernels.accumulator(grad.dtype)
    return (grad.to(wide) / (ties.to(wide) / unit).clamp(min=1)).to(grad.dtype)


def _partials(call: Call, sides: Sequence[int], needs: Sequence[bool]) -> list[Tensor | None]:
    """The derivatives of `sum(message * other)` by lhs, rhs and weight."""
    edges, message, other, gate = call
    combine, lhs, rhs, weight = message
    assert other is not None
    result: list[Tensor | None] = [None, None, None]
    passed_on = Message("copy", other, None, weight)
    if needs[0]:
        scaled = combine in ("mul", "div")
        by_lhs = Message(combine, other, rhs, weight) if scaled else passed_on
        result[0] = _sum(edges, by_lhs, sides[0], gate)
    if needs[1] and combine in ("add", "sub"):
        grad = _sum(edges, passed_on, sides[1], gate)
        result[1] = grad if combine == "add" else -grad
    elif needs[1]:
        result[1] = grad = _sum(edges, Message("mul", other, lhs, weight), sides[1], gate)
        if combine == "div":
            assert rhs is not None
            # A row that no edge reads may be zero.
            divisor = torch.where((grad == 0) & (rhs.data == 0), 1, rhs.data)
            result[1] = -grad / divisor / divisor
    if needs[2]:
        result[2] = dots = dot_edges(edges, message, other, gate)
        if sides[2] != EDGE:
            result[2] = _sum(edges, Message("copy", Operand(dots[..., None], EDGE)), sides[2])[
                ..., 0
            ]
    return result


def _square_partials(
    call: Call, sides: Sequence[int], needs: Sequence[bool]
) -> list[Tensor | None]:
    """As `_partials`, of the squared message: combine(a, b)^2 is a message of a^2 and b^2."""
    combine, lhs, rhs, weight = call.message
    squares: list[Any] = [op and Operand(op.data.square(), op.side) for op in (lhs, rhs)]
    squared = Message("add" if combine == "sub" else combine, squares[0], squares[1], weight)
    result = _partials(call._replace(message=squared), sides, needs)
    for i, operand in enumerate((lhs, rhs)):
        if operand is not None and (grad := result[i]) is not None:
            result[i] = 2 * operand.data * grad
    if combine in ("add", "sub"):
        cross = _partials(call._replace(message=Message("mul", lhs, rhs, weight)), sides, needs)
        factor = 2 if combine == "add" else -2
        result = [
            _add(a, b if b is None else factor * b) for a, b in zip(result, cross, strict=True)
        ]
    return result
