"""Splits for data that comes without any."""

import torch
from torch import Tensor


def seeded_split(items: Tensor, seed: int, subject: str, noun: str) -> dict[str, Tensor]:
    """A tenth each of the rows for "val" and "test", and the rest for "train"."""
    if len(items) < 3:
        raise ValueError(f"{subject} {len(items)} {noun}, and a split needs at least 3")
    order = torch.randperm(len(items), generator=torch.Generator().manual_seed(seed))
    held = max(len(items) // 10, 1)
    parts = order.split([len(items) - 2 * held, held, held])
    return {key: items[part] for key, part in zip(("train", "val", "test"), parts, strict=True)}
