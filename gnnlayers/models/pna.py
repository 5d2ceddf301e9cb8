"""Principal neighborhood aggregation, without a stored message."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch

from gnnlayers._backend import accumulator
from gnnlayers._primitives import Message, Operand, SpMM, aggregate, spmm
from gnnlayers.graph import CSR, EDGE, RELATION, SOURCE, as_csr, typed_csr
from gnnlayers.models._encoder import Embeddings, Features, encoder
from gnnlayers.models._graph_network import GraphNetwork, Pooling

__all__ = ["PNA"]

_LEAST_VARIANCE = 1e-5  # up to which PyG's deviation is 0
_MOST_EDGE_TYPES = 1024  # beyond which a row for each type would cost as much as one for each edge


class _Edges(NamedTuple):
    """What all layers need of a batch."""

    adj: CSR
    features: Operand | None  # a row for each type of edge, or for each edge
    has_edges: Tensor  # [N, 1]
    share: Tensor  # [N, 1], one over the degree
    scalers: Tensor  # [N, 3, 1]: identity, amplification and attenuation


class _PNALayer(nn.Module):
    """A message is `own(x[i]) + neighbor(x[j]) + edge(e)`. The first term shifts a node's mean and
    extremes and leaves its deviation alone, so it is added after the reduction."""

    def __init__(self, channels: int, has_edge_features: bool) -> None:
        super().__init__()
        self.own = nn.Linear(channels, channels)
        self.neighbor = nn.Linear(channels, channels, bias=False)
        self.edge = nn.Linear(channels, channels, bias=False) if has_edge_features else None
        self.root = nn.Linear(channels, channels)
        self.update = nn.Linear(4 * channels, 3 * channels, bias=False)
        for linear in self.root, self.update:  # which are the parts of one map of 13 blocks
            bound = (13 * channels) ** -0.5
            nn.init.uniform_(linear.weight, -bound, bound)

    def _message(self, x: Tensor, features: Operand | None) -> Message:
        wide = accumulator(x.dtype)  # a half type would lose the variance
        neighbors = Operand(self.neighbor(x).to(wide), SOURCE)
        if self.edge is None or features is None:
            return Message("copy", neighbors)
        return Message("add", neighbors, Operand(self.edge(features.data).to(wide), features.by))

    def forward(self, x: Tensor, edges: _Edges) -> Tensor:
        adj, message = edges.adj, self._message(x, edges.features)
        total, squares, *_ = SpMM(adj, message, x.shape[1:], "moments").run()
        # The moments' own extremes give each tie the whole gradient, and molecules have many ties.
        least, most = spmm(adj, message, "min"), spmm(adj, message, "max")
        mean = total * edges.share
        variance = squares * edges.share - mean.square()
        deviation = variance.clamp(min=_LEAST_VARIANCE).sqrt() * (variance > _LEAST_VARIANCE)

        own = self.own(x) * edges.has_edges
        statistics = torch.cat([mean + own, least + own, most + own, deviation], 1).to(x.dtype)
        # Scaling three products takes a quarter of the memory of scaling their inputs.
        scaled = self.update(statistics).unflatten(1, (3, -1)) * edges.scalers
        return self.root(x) + scaled.sum(1).to(x.dtype)


class PNA(GraphNetwork):
    """Residual PNA layers, and one output for each graph (Corso et al., NeurIPS 2020).

    A layer is PyG's `PNAConv` with one tower; the mean, min, max and deviation; and the scalers
    identity, amplification and attenuation. Only float edge features, or integer ones with over
    1,024 combinations, take a vector for each edge.

    Args:
        in_channels: What `batch.x` holds, as in `GIN`.
        hidden_channels: Width of the layers.
        out_channels: Width of the output.
        edge_channels: What `batch.edge_attr` holds, in the same terms.
        mean_log_degree: The mean of `log(1 + in-degree)` over the training nodes.
        num_layers: Number of layers.
        dropout: Probability of zeroing a value of a layer's output in training.
        pooling: How a graph's nodes are reduced.
        batch_norm: Whether the layers have batch norms.
    """

    mean_log_degree: Tensor

    def __init__(
        self,
        in_channels: Features,
        hidden_channels: int,
        out_channels: int,
        edge_channels: Features,
        mean_log_degree: float,
        num_layers: int = 4,
        dropout: float = 0.0,
        pooling: Pooling = "sum",
        batch_norm: bool = True,
    ) -> None:
        if not mean_log_degree > 0:
            raise ValueError(f"mean_log_degree must be positive, got {mean_log_degree}")

        def conv() -> nn.Module:
            return _PNALayer(hidden_channels, edge_channels != 0)

        sizes = in_channels, hidden_channels, out_channels, num_layers
        super().__init__(conv, *sizes, dropout, pooling, batch_norm)
        # A constant for every edge would only repeat the bias.
        self.edge_encoder = (
            None if edge_channels == 0 else encoder("edge_attr", edge_channels, hidden_channels)
        )
        # A buffer, so that a checkpoint keeps its own when it scores other graphs.
        self.register_buffer("mean_log_degree", torch.tensor(mean_log_degree))

    def _adjacency(self, batch: Batch) -> tuple[CSR, Operand | None]:
        encode, edge_index, device = self.edge_encoder, batch.edge_index, batch.batch.device
        size = batch.batch.size(0), batch.batch.size(0)
        if isinstance(encode, Embeddings) and encode.num_combinations <= _MOST_EDGE_TYPES:
            types, count = encode.combination(batch.edge_attr), encode.num_combinations
            adj = typed_csr("edge_index", edge_index, types, size, count, device, "batch")
            return adj, Operand(encode.of_combinations(), RELATION)
        adj = as_csr("edge_index", edge_index, size, device, "batch")
        if encode is None:
            return adj, None
        return adj, Operand(encode(batch.edge_attr, edge_index.size(1)), EDGE)

    def _edges(self, batch: Batch) -> tuple[Any, ...]:
        adj, features = self._adjacency(batch)
        ones = torch.ones_like(batch.batch, dtype=accumulator(self.mean_log_degree.dtype))[:, None]
        degree = aggregate(adj, ones, "sum", None)
        counted = degree.clamp(min=1)  # a node without edges has only zeros to scale
        scale = counted.log1p() / self.mean_log_degree
        scalers = torch.stack([ones, scale, 1 / scale], 1)
        return (_Edges(adj, features, degree > 0, 1 / counted, scalers),)
