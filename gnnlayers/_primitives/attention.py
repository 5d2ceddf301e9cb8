"""Attention: scores, their softmax over each row's edges, and the sum of the values under it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gnnlayers._backend import (
    ByName,
    FusedPrimitive,
    Needs,
    accumulator,
    cast,
    core,
    modes,
    primitive,
    reshaped_result,
    shape_only,
    wants_gradient,
)
from gnnlayers._primitives.attention_reference import Operands, weighted, weights_of
from gnnlayers._primitives.bias import column_sums
from gnnlayers._primitives.dropout import draw_seed, dropped, threshold_and_scale
from gnnlayers.graph import CSR, SOURCE, TARGET

# Of the kernel. Wider heads take the reference's way, which runs on other kernels.
_WIDEST_HEAD, _WIDEST_LEAN_HEAD = 256, 128
# From this mean degree on, GAT saves two partial sums for each target, to spare a pass over the
# edges that takes at least twice as long as writing and reading them.
_SAVING_DEGREE = 8
# A GPU can read a head of any width, in more loads. Those outweigh a padded copy from this mean
# degree on, by the element's bytes, but for as many edges as the copy's launches cost the host.
_PADDING_DEGREE, _EDGES_FOR_LAUNCHES = {4: 24, 2: 8}, 1 << 19
# The outputs, as far as a call has them; see csrc/common/attention.h. "att" is the two joined.
_OUTPUTS = "out", "normalizers", "scalars", "att", "saved_sums"
_GRADIENTS = {f"operands.{name}": f"d_{name}" for name in ("value", "source", "target", "edge")}


@primitive("attention")
class Attention(FusedPrimitive):
    adj: CSR
    operands: Operands
    heads: int
    score: str
    factor: float
    dropout: float
    seed: Tensor | None
    saves_sums: bool

    def allocate(self) -> list[Tensor]:
        value, targets, heads = self.operands.value, self.adj.size(TARGET), self.heads
        wide, att = accumulator(value.dtype), self.operands.att_target
        shapes = [(targets, heads, 2)]
        if att is not None:
            shapes += [(2, targets, heads), (2, heads, att.shape[2])]
        outs = [core.empty(value, targets, *value.shape[1:])]
        outs += [core.empty(value, *shape, dtype=wide) for shape in shapes]
        if self.saves_sums:
            outs.append(core.empty(value, targets, 2, *att.shape[1:], dtype=wide))
        return outs

    def _launch(self, step: str, adj: CSR, buffers: dict[str, Any]) -> None:
        dropout = threshold_and_scale(self.dropout)
        core.on(self.operands.value).attention(step, adj.arrays, adj.mask, self, *dropout, buffers)

    def kernel(self) -> list[Tensor]:
        outs, operands = self.allocate(), self.operands
        buffers = dict(zip(_OUTPUTS, outs, strict=False), bias=operands.bias)
        if operands.att_target is None:
            buffers["att"] = operands.att
        else:  # here and not in the layer, where autograd would track it
            torch.cat([operands.att, operands.att_target], out=buffers["att"])
        self._launch("forward", self.adj, buffers)
        self.adj.check()
        return outs

    def reference(self) -> list[Tensor]:
        operands = self.operands.by_head(self.score, self.heads)
        weights = weights_of(self.adj, self.score, operands, self.factor)
        edge = operands.edge if self.score == "dot" else None
        out = weighted(self.adj, dropped(weights, self.seed, self.dropout), operands, edge)
        return [out if self.operands.value.dim() == 3 else out.flatten(1)]

    def keep(self, saved: ByName, needs: Needs, outputs: list[Tensor]) -> Sequence[Any]:
        saved["operands.bias"] = shape_only(self.operands.bias)
        return outputs[1:]

    def gradients(self, grad: Tensor, needs: Sequence[str], outputs: list[Tensor]) -> ByName:
        operands, normalizers, found = self.operands, outputs[0], {}
        buffers = {"att": operands.att, "upstream": grad, **dict(zip(_OUTPUTS[1:], outputs))}  # noqa: B905
        for (name, key), like in zip(_GRADIENTS.items(), operands, strict=False):
            if name in needs:
                found[name] = buffers[key] = core.empty_like(like)
        if "operands.att" in needs or "operands.att_target" in needs:
            buffers["d_att"] = core.empty_like(buffers["att"])
        if "d_edge" in buffers:
            buffers["d_edge"].zero_()  # for the edges that count for nothing
        if "scalars" in buffers:
            buffers["d_target"] = core.empty(normalizers, *normalizers.shape[:2])
        buffers["summaries"] = core.empty(normalizers, *normalizers.shape[:2], 4)

        self._launch("backward by target", self.adj, buffers)
        if not buffers.keys().isdisjoint(("d_value", "d_source", "d_edge", "d_att")):
            self._launch("backward by source", self.adj.T, buffers)
        if "d_att" in buffers:
            pieces = cast(buffers["d_att"], operands.att.dtype).chunk(2)
            found.update(zip(("operands.att", "operands.att_target"), pieces, strict=False))
        if "operands.bias" in needs:
            found["operands.bias"] = column_sums(grad if grad.dim() == 2 else grad.flatten(1))
        return found


def _padded(operand: Any, heads: int, width: int) -> Any:
    if operand is None or operand.dim() == 2:  # scalars
        return operand
    if operand.dim() == 1:
        return pad(operand.view(heads, -1), (0, width - operand.shape[0] // heads)).flatten()
    return pad(operand, (0, width - operand.shape[2]))


def _reads_ragged_heads(adj: CSR, value: Tensor, width: int) -> bool:
    """An export is padded, since it may be moved to a CPU."""
    if not value.is_cuda or value.dtype == torch.float64 or width > _WIDEST_LEAN_HEAD:
        return False
    most_edges = _PADDING_DEGREE[value.dtype.itemsize] * adj.size(TARGET) + _EDGES_FOR_LAUNCHES
    return not (modes.may_reach(adj.num_edges, most_edges) or modes.exports())


def _fused(call: Attention, width: int, keys: int) -> Tensor:
    """`width` is of a head's values, and `keys` of what its score reads."""
    operands, heads, score = call.operands, call.heads, call.score
    value, source, _, edge, att, att_target, _ = operands
    if value.is_cpu and value.dtype.itemsize == 2:  # widened once, and not for each edge
        operands = Operands(
            value.float(), *[t if t is None else t.float() for t in [*operands][1:]]
        )

    # A lane holds four or eight columns, and zeros change no score.
    widest, has_rows = max(width, keys), score != "additive" and edge is not None
    lean = operands.value.dtype == torch.float32 and widest <= _WIDEST_LEAN_HEAD and not has_rows
    padded = widest + -widest % (4 if lean else 8)
    if value.is_cpu and widest * heads == 1 and value.dtype != torch.float64:
        padded = 1  # which has a kernel of scalars
    elif padded != widest and _reads_ragged_heads(call.adj, value, widest):
        padded = widest
    pads = width != padded or keys != padded
    if pads:
        operands = Operands(*[_padded(t, heads, padded) for t in operands.by_head(score, heads)])

    tracked = wants_gradient(value, source, edge, att, att_target)
    call.adj.prepare(TARGET, SOURCE if tracked else TARGET)
    call.operands = operands
    if att_target is not None and value.is_cuda and wants_gradient(value, att, att_target):
        dense_enough = _SAVING_DEGREE * call.adj.size(TARGET), call.adj.num_edges
        call.saves_sums = not modes.may_reach(*dense_enough)
    out = call.run()[0]
    if pads:
        out = _shaped_like(value, out[..., :width].contiguous())
    return cast(out, value.dtype)


def _shaped_like(value: Tensor, out: Tensor) -> Tensor:
    return out if value.dim() == 3 else reshaped_result(out, (out.shape[0], value.shape[1]))


class Attended(NamedTuple):
    out: Tensor
    weights: Any = None  # [E, H] before dropout, if they were asked for
    applied: Any = None  # and after it


def attention(
    adj: CSR,
    score: str,
    operands: Operands,
    factor: float,
    heads: int,
    dropout: float = 0.0,
    *,
    with_weights: bool = False,
    reduce: str = "sum",
    added: Tensor | None = None,
) -> Attended:
    """`factor` is the leaky ReLU's slope, or the dot product's scale. `added` are rows [E, H, C]
    that join the values alone. The result has as many axes as the values."""
    value, factor, dropout = operands.value, float(factor), float(dropout)
    joined, seed = heads if value.dim() == 2 else 1, draw_seed(dropout, value.device)
    width = value.shape[-1] // joined
    keys = operands.source.shape[-1] // joined if score == "dot" else width
    weights = applied = None
    fuses = reduce == "sum" and added is None and heads > 0 and 0 < max(width, keys) <= _WIDEST_HEAD
    if with_weights or not fuses:
        by_head = operands.by_head(score, heads)
        weights = weights_of(adj, score, by_head, factor)
        applied = dropped(weights, seed, dropout)
        if not fuses:
            edge = by_head.edge if score == "dot" and added is None else added
            out = weighted(adj, applied, by_head, edge, reduce)
            out = out if reduce in ("sum", "mean") else out.clone()  # which backward reads
            return Attended(_shaped_like(value, out), weights, applied)
    # With the weights too, so that asking for them changes no bit of the result.
    call = Attention(adj, operands, heads, score, factor, dropout, seed, False)
    return Attended(_fused(call, width, keys), weights, applied)
