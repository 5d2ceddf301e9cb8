"""The graph isomorphism network, without and with edge features."""

from typing import Any

from torch import nn
from torch_geometric.data import Batch

from gnnlayers.models._encoder import Features, encoder
from gnnlayers.models._graph_network import GraphNetwork, Pooling, norm
from gnnlayers.nn import GINConv, GINEConv

__all__ = ["GIN", "GINE"]


def _mlp(channels: int, batch_norm: bool) -> nn.Module:
    return nn.Sequential(
        nn.Linear(channels, channels),
        norm(channels, batch_norm),
        nn.ReLU(),
        nn.Linear(channels, channels),
    )


class GIN(GraphNetwork):
    """Residual `GINConv` layers, and one output for each graph (Xu et al., ICLR 2019).

    Args:
        in_channels: What `batch.x` holds: the width of float features, which are mapped linearly;
            the number of categories in each integer column, which are embedded; or 0 for nothing.
        hidden_channels: Width of the layers.
        out_channels: Width of the output.
        num_layers: Number of layers.
        dropout: Probability of zeroing a value of a layer's output in training.
        pooling: How a graph's nodes are reduced.
        batch_norm: Whether the layers have batch norms.
    """

    def __init__(
        self,
        in_channels: Features,
        hidden_channels: int,
        out_channels: int,
        num_layers: int = 5,
        dropout: float = 0.0,
        pooling: Pooling = "sum",
        batch_norm: bool = True,
    ) -> None:
        def conv() -> nn.Module:
            return GINConv(_mlp(hidden_channels, batch_norm), train_eps=True)

        sizes = in_channels, hidden_channels, out_channels, num_layers
        super().__init__(conv, *sizes, dropout, pooling, batch_norm)


class GINE(GraphNetwork):
    """`GIN` with `GINEConv` layers, which share one encoding of the edges (Hu et al., ICLR 2020).

    Args:
        in_channels: What `batch.x` holds, as in `GIN`.
        hidden_channels: Width of the layers.
        out_channels: Width of the output.
        edge_channels: What `batch.edge_attr` holds, in the same terms.
        num_layers: Number of layers.
        dropout: Probability of zeroing a value of a layer's output in training.
        pooling: How a graph's nodes are reduced.
        batch_norm: Whether the layers have batch norms.
    """

    def __init__(
        self,
        in_channels: Features,
        hidden_channels: int,
        out_channels: int,
        edge_channels: Features,
        num_layers: int = 5,
        dropout: float = 0.0,
        pooling: Pooling = "sum",
        batch_norm: bool = True,
    ) -> None:
        def conv() -> nn.Module:
            return GINEConv(_mlp(hidden_channels, batch_norm), train_eps=True)

        sizes = in_channels, hidden_channels, out_channels, num_layers
        super().__init__(conv, *sizes, dropout, pooling, batch_norm)
        self.edge_encoder = encoder("edge_attr", edge_channels, hidden_channels)

    def _edges(self, batch: Batch) -> tuple[Any, ...]:
        return batch.edge_index, self.edge_encoder(batch.edge_attr, batch.edge_index.size(1))
