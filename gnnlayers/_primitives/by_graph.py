"""Norms whose statistics are each graph's own. A CSR has the rows as edges to their graphs.

A row that it drops enters no statistic and no gradient, and gets zeros.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import (
    ByName,
    FusedPrimitive,
    Needs,
    accumulator,
    cast,
    core,
    primitive,
    shape_only,
)
from gnnlayers._primitives.message import Message, Operand
from gnnlayers._primitives.sddmm import gather, sddmm
from gnnlayers._primitives.spmm import scatter
from gnnlayers.graph import CSR, EDGE, TARGET

# As in csrc/common/graph_norm.h. The sums begin with each graph's share of these gradients.
_STATISTICS, _SUMS, _SUMMED = 5, 5, ("bias", "weight", "mean_scale")
# A GPU gives a graph one block, whereas SpMM shares a long one out.
_LONG_GRAPH = 4096


def subtract_by_graph(adj: CSR, x: Tensor, center: Tensor) -> Tensor:
    """`x - center[batch]`."""
    # Without a weight, a dropped row's gradient would be passed on to x.
    ones = Operand.weighting(x.new_ones(center.shape[0], dtype=accumulator(x.dtype)), x, TARGET)
    return sddmm(adj, Message("sub", Operand(x, EDGE), Operand(center, TARGET), ones))


@primitive("graph_norm")
class GraphNorm(FusedPrimitive):
    """`scale * weight * (x - center) / sqrt(spread + eps) + bias`, where the center is `mean_scale`
    times a graph's mean, and the spread is the mean square of `x - center`."""

    adj: CSR
    x: Tensor  # [rows, width]
    weight: Tensor | None  # [width], in its accumulator's type, as are the next two
    bias: Tensor | None
    mean_scale: Tensor | None  # None if the mean is pooled
    scale: float
    eps: float
    pools_mean: bool  # over the channels too
    pools_variance: bool
    divides: bool  # by the root; if not, the rows are only centered

    def _table(self, count: int) -> Tensor:
        x = self.x
        return core.empty(x, count, self.adj.size(TARGET), x.shape[1], dtype=accumulator(x.dtype))

    def allocate(self) -> list[Tensor]:
        return [core.empty_like(self.x), self._table(_STATISTICS)]

    def kernel(self) -> list[Tensor]:
        out, statistics = outs = self.allocate()
        core.on(out).graph_norm(self.adj.arrays, self, None, out, statistics, None)
        return outs

    def reference(self) -> list[Tensor]:
        adj, x = self.adj, cast(self.x, accumulator(self.x.dtype))
        mean = scatter(adj, x, "mean")
        deviation = subtract_by_graph(adj, x, mean)
        variance = scatter(adj, deviation * deviation, "mean")
        center = mean.mean(1, keepdim=True) if self.pools_mean else mean
        offset = mean - (center if self.mean_scale is None else center * self.mean_scale)
        spread = variance + offset * offset
        spread = spread.mean(1, keepdim=True).expand_as(mean) if self.pools_variance else spread
        gain = (spread + self.eps).rsqrt() if self.divides else torch.ones_like(mean)
        factor = gain * (self.scale if self.weight is None else self.scale * self.weight)
        shift = offset * factor if self.bias is None else offset * factor + self.bias
        out = deviation * gather(adj, factor) + gather(adj, shift)
        statistics = torch.stack([mean, variance, offset, gain, factor]).detach()
        return [cast(out, self.x.dtype), statistics]

    def keep(self, saved: ByName, needs: Needs, outputs: list[Tensor]) -> Sequence[Any]:
        saved["bias"] = shape_only(self.bias)
        return outputs[1:]

    def gradients(self, grad: Tensor, needs: Sequence[str], outputs: list[Tensor]) -> ByName:
        d_x, sums = core.empty_like(self.x), self._table(_SUMS)
        core.on(d_x).graph_norm(self.adj.arrays, self, grad, d_x, outputs[0], sums)
        if all(name == "x" for name in needs):
            return {"x": d_x}
        return {"x": d_x, **dict(zip(_SUMMED, sums[: len(_SUMMED)].sum(1), strict=True))}


def graph_norm(
    adj: CSR,
    x: Tensor,
    eps: float | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    mean_scale: Tensor | None = None,
    *,
    scale: float = 1.0,
    pools_mean: bool = False,
    pools_variance: bool = False,
) -> tuple[Tensor, Tensor]:
    """The result, and a tensor that begins with the graphs' means and their biased variances.
    Without `eps`, nothing is divided."""
    wide = accumulator(x.dtype)
    weight, bias, mean_scale = (
        p if p is None else cast(p, wide) for p in (weight, bias, mean_scale)
    )
    options = float(scale), float(eps or 0), pools_mean, pools_variance, eps is not None
    call = GraphNorm(adj.prepare(TARGET), x, weight, bias, mean_scale, *options)
    is_long = x.is_cuda and (x.shape[0] > _LONG_GRAPH * adj.size(TARGET)) is True
    out, statistics = call.reference() if is_long else call.run()
    return out, statistics.detach()
