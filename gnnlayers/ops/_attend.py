"""The attend kernel as an op. Arguments are already checked."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gnnlayers._backend import kernels, modes
from gnnlayers._backend.edits import shape_only
from gnnlayers._backend.fused import FusedOp
from gnnlayers._backend.kernels import accumulator
from gnnlayers._backend.op import Tensors
from gnnlayers.graph._groupings import Edges
from gnnlayers.ops import _attend_reference as reference
from gnnlayers.ops._attend_reference import Operands
from gnnlayers.ops._bias import column_sums
from gnnlayers.ops._checks import cast
from gnnlayers.ops._dropout import draw_seed, dropped, threshold_and_scale
from gnnlayers.ops._edges import wants_gradient
from gnnlayers.ops._message import EDGE, SOURCE, TARGET

# Of the kernel. Wider heads take the reference's way, which runs on other kernels.
_WIDEST_HEAD, _WIDEST_LEAN_HEAD = 256, 128
# From this mean degree on, GAT keeps two rows for each target, to spare a pass over the edges that
# takes at least twice as long as writing and reading them.
_DIGESTED_DEGREE = 8


class _Options(NamedTuple):
    score: str
    sizes: list[int]
    factor: float
    dropout: float
    digests: bool


def _projects(score: str, att: Tensor | None) -> bool:
    return score == "additive" and att is not None


def _digests(edges: Edges, score: str, operands: Operands) -> bool:
    return (
        not modes.may_reach(_DIGESTED_DEGREE * edges.sizes[TARGET], edges.sizes[EDGE])
        and _projects(score, operands.att)
        and operands.value.is_cuda
        and (wants_gradient(operands.value) or wants_gradient(operands.att))
    )


def _run(step: str, values: list[Any], indices: Tensors, options: _Options, outs: Any) -> None:
    edges, by_source = Edges(options.sizes, indices[1:]), step == "source gradient"
    grouping, rows = edges.grouped_by(SOURCE if by_source else TARGET)
    ends = rows[EDGE], rows[TARGET if by_source else SOURCE], edges.mask
    dropout = indices[0], *threshold_and_scale(options.dropout)
    kernels.attend((step, options.score, options.factor), grouping, ends, values, dropout, outs)


class _Attend(FusedOp[_Options]):
    """values: `Operands`. indices: the dropout's seed, then the edges'. Outputs: the result, the
    softmax's normalisers, and perhaps the scalars and the digests of csrc/common/attend.h."""

    def _result_shape(self, targets: int, heads: int, width: int) -> tuple[int, ...]:
        return targets, heads, width

    def allocate(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        value, targets = values[0], options.sizes[TARGET]
        (_, heads, width), wide = value.shape, accumulator(value.dtype)
        outs = [kernels.empty(value, *self._result_shape(targets, heads, width))]
        outs.append(kernels.empty(value, targets, heads, 2, dtype=wide))
        if _projects(options.score, values[4]):
            outs.append(kernels.empty(value, 2, targets, heads, dtype=wide))
        if options.digests:
            outs.append(kernels.empty(value, targets, 2, heads, width, dtype=wide))
        return outs

    def kernel(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        outs = self.allocate(values, indices, options)
        out, normalisers, scalars, digests = [*outs, None, None][:4]
        written = [out, normalisers, scalars, *[None] * 6, digests]
        _run("forward", [*values[:4], None, *values[4:]], indices, options, written)
        return outs

    def reference(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        edges, operands = Edges(options.sizes, indices[1:]), Operands(*values)
        weights = reference.weights_of(edges, options.score, operands, options.factor)
        edge = operands.edge if options.score == "dot" else None
        weights = dropped(weights, indices[0], options.dropout)
        out = reference.weighted(edges, weights, operands.value, edge)
        return [reference.biased(out, operands.bias)]

    def keep(self, values: Tensors, outputs: Tensors, needs: Any, options: _Options) -> Tensors:
        return [*values[:-1], shape_only(values[-1]), *outputs[1:]]

    def gradients(
        self, values: Tensors, grad: Tensor, indices: Tensors, options: _Options, outs: Tensors
    ) -> None:
        value, source, target, edge, att, _, normalisers, *more = values
        scalars, digests = [*more, None, None][:2]
        *outs, by_bias = outs
        targets, heads, _ = normalisers.shape
        by_source = not (outs[0] is outs[1] is outs[3] is outs[4] is None)
        if scalars is not None:
            outs[2] = kernels.empty(normalisers, targets, heads)
        if outs[3] is not None:
            outs[3].zero_()  # for the edges that count for nothing
        summaries = kernels.empty(normalisers, targets, heads, 4)
        by_head = grad if grad.dim() == 3 else grad.view(targets, heads, value.shape[2])
        given = [value, source, target, edge, by_head, att, None]
        outs = [None, normalisers, scalars, summaries, *outs, digests]
        _run("target gradient", given, indices, options, outs)
        if by_source:
            _run("source gradient", given, indices, options, outs)
        if by_bias is not None:
            column_sums(grad if grad.dim() == 2 else grad.flatten(1), by_bias)


class _AttendJoined(_Attend):
    """Gives the heads side by side, so that a layer's result need not be a view."""

    def _result_shape(self, targets: int, heads: int, width: int) -> tuple[int, ...]:
        return targets, heads * width

    def reference(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        return [super().reference(values, indices, options)[0].flatten(1)]


_attend = _Attend("attend", _Options)
_attend_joined = _AttendJoined("attend_joined", _Options)


def _padded(operand: Tensor | None, heads: int, width: int) -> Tensor | None:
    if operand is None or operand.dim() == 2:
        return operand
    if operand.dim() == 1:
        return pad(operand.view(heads, -1), (0, width - operand.shape[0] // heads)).flatten()
    return pad(operand, (0, width - operand.shape[2]))


def _fused(
    edges: Edges,
    score: str,
    operands: Operands,
    factor: float,
    dropout: float,
    seed: Any,
    joins: bool,
) -> Tensor:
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
    if value.is_cpu and widest * value.shape[1] == 1 and dtype != torch.float64:
        padded = 1  # which has a kernel of scalars
    if width != padded or keys != padded:
        values = [_padded(tensor, value.shape[1], padded) for tensor in values]
    indices = [seed, *edges.tensors]
    options = _Options(score, edges.sizes, factor, dropout, _digests(edges, score, operands))
    op = _attend_joined if joins and width == padded and modes.is_eager() else _attend
    out = op(values, indices, options)[0]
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
    may_join: bool = False,
) -> Attended:
    """`edges` have the targets as side 1, and as side 2 what the values belong to.

    `factor` is the leaky ReLU's slope, or the dot product's scale. `added` are rows of the edges
    that join the values alone. The result is [targets, H, C], or if it `may_join` perhaps
    [targets, H * C].
    """
    value, factor, dropout = operands.value, float(factor), float(dropout)
    widest = max(value.shape[2], operands.source.shape[2] if score == "dot" else 0)
    seed = draw_seed(dropout, value.device)
    fuses = reducer == "sum" and added is None and value.shape[1] > 0 and 0 < widest <= _WIDEST_HEAD
    if fuses and not with_weights:
        return Attended(_fused(edges, score, operands, factor, dropout, seed, may_join))
    weights = reference.weights_of(edges, score, operands, factor)
    applied = dropped(weights, seed, dropout)
    if fuses:  # so that asking for the weights changes no bit of the result
        return Attended(
            _fused(edges, score, operands, factor, dropout, seed, may_join), weights, applied
        )
    edge = operands.edge if score == "dot" and added is None else added
    out = reference.weighted(edges, applied, value, edge, reducer)
    return Attended(reference.biased(out, operands.bias), weights, applied)
