"""`GraphNorm`."""

import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend import snapshot
from gnnlayers._primitives import graph_norm
from gnnlayers.nn.norm._norm import NormByGraph, with_channels

__all__ = ["GraphNorm"]


class GraphNorm(NormByGraph, torch_geometric.nn.GraphNorm):
    """With PyG's constructor. For each graph and channel, with `d = x - mean_scale * mean(x)`:

        out = weight * d / sqrt(mean(d^2) + eps) + bias

    >>> GraphNorm(1)(torch.tensor([[1.0], [3], [5]]), torch.tensor([0, 0, 1])).round().tolist()
    [[-1.0], [1.0], [0.0]]
    """

    def forward(
        self, x: Tensor, batch: Tensor | None = None, batch_size: int | None = None
    ) -> Tensor:
        if (adj := self._graphs(x, batch, batch_size)) is None:
            return super().forward(x, batch, batch_size)
        x, *vectors = with_channels(x, self.weight, self.bias, self.mean_scale)
        return graph_norm(adj, snapshot(x, *vectors), self.eps, *vectors)[0]
