"""What the stacks of layers share."""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor, nn

from gnnlayers import Graph


def layer_widths(
    in_channels: int, hidden_channels: int, out_channels: int, num_layers: int
) -> list[tuple[int, int]]:
    """Each layer's widths in and out."""
    if num_layers < 1:
        raise ValueError(f"num_layers must be at least 1, got {num_layers}")
    return list(pairwise([in_channels, *[hidden_channels] * (num_layers - 1), out_channels]))


def check_features(model: str, x: Tensor | None) -> None:
    """A data set without features gives None, or in a sampled batch the nodes' ids."""
    if x is None or not x.is_floating_point():
        raise ValueError(f"x is missing: {model} needs node features; or set data.id_channels")


def run_stack(
    convs: nn.ModuleList,
    x: Tensor | None,
    graph: Graph,
    activation: Callable[[Tensor], Tensor],
    dropout: nn.Dropout,
    **edge_values: Tensor | None,
) -> Tensor:
    """The layers in turn, with the activation and then the dropout between them."""
    first, *rest = convs
    out = first(x, graph, **edge_values)
    for conv in rest:
        out = conv(dropout(activation(out)), graph, **edge_values)
    return out
