"""The node classification task."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gnnlayers.train.data.node_data import NodeBatch
from gnnlayers.train.tasks._captured import CapturedTask, Scored

__all__ = ["NodeClassification"]


class NodeClassification(CapturedTask):
    """Trains `network(x, graph)`, which gives every node's logits, by cross-entropy."""

    monitor = "val_accuracy"

    @staticmethod
    def _predict(network: nn.Module, inputs: NodeBatch) -> Tensor:
        return network(inputs.x, inputs.graph)[inputs.nodes]

    @staticmethod
    def _score(out: Tensor, inputs: NodeBatch) -> Scored:
        accuracy = (out.argmax(1) == inputs.labels).float().mean()
        return Scored(cross_entropy(out, inputs.labels), accuracy)

    def training_step(self, batch: NodeBatch) -> Tensor:
        return self._step("train", batch)

    def validation_step(self, batch: NodeBatch) -> None:
        self._step("val", batch)

    def test_step(self, batch: NodeBatch) -> None:
        self._step("test", batch)

    def _step(self, split: str, batch: NodeBatch) -> Tensor:
        loss, accuracy = self._scored(split, batch)
        self._add_means(split, {"loss": loss, "accuracy": accuracy}, len(batch.nodes), batch.weight)
        return loss * batch.weight
