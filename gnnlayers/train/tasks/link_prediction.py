"""The link prediction task."""

from typing import Literal

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from gnnlayers.train._networks import on_queries
from gnnlayers.train.data.knowledge_graph import QueryBatch
from gnnlayers.train.tasks._base import Task
from gnnlayers.train.tasks.ranking import (
    filtered_ranks,
    ranking_metrics,
    sample_negatives,
    sampled_hits,
)

__all__ = ["LinkPrediction"]


class LinkPrediction(Task):
    """Trains `network(graph, source, relation)`, which scores all entities, to rank answers first.

    The loss is the cross-entropy of each answer against all wrong entities, or a binary one against
    a sample of them. The metrics are the filtered MRR and Hits@1, 3 and 10.

    Args:
        network: The module to train.
        optimizer: Makes the optimizer from the parameters.
        num_negatives: If given, so many wrong entities are drawn for each query, and the network
            gets a fourth argument: the `[B, 1 + num_negatives]` entities to score.
        adversarial_temperature: If given, the drawn entities are weighted by the softmax of their
            scores over it, and not alike.
        hits_among: If given, also reports Hits@10 against so many random wrong entities.
        scheduler: Makes a learning rate scheduler from the optimizer.
        scheduler_interval: How often the scheduler steps.
    """

    monitor = "val_mrr"
    _subject = "triples"

    def __init__(
        self,
        network: nn.Module,
        optimizer: OptimizerCallable = torch.optim.Adam,
        num_negatives: int | None = None,
        adversarial_temperature: float | None = None,
        hits_among: int | None = None,
        scheduler: LRSchedulerCallable | None = None,
        scheduler_interval: Literal["epoch", "step"] = "epoch",
    ) -> None:
        super().__init__(network, optimizer, scheduler, scheduler_interval)
        for name, value in (
            ("num_negatives", num_negatives),
            ("adversarial_temperature", adversarial_temperature),
            ("hits_among", hits_among),
        ):
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be positive or None, got {value}")
        if adversarial_temperature is not None and num_negatives is None:
            raise ValueError("adversarial_temperature needs num_negatives")
        self.num_negatives = num_negatives
        self.adversarial_temperature = adversarial_temperature
        self.hits_among = hits_among

    def forward(self, batch: QueryBatch) -> Tensor:
        return on_queries(self.network, batch.graph, batch.source, batch.relation)

    def training_step(self, batch: QueryBatch) -> Tensor:
        if self.num_negatives is None:
            # A query's other true answers are no rivals in the metrics, so neither are they here.
            others = batch.known.scatter(1, batch.target[:, None], False)
            loss = cross_entropy(self(batch).masked_fill(others, -torch.inf), batch.target)
        else:
            loss = self._sampled_loss(batch, self.num_negatives)
        self._add_means("train", {"loss": loss}, len(batch.target), batch.weight)
        return loss * batch.weight

    def _sampled_loss(self, batch: QueryBatch, count: int) -> Tensor:
        """The answer weighs as much as all of its rivals."""
        negatives, exist = sample_negatives(batch.known, count)
        candidates = torch.cat([batch.target[:, None], negatives], 1)
        scores = on_queries(self.network, batch.graph, batch.source, batch.relation, candidates)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        answer, rivals = scores[:, 0], scores[:, 1:]
        weights = (rivals.detach() / (self.adversarial_temperature or torch.inf)).softmax(1)
        return (softplus(-answer) + exist * (weights * softplus(rivals)).sum(1)).mean() / 2

    def validation_step(self, batch: QueryBatch) -> None:
        self._evaluate("val", batch)

    def test_step(self, batch: QueryBatch) -> None:
        self._evaluate("test", batch)

    def _evaluate(self, split: str, batch: QueryBatch) -> None:
        ranks = filtered_ranks(self(batch), batch.target, batch.known)
        metrics = ranking_metrics(ranks)
        if (among := self.hits_among) is not None:
            wrong = (~batch.known).sum(1)
            metrics[f"hits@10_{among}"] = sampled_hits(ranks, wrong, 10, among).mean()
        self._add_means(split, metrics, len(ranks), batch.weight)
