"""What the command line needs of every task."""

import math
from typing import Any, ClassVar, Literal

import torch
from lightning import LightningModule
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torchmetrics import MeanMetric

from gnnlayers._backend import as_choice
from gnnlayers.train._checkpoints import FORMAT, KEY, checked_record
from gnnlayers.train.data._base import GraphData
from gnnlayers.train.schedule import WarmupCosine


def best_mode(metric: str) -> Literal["min", "max"]:
    """Whether a metric is best when it is low or when it is high."""
    return "min" if metric.endswith(("loss", "mae", "rmse")) else "max"


class Task(LightningModule):
    """A loss and metrics around a plain module.

    A batch is one rank's part of a global batch. Its `weight` makes the mean over the ranks of
    their mean losses the global mean, and is 0 for the stand-in of a rank that got no item.

    Args:
        network: The module to train.
        optimizer: Makes the optimizer from the parameters.
        scheduler: Makes a learning rate scheduler from the optimizer.
        scheduler_interval: How often the scheduler steps.
    """

    # The validation metric whose best value marks the best checkpoint.
    monitor: ClassVar[str]
    _subject: ClassVar[str | None] = None  # as in `GraphData`

    def __init__(
        self,
        network: nn.Module,
        optimizer: OptimizerCallable = torch.optim.Adam,
        scheduler: LRSchedulerCallable | None = None,
        scheduler_interval: Literal["epoch", "step"] = "epoch",
    ) -> None:
        super().__init__()
        self.network = network
        self._make_optimizer, self._make_scheduler = optimizer, scheduler
        self._interval = as_choice("scheduler_interval", scheduler_interval, ("epoch", "step"))
        self._recipe: dict[str, Any] = {}  # the command line's config, for checkpoints
        self._means: dict[str, dict[str, MeanMetric]] = {}

    def _meet(self, data: Any) -> None:
        """Prepares for this data module, and raises if the task cannot learn from it."""
        if isinstance(data, GraphData) and self._subject not in (None, data._subject):
            task, found = type(self).__name__, f"{type(data).__name__} has {data._subject}"
            raise ValueError(f"data must have {self._subject} to predict for {task}, but {found}")

    def setup(self, stage: str) -> None:
        self._meet(getattr(self.trainer, "datamodule", None))

    def configure_optimizers(self) -> Any:
        optimizer = self._make_optimizer(self.parameters())
        if self._make_scheduler is None:
            return optimizer
        scheduler = self._make_scheduler(optimizer)
        config = {"scheduler": scheduler, "interval": self._interval}
        if isinstance(scheduler, WarmupCosine):
            scheduler.set_length(self._num_intervals())
        elif isinstance(scheduler, ReduceLROnPlateau):
            config |= self._plateau(scheduler)
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _num_intervals(self) -> Any:
        trainer = self.trainer
        steps = trainer.estimated_stepping_batches
        if self._interval == "step" or not 0 < steps < math.inf:
            return steps
        each = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        return math.ceil(steps / each)

    def _plateau(self, scheduler: ReduceLROnPlateau) -> dict[str, Any]:
        """Only Lightning's subclass names a metric."""
        if self._interval != "epoch":
            raise ValueError("scheduler_interval must be epoch for ReduceLROnPlateau")
        data = getattr(self.trainer, "datamodule", None)
        own = self.monitor if getattr(data, "has_validation", True) else "train_loss"
        if (metric := getattr(scheduler, "monitor", None)) is None:
            metric = own
            if scheduler.mode != best_mode(metric):
                raise ValueError(f"scheduler watches {metric}: set its mode to {best_mode(metric)}")
        every = self.trainer.check_val_every_n_epoch if metric.startswith("val") else 1
        return {"monitor": metric, "frequency": every or 1}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        data = getattr(self.trainer, "datamodule", None)
        known = data._for_checkpoint() if isinstance(data, GraphData) else {}
        checkpoint[KEY] = {"format": FORMAT, **self._recipe, **known}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record, data = checked_record(checkpoint), getattr(self._trainer, "datamodule", None)
        if isinstance(data, GraphData):
            data._adopt(record)
            self._meet(data)

    def _add_means(self, split: str, means: dict[str, Tensor], count: int, weight: float) -> None:
        """Takes a batch's means over `count` items, so that an epoch weighs all items alike."""
        metrics = self._means.setdefault(split, {})
        for name, value in means.items():
            if name not in metrics:
                # A look for NaN would wait for the GPU. Without it, torchmetrics ignores weights.
                metrics[name] = MeanMetric(nan_strategy="disable").to(value.device)
            metrics[name].update(value.detach().float().expand(count if weight else 0))

    def _log_means(self, split: str) -> None:
        means = self._means.pop(split, {})
        self._log(split, {name: metric.compute() for name, metric in means.items()})

    def _log(self, split: str, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            key = f"{split}_{name}"
            self.log(key, value, prog_bar=key in ("train_loss", self.monitor), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        self._log_means("train")

    def on_validation_epoch_end(self) -> None:
        self._log_means("val")

    def on_test_epoch_end(self) -> None:
        self._log_means("test")
