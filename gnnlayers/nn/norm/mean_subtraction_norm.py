"""`MeanSubtractionNorm`."""

import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend import snapshot
from gnnlayers._primitives import graph_norm
from gnnlayers.nn.norm._norm import NormByGraph

__all__ = ["MeanSubtractionNorm"]


class MeanSubtractionNorm(NormByGraph, torch_geometric.nn.MeanSubtractionNorm):
    """Takes each graph's mean row off its rows."""

    def forward(
        self, x: Tensor, batch: Tensor | None = None, dim_size: int | None = None
    ) -> Tensor:
        if (adj := self._graphs(x, batch, dim_size, "dim_size")) is None:
            return super().forward(x, batch, dim_size)
        return graph_norm(adj, snapshot(x), eps=None)[0]
