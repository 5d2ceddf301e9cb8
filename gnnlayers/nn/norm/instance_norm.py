"""`InstanceNorm`."""

import torch
import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend import cast, snapshot
from gnnlayers._primitives import gather, graph_norm, subtract_by_graph
from gnnlayers.graph import CSR, TARGET
from gnnlayers.nn.norm._norm import NormByGraph, with_channels

__all__ = ["InstanceNorm"]


class InstanceNorm(NormByGraph, torch_geometric.nn.InstanceNorm):
    """With PyG's constructor. Each channel of each graph gets a mean of 0 and a variance of 1."""

    def forward(
        self, x: Tensor, batch: Tensor | None = None, batch_size: int | None = None
    ) -> Tensor:
        if (adj := self._graphs(x, batch, batch_size)) is None:
            return super().forward(x, batch, batch_size)
        is_affine = self.weight is not None and self.bias is not None
        vectors = (self.weight, self.bias) if is_affine else (None, None)
        if self.track_running_stats and not self.training:
            return self._by_running(adj, x, *vectors)
        x, weight, bias = with_channels(x, *vectors)
        out, statistics = graph_norm(adj, snapshot(x, weight, bias), self.eps, weight, bias)
        if self.running_mean is not None and adj.size(TARGET) > 0:
            self._track(adj, x, statistics[0], statistics[1])
        return out

    def _by_running(
        self, adj: CSR, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        x, mean, var, weight, bias = with_channels(
            x, self.running_mean, self.running_var, weight, bias
        )

        def of_graphs(vector: Tensor) -> Tensor:  # so that a dropped row reaches no gradient
            return cast(vector, x.dtype).expand(adj.size(TARGET), -1)

        gain = (var + self.eps).rsqrt()
        factor = of_graphs(gain if weight is None else gain * weight)
        out = subtract_by_graph(adj, x, of_graphs(mean)) * gather(adj, factor)
        return out if bias is None else out + gather(adj, of_graphs(bias))

    @torch.no_grad()
    def _track(self, adj: CSR, x: Tensor, mean: Tensor, variance: Tensor) -> None:
        """In place, where PyG makes new buffers, which a replayed step would not see."""
        with_channels(x, self.running_mean)
        nodes = adj.rowptr.diff().to(variance.dtype)[:, None]
        unbiased = variance * nodes / (nodes - 1).clamp(min=1)
        for running, now in (self.running_mean, mean), (self.running_var, unbiased):
            running.lerp_(cast(now.mean(0), running.dtype), self.momentum)
