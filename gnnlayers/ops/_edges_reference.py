"""The reduce and map kernels in plain torch. Unlike them, it builds a message for each edge."""

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._backend.kernels import accumulator
from gnnlayers.graph._groupings import Edges
from gnnlayers.ops._message import Call, Message, Operand, Options
from gnnlayers.ops._typed_reference import add_rows, spread, take_rows


def _as_rows(vector: Tensor, like: Tensor) -> Tensor:
    return vector[:, None] if like.dim() == 2 else vector[:, None, None]


def _counting(call: Call, options: Options) -> Tensor:
    """Which edges count, shaped to broadcast over their messages."""
    edges = call.edges
    counts = edges.mask
    if counts is None:
        counts = call.message.lhs.data.new_ones(edges.sizes[0], dtype=torch.bool)
    for side in [*options.sides, options.onto]:
        index = edges.index_of(side)
        if index is not None:
            counts = counts & (index >= 0)
    return _as_rows(counts, call.message.lhs.data)


def _gather(edges: Edges, operand: Operand, counts: Tensor) -> Tensor:
    data = operand.data.to(accumulator(operand.data.dtype))
    rows = take_rows(
        data if data.dim() == counts.dim() else data[..., None], edges.index_of(operand.side)
    )
    return torch.where(counts, rows, 1)  # a dropped edge's infinity must not reach a gradient


def _evaluate(edges: Edges, message: Message, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each edge's message with and without its weight."""
    value = _gather(edges, message.lhs, counts)
    if message.rhs is not None:
        rhs = _gather(edges, message.rhs, counts)
        rectify = message.combine == "rectify"
        value = (value + rhs).relu() if rectify else getattr(torch, message.combine)(value, rhs)
    if message.weight is None:
        return value, value
    return _gather(edges, message.weight, counts) * value, value


def _same(message: Tensor, extreme: Tensor) -> Tensor:
    return (message == extreme) | (message.isnan() & extreme.isnan())


def _terms(call: Call, counts: Tensor) -> tuple[Tensor, Tensor]:
    weighted, value = _evaluate(call.edges, call.message, counts)
    if call.gate is not None:
        rival, unweighted = _evaluate(call.edges, call.gate.message, counts)
        if (extreme := call.gate.extreme) is not None:
            stored = _gather(call.edges, extreme, counts)
            counts = counts & _same(rival.to(extreme.data.dtype), stored)
        if call.gate.message.combine == "rectify":
            counts = counts & (unweighted != 0)
    return torch.where(counts, weighted, 0).expand(-1, *call.shape), value


def _extreme(terms: Tensor, index: Tensor, rows: int, reducer: str, options: Options) -> Tensor:
    # Starting from NaN, no starting value is ever taken for a tie. ONNX cannot leave it out.
    counted, infinity = (
        modes.why_only_torch() is not None,
        torch.inf if reducer == "min" else -torch.inf,
    )
    start = terms.new_full((rows + 1, *terms.shape[1:]), infinity if counted else torch.nan)
    places = spread(index, rows, terms)
    out = start.scatter_reduce(0, places, terms, f"a{reducer}", include_self=counted)
    out = out.reshape(start.shape)[:rows]  # ONNX's tracing exporter infers a wrong shape
    if not options.split_ties:
        ties = (terms == take_rows(out, index)) & terms.isfinite()
        out = out.detach() + add_rows(torch.where(ties, terms - terms.detach(), 0), index, rows)
    filled = add_rows(_as_rows(torch.ones_like(index), terms), index, rows) > 0
    bound = torch.finfo(terms.dtype).max if options.finite_empty else 0.0
    return torch.where(filled, out, bound if reducer == "min" else 0.0 - bound)


def reduce(call: Call, options: Options) -> list[Tensor]:
    """The statistics alone."""
    counts, dtype = _counting(call, options), call.message.lhs.data.dtype
    terms, value = _terms(call, counts)
    index, rows = call.edges.index_of(options.onto), call.edges.sizes[options.onto]
    if index is None:
        return [terms.to(dtype)]
    index = torch.where(counts.reshape(index.shape), index, -1)
    if options.reducer == "mean":
        degree = add_rows(_as_rows(torch.ones_like(index), terms), index, rows)
        return [(add_rows(terms, index, rows) / degree.clamp(min=1)).to(dtype)]
    outs = []
    if options.reducer in ("sum", "moments"):
        outs.append(add_rows(terms, index, rows).to(dtype))
    if options.reducer == "moments":
        outs.append(add_rows(terms * value, index, rows).to(dtype))
    for reducer in ("min", "max"):
        if options.reducer in (reducer, "moments"):
            outs.append(_extreme(terms.to(dtype), index, rows, reducer, options))
    return outs


def dot(call: Call, other: Operand, options: Options) -> Tensor:
    counts = _counting(call, options)
    return (_terms(call, counts)[0] * _gather(call.edges, other, counts)).sum(-1)
