"""SDDMM: each edge's message, or its dot product with a row. See also message_backward.py."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gnnlayers._backend import (
    ByName,
    Needs,
    Primitive,
    accumulator,
    core,
    primitive,
    wants_gradient,
)
from gnnlayers._primitives.broadcast import flat_rows
from gnnlayers._primitives.combines import LINEAR
from gnnlayers._primitives.message import ABSENT, NO_MASK, BackwardMask, Message, Operand
from gnnlayers._primitives.message_reference import Messages
from gnnlayers.graph import CSR, TARGET


@primitive("sddmm")
class SDDMM(Primitive):
    adj: CSR
    message: Message
    shape: Sequence[int]  # of a message
    dot: Operand = ABSENT
    mask: BackwardMask = NO_MASK

    def allocate(self) -> list[Tensor]:
        like, edges = self.message.lhs.data, self.adj.num_edges
        if self.dot.data is None:
            return [core.empty(like, edges, *self.shape)]
        return [core.empty(like, edges, *self.shape[:-1], dtype=accumulator(like.dtype))]

    def kernel(self, factor: Operand = ABSENT) -> list[Tensor]:
        """Without `dot`, a `factor` may multiply the messages."""
        (out,), adj, summed = self.allocate(), self.adj, self.dot.data is not None
        indices = None, *map(adj.indices.__getitem__, adj.roles)
        terms = self.message, self.mask, self.shape, self.dot if summed else factor
        core.on(self.message.lhs.data).sddmm(indices, adj.mask, *terms, summed, out)
        adj.check()
        return [out]

    def reference(self) -> list[Tensor]:
        messages = Messages(self.adj, self.message, self.mask, self.shape, self.dot.by)
        if self.dot.data is None:
            return [messages.terms.to(self.message.lhs.data.dtype)]
        return [(messages.terms * messages.gather(self.dot)).sum(-1)]

    def keep(self, saved: ByName, needs: Needs, outputs: list[Tensor]) -> Sequence[Any]:
        if self.message.combine in LINEAR and not {"message.weight.data", "dot.data"} & {*needs}:
            saved["message.lhs.data"] = saved["message.rhs.data"] = None
        return ()


def sddmm(
    adj: CSR,
    message: Message,
    dot: Operand = ABSENT,
    *,
    shape: Sequence[int] | None = None,
    mask: BackwardMask = NO_MASK,
) -> Tensor:
    """The messages as [E, *shape], with zeros for dropped edges. With `dot`, a message has no
    weight, and gives `(message * dot).sum(-1)` in the accumulator's type."""
    operands = message.lhs, message.rhs, message.weight, dot
    adj.prepare(*[operand.by for operand in operands if wants_gradient(operand.data)])
    shape = shape or (message.lhs if dot.data is None else dot).data.shape[1:]
    return SDDMM(adj, message, shape, dot, mask).run()[0]


def gather(adj: CSR, x: Tensor, by: int = TARGET) -> Tensor:
    """Each edge's row of `x` [rows, *]."""
    return flat_rows(x, lambda rows: sddmm(adj, Message("copy", Operand(rows, by))))
