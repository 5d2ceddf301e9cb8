"""The reduce and map kernels as ops. Arguments are already checked.

Take the scalar `sum over edges and columns of message * other`. Its derivative by `other` is
`reduce_edges`, its derivative by the weight is `dot_edges`, and those by `lhs` and `rhs` are
`reduce_edges` onto their sides. So both ops share one backward formula, to any order.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import kernels, modes
from gnnlayers._backend.kernels import Grouping, Terms, accumulator
from gnnlayers._backend.op import Op, Saved, Tensors
from gnnlayers.graph._groupings import Edges
from gnnlayers.ops import _edges_reference as reference
from gnnlayers.ops._message import EDGE, Call, Gate, Message, Operand, Options, unflatten

_MOMENTS = "sum", "squares", "min", "max"


def _terms(values: Tensors, indices: Tensors, options: Options, rows_of: Tensors) -> Terms:
    """A kernel's arguments, given each side's row at each of its positions."""
    reads: list[Any] = []
    for value, side in zip(values, options.sides, strict=True):
        reads.append(None if value is None else (value, rows_of[side]))
    mask = None if indices[0] is None else (indices[0], rows_of[EDGE])
    return reads, options.combine, options.gate_combine, mask, options.shape


def _map(values: Tensors, indices: Tensors, options: Options, out: Tensor, summed: bool) -> None:
    rows_of = Edges(options.sizes, indices).indices()
    kernels.map_edges(_terms(values, indices, options, rows_of), values[0].dtype, out, summed)


class _Reduce(Op[Options]):
    """After the statistics, a mean gives its groups' shares and a split extreme its ties."""

    def allocate(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        lhs, rows = values[0], options.sizes[options.onto]
        outs = [kernels.empty(lhs, rows, *options.shape)]
        if options.reducer == "moments":
            outs += [kernels.empty(lhs, rows, *options.shape) for _ in _MOMENTS[1:]]
        elif options.reducer == "mean":
            outs.append(lhs.new_empty(rows, dtype=accumulator(lhs.dtype)))
            if math.prod(options.shape) == 0:
                outs[1].zero_()  # no kernel runs
        elif options.split_ties:
            outs.append(kernels.empty(lhs, rows, *options.shape, dtype=accumulator(lhs.dtype)))
        return outs

    def kernel(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        outs = self.allocate(values, indices, options)
        if options.onto == EDGE:
            _map(values, indices, options, outs[0], summed=False)
            return outs
        grouping, rows_of = Edges(options.sizes, indices).grouped_by(options.onto)
        reducer = "counted " + options.reducer if options.split_ties else options.reducer
        bound = torch.finfo(outs[0].dtype).max if options.finite_empty else 0.0
        kernels.reduce(_terms(values, indices, options, rows_of), reducer, grouping, outs, bound)
        return outs

    def reference(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        return reference.reduce(unflatten(values, indices, options), options)

    def keep(
        self, values: Tensors, outputs: Tensors, needs: Sequence[bool], options: Options
    ) -> Tensors:
        if options.reducer not in ("sum", "mean"):
            return [*values, *outputs]
        if options.combine in ("copy", "add", "sub") and not needs[2]:
            values = [None, None, *values[2:]]  # it is linear in them
        return [*values, *outputs[1:]]

    def backward(self, grads: Tensors, saved: Saved, options: Options) -> list[Tensor | None]:
        call, onto = unflatten(saved.values, saved.indices, options), options.onto
        statistics = _MOMENTS if options.reducer == "moments" else (options.reducer,)
        result: list[Tensor | None] = [None] * len(saved.needs)
        for k, statistic in enumerate(statistics):
            if (grad := grads[k]) is None:
                continue
            message, gate = call.message, call.gate
            if statistic in ("min", "max"):
                gate = Gate(_detached(message), Operand(saved.outputs[k].detach(), onto))
                if options.split_ties:
                    grad = (grad / saved.outputs[1].detach()).to(grad.dtype)
            elif statistic == "mean":
                shares = saved.outputs[0].detach().view(-1, *[1] * (grad.dim() - 1))
                if message.combine == "copy" and message.weight is None:
                    message = message._replace(weight=Operand(shares[..., 0], onto))
                else:
                    grad = (grad * shares).to(grad.dtype)
            upstream = Call(call.edges, call.shape, message, Operand(grad, onto), gate)
            formula = _square_partials if statistic == "squares" else _partials
            result[:3] = map(_add, result, formula(upstream, options.sides, saved))
        return result


class _Dot(Op[Options]):
    def allocate(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        shape = options.sizes[EDGE], *options.shape[:-1]
        return [kernels.empty(values[0], *shape, dtype=accumulator(values[0].dtype))]

    def kernel(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        outs = self.allocate(values, indices, options)
        _map(values, indices, options, outs[0], summed=True)
        return outs

    def reference(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        call = unflatten(values, indices, options)
        assert call.other is not None
        return [reference.dot(call, call.other, options)]

    def backward(self, grads: Tensors, saved: Saved, options: Options) -> list[Tensor | None]:
        call = unflatten(saved.values, saved.indices, options)
        call = call._replace(message=call.message._replace(weight=Operand(grads[0], EDGE)))
        result: list[Tensor | None] = [None] * len(saved.needs)
        result[:3] = _partials(call, options.sides, saved)
        if saved.needs[3]:
            result[3] = _sum_to(call, call.message, options.sides[3], saved.shapes[3])
        return result


_reduce = _Reduce("reduce_edges", Options)
_dot = _Dot("dot_edges", Options)


def reduce_edges(
    edges: Edges,
    message: Message,
    onto: int,
    reducer: str = "sum",
    *,
    shape: list[int] | None = None,
    finite_empty: bool = False,
    split_ties: bool = True,
) -> Tensor:
    """Reduces the messages of the edges in each row of a side, to [rows, *shape].

    `reducer` is sum, mean, min or max; a sum onto `EDGE` gives the messages themselves. `shape` is
    needed if `lhs` broadcasts. An empty min or max is 0, or with `finite_empty` the dtype's finite
    extreme. Tied extremes share their gradient evenly, or without `split_ties` each get all of it.
    """
    if reducer not in ("min", "max"):
        split_ties = False
    elif split_ties and modes.is_eager():  # counting them is of no use without a gradient
        split_ties = any(wants_gradient(op.data) for op in message[1:] if op is not None)
    call = Call(edges, shape or list(message.lhs.data.shape[1:]), message)
    return _reduce(*call.flatten(reducer, onto, finite_empty, split_ties))[0]


def edge_moments(edges: Edges, message: Message, onto: int) -> Sequence[Tensor]:
    """In one pass: sum, weighted sum of squares, min and max. Ties each get the whole gradient."""
    return _reduce(*Call(edges, list(message.lhs.data.shape[1:]), message).flatten("moments", onto))


def dot_edges(
    edges: Edges, message: Message, other: Operand, *, shape: list[int] | None = None
) -> Tensor:
    """`(combine(lhs, rhs) * other).sum(-1)` for each edge: [E, outer], in the accumulator."""
    return _dots(Call(edges, shape or list(other.data.shape[1:]), message, other))


def gather_rows(table: Tensor, index: Tensor, keys: Tensor, grouping: Grouping) -> Tensor:
    """`table[index]`, with zeros for -1. `keys` and `grouping` are what `group` gave for it."""
    edges = Edges.of_index(index, keys, grouping)
    return reduce_edges(edges, Message("copy", Operand(table, 1)), EDGE)


def wants_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _dots(call: Call) -> Tensor:
    return _dot(*call._replace(message=call.message._replace(weight=None)).flatten("sum", EDGE))[0]


def _sum_to(call: Call, message: Message, onto: int, shape: Sequence[int]) -> Tensor:
    """Sums `message` behind the call's gate into the gradient of an operand of `shape`."""
    edges, full, _, _, gate = call
    broadcast = [axis for axis in range(len(full)) if shape[axis + 1] != full[axis]]
    if not broadcast or onto != EDGE or message.weight is not None:
        total = _reduce(*Call(edges, full, message, None, gate).flatten("sum", onto))[0]
        return total.sum_to_size(shape) if broadcast else total

    # A dot product with ones sums over an axis without building every edge's message.
    if broadcast[-1] != len(full) - 1:
        full, message = full[::-1], _transposed(message)
        if gate is not None:
            extreme = gate.extreme and Operand(gate.extreme.data.mT, gate.extreme.side)
            gate = Gate(_transposed(gate.message), extreme)
    like = message.lhs.data
    ones = Operand(like.new_ones(full).expand(edges.sizes[EDGE], *full), EDGE)
    dots = _dots(Call(edges, full, message, ones, gate))
    return (dots.sum(1) if len(broadcast) == 2 else dots).to(like.dtype).view(shape)


def _transposed(message: Message) -> Message:
    lhs, rhs = message.lhs, message.rhs
    return message._replace(
        lhs=Operand(lhs.data.mT, lhs.side), rhs=rhs and Operand(rhs.data.mT, rhs.side)
    )


def _add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def _detached(message: Message) -> Message:
    operands: list[Any] = [op and Operand(op.data.detach(), op.side) for op in message[1:]]
    return Message(message.combine, *operands)


def _partials(call: Call, sides: Sequence[int], saved: Saved) -> list[Tensor | None]:
    """The derivatives of `sum(message * other)` by lhs, rhs and weight."""
    combine, lhs, rhs, weight = call.message
    other, needs, shapes = call.other, saved.needs, saved.shapes
    assert other is not None
    if combine == "rectify" and call.gate is None:
        call = call._replace(gate=Gate(_detached(call.message._replace(weight=None))))
    result: list[Tensor | None] = [None, None, None]
    passed_on = Message("copy", other, None, weight)
    scaled = combine in ("mul", "div")
    if needs[0]:
        by_lhs = Message(combine, other, rhs, weight) if scaled else passed_on
        result[0] = _sum_to(call, by_lhs, sides[0], shapes[0])
    if needs[1]:
        by_rhs = Message("mul", other, lhs, weight) if scaled else passed_on
        grad = _sum_to(call, by_rhs, sides[1], shapes[1])
        if combine == "div":
            assert rhs is not None
            # A row that no edge reads may be zero.
            divisor = torch.where((grad == 0) & (rhs.data == 0), 1, rhs.data)
            grad = grad / divisor / divisor
        result[1] = -grad if combine in ("sub", "div") else grad
    if needs[2]:
        dots = _dots(call)
        if sides[2] != EDGE:
            by_edge = Message("copy", Operand(dots[..., None], EDGE))
            dots = reduce_edges(call.edges, by_edge, sides[2]).squeeze(-1)
        result[2] = dots.sum_to_size(shapes[2])
    return result


def _square_partials(call: Call, sides: Sequence[int], saved: Saved) -> list[Tensor | None]:
    """As `_partials`, of the squared message: combine(a, b)^2 is a message of a^2 and b^2."""
    combine, lhs, rhs, weight = call.message
    squares: list[Any] = [op and Operand(op.data.square(), op.side) for op in (lhs, rhs)]
    squared = Message("add" if combine == "sub" else combine, squares[0], squares[1], weight)
    result = _partials(call._replace(message=squared), sides, saved)
    for i, operand in enumerate((lhs, rhs)):
        if operand is not None and (grad := result[i]) is not None:
            result[i] = 2 * operand.data * grad
    if combine in ("add", "sub"):
        cross = _partials(call._replace(message=Message("mul", lhs, rhs, weight)), sides, saved)
        factor = 2 if combine == "add" else -2
        result = [
            _add(a, b if b is None else factor * b) for a, b in zip(result, cross, strict=True)
        ]
    return result
