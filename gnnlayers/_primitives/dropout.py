"""Attention dropout: a hash of a seed, the edge and the head, as in csrc/common/attention.h."""

from typing import Any

import torch
from torch import Tensor

_WORD = 2**32 - 1


def check_rate(dropout: Any) -> None:
    if not isinstance(dropout, (int, float)) or not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be a number in [0, 1], got {dropout!r}")


def draw_seed(rate: float, device: torch.device) -> Tensor | None:
    """On the device, so that nothing syncs and a CUDA graph draws anew at each replay."""
    return torch.randint(2**62, (1,), device=device) if rate > 0 else None


def threshold_and_scale(rate: float) -> tuple[int, float]:
    if rate == 0:
        return 0, 1.0
    return min(int(rate * 2**32), _WORD), 1 / (1 - rate) if rate < 1 else 0.0


def _mix(word: Tensor) -> Tensor:
    word = word & _WORD
    word = (word ^ (word >> 16)) * 0x7FEB352D & _WORD
    word = (word ^ (word >> 15)) * (0x846CA68B - 2**32) & _WORD  # the same low bits, no overflow
    return word ^ (word >> 16)


def dropped(weights: Tensor, seed: Tensor | None, rate: float) -> Tensor:
    """Weights [E, H] after the dropout that the kernel draws from this seed."""
    if seed is None:
        return weights
    edge, head = (torch.arange(size, device=seed.device) for size in weights.shape)
    threshold, scale = threshold_and_scale(rate)
    hashes = _mix(_mix(edge + seed)[:, None] + ((seed >> 32) + head * 0x9E3779B9))
    return weights * (hashes >= threshold) * scale
