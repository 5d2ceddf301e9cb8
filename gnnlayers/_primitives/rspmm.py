"""Relational SpMM, whose message is `weight[e] * combine(input[b, source], relation[b, type])`.

With a boundary, which is one more message for each target, the result is the input followed by the
aggregate: for PNA, by the mean, the max, the min and the deviation. The targets are then the first
of the sources.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import (
    ByName,
    FusedPrimitive,
    OptTensor,
    accumulator,
    as_choice,
    core,
    primitive,
    wants_gradient,
)
from gnnlayers._primitives.message import Operand
from gnnlayers._primitives.rspmm_reference import rspmm_reference
from gnnlayers.graph import CSR, RELATION, SOURCE, TARGET, cached

# How many backward coefficients the kernel makes of a feature's gradient; a sum's is that itself.
_COEFFICIENTS = {"min": 2, "max": 2, "pna": 6}


class _Reads(NamedTuple):
    """See csrc/common/rspmm.h."""

    first: Operand
    second: Operand
    own: Operand
    addend: Tensor | None = None
    upstream: Tensor | None = None


@primitive("rspmm")
class RSpMM(FusedPrimitive):
    adj: CSR
    input: Tensor
    relation: Tensor
    weight: Tensor | None
    boundary: Tensor | None
    degree: OptTensor = None  # of each target; a sum needs none
    combine: str = "mul"
    aggregate: str = "sum"
    empty_bound: float = 0.0

    def allocate(self) -> list[Tensor]:
        batch, _, width = self.input.shape
        blocks = (4 if self.aggregate == "pna" else 1) + (self.boundary is not None)
        return [core.empty(self.input, batch, self.adj.size(TARGET), blocks * width)]

    def _launch(self, step: str, by: int, reads: _Reads, out: Tensor, more: Any = None) -> Tensor:
        first, second, own, addend, upstream = reads
        reads = _Reads(first.swapped(by), second.swapped(by), own.swapped(by), addend, upstream)
        arrays = self.adj.by(by).arrays
        core.on(self.input).rspmm(step, arrays, self.adj.mask, self, reads, out, more)
        return out

    def _forward(self, out: Tensor, upstream: Any = None, d_boundary: Any = None) -> Tensor:
        input, relation = Operand(self.input, SOURCE), Operand(self.relation, RELATION)
        reads = _Reads(input, relation, input, self.boundary, upstream)
        return self._launch("forward", TARGET, reads, out, d_boundary)

    def kernel(self) -> list[Tensor]:
        return [self._forward(self.allocate()[0])]

    def reference(self) -> list[Tensor]:
        return [rspmm_reference(self)]

    def gradients(self, grad: Tensor, needs: Sequence[str], outputs: list[Tensor]) -> ByName:
        found = {name: core.empty_like(getattr(self, name)) for name in needs}
        (batch, _, width), wide, own = self.input.shape, accumulator(grad.dtype), None
        if self.boundary is not None:
            own, grad = grad[..., :width], grad[..., width:]

        d_boundary = found.get("boundary")
        if self.aggregate in _COEFFICIENTS:
            # The statistics are found again, which keeps them exact in half types and saves none.
            shape = batch, self.adj.size(TARGET), _COEFFICIENTS[self.aggregate] * width
            grad = self._forward(core.empty(grad, *shape, dtype=wide), grad, d_boundary)
        elif self.aggregate == "mean":
            out = core.empty_like(grad) if d_boundary is None else d_boundary
            grad = torch.div(grad, (self.degree + 1).to(wide)[:, None], out=out)
        elif d_boundary is not None:
            grad = d_boundary.copy_(grad)

        input, relation = Operand(self.input, SOURCE), Operand(self.relation, RELATION)
        upstream = Operand(grad, TARGET)
        if "input" in needs:
            addend = own if self.input.shape[1] == self.adj.size(TARGET) else None
            reads = _Reads(relation, upstream, input, addend)
            d_input = self._launch("backward", SOURCE, reads, found["input"])
            if own is not addend:
                d_input[:, : self.adj.size(TARGET)].add_(own)  # type: ignore[arg-type]
        if "relation" in needs:
            self._launch("backward", RELATION, _Reads(input, upstream, relation), found["relation"])
        if "weight" in needs:
            reads = _Reads(relation, upstream, input)
            self._launch("backward by weight", TARGET, reads, found["weight"])
        return found


def _count(target: Tensor, source: Tensor, relation: Tensor, mask: Any, targets: int) -> Tensor:
    counts = target.minimum(source).minimum(relation) >= 0
    counts = counts if mask is None else counts & mask
    return target.new_zeros(targets).scatter_add(0, target.clamp(min=0).long(), counts.int())


def degrees(adj: CSR) -> Tensor:
    """How many edges that count reach each target of a typed graph, in int32."""
    target, targets = adj.index(TARGET), adj.size(TARGET)
    if targets == 0:
        return target.new_zeros(0)
    tensors = [target, adj.index(SOURCE), adj.index(RELATION), adj.mask]
    return cached(_count, tensors, targets, device=target.device, constant=True)


def rspmm(
    adj: CSR,
    input: Tensor,
    relation: Tensor,
    weight: Tensor | None,
    combine: str,
    aggregate: str,
    *,
    boundary: Tensor | None = None,
    degree: Any = None,
    finite_empty: bool = False,
) -> Tensor:
    """Of `input` [B, sources, D] and `relation` [B, at least the graph's relations, D]."""
    dtype, wide, relations = input.dtype, accumulator(input.dtype), adj.size(RELATION)
    relation = relation if relation.shape[1] == relations else relation[:, :relations]
    degree = degrees(adj) if degree is None and aggregate != "sum" else degree
    weight = None if weight is None else weight.to(wide)
    if input.is_cpu and dtype != wide:  # widened once, and not for each edge
        input, relation = input.to(wide), relation.to(wide)
        boundary = None if boundary is None else boundary.to(wide)
    tracked = [by for by, t in ((SOURCE, input), (RELATION, relation)) if wants_gradient(t)]
    options = combine, aggregate, torch.finfo(dtype).max if finite_empty else 0.0
    call = RSpMM(adj.prepare(TARGET, *tracked), input, relation, weight, boundary, degree, *options)
    return call.run()[0].to(dtype)


def torchdrug_rspmm(
    adj: CSR, relation: Tensor, input: Tensor, weight: Tensor | None, sum: str, mul: str
) -> Tensor:
    """TorchDrug's op, which NBFNet and ULTRA took over, on operands without a batch axis."""
    sum, mul = as_choice("sum", sum, ("add", "min", "max")), as_choice("mul", mul, ("mul", "add"))
    operands = input[None], relation[None], weight
    return rspmm(adj, *operands, mul, "sum" if sum == "add" else sum, finite_empty=True).squeeze(0)
