"""`LayerNorm`."""

import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend import snapshot
from gnnlayers._primitives import graph_norm
from gnnlayers.nn.norm._norm import NormByGraph, with_channels

__all__ = ["LayerNorm"]


class LayerNorm(NormByGraph, torch_geometric.nn.LayerNorm):
    """With PyG's constructor. In the mode "graph", the mean and the variance are those of all of a
    graph's rows and channels. The mode "node" is torch's layer norm."""

    def forward(
        self, x: Tensor, batch: Tensor | None = None, batch_size: int | None = None
    ) -> Tensor:
        if self.mode != "graph" or (adj := self._graphs(x, batch, batch_size)) is None:
            return super().forward(x, batch, batch_size)
        is_affine = self.weight is not None and self.bias is not None
        x, *vectors = with_channels(x, *((self.weight, self.bias) if is_affine else ()))
        x = snapshot(x, *vectors)
        return graph_norm(adj, x, self.eps, *vectors, pools_mean=True, pools_variance=True)[0]
