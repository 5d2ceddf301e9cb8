"""What the models of whole graphs share: all but their layers."""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import BatchNorm

from gnnlayers._backend import as_choice
from gnnlayers.models._encoder import Features, encoder
from gnnlayers.nn import global_add_pool, global_max_pool, global_mean_pool

Pooling = Literal["sum", "mean", "max"]

_POOLS = {"sum": global_add_pool, "mean": global_mean_pool, "max": global_max_pool}


def norm(channels: int, batch_norm: bool) -> nn.Module:
    # An epoch's last batch may be a single node.
    return BatchNorm(channels, allow_single_element=True) if batch_norm else nn.Identity()


class GraphNetwork(nn.Module):
    """An encoder, layers `x + dropout(relu(norm(conv(x))))`, a pooling, and a two-layer head."""

    def __init__(
        self,
        conv: Callable[[], nn.Module],
        in_channels: Features,
        hidden_channels: int,
        out_channels: int,
        num_layers: int,
        dropout: float,
        pooling: Pooling,
        batch_norm: bool,
    ) -> None:
        super().__init__()
        for name, value in ("hidden_channels", hidden_channels), ("num_layers", num_layers):
            if value < 1:
                raise ValueError(f"{name} must be at least 1, got {value}")
        self.pooling = as_choice("pooling", pooling, _POOLS)
        self.node_encoder = encoder("x", in_channels, hidden_channels)
        self.convs = nn.ModuleList(conv() for _ in range(num_layers))
        self.norms = nn.ModuleList(norm(hidden_channels, batch_norm) for _ in range(num_layers))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Sequential(
            nn.Linear(hidden_channels, hidden_channels),
            nn.ReLU(),
            nn.Linear(hidden_channels, out_channels),
        )

    def _edges(self, batch: Batch) -> tuple[Any, ...]:
        """What every layer takes after `x`."""
        return (batch.edge_index,)

    def forward(self, batch: Batch) -> Tensor:
        """Maps a PyG `Batch` to `[graphs, out_channels]`."""
        if getattr(batch, "batch", None) is None:
            raise ValueError("batch must be a PyG Batch: make one with Batch.from_data_list")
        x, edges = self.node_encoder(batch.x, batch.batch.size(0)), self._edges(batch)
        for conv, normalize in zip(self.convs, self.norms, strict=True):
            x = x + self.dropout(normalize(conv(x, *edges)).relu())
        return self.head(_POOLS[self.pooling](x, batch.batch, size=batch.num_graphs))
