"""`GraphSizeNorm`."""

import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend import accumulator
from gnnlayers._primitives import Message, Operand, sddmm
from gnnlayers.graph import EDGE, TARGET
from gnnlayers.nn.norm._norm import NormByGraph

__all__ = ["GraphSizeNorm"]


class GraphSizeNorm(NormByGraph, torch_geometric.nn.GraphSizeNorm):
    """Divides each row by the square root of its graph's number of nodes."""

    def forward(
        self, x: Tensor, batch: Tensor | None = None, batch_size: int | None = None
    ) -> Tensor:
        if (adj := self._graphs(x, batch, batch_size)) is None:
            return super().forward(x, batch, batch_size)
        gain = adj.rowptr.diff().clamp(min=1).to(accumulator(x.dtype)).rsqrt()
        weight = Operand.weighting(gain, x, TARGET)
        return sddmm(adj, Message("copy", Operand(x, EDGE), weight=weight))
