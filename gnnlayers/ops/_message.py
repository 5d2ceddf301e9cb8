"""What the reduce and map kernels compute for each edge, and its flat form in an op's arguments."""

from typing import Any, NamedTuple

from torch import Tensor

from gnnlayers._backend.op import Tensors
from gnnlayers.graph._groupings import Edges

EDGE = 0  # the side on which every edge has a row of its own
TARGET, SOURCE = 1, 2  # where a set of edges has both of its ends, they come in this order


class Operand(NamedTuple):
    """A tensor with one row for each member of a side of the edges."""

    data: Tensor
    side: int


class Message(NamedTuple):
    """`weight * combine(lhs, rhs)`, with `combine` one of copy, add, sub, mul, div and rectify,
    which is the ReLU of the sum.

    `lhs` and `rhs` are [rows, outer, inner] and alike in dtype. `weight` is [rows, outer] in that
    dtype's accumulator. An axis of size 1 broadcasts. All three may leave `outer` out, and so then
    does the result.
    """

    combine: str
    lhs: Operand
    rhs: Operand | None = None
    weight: Operand | None = None


class Gate(NamedTuple):
    """Lets an element through only where `message` equals `extreme`, if there is one, and was not
    cut off by its ReLU. A constant to autograd."""

    message: Message
    extreme: Operand | None = None


class Options(NamedTuple):
    combine: str
    gate_combine: str
    sides: list[int]  # of the values
    sizes: list[int]  # of the sides
    shape: list[int]  # of a message
    reducer: str
    onto: int
    finite_empty: bool
    split_ties: bool


class Call(NamedTuple):
    """An edge op's operands. Flat, they are lhs, rhs, weight, other, and then the gate's."""

    edges: Edges
    shape: list[int]
    message: Message
    other: Operand | None = None
    gate: Gate | None = None

    def flatten(
        self, reducer: str, onto: int, finite_empty: bool = False, split_ties: bool = False
    ) -> tuple[Tensors, Tensors, Options]:
        edges, shape, (combine, lhs, rhs, weight), other, gate = self
        operands, gate_combine = [lhs, rhs, weight, other], ""
        if gate is not None:
            operands += [*gate.message[1:], gate.extreme]
            gate_combine = gate.message.combine
        values: list[Tensor | None] = []
        sides = []
        for operand in operands:
            values.append(None if operand is None else operand.data)
            sides.append(EDGE if operand is None else operand.side)
        head = combine, gate_combine, sides, edges.sizes, shape
        return values, edges.tensors, Options(*head, reducer, onto, finite_empty, split_ties)


def unflatten(values: Tensors, indices: Tensors, options: Options) -> Call:
    operands: list[Any] = [
        None if data is None else Operand(data, side)
        for data, side in zip(values, options.sides, strict=True)
    ]
    gate = None
    if options.gate_combine:
        gate = Gate(Message(options.gate_combine, *operands[4:7]), operands[7])
    message = Message(options.combine, *operands[:3])
    return Call(Edges(options.sizes, indices), options.shape, message, operands[3], gate)
