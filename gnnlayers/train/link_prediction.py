"""The link prediction task."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gnnlayers.train._base import Task
from gnnlayers.train.knowledge_graph import QueryBatch
from gnnlayers.train.ranking import filtered_ranks, ranking_metrics

__all__ = ["LinkPrediction"]


class LinkPrediction(Task):
    """Trains `network(graph, source, relation)`, which scores all entities, to rank answers first.

    The loss is the cross-entropy of each answer against all wrong entities. The metrics are the
    filtered MRR and Hits@1, 3 and 10.
    """

    monitor = "val_mrr"

    def forward(self, batch: QueryBatch) -> Tensor:
        return self.network(batch.graph, batch.source, batch.relation)

    def training_step(self, batch: QueryBatch) -> Tensor:
        # A query's other true answers are no rivals in the metrics, so neither are they here.
        others = batch.known.scatter(1, batch.target[:, None], False)
        loss = cross_entropy(self(batch).masked_fill(others, -torch.inf), batch.target)
        self._log_means("train", {"loss": loss}, len(batch.target))
        return loss

    def validation_step(self, batch: QueryBatch) -> None:
        self._evaluate("val", batch)

    def test_step(self, batch: QueryBatch) -> None:
        self._evaluate("test", batch)

    def _evaluate(self, split: str, batch: QueryBatch) -> None:
        ranks = filtered_ranks(self(batch), batch.target, batch.known)
        self._log_means(split, ranking_metrics(ranks), len(ranks))
