"""A learning rate schedule that takes its length from the run."""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

__all__ = ["WarmupCosine"]


class WarmupCosine(LRScheduler):
    """Rises linearly to the optimizer's rate, and then falls toward 0 along half a cosine.

    A task gives it the run's number of steps or epochs, so it follows `trainer.max_epochs`.

    Args:
        optimizer: Whose rates it sets.
        warmup: The fraction of the run in which the rate rises.
    """

    def __init__(self, optimizer: Optimizer, warmup: float = 0.05) -> None:
        if not 0 <= warmup < 1:
            raise ValueError(f"warmup must be at least 0 and below 1, got {warmup}")
        self.warmup, self._length = warmup, 1
        super().__init__(optimizer)

    def set_length(self, length: int) -> None:
        """Starts the schedule over, to last for so many calls of `step`."""
        if not 0 <= length < math.inf:
            raise ValueError("WarmupCosine needs a run of known length: set trainer.max_epochs")
        self._length = max(length, 1)
        super().__init__(self.optimizer)

    def get_lr(self) -> list[float | Tensor]:
        step, rising = self.last_epoch, int(self.warmup * self._length)
        if step < rising:
            factor = (step + 1) / (rising + 1)
        else:
            factor = (1 + math.cos(math.pi * min((step - rising) / (self._length - rising), 1))) / 2
        return [rate * factor for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        # A run that is resumed for more epochs would otherwise spend them at a rate of 0.
        return {key: value for key, value in super().state_dict().items() if key != "_length"}
