"""The attend kernel as an op. Arguments are already checked."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gnnlayers._backend import kernels
from gnnlayers._backend.fused import FusedOp
from gnnlayers._backend.kernels import accumulator
from gnnlayers._backend.op import Tensors
from gnnlayers.graph._groupings import Edges
from gnnlayers.ops import _attend_reference as reference
from gnnlayers.ops._attend_reference import SOURCE, TARGET, Operands
from gnnlayers.ops._bias import column_sums
from gnnlayers.ops._checks import cast
from gnnlayers.ops._dropout import draw_seed, dropped, threshold_and_scale
from gnnlayers.ops._message import EDGE

# Of the kernel. Wider heads take the reference's way, which runs on other kernels.
_WIDEST_HEAD, _WIDEST_LEAN_HEAD = 256, 128


class _Options(NamedTuple):
    score: str
    sizes: list[int]
    factor: float
    dropout: float


def _projects(values: Tensors, options: _Options) -> bool:
    return options.score == "additive" and values[4] is not None


def _run(step: str, values: list[Any], indices: Tensors, options: _Options, outs: Any) -> None:
    edges, by_source = Edges(options.sizes, indices[1:]), step == "source gradient"
    grouping, rows = edges.grouped_by(SOURCE if by_source else TARGET)
    ends = rows[EDGE], rows[TARGET if by_source else SOURCE], edges.mask
    dropout = indices[0], *threshold_and_scale(options.dropout)
    kernels.attend((step, options.score, options.factor), grouping, ends, values, dropout, outs)


class _Attend(FusedOp[_Options]):
    """values: `Operands`. indices: the dropout's seed, then the edges'. Outputs: the result, the
    softmax's normalisers, and the scalars if they are made here."""

    def allocate(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        value, targets = values[0], options.sizes[TARGET]
        (_, heads, width), wide = value.shape, accumulator(value.dtype)
        outs = [kernels.empty(value, targets, heads, width)]
        outs.append(kernels.empty(value, targets, heads, 2, dtype=wide))
        if _projects(values, options):
            outs.append(kernels.empty(value, 2, targets, heads, dtype=wide))
        return outs

    def kernel(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        outs = self.allocate(values, indices, options)
        given, scalars = [*values[:4], None, *values[4:]], outs[2] if len(outs) > 2 else None
        _run("forward", given, indices, options, [outs[0], outs[1], scalars, *[None] * 6])
        return outs

    def reference(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        edges, operands = Edges(options.sizes, indices[1:]), Operands(*values)
        weights = reference.weights_of(edges, options.score, operands, options.factor)
        edge = operands.edge if options.score == "dot" else None
        weights = dropped(weights, indices[0], options.dropout)
        out = reference.weighted(edges, weights, operands.value, edge)
        return [out if operands.bias is None else out + operands.bias]

    def keep(self, values: Tensors, outputs: Tensors, needs: Any, options: _Options) -> Tensors:
        return [*values, *outputs[1:]]

    def gradients(
        self, values: Tensors, grad: Tensor, indices: Tensors, options: _Options, outs: Tensors
    ) -> None:
        (value, source, target, edge, att, _, normalisers, *scalars), (*outs, by_bias) = (
            values,
            outs,
        )
        by_source = any(out is not None for out in (*outs[:2], *outs[3:]))
        if scalars:
            outs[2] = normalisers.new_empty(normalisers.shape[:2])
        if outs[3] is not None:
            outs[3].zero_()  # for the edges that count for nothing
        if grad.stride(2) != 1:
            grad = grad.contiguous()  # once, where both steps would
        summaries = kernels.empty(normalisers, *normalisers.shape[:2], 4)
        given = [value, source, target, edge, grad, att, None]
        outs = [None, normalisers, scalars[0] if scalars else None, summaries, *outs]
        _run("target gradient", given, indices, options, outs)
        if by_source:
            _run("source gradient", given, indices, options, outs)
        if by_bias is not None:
            column_sums(grad.flatten(1), by_bias.view(-1))


_attend = _Attend("attend", _Options)


def _fused(edges: Edges, score: str, operands: Operands, factor: float, dropout: float) -> Tensor:
    value = operands.value
    dtype, width = value.dtype, value.shape[2]
    values: list[Any] = list(operands)
    if value.is_cpu and dtype.itemsize == 2:  # widened once, and not for each edge
        values = [None if tensor is None else tensor.float() for tensor in values]

    # A lane holds four or eight columns, and zeros change no score.
    keys = operands.source.shape[2] if score == "dot" else width
    widest, has_rows = max(width, keys), score != "additive" and operands.edge is not None
    lean = values[0].dtype == torch.float32 and widest <= _WIDEST_LEAN_HEAD and not has_rows
    padded = widest + -widest % (4 if lean else 8)
    if width != padded or keys != padded:
        values = [
            tensor
            if tensor is None or tensor.dim() == 2
            else pad(tensor, (0, padded - tensor.shape[2]))
            for tensor in values
        ]
    indices = [draw_seed(dropout, value.device), *edges.tensors]
    out = _attend(values, indices, _Options(score, edges.sizes, factor, dropout))[0]
    out = out if width == padded else out[..., :width].contiguous()
    return cast(out, dtype)


class Attended(NamedTuple):
    out: Tensor
    weights: Any = None  # [E, H] before dropout, if they were asked for
    applied: Any = None  # and after it


def attend(
    edges: Edges,
    score: str,
    operands: Operands,
    factor: float,
    dropout: float = 0.0,
    *,
    with_weights: bool = False,
    reducer: str = "sum",
    added: Tensor | None = None,
) -> Attended:
    """`edges` have the targets as side 1, and as side 2 what the values belong to.

    `factor` is the leaky ReLU's slope, or the dot product's scale. `added` are rows of the edges
    that join the values alone.
    """
    value, factor, dropout = operands.value, float(factor), float(dropout)
    widest = max(value.shape[2], operands.source.shape[2] if score == "dot" else 0)
    plain = not with_weights and reducer == "sum" and added is None
    if plain and value.shape[1] > 0 and 0 < widest <= _WIDEST_HEAD:
        return Attended(_fused(edges, score, operands, factor, dropout))
    weights = reference.weights_of(edges, score, operands, factor)
    applied = dropped(weights, draw_seed(dropout, value.device), dropout)
    edge = operands.edge if score == "dot" and added is None else added
    out = reference.weighted(edges, applied, value, edge, reducer)
    return Attended(out if operands.bias is None else out + operands.bias, weights, applied)
