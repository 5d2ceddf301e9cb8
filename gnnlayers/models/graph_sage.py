"""GraphSAGE."""

from torch import Tensor, nn

from gnnlayers import Graph
from gnnlayers.models._stack import check_features, layer_widths, run_stack
from gnnlayers.nn import SAGEConv

__all__ = ["GraphSAGE"]


class GraphSAGE(nn.Module):
    """A stack of `SAGEConv` layers with ReLU between them (Hamilton et al., NeurIPS 2017).

    Args:
        in_channels: Width of the node features.
        hidden_channels: Width between the layers.
        out_channels: Width of the output.
        num_layers: Number of layers.
        dropout: Probability of zeroing a hidden value in training.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        num_layers: int = 2,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        widths = layer_widths(in_channels, hidden_channels, out_channels, num_layers)
        self.convs = nn.ModuleList(SAGEConv(*pair) for pair in widths)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, graph: Graph, edge_weight: Tensor | None = None) -> Tensor:
        """Maps features `[N, in_channels]` to `[N, out_channels]`."""
        check_features("GraphSAGE", x)
        return run_stack(
            self.convs, x, graph, nn.functional.relu, self.dropout, edge_weight=edge_weight
        )
