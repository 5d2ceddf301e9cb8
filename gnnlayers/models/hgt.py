"""The heterogeneous graph transformer."""

from torch import Tensor, nn

from gnnlayers import Graph
from gnnlayers.nn import HeteroDictLinear, HGTConv

__all__ = ["HGT"]


class HGT(nn.Module):
    """A linear map for each node type, `HGTConv` layers, and a classifier (Hu et al., WWW 2020).

    Args:
        in_channels: Width of each node type's features.
        hidden_channels: Width between the layers, over all heads.
        out_channels: Width of the output.
        edge_types: The (source type, relation, target type) triples.
        target_type: The node type to classify.
        num_layers: Number of `HGTConv` layers.
        heads: Number of heads.
        dropout: Probability of zeroing a hidden value in training.
    """

    def __init__(
        self,
        in_channels: dict[str, int],
        hidden_channels: int,
        out_channels: int,
        edge_types: list[tuple[str, str, str]],
        target_type: str,
        num_layers: int = 2,
        heads: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if not isinstance(in_channels, dict) or target_type not in in_channels:
            raise ValueError("in_channels must give each node type's width, target_type's too")
        self.target_type, metadata = target_type, (list(in_channels), edge_types)
        self.embed = HeteroDictLinear(in_channels, hidden_channels)
        self.convs = nn.ModuleList(
            HGTConv(hidden_channels, hidden_channels, metadata, heads) for _ in range(num_layers)
        )
        self.classify = nn.Linear(hidden_channels, out_channels)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: dict[str, Tensor], graph: dict[tuple[str, str, str], Tensor | Graph]
    ) -> Tensor:
        """Maps each type's features to the target type's `[nodes, out_channels]`."""
        x = {key: rows.relu() for key, rows in self.embed(x).items()}
        for conv in self.convs:
            # A type that no relation reaches keeps its features.
            x = x | conv({key: self.dropout(rows) for key, rows in x.items()}, graph)
        return self.classify(self.dropout(x[self.target_type]))
