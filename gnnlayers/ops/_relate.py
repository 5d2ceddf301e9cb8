"""The relate kernel as an op. Arguments are already checked.

A message is `weight[e] * combine(input[b, source], relation[b, type])`. With a boundary, which is
one more message for each target, the result is the input followed by the aggregate: for PNA, by
the mean, the max, the min and the deviation.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import kernels
from gnnlayers._backend.fused import FusedOp
from gnnlayers._backend.kernels import accumulator
from gnnlayers._backend.op import Tensors
from gnnlayers.graph._cache import cached
from gnnlayers.graph._groupings import Edges, Groupings
from gnnlayers.ops import _relate_reference as reference
from gnnlayers.ops._edges import wants_gradient
from gnnlayers.ops._message import EDGE, SOURCE, TARGET
from gnnlayers.ops._relate_reference import RELATION

# How many slopes the kernel makes of a feature's gradient; a sum's is that gradient itself.
_SLOPES = {"min": 2, "max": 2, "pna": 6}


class _Options(NamedTuple):
    combine: str
    aggregate: str
    sizes: list[int]
    empty_bound: float


class _Call:
    """The kernel's steps on one op's arguments."""

    def __init__(self, values: Tensors, indices: Tensors, options: _Options) -> None:
        self._input, self._relation, self._weight, self._boundary = values
        self._degree, self._edges = indices[0], Edges(options.sizes, indices[1:])
        self._options = options

    def _run(self, step: str, grouping: Any, order: Any, reads: list[Any], *outs: Any) -> None:
        input, options = self._input, self._options
        kind = step, options.combine, options.aggregate, input.shape[0], input.shape[2]
        edges = order, self._edges.mask, self._weight
        kernels.relate(
            input.dtype, kind, grouping, edges, reads, self._degree, options.empty_bound, *outs
        )

    def aggregate(self, out: Tensor, upstream: Any = None, boundary_grad: Any = None) -> None:
        grouping, rows = self._edges.grouped_by(TARGET)
        reads = [(self._input, rows[SOURCE]), (self._relation, rows[RELATION])]
        reads += [_in_turn(tensor) for tensor in (self._input, self._boundary, upstream)]
        self._run("aggregate", grouping, rows[EDGE], reads, out, boundary_grad)

    def gradient(self, side: int, slopes: Tensor, start: Tensor | None, out: Tensor) -> None:
        grouping, rows = self._edges.grouped_by(side)
        own, other = self._input, (self._relation, rows[RELATION])
        if side == RELATION:
            own, other = self._relation, (self._input, rows[SOURCE])
        reads = [other, (slopes, rows[TARGET]), (own, None), _in_turn(start), None]
        self._run("gradient", grouping, rows[EDGE], reads, out)

    def weight_gradient(self, slopes: Tensor, out: Tensor) -> None:
        grouping, rows = self._edges.grouped_by(TARGET)
        reads = [(self._relation, rows[RELATION]), (slopes, rows[TARGET])]
        reads += [(self._input, rows[SOURCE])]
        self._run("weight gradient", grouping, rows[EDGE], [*reads, None, None], out)


def _in_turn(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor, None)


class _Relate(FusedOp[_Options]):
    """values: input, relation, weight and boundary. indices: the degrees, then the edges'."""

    def allocate(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        batch, _, width = values[0].shape
        blocks = (4 if options.aggregate == "pna" else 1) + (values[3] is not None)
        return [kernels.empty(values[0], batch, options.sizes[TARGET], blocks * width)]

    def kernel(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        outs = self.allocate(values, indices, options)
        _Call(values, indices, options).aggregate(outs[0])
        return outs

    def reference(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        edges = Edges(options.sizes, indices[1:])
        combine, aggregate, _, bound = options
        return [reference.relate(edges, indices[0], combine, aggregate, bound, *values)]

    def gradients(
        self, values: Tensors, grad: Tensor, indices: Tensors, options: _Options, outs: Tensors
    ) -> None:
        call, (batch, _, width), start = _Call(values, indices, options), values[0].shape, None
        if values[3] is not None:
            start, grad = grad[..., :width], grad[..., width:]

        wide = accumulator(grad.dtype)
        if options.aggregate in _SLOPES:
            # The statistics are found again, which keeps them exact in half types and saves none.
            columns = _SLOPES[options.aggregate] * width
            slopes = kernels.empty(grad, batch, options.sizes[TARGET], columns, dtype=wide)
            call.aggregate(slopes, grad, outs[3])
        elif options.aggregate == "mean":
            slopes = kernels.empty(grad, *grad.shape) if outs[3] is None else outs[3]
            torch.div(grad, (indices[0] + 1).to(wide)[:, None], out=slopes)
        else:
            slopes = grad if outs[3] is None else outs[3].copy_(grad)

        if outs[0] is not None:
            call.gradient(SOURCE, slopes, start, outs[0])
        if outs[1] is not None:
            call.gradient(RELATION, slopes, None, outs[1])
        if outs[2] is not None:
            call.weight_gradient(slopes, outs[2])


_relate = _Relate("relate", _Options)


def _count(target: Tensor, source: Tensor, relation: Tensor, mask: Any, targets: int) -> Tensor:
    counts = target.minimum(source).minimum(relation) >= 0
    counts = counts if mask is None else counts & mask
    return target.new_zeros(targets).scatter_add(0, target.clamp(min=0).long(), counts.int())


class Relations:
    """A typed graph in the direction of its messages. With `reverse`, from row 1 to row 0."""

    def __init__(self, groupings: Groupings, mask: Tensor | None, reverse: bool = False) -> None:
        self._groupings, self._mask = groupings, mask
        self._sides = ("source", "target") if reverse else ("target", "source")
        self.num_edges = groupings.indices["source"].shape[0]

    def degrees(self) -> Tensor:
        """How many edges that count reach each target, in int32."""
        indices, (target, source) = self._groupings.indices, self._sides
        tensors = [indices[target], indices[source], indices["relation"], self._mask]
        targets = self._groupings.sizes[target]
        if targets == 0:
            return indices[target].new_zeros(0)
        return cached(_count, tensors, targets, device=indices[target].device, constant=True)

    def aggregate(
        self,
        input: Tensor,
        relation: Tensor,
        weight: Tensor | None,
        combine: str,
        aggregate: str,
        *,
        boundary: Tensor | None = None,
        degrees: Tensor | None = None,
        finite_empty: bool = False,
    ) -> Tensor:
        """Of `input` [B, sources, D] and `relation` [B, at least the graph's relations, D]."""
        dtype, relations = input.dtype, self._groupings.sizes["relation"]
        if relation.shape[1] != relations:
            relation = relation[:, :relations]
        if degrees is None and aggregate != "sum":
            degrees = self.degrees()
        wide = accumulator(dtype)
        values = [input, relation, None if weight is None else weight.to(wide), boundary]
        if input.is_cpu and dtype != wide:  # widened once, and not for each edge
            values = [None if value is None else value.to(wide) for value in values]
        sides = {
            self._sides[0]: True,
            self._sides[1]: wants_gradient(input),
            "relation": wants_gradient(relation),
        }
        edges = self._groupings.edges(sides, self._mask)
        bound = torch.finfo(dtype).max if finite_empty else 0.0
        options = _Options(combine, aggregate, edges.sizes, bound)
        return _relate(values, [degrees, *edges.tensors], options)[0].to(dtype)
