"""The tasks on whole graphs: numbers, classes and binary labels."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch_geometric.data import Batch
from torchmetrics.functional import mean_absolute_error
from torchmetrics.functional.classification import binary_auroc, multiclass_accuracy
from torchmetrics.utilities.distributed import gather_all_tensors

from gnnlayers._backend import accumulator
from gnnlayers.train.data.graph_set import GraphBatch, GraphSetData
from gnnlayers.train.tasks._captured import CapturedTask, Scored

__all__ = ["GraphClassification", "GraphRegression", "MultilabelGraphClassification"]


class _GraphTask(CapturedTask):
    """Keeps a scored split's outputs, and computes its metric once, from those of all ranks."""

    _needs_classes: ClassVar[bool] = False
    _kept: list[tuple[Tensor, Tensor]]

    @staticmethod
    def _metric(out: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def _readable(out: Tensor) -> dict[str, Tensor]:
        """The columns that `gnnlayers predict` writes."""
        raise NotImplementedError

    @staticmethod
    def _inputs(batch: GraphBatch) -> Batch:
        return batch.graphs

    @staticmethod
    def _predict(network: nn.Module, inputs: Batch) -> Tensor:
        out = network(inputs)
        if out.dim() not in (1, 2) or out.size(0) != inputs.num_graphs:
            raise ValueError(
                f"network must give a row for each of {inputs.num_graphs} graphs, "
                f"got {list(out.shape)}"
            )
        return out.reshape(inputs.num_graphs, -1).to(accumulator(out.dtype))

    def _check_data(self, data: Any) -> None:
        task = type(self).__name__
        if not isinstance(data, GraphSetData):
            raise ValueError(f"data must be a GraphSetData for {task}, got {type(data).__name__}")
        if data._has_classes and not self._needs_classes:
            raise ValueError(f"{task} needs a float y: set data.float_targets")
        if self._needs_classes and not data._has_classes:
            raise ValueError(f"{task} needs an integer y, without data.float_targets")

    def training_step(self, batch: GraphBatch) -> Tensor:
        loss, _ = self._scored("train", batch)
        self._add_means("train", {"loss": loss}, batch.num_targets, batch.weight)
        return loss * batch.weight

    def validation_step(self, batch: GraphBatch) -> None:
        self._evaluate("val", batch)

    def test_step(self, batch: GraphBatch) -> None:
        self._evaluate("test", batch)

    def on_validation_epoch_start(self) -> None:
        self._kept = []

    def on_test_epoch_start(self) -> None:
        self._kept = []

    def _evaluate(self, split: str, batch: GraphBatch) -> None:
        loss, out = self._scored(split, batch)
        self._add_means(split, {"loss": loss}, batch.num_targets, batch.weight)
        rows = len(out) if batch.weight else 0
        self._kept.append((out[:rows], _targets(batch.graphs)[:rows]))

    def _log_means(self, split: str) -> None:
        super()._log_means(split)
        if split == "train" or not self._kept:
            return
        out, y = (self._of_all_ranks(torch.cat(parts)) for parts in zip(*self._kept, strict=True))
        self._kept = []
        # A metric of ranks or of an argmax would make a plausible number of NaN.
        broken = len(out) == 0 or out.isnan().any()
        value = torch.nan if broken else float(self._metric(out.double(), y))
        name = self.monitor.replace("val", split, 1)
        self.log(name, value, prog_bar=name == self.monitor, sync_dist=True)

    def _of_all_ranks(self, rows: Tensor) -> Tensor:
        return (torch.cat(gather_all_tensors(rows)) if self.trainer.world_size > 1 else rows).cpu()


def _targets(graphs: Batch) -> Tensor:
    return graphs.y.reshape(graphs.num_graphs, -1)


def _without_gaps(out: Tensor, graphs: Batch) -> tuple[Tensor, Tensor]:
    """The targets with 0 in their gaps, whose NaN would reach the gradient; and which are none."""
    y = _targets(graphs).to(out.dtype)
    if y.shape != out.shape:
        raise ValueError(f"network must give {y.size(1)} outputs, like y, got {out.size(1)}")
    known = ~y.isnan()
    return y.where(known, 0), known


def _mean_of_known(losses: Tensor, known: Tensor) -> Tensor:
    return losses.where(known, 0).sum() / known.sum().clamp(min=1)


def _numbered(name: str, values: Tensor) -> dict[str, Tensor]:
    if values.size(1) == 1:
        return {name: values[:, 0]}
    return {f"{name}_{i}": column for i, column in enumerate(values.T)}


class GraphRegression(_GraphTask):
    """Trains `network(batch)`, which gives each graph's numbers, by their mean absolute error."""

    monitor = "val_mae"

    @staticmethod
    def _score(out: Tensor, inputs: Batch) -> Scored:
        y, known = _without_gaps(out, inputs)
        return Scored(_mean_of_known((out - y).abs(), known), out)

    @staticmethod
    def _metric(out: Tensor, y: Tensor) -> Tensor:
        known = ~y.isnan()
        return mean_absolute_error(out[known], y[known].double())

    @staticmethod
    def _readable(out: Tensor) -> dict[str, Tensor]:
        return _numbered("value", out)


class GraphClassification(_GraphTask):
    """Trains `network(batch)`, which gives each graph's logits, by cross-entropy."""

    monitor = "val_accuracy"
    _needs_classes = True

    @staticmethod
    def _score(out: Tensor, inputs: Batch) -> Scored:
        return Scored(cross_entropy(out, inputs.y.flatten().long()), out)

    @staticmethod
    def _metric(out: Tensor, y: Tensor) -> Tensor:
        return multiclass_accuracy(out, y.flatten().long(), out.size(1), average="micro")

    @staticmethod
    def _readable(out: Tensor) -> dict[str, Tensor]:
        best = out.softmax(1).max(1)
        return {"class": best.indices, "probability": best.values}


class MultilabelGraphClassification(_GraphTask):
    """Trains `network(batch)`, which gives a logit for each of a graph's binary labels.

    The loss is the binary cross-entropy of the labels that are no gaps. The metric is OGB's: the
    mean ROC-AUC of those labels of which the split has both a 0 and a 1.
    """

    monitor = "val_roc_auc"

    def _check_data(self, data: Any) -> None:
        super()._check_data(data)
        for split, y in data._targets.items():
            if not ((y == 0) | (y == 1) | y.isnan()).all():
                raise ValueError(f"dataset must have only 0, 1 and NaN in y, unlike its {split}")
            if split != "train" and not _has_both(y).any():
                raise ValueError(
                    f"dataset has no label with both a 0 and a 1 in its {split} graphs"
                )

    @staticmethod
    def _score(out: Tensor, inputs: Batch) -> Scored:
        y, known = _without_gaps(out, inputs)
        losses = binary_cross_entropy_with_logits(out, y, reduction="none")
        return Scored(_mean_of_known(losses, known), out)

    @staticmethod
    def _metric(out: Tensor, y: Tensor) -> Tensor:
        areas, usable = [], _has_both(y)
        for scores, labels in zip(out.T[usable], y.T[usable], strict=True):
            known = ~labels.isnan()
            # Ranks in [0, 1], since torchmetrics's sigmoid would make ties of large logits.
            ranks = scores[known].unique(return_inverse=True)[1].double() / len(scores)
            areas.append(float(binary_auroc(ranks, labels[known].long())))
        return torch.tensor(areas, dtype=torch.float64).mean()

    @staticmethod
    def _readable(out: Tensor) -> dict[str, Tensor]:
        return _numbered("probability", out.sigmoid())


def _has_both(y: Tensor) -> Tensor:
    return (y == 0).any(0) & (y == 1).any(0)
