"""The graph attention network."""

from torch import Tensor, nn

from gnnlayers import Graph
from gnnlayers.models._stack import check_features, layer_widths, run_stack
from gnnlayers.nn import GATConv

__all__ = ["GAT"]


class GAT(nn.Module):
    """A stack of `GATConv` layers with ELU between them (Velickovic et al., ICLR 2018).

    Args:
        in_channels: Width of the node features.
        hidden_channels: Width between the layers, over all heads.
        out_channels: Width of the output.
        num_layers: Number of layers.
        heads: Heads of a hidden layer, side by side.
        out_heads: Heads of the last layer, which are averaged.
        dropout: Probability of zeroing a value of a layer's input, or a weight, in training.
        edge_channels: Width of the edge features, if the attention is to read any.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        num_layers: int = 2,
        heads: int = 8,
        out_heads: int = 1,
        dropout: float = 0.0,
        edge_channels: int | None = None,
    ) -> None:
        super().__init__()
        if heads < 1 or hidden_channels % heads:
            raise ValueError(f"heads must divide hidden_channels={hidden_channels}, got {heads}")
        options = {"dropout": dropout, "edge_dim": edge_channels}
        *hidden, last = layer_widths(in_channels, hidden_channels, out_channels, num_layers)
        self.convs = nn.ModuleList(
            [GATConv(before, after // heads, heads, **options) for before, after in hidden]
        )
        self.convs.append(GATConv(*last, out_heads, concat=False, **options))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, graph: Graph, edge_attr: Tensor | None = None) -> Tensor:
        """Maps features `[N, in_channels]` to `[N, out_channels]`."""
        check_features("GAT", x)
        return run_stack(
            self.convs, self.dropout(x), graph, nn.functional.elu, self.dropout, edge_attr=edge_attr
        )
