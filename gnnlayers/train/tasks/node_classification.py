"""The tasks on nodes: classes, numbers and binary labels."""

from typing import Any

from torch import Tensor, nn

from gnnlayers._backend import accumulator
from gnnlayers.train._networks import on_nodes, with_learned_vectors
from gnnlayers.train.data.node_data import NodeBatch, NodeData
from gnnlayers.train.tasks._objectives import Classes, Labels, Numbers, SupervisedTask
from gnnlayers.train.tasks._on_one_graph import OneGraphTask

__all__ = ["MultilabelNodeClassification", "NodeClassification", "NodeRegression"]


class _NodeTask(OneGraphTask, SupervisedTask):
    _subject = "nodes"

    def _meet(self, data: Any) -> None:
        super()._meet(data)
        if isinstance(data, NodeData):
            if data._objective != self._objective:
                raise ValueError(f"{type(self).__name__} needs data.objective {self._objective!r}")
            self._check_targets({split: y for split, (_, y) in data._splits.items()}, "nodes")

    def forward(self, batch: NodeBatch) -> Tensor:
        x = with_learned_vectors(self, batch.x)
        return super().forward(batch if x is batch.x else batch._replace(x=x))

    @staticmethod
    def _predict(network: nn.Module, inputs: NodeBatch) -> Tensor:
        out = on_nodes(network, inputs.x, inputs.graph)[inputs.nodes]
        return out.to(accumulator(out.dtype))

    @staticmethod
    def _targets(inputs: NodeBatch) -> Tensor:
        return inputs.labels

    @staticmethod
    def _count(batch: NodeBatch) -> int:
        return len(batch.nodes)


class NodeClassification(_NodeTask, Classes):
    """Trains `network(x, graph)`, which gives every node's logits, by cross-entropy."""

    def _training_means(self, out: Tensor, batch: NodeBatch) -> dict[str, Tensor]:
        return {"accuracy": (out.argmax(1) == batch.labels).float().mean()}


class NodeRegression(_NodeTask, Numbers):
    """Trains `network(x, graph)`, which gives every node's numbers, by the absolute error."""


class MultilabelNodeClassification(_NodeTask, Labels):
    """Trains `network(x, graph)`, which gives a logit for each of every node's binary labels."""
