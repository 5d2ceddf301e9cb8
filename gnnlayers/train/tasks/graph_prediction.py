"""The tasks on whole graphs: numbers, classes and binary labels."""

from typing import Any

from torch import Tensor, nn
from torch_geometric.data import Batch

from gnnlayers._backend import accumulator
from gnnlayers.train._networks import as_floats, is_pygs, on_graphs
from gnnlayers.train.data.graph_set import GraphBatch, GraphSetData
from gnnlayers.train.tasks._objectives import Classes, Labels, Numbers, SupervisedTask

__all__ = ["GraphClassification", "GraphRegression", "MultilabelGraphClassification"]


class _GraphTask(SupervisedTask):
    _subject = "graphs"

    def _meet(self, data: Any) -> None:
        super()._meet(data)
        task = type(self).__name__
        if not isinstance(data, GraphSetData):
            raise ValueError(f"data must be a GraphSetData for {task}, got {type(data).__name__}")
        if getattr(data, "_objective", self._objective) != self._objective:
            raise ValueError(f"{task} needs data.objective {self._objective!r}")
        if data._has_classes and self._objective != "classes":
            raise ValueError(f"{task} needs a float y: set data.float_targets")
        if self._objective == "classes" and not data._has_classes:
            raise ValueError(f"{task} needs an integer y, without data.float_targets")
        self._check_targets(data._targets, "graphs")
        self._feature_kinds = data.num_features, data.num_edge_features

    def forward(self, batch: GraphBatch) -> Tensor:
        if is_pygs(type(self.network)):
            batch = batch._replace(graphs=as_floats(batch.graphs, *self._feature_kinds))
        return super().forward(batch)

    @staticmethod
    def _inputs(batch: GraphBatch) -> Batch:
        return batch.graphs

    @staticmethod
    def _predict(network: nn.Module, inputs: Batch) -> Tensor:
        out = on_graphs(network, inputs)
        if out.dim() not in (1, 2) or out.size(0) != inputs.num_graphs:
            raise ValueError(
                f"network must give a row for each of {inputs.num_graphs} graphs, "
                f"got {list(out.shape)}"
            )
        return out.reshape(inputs.num_graphs, -1).to(accumulator(out.dtype))

    @staticmethod
    def _targets(inputs: Batch) -> Tensor:
        return inputs.y.reshape(inputs.num_graphs, -1)

    @staticmethod
    def _count(batch: GraphBatch) -> int:
        return batch.num_targets


class GraphRegression(_GraphTask, Numbers):
    """Trains `network(batch)`, which gives each graph's numbers, by their mean absolute error."""


class GraphClassification(_GraphTask, Classes):
    """Trains `network(batch)`, which gives each graph's logits, by cross-entropy."""


class MultilabelGraphClassification(_GraphTask, Labels):
    """Trains `network(batch)`, which gives a logit for each of a graph's binary labels.

    The loss is the binary cross-entropy of the labels that are no gaps. ROC-AUC is OGB's: the mean
    over those labels of which the split has both a 0 and a 1.
    """
