"""The node classification task."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from gnnlayers.train.data.node_data import NodeBatch
from gnnlayers.train.tasks._base import Task

__all__ = ["NodeClassification"]


class NodeClassification(Task):
    """Trains `network(x, graph)`, which gives every node's logits, by cross-entropy."""

    monitor = "val_accuracy"

    def forward(self, batch: NodeBatch) -> Tensor:
        return self.network(batch.x, batch.graph)[batch.nodes]

    def training_step(self, batch: NodeBatch) -> Tensor:
        return self._step("train", batch)

    def validation_step(self, batch: NodeBatch) -> None:
        self._step("val", batch)

    def test_step(self, batch: NodeBatch) -> None:
        self._step("test", batch)

    def _step(self, split: str, batch: NodeBatch) -> Tensor:
        logits = self(batch)
        loss = cross_entropy(logits, batch.labels)
        accuracy = (logits.argmax(1) == batch.labels).float().mean()
        self._add_means(split, {"loss": loss, "accuracy": accuracy}, len(logits), batch.weight)
        return loss * batch.weight
