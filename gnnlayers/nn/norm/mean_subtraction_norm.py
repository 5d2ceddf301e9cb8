"""`MeanSubtractionNorm`."""

import torch_geometric.nn
from torch import Tensor

from gnnlayers._primitives import scatter, subtract_by_graph
from gnnlayers.nn.norm._norm import NormByGraph

__all__ = ["MeanSubtractionNorm"]


class MeanSubtractionNorm(NormByGraph, torch_geometric.nn.MeanSubtractionNorm):
    """Takes each graph's mean row off its rows."""

    def forward(
        self, x: Tensor, batch: Tensor | None = None, dim_size: int | None = None
    ) -> Tensor:
        if (adj := self._graphs(x, batch, dim_size, "dim_size")) is None:
            return super().forward(x, batch, dim_size)
        return subtract_by_graph(adj, x, scatter(adj, x, "mean"))
