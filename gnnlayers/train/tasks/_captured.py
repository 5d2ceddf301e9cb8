"""Tasks whose steps are replayed as CUDA graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn

import gnnlayers
from gnnlayers.train._networks import is_pygs
from gnnlayers.train.tasks._base import Task

_REPLAYING_DEVICES = ("cuda",)
# A replay runs none of these, or runs it at another time, so a subclass's own has to go without.
_BYPASSED = "forward", "training_step", "backward", "optimizer_zero_grad", "on_before_zero_grad"


class Scored(NamedTuple):
    loss: Tensor
    out: Tensor


class _Steps(NamedTuple):
    train: Callable[..., Any]
    score: Callable[..., Any]


def _scoring(predict: Any, targets: Any, loss: Any, network: nn.Module, inputs: Any) -> Scored:
    out = predict(network, inputs)
    return Scored(loss(out, targets(inputs)), out)


def _training(scoring: Callable[[Any], Scored], inputs: Any, accumulated: int) -> Scored:
    loss, out = scoring(inputs)
    (loss / accumulated).backward()
    return Scored(loss.detach(), out.detach())


class CapturedTask(Task):
    """A task whose forward and backward passes are captured where a run has one GPU.

    Lightning still steps the optimizer and the scheduler, and clips the gradients.

    Args:
        network: The module to train.
        optimizer: Makes the optimizer from the parameters.
        scheduler: Makes a learning rate scheduler from the optimizer.
        scheduler_interval: How often the scheduler steps.
        capture: Whether a run on one GPU replays its steps with `gnnlayers.capture`.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizer: OptimizerCallable = torch.optim.Adam,
        scheduler: LRSchedulerCallable | None = None,
        scheduler_interval: Literal["epoch", "step"] = "epoch",
        capture: bool = True,
    ) -> None:
        super().__init__(network, optimizer, scheduler, scheduler_interval)
        self.capture = capture
        self._steps: _Steps | None = None

    # These are static because a captured step may read nothing of the task, which is not watched.

    @staticmethod
    def _predict(network: nn.Module, inputs: Any) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def _targets(inputs: Any) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def _loss(out: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def _inputs(batch: Any) -> Any:
        """The part of a batch that those read."""
        return batch

    def _can_capture(self) -> bool:
        trainer, kind = self.trainer, type(self)
        return (
            self.capture
            and trainer.strategy.root_device.type in _REPLAYING_DEVICES
            and isinstance(trainer.strategy, SingleDeviceStrategy)
            and getattr(getattr(trainer, "datamodule", None), "_fixed_steps", False)
            and getattr(trainer.precision_plugin, "scaler", None) is None  # it scales in backward
            and not trainer._detect_anomaly
            and not is_pygs(type(self.network))
            and all(_is_inherited(kind, name) for name in _BYPASSED)
        )

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._steps = None
        if self._can_capture():
            scoring = partial(_scoring, self._predict, self._targets, self._loss, self.network)
            functions = partial(_training, scoring), scoring
            self._steps = _Steps(*(gnnlayers.capture(self.network)(f) for f in functions))

    def teardown(self, stage: str) -> None:
        self._steps = None  # which hold GPU memory, and cannot be pickled

    def forward(self, batch: Any) -> Tensor:
        return self._predict(self.network, self._inputs(batch))

    def _scored(self, split: str, batch: Any) -> Scored:
        """Of a captured training step, the gradients are there already."""
        if self._steps is None:
            out = self(batch)
            return Scored(self._loss(out, self._targets(self._inputs(batch))), out)
        inputs = self._inputs(batch)
        if split != "train":
            return Scored(*self._steps.score(inputs))
        accumulated = self.trainer.accumulate_grad_batches
        if self.trainer.fit_loop.epoch_loop.batch_idx % accumulated == 0:
            self.network.zero_grad()
        return Scored(*self._steps.train(inputs, accumulated))

    def optimizer_zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._steps is None:  # Lightning calls it after the step, too late for a captured one
            super().optimizer_zero_grad(*args, **kwargs)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._steps is None:
            super().backward(loss, *args, **kwargs)


def _is_inherited(kind: type, method: str) -> bool:
    return getattr(kind, method).__module__.startswith(("gnnlayers.", "lightning."))
