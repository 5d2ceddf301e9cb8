"""The attend kernel, made of ops that have derivatives of any order. It stores each edge's weights,
but no message."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers.graph._groupings import Edges
from gnnlayers.ops._edges import dot_edges, reduce_edges
from gnnlayers.ops._message import EDGE, SOURCE, TARGET, Message, Operand
from gnnlayers.ops.softmax import softmax_over


class Operands(NamedTuple):
    """Rows are [*, H, C] and alike in dtype. Scalars are [*, H] in its accumulator's, as is `att`.

    | score    | source  | target           | edge             | att               |
    | additive | scalars | scalars, or None | scalars, or None | None              |
    | additive | None    | None             | scalars, or None | [2, H, C], below  |
    | gatv2    | None    | rows             | rows, or None    | [1, H, C]         |
    | dot      | keys    | queries          | rows, or None    | None              |

    An additive score with `att` has the values' dot products with it as its two ends' scalars.
    """

    value: Tensor
    source: Any = None
    target: Any = None
    edge: Any = None
    att: Any = None
    bias: Any = None  # [H * C] like the values, to add to the result


def _plus(rows: Tensor, other: Tensor | None, side: int = EDGE) -> Message:
    """The sources' `rows`, and perhaps another side's."""
    lhs = Operand(rows, SOURCE)
    return Message("copy", lhs) if other is None else Message("add", lhs, Operand(other, side))


def _scores(edges: Edges, score: str, operands: Operands, factor: float) -> Tensor:
    value, source, target, edge, att, _ = operands
    if score == "dot":
        return dot_edges(edges, _plus(source, edge), Operand(target, TARGET)) * factor
    if score == "additive":
        if att is not None:
            source, target = (value * att[:, None]).sum(-1)
        sums = reduce_edges(edges, _plus(source, target, TARGET), EDGE)
        return torch.nn.functional.leaky_relu(sums if edge is None else sums + edge, factor)

    # A leaky ReLU is a mix of its input and the ReLU.
    own = Operand(value, SOURCE)
    if edge is not None:
        # Rounded to a half type, a sum could land on the other side of the kink.
        value, target, edge = (rows.to(att.dtype) for rows in (value, target, edge))
        own = Operand(reduce_edges(edges, _plus(value, edge), EDGE), EDGE)
    weights = Operand(att.to(value.dtype).expand_as(target), TARGET)

    def dots(combine: str, lhs: Operand, rhs: Tensor) -> Tensor:
        return dot_edges(edges, Message(combine, lhs, Operand(rhs, TARGET)), weights)

    positive = dots("rectify", own, target)
    mixed = factor * dots("add", own, target) + (1 - factor) * positive
    if 0 < factor < 1:
        return mixed
    # An infinity then meets 0 or its opposite. The two halves avoid that, but have no slope at 0.
    halves = positive - factor * dots("rectify", Operand(-own.data, own.side), -target)
    return torch.where(mixed.isnan(), halves, mixed)


def weights_of(edges: Edges, score: str, operands: Operands, factor: float) -> Tensor:
    """[E, H], in the accumulator's type."""
    return softmax_over(edges, _scores(edges, score, operands, factor))


def biased(out: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else out + bias.view(out.shape[1:])


def weighted(
    edges: Edges, weights: Tensor, value: Tensor, edge: Tensor | None, reducer: str = "sum"
) -> Tensor:
    """Reduces `weights * (value[source] + edge)` for each target."""
    message = _plus(value, edge)._replace(weight=Operand(weights, EDGE))
    return reduce_edges(edges, message, TARGET, reducer)
