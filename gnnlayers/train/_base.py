"""What the command line needs of every task and data module."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from lightning import LightningDataModule, LightningModule
from lightning.pytorch.cli import OptimizerCallable
from torch import nn
from torch.utils.data import DataLoader

__all__ = ["GraphData", "Task"]


class Task(LightningModule):
    """A loss and metrics around a plain module.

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

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._make_optimizer(self.parameters())

    def _log_means(self, split: str, means: dict[str, torch.Tensor], count: int) -> None:
        """Logs a batch's means over `count` items, so that an epoch weighs all items alike."""
        for name, mean in means.items():
            key = f"{split}_{name}"
            shown = key in ("train_loss", self.monitor)
            self.log(key, mean, on_step=False, on_epoch=True, prog_bar=shown, batch_size=count)


class GraphData(LightningDataModule, ABC):
    """One graph that stays on the device, with the splits "train", "test" and perhaps "val"."""

    @property
    @abstractmethod
    def has_validation(self) -> bool:
        """Whether there is a "val" split."""

    @abstractmethod
    def _move(self, device: torch.device) -> None:
        """Moves everything that batches are made of."""

    @abstractmethod
    def _loader(self, split: str) -> DataLoader[Any]:
        """Makes the batches of a split."""

    def setup(self, stage: str) -> None:
        # Left to Lightning, the graph would be copied to the device again with every batch.
        if self.trainer is not None:
            self._move(self.trainer.strategy.root_device)

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader("train")

    def val_dataloader(self) -> list[DataLoader[Any]]:
        return [self._loader("val")] if self.has_validation else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader("test")
