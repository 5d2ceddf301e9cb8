"""Classes, numbers and binary labels: the loss and the metrics of each, for nodes and graphs."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torchmetrics.functional import mean_absolute_error, mean_squared_error
from torchmetrics.functional.classification import (
    binary_f1_score,
    multiclass_accuracy,
    multiclass_f1_score,
)

from gnnlayers.train._checkpoints import KEY
from gnnlayers.train.data._targets import Objective, Target
from gnnlayers.train.tasks._captured import CapturedTask
from gnnlayers.train.tasks._metrics import SplitMetrics, roc_auc


class SupervisedTask(CapturedTask):
    """Keeps a scored split's outputs, and computes its metrics once, from those of all ranks."""

    _objective: ClassVar[Objective]
    _kept: dict[str, SplitMetrics]
    _target = Target()

    def _metrics(self, out: Tensor, y: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def _check_targets(self, targets: dict[str, Tensor], noun: str) -> None:
        """Raises if the splits' targets do not suit the objective."""

    @staticmethod
    def _count(batch: Any) -> int:
        """What the batch's loss is a mean over."""
        raise NotImplementedError

    def _meet(self, data: Any) -> None:
        super()._meet(data)
        self._target, self._kept = getattr(data, "_target", Target()), {}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["objective"] = self._objective

    def training_step(self, batch: Any) -> Tensor:
        loss, out = self._scored("train", batch)
        means = {"loss": loss, **self._training_means(out, batch)}
        self._add_means("train", means, self._count(batch), batch.weight)
        return loss * batch.weight

    def _training_means(self, out: Tensor, batch: Any) -> dict[str, Tensor]:
        return {}

    def validation_step(self, batch: Any) -> None:
        self._evaluate("val", batch)

    def test_step(self, batch: Any) -> None:
        self._evaluate("test", batch)

    def _evaluate(self, split: str, batch: Any) -> None:
        loss, out = self._scored(split, batch)
        self._add_means(split, {"loss": loss}, self._count(batch), batch.weight)
        if split not in self._kept:
            self._kept[split] = SplitMetrics(self._metrics).to(out.device)
        rows = len(out) if batch.weight else 0
        self._kept[split].update(out[:rows], self._targets(self._inputs(batch))[:rows])

    def _log_means(self, split: str) -> None:
        super()._log_means(split)
        if split in self._kept:
            self._log(split, self._kept.pop(split).compute())


class Classes(SupervisedTask):
    """F1 and ROC-AUC are means over the classes, each against the rest."""

    monitor = "val_accuracy"
    _objective = "classes"

    @staticmethod
    def _loss(out: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(out, y.flatten().long())

    def _metrics(self, out: Tensor, y: Tensor) -> dict[str, Tensor]:
        y, best = y.flatten().long(), out.argmax(1)
        options: Any = {"num_classes": max(out.size(1), 2), "validate_args": False}
        metrics = {
            "accuracy": multiclass_accuracy(best, y, average="micro", **options),
            "f1": multiclass_f1_score(best, y, average="macro", **options),
        }
        if len(classes := y.unique().tolist()) > 1:
            chances = out.log_softmax(1)
            metrics["roc_auc"] = _mean([roc_auc(chances[:, c], y == c) for c in classes])
        return metrics


class Numbers(SupervisedTask):
    monitor = "val_mae"
    _objective = "numbers"

    @staticmethod
    def _loss(out: Tensor, y: Tensor) -> Tensor:
        y, known = _without_gaps(out, y)
        return _mean_of_known((out - y).abs(), known)

    def _metrics(self, out: Tensor, y: Tensor) -> dict[str, Tensor]:
        known = ~y.isnan()
        out, y = (self._target.restored(values.double())[known] for values in (out, y))
        return {"mae": mean_absolute_error(out, y), "rmse": mean_squared_error(out, y).sqrt()}


class Labels(SupervisedTask):
    """The metrics are means over those labels of which the split has both a 0 and a 1."""

    monitor = "val_roc_auc"
    _objective = "labels"

    def _check_targets(self, targets: dict[str, Tensor], noun: str) -> None:
        for split, y in targets.items():
            if not ((y == 0) | (y == 1) | y.isnan()).all():
                raise ValueError(f"dataset must have only 0, 1 and NaN in y, unlike its {split}")
            if split != "train" and not _has_both(y).any():
                raise ValueError(
                    f"dataset has no label with both a 0 and a 1 in its {split} {noun}"
                )

    @staticmethod
    def _loss(out: Tensor, y: Tensor) -> Tensor:
        y, known = _without_gaps(out, y)
        return _mean_of_known(binary_cross_entropy_with_logits(out, y, reduction="none"), known)

    def _metrics(self, out: Tensor, y: Tensor) -> dict[str, Tensor]:
        areas, f1s, usable = [], [], _has_both(y)
        for scores, labels in zip(out.T[usable], y.T[usable], strict=True):
            scores, labels = scores[~labels.isnan()], labels[~labels.isnan()].long()
            areas.append(roc_auc(scores, labels))
            f1s.append(binary_f1_score((scores > 0).long(), labels, validate_args=False))
        return {"roc_auc": _mean(areas), "f1": _mean(f1s)} if areas else {}


def _mean(values: list[Tensor]) -> Tensor:
    return torch.stack(values).mean()


def _has_both(y: Tensor) -> Tensor:
    return (y == 0).any(0) & (y == 1).any(0)


def _without_gaps(out: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The targets with 0 in their gaps, whose NaN would reach the gradient; and which are none."""
    if y.shape != out.shape:
        raise ValueError(f"network must give {y.size(1)} outputs, like y, got {out.size(-1)}")
    known = ~y.isnan()
    return y.to(out.dtype).where(known, 0), known


def _mean_of_known(losses: Tensor, known: Tensor) -> Tensor:
    return losses.where(known, 0).sum() / known.sum().clamp(min=1)
