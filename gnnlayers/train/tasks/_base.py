"""What the command line needs of every task."""

from typing import Any, ClassVar

import torch
from lightning import LightningModule
from lightning.pytorch.cli import OptimizerCallable
from torch import Tensor, nn

from gnnlayers.train._checkpoints import FORMAT, KEY, checked_record
from gnnlayers.train.data._base import GraphData


class Task(LightningModule):
    """A loss and metrics around a plain module.

    A batch is one rank's part of a global batch. Its `weight` makes the mean over the ranks of
    their mean losses the global mean, and is 0 for the stand-in of a rank that got no item.

    Args:
        network: The module to train.
        optimizer: Makes the optimizer from the parameters.
    """

    # The validation metric whose highest value marks the best checkpoint.
    monitor: ClassVar[str]

    def __init__(self, network: nn.Module, optimizer: OptimizerCallable = torch.optim.Adam) -> None:
        super().__init__()
        self.network = network
        self._make_optimizer = optimizer
        self._recipe: dict[str, Any] = {}  # the command line's config, for checkpoints
        self._sums: dict[str, tuple[list[str], Tensor, int]] = {}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._make_optimizer(self.parameters())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        data = getattr(self.trainer, "datamodule", None)
        known = data._for_checkpoint() if isinstance(data, GraphData) else {}
        checkpoint[KEY] = {"format": FORMAT, **self._recipe, **known}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record, data = checked_record(checkpoint), getattr(self._trainer, "datamodule", None)
        if isinstance(data, GraphData):
            data._check_names(record)

    def _add_means(self, split: str, means: dict[str, Tensor], count: int, weight: float) -> None:
        """Takes a batch's means over `count` items, so that an epoch weighs all items alike."""
        count = count if weight else 0
        sums = torch.stack([mean.detach().float() for mean in means.values()]) * count
        _, before, counted = self._sums.get(split, ([], 0, 0))
        self._sums[split] = list(means), sums + before, count + counted

    def _log_means(self, split: str) -> None:
        if split not in self._sums:
            return
        names, sums, count = self._sums.pop(split)
        totals = self.trainer.strategy.reduce(
            torch.cat([sums, sums.new_full((1,), count)]), None, "sum"
        )
        for name, mean in zip(names, totals[:-1] / totals[-1], strict=True):
            key = f"{split}_{name}"
            self.log(key, mean, prog_bar=key in ("train_loss", self.monitor), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        self._log_means("train")

    def on_validation_epoch_end(self) -> None:
        self._log_means("val")

    def on_test_epoch_end(self) -> None:
        self._log_means("test")
