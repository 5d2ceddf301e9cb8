"""The sizes of a stack of layers."""

from itertools import pairwise


def layer_widths(
    in_channels: int, hidden_channels: int, out_channels: int, num_layers: int
) -> list[tuple[int, int]]:
    """Each layer's widths in and out."""
    if num_layers < 1:
        raise ValueError(f"num_layers must be at least 1, got {num_layers}")
    return list(pairwise([in_channels, *[hidden_channels] * (num_layers - 1), out_channels]))
