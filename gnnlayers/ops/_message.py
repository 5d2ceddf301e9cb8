"""What the reduce and map kernels compute for each edge, and its flat form in an op's arguments."""

from typing import Any, NamedTuple

from torch import Tensor

from gnnlayers._backend.op import Tensors
from gnnlayers.graph._groupings import Edges

EDGE = 0  # the side on which every edge has a row of its own


class Operand(NamedTuple):
    """A tensor with one row for each member of a side of the edges."""

    data: Tensor
    side: int


class Message(NamedTuple):
    """`weight * combine(lhs, rhs)`, with `combine` one of copy, add, sub, mul and div.

    `lhs` and `rhs` are [rows, outer, inner], alike in dtype and in their last two sizes; expand one
    to broadcast it. `weight` is [rows, outer] in that dtype's accumulator. All three may leave
    `outer` out, and so then does the result.
    """

    combine: str
    lhs: Operand
    rhs: Operand | None = None
    weight: Operand | None = None


class Gate(NamedTuple):
    """Lets an element through only where `message` equals `extreme`. A constant to autograd."""

    message: Message
    extreme: Operand


class Options(NamedTuple):
    combine: str
    gate_combine: str
    sides: list[int]  # of the values
    sizes: list[int]  # of the sides
    reducer: str
    onto: int
    finite_empty: bool
    split_ties: bool


class Call(NamedTuple):
    """An edge op's operands. Flat, they are lhs, rhs, weight, other, and then the gate's."""

    edges: Edges
    message: Message
    other: Operand | None = None
    gate: Gate | None = None

    def flatten(
        self, reducer: str, onto: int, finite_empty: bool = False, split_ties: bool = True
    ) -> tuple[Tensors, Tensors, Options]:
        operands, gate_combine = [*self.message[1:], self.other], ""
        if self.gate is not None:
            operands += [*self.gate.message[1:], self.gate.extreme]
            gate_combine = self.gate.message.combine
        values = [None if operand is None else operand.data for operand in operands]
        sides = [EDGE if operand is None else operand.side for operand in operands]
        head = self.message.combine, gate_combine, sides, self.edges.sizes
        return values, self.edges.tensors, Options(*head, reducer, onto, finite_empty, split_ties)


def unflatten(values: Tensors, indices: Tensors, options: Options) -> Call:
    operands: list[Any] = [
        None if data is None else Operand(data, side)
        for data, side in zip(values, options.sides, strict=True)
    ]
    gate = None
    if options.gate_combine:
        gate = Gate(Message(options.gate_combine, *operands[4:7]), operands[7])
    message = Message(options.combine, *operands[:3])
    return Call(Edges(options.sizes, indices), message, operands[3], gate)
