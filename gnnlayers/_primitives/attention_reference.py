"""Attention, made of primitives that have derivatives of any order. It stores each edge's weights,
but no message."""

from typing import NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import OptTensor, accumulator
from gnnlayers._primitives.message import Message, Operand
from gnnlayers._primitives.sddmm import sddmm
from gnnlayers._primitives.softmax import softmax
from gnnlayers._primitives.spmm import spmm
from gnnlayers.graph import CSR, EDGE, SOURCE, TARGET


class Operands(NamedTuple):
    """Rows are [*, H, C] or [*, H * C], and alike in dtype. Scalars are [*, H] in its
    accumulator, as is GATv2's `att`.

    | score    | source  | target           | edge             | att       | att_target |
    | additive | scalars | scalars, or None | scalars, or None | None      | None       |
    | additive | None    | None             | scalars, or None | [1, H, C] | [1, H, C]  |
    | gatv2    | None    | rows             | rows, or None    | [1, H, C] | None       |
    | dot      | keys    | queries          | rows, or None    | None      | None       |

    In the second form, the two ends' scalars are the values' dot products with the two `att`.
    """

    value: Tensor
    source: OptTensor = None
    target: OptTensor = None
    edge: OptTensor = None
    att: OptTensor = None
    att_target: OptTensor = None
    bias: OptTensor = None  # [H * C] like the values, to add to the result

    def by_head(self, score: str, heads: int) -> "Operands":
        """With rows of three axes."""
        count, given = 1 if score == "additive" else 4, [*self]  # torch 2.8 compiles no self[:1]
        rows = [
            t if t is None or t.dim() == 3 else t.reshape(t.shape[0], heads, t.shape[1] // heads)
            for t in given[:count]
        ]
        return Operands(*rows, *given[count:])


def _plus(rows: Tensor, other: Tensor | None, by: int = EDGE) -> Message:
    """The sources' `rows`, and perhaps others."""
    lhs = Operand(rows, SOURCE)
    return Message("copy", lhs) if other is None else Message("add", lhs, Operand(other, by))


def _scores(adj: CSR, score: str, operands: Operands, factor: float) -> Tensor:
    value, source, target, edge, att, att_target, _ = operands
    if score == "dot":
        return sddmm(adj, _plus(source, edge), Operand(target, TARGET)) * factor
    if score == "additive":
        if att is not None:
            wide = accumulator(value.dtype)
            source, target = ((value * own.to(wide)).sum(-1) for own in (att, att_target))
        sums = sddmm(adj, _plus(source, target, TARGET))
        return torch.nn.functional.leaky_relu(sums if edge is None else sums + edge, factor)

    # A leaky ReLU is a mix of its input and the ReLU.
    own = Operand(value, SOURCE)
    if edge is not None:
        # Rounded to a half type, a sum could land on the other side of the kink.
        value, target, edge = (rows.to(att.dtype) for rows in (value, target, edge))
        own = Operand(sddmm(adj, _plus(value, edge)), EDGE)
    weights = Operand(att.to(value.dtype).expand_as(target), TARGET)

    def dots(combine: str, lhs: Operand, rhs: Tensor) -> Tensor:
        return sddmm(adj, Message(combine, lhs, Operand(rhs, TARGET)), weights)

    positive = dots("add_relu", own, target)
    mixed = factor * dots("add", own, target) + (1 - factor) * positive
    if 0 < factor < 1:
        return mixed
    # An infinity then meets 0 or its opposite. The two halves avoid that, but have no slope at 0.
    halves = positive - factor * dots("add_relu", Operand(-own.data, own.by), -target)
    return torch.where(mixed.isnan(), halves, mixed)


def weights_of(adj: CSR, score: str, operands: Operands, factor: float) -> Tensor:
    """[E, H], in the accumulator's type. The `operands` are `by_head`, as below."""
    return softmax(adj, _scores(adj, score, operands, factor))


def weighted(
    adj: CSR, weights: Tensor, operands: Operands, edge: Tensor | None, reduce: str = "sum"
) -> Tensor:
    """Reduces `weights * (value[source] + edge)` for each target, and adds the bias."""
    out = spmm(adj, _plus(operands.value, edge)._replace(weight=Operand(weights, EDGE)), reduce)
    return out if operands.bias is None else out + operands.bias.view(out.shape[1:])
