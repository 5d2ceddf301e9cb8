"""`PairNorm`."""

import math

import torch
import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend import snapshot
from gnnlayers._primitives import graph_norm
from gnnlayers.nn.norm._norm import NormByGraph, with_channels

__all__ = ["PairNorm"]


class PairNorm(NormByGraph, torch_geometric.nn.PairNorm):
    """With PyG's constructor. It centers each graph's rows, and scales them to a root mean square
    length of `scale`, or with `scale_individually` each to that length."""

    def forward(
        self, x: Tensor, batch: Tensor | None = None, batch_size: int | None = None
    ) -> Tensor:
        if (adj := self._graphs(x, batch, batch_size)) is None:
            return super().forward(x, batch, batch_size)
        if self.scale_individually:
            x = graph_norm(adj, snapshot(x), eps=None)[0]
            return self.scale * x / (self.eps + torch.linalg.vector_norm(x, dim=1, keepdim=True))
        # A squared length is a sum over the channels, where the kernel takes a mean.
        width, is_learned = max(int(x.shape[1]), 1), isinstance(self.scale, Tensor)
        eps, scale = self.eps / width, (1 if is_learned else self.scale) / math.sqrt(width)
        x, weight = with_channels(x, self.scale if is_learned else None)
        x = snapshot(x, weight)
        return graph_norm(adj, x, eps, weight, scale=scale, pools_variance=True)[0]
