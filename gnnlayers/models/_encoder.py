"""The features of nodes or edges as vectors, whatever their kind."""

import math

import torch
from torch import Tensor, nn

# The width of float features; each integer column's number of categories; or 0 for no features.
Features = int | list[int]


def encoder(name: str, features: Features, channels: int) -> nn.Module:
    """A module for the attribute `name`, which maps (features, number of rows) to vectors."""
    if isinstance(features, int) and features >= 0:
        return Projection(name, features, channels) if features else Constant(channels)
    if isinstance(features, int) or not features or min(features) < 1:
        argument = "in_channels" if name == "x" else "edge_channels"
        raise ValueError(
            f"{argument} must be a width, a list of numbers of categories, or 0, got {features}"
        )
    return Embeddings(name, features, channels)


def _columns(name: str, features: Tensor | None, width: int, floats: bool) -> Tensor:
    wanted = f"{name} must be {'floats' if floats else 'integers'} of shape [rows, {width}]"
    if features is None:
        raise ValueError(f"{wanted}, but is missing")
    columns = features[:, None] if features.dim() == 1 else features
    if columns.shape[1:] != (width,) or columns.is_floating_point() != floats:
        raise ValueError(f"{wanted}, got {features.dtype} {list(features.shape)}")
    return columns


class Constant(nn.Module):
    """One learned vector for every row."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1, channels))

    def forward(self, features: Tensor | None, rows: int) -> Tensor:
        return self.weight.expand(rows, -1)


class Projection(nn.Module):
    """A linear map of float features."""

    def __init__(self, name: str, width: int, channels: int) -> None:
        super().__init__()
        self.name, self.linear = name, nn.Linear(width, channels)

    def forward(self, features: Tensor | None, rows: int) -> Tensor:
        columns = _columns(self.name, features, self.linear.in_features, floats=True)
        return self.linear(columns.to(self.linear.weight.dtype))


class Embeddings(nn.Module):
    """The sum of one embedding for each integer column. One table holds them all, so that the
    number of launches does not grow with the columns."""

    counts: Tensor
    offsets: Tensor
    strides: Tensor

    def __init__(self, name: str, counts: list[int], channels: int) -> None:
        super().__init__()
        self.name, self._counts = name, list(counts)
        self.table = nn.Embedding(sum(counts), channels)
        nn.init.normal_(self.table.weight, std=len(counts) ** -0.5)
        sizes = torch.tensor(counts)
        self.register_buffer("counts", sizes, persistent=False)
        self.register_buffer("offsets", sizes.cumsum(0) - sizes, persistent=False)
        self.register_buffer("strides", sizes.cumprod(0) // sizes, persistent=False)

    @property
    def num_combinations(self) -> int:
        return math.prod(self._counts)

    def _categories(self, features: Tensor | None) -> tuple[Tensor, Tensor]:
        """The columns, and where they are out of range. Left as it is, such a category would read
        another column's embedding; as -1 it makes the lookup raise."""
        columns = _columns(self.name, features, len(self._counts), floats=False).long()
        return columns, (columns < 0) | (columns >= self.counts)

    def forward(self, features: Tensor | None, rows: int) -> Tensor:
        columns, unknown = self._categories(features)
        return self.table((columns + self.offsets).masked_fill(unknown, -1)).sum(1)

    def combination(self, features: Tensor | None) -> Tensor:
        """Numbers each row's combination of categories."""
        columns, unknown = self._categories(features)
        return (columns * self.strides).sum(1).masked_fill(unknown.any(1), -1)

    def of_combinations(self) -> Tensor:
        """The vector of every combination, by its number."""
        numbers = torch.arange(self.num_combinations, device=self.counts.device)
        return self.table(numbers[:, None] // self.strides % self.counts + self.offsets).sum(1)
