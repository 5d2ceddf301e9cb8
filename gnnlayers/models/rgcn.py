"""The relational graph convolutional network."""

from torch import Tensor, nn

from gnnlayers import Graph
from gnnlayers.models._stack import layer_widths, run_stack
from gnnlayers.nn import RGCNConv

__all__ = ["RGCN"]


class RGCN(nn.Module):
    """A stack of `RGCNConv` layers with ReLU between them (Schlichtkrull et al., ESWC 2018).

    Args:
        in_channels: Width of the node features, or the number of nodes where there are none.
        hidden_channels: Width between the layers.
        out_channels: Width of the output.
        num_relations: Number of edge types, inverses included.
        num_layers: Number of layers.
        num_bases: If given, a layer's relations mix this many shared matrices.
        dropout: Probability of zeroing a hidden value in training.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        num_relations: int,
        num_layers: int = 2,
        num_bases: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        widths = layer_widths(in_channels, hidden_channels, out_channels, num_layers)
        self.convs = nn.ModuleList(
            RGCNConv(width_in, width_out, num_relations, num_bases=num_bases)
            for width_in, width_out in widths
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor | None, graph: Graph) -> Tensor:
        """Maps features `[N, in_channels]`, or `None` for one-hot ids, to `[N, out_channels]`."""
        return run_stack(self.convs, x, graph, nn.functional.relu, self.dropout)
