"""Checks of an index's values that the host makes, after reading them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import as_index, core, modes

# A size that the largest id gave is refused beyond so many nodes for each edge, and these more.
NODES_AN_EDGE, _SPARE_NODES = 16, 1 << 26


class OutOfRangeError(IndexError, ValueError):
    """An index names a row that does not exist. PyG raises one base or the other for that."""


def value_ranges(indices: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The least and the greatest value of each, with one sync; (0, -1) without elements."""
    ends = [end.long() for index in indices if index.numel() for end in index.aminmax()]
    found = iter(modes.read(torch.stack(ends)) if ends else [])
    return [(next(found), next(found)) if index.numel() else (0, -1) for index in indices]


def check_size(name: str, size: int) -> None:
    if size > core.MOST_ROWS:
        raise ValueError(f"{name} may refer to at most {core.MOST_ROWS} rows, got {size}")


def check_ranges(names: Sequence[str], indices: Sequence[Tensor], sizes: Sequence[int]) -> None:
    for name, size, (low, high) in sorted(zip(names, sizes, value_ranges(indices), strict=True)):
        check_size(name, size)
        if low < 0 or high >= size:
            raise OutOfRangeError(f"{name} must lie in [0, {size}), got {low if low < 0 else high}")


def inferred_sizes(indices: Sequence[Tensor]) -> list[Any]:
    """Each one's largest value plus one."""
    if all(map(modes.can_read, indices)):
        return [max(high + 1, 0) for _, high in value_ranges(indices)]
    if torch.compiler.is_compiling() or modes.is_capturing(indices[0].device):
        raise ValueError("size and num_relations must be given under tracing or capture")
    flat = [modes.all_samples(index).flatten().long() for index in indices]
    ends = [torch.nn.functional.pad(index + 1, (0, 1)).max() for index in flat]
    return ends if modes.is_jit_traced() else [*map(int, ends)]


def check_inferred(name: str, size: int, edges: int, cure: str) -> None:
    """For a size that the largest id gave, where the job needs memory for each id below it."""
    if not modes.is_traced() and size > _SPARE_NODES + NODES_AN_EDGE * edges:
        raise ValueError(
            f"{name} holds the id {size - 1:,} among only {edges:,} edges; if that is meant, {cure}"
        )


def as_ids(
    name: str, value: Any, shape: Sequence[int | None], size: int, device: torch.device
) -> Tensor:
    """An int64 index for torch's own lookups. On a GPU their assertion stands in for the check of
    its range, which would sync."""
    ids = as_index(name, value, shape, device)
    if ids.is_cpu and modes.can_read(ids):
        check_ranges([name], [ids], [size])
    return ids.long()
