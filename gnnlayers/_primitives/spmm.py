"""SpMM: for each row of a CSR, a reduction of its edges' messages. See also message_backward.py."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import ByName, Needs, Primitive, accumulator, core, modes, primitive
from gnnlayers._primitives.broadcast import flat_rows
from gnnlayers._primitives.combines import CURVED, LINEAR
from gnnlayers._primitives.message import (
    NO_EPILOGUE,
    NO_MASK,
    BackwardMask,
    Epilogue,
    Message,
    Operand,
)
from gnnlayers._primitives.message_reference import Messages
from gnnlayers.graph import CSR, EDGE, SOURCE, TARGET

MOMENTS = "sum", "squares", "min", "max"

_MANY_READS = 64  # of each row, from which on scaling it first beats fetching its weight each time


@primitive("spmm")
class SpMM(Primitive):
    """The reduction "moments" gives `MOMENTS`, in which the weight enters a square once. A mean
    also gives one over each row's number of edges, and an extreme that splits its ties theirs."""

    adj: CSR
    message: Message
    shape: Sequence[int]  # of a message
    reduce: str = "sum"
    epilogue: Epilogue = NO_EPILOGUE
    mask: BackwardMask = NO_MASK
    finite_empty: bool = False
    split_ties: bool = False
    addend_is_lhs: bool = False  # so that one launch gives its whole gradient

    def allocate(self) -> list[Tensor]:
        like, rows = self.message.lhs.data, self.adj.sizes[self.adj.roles[0]]
        outs = [core.empty(like, rows, *self.shape)]
        if self.reduce == "mean":
            make = like.new_zeros if 0 in self.shape else like.new_empty  # or no kernel runs
            outs.append(make(rows, dtype=accumulator(like.dtype)))
        elif self.reduce == "moments":
            outs += [core.empty(like, rows, *self.shape) for _ in MOMENTS[1:]]
        elif self.split_ties:
            outs.append(core.empty(like, rows, *self.shape, dtype=accumulator(like.dtype)))
        return outs

    def kernel(self, outs: list[Tensor] | None = None) -> list[Tensor]:
        outs, adj, message, reduce = outs or self.allocate(), self.adj, self.message, self.reduce
        arrays, (combine, lhs, _, weight) = adj.arrays, message
        if (
            weight.by == lhs.by != EDGE
            and arrays.indices[TARGET].shape[0] >= _MANY_READS * lhs.data.shape[0]
            and combine == "copy"
            and reduce in ("sum", "mean")
            and lhs.data.dtype == weight.data.dtype  # a half type would round the scaled rows
        ):
            message = Message("copy", Operand(lhs.data * weight.data[..., None], lhs.by))
        reduce = f"counted {reduce}" if self.split_ties else reduce
        bound = torch.finfo(outs[0].dtype).max if self.finite_empty else 0.0
        core.on(outs[0]).spmm(
            arrays, adj.mask, message, self.mask, self.shape, reduce, self.epilogue, bound, outs
        )
        if adj.unchecked:
            adj.check()
        return outs

    def reference(self) -> list[Tensor]:
        messages = Messages(self.adj, self.message, self.mask, self.shape, TARGET)
        dtype, (scale, addend, eps), outs = self.message.lhs.data.dtype, self.epilogue, []
        for statistic in MOMENTS if self.reduce == "moments" else [self.reduce]:
            if statistic in ("min", "max"):
                bound = torch.finfo(dtype).max if self.finite_empty else 0.0
                outs.append(messages.extreme(statistic, dtype, bound, self.split_ties))
                continue
            terms = messages.terms
            out = messages.sum(terms * messages.values if statistic == "squares" else terms)
            out = out / messages.degrees().clamp(min=1) if statistic == "mean" else out
            out = out if scale is None else scale[:, None] * out
            if addend is not None:
                out = out + (addend if eps is None else (1 + eps.to(out.dtype)) * addend)
            outs.append(out.to(dtype))
        return outs

    def keep(self, saved: ByName, needs: Needs, outputs: list[Tensor]) -> Sequence[Any]:
        if self.reduce not in ("sum", "mean"):
            return outputs
        combine = self.message.combine
        if combine in LINEAR and "message.weight.data" not in needs:
            saved["message.lhs.data"] = saved["message.rhs.data"] = None
        if "epilogue.eps" not in needs and combine not in CURVED:
            saved["epilogue.addend"] = None
        return outputs[1:]


def spmm(
    adj: CSR,
    message: Message,
    reduce: str = "sum",
    epilogue: Epilogue = NO_EPILOGUE,
    *,
    shape: Sequence[int] | None = None,
    mask: BackwardMask = NO_MASK,
    finite_empty: bool = False,
    split_ties: bool = True,
) -> Tensor:
    """The sum, mean, min or max of each row's messages, as [rows, *shape].

    `shape` is needed if `lhs` broadcasts. An empty min or max is 0, or with `finite_empty` the
    dtype's finite extreme. Tied extremes share their gradient evenly, or without `split_ties` each
    get all of it.
    """
    lhs, tracked = message.lhs, []
    if torch.is_grad_enabled():
        for operand in (lhs, message.rhs, message.weight):
            if operand.data is not None and operand.data.requires_grad:
                tracked.append(operand.by)
    adj.prepare(TARGET, *tracked)
    # Counting ties is of no use without a gradient.
    counts = split_ties and reduce in ("min", "max") and (bool(tracked) or not modes.is_eager())
    options = mask, finite_empty, counts, epilogue.addend is lhs.data and lhs.by == SOURCE
    return SpMM(adj, message, shape or lhs.data.shape[1:], reduce, epilogue, *options).run()[0]


def scatter(adj: CSR, x: Tensor, reduce: str = "sum") -> Tensor:
    """Reduces `x` [E, *] onto the edges' targets."""
    return flat_rows(x, lambda rows: spmm(adj, Message("copy", Operand(rows, EDGE)), reduce))


def aggregate(adj: CSR, x: Tensor, reduce: str, weight: Tensor | None, by: int = EDGE) -> Tensor:
    """Reduces `weight * x[source]`, where x is [sources, *]."""
    if x.dim() == 2 and weight is None:
        return spmm(adj, Message("copy", Operand(x, SOURCE)), reduce)
    # Leading batch axes arrive here as strided ones, which the kernel reads in place.
    rows = x if x.dim() == 2 else x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])
    message = Message("copy", Operand(rows, SOURCE), weight=Operand.weighting(weight, rows, by))
    out = spmm(adj, message, reduce)
    return out if x.dim() == 2 else out.view(out.shape[0], *x.shape[1:])
