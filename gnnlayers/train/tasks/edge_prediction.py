"""The task of predicting a graph's missing edges."""

from typing import Any, Literal

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn
from torch.nn.functional import softplus

from gnnlayers.train._networks import node_vectors, with_learned_vectors
from gnnlayers.train.data.edge_data import EdgeBatch, HeldOutEdges
from gnnlayers.train.tasks._metrics import roc_auc
from gnnlayers.train.tasks._on_one_graph import OneGraphTask

__all__ = ["EdgePrediction"]

_SCORES_A_BATCH = 2**24


class EdgePrediction(OneGraphTask):
    """Trains `network(x, graph)`, which gives every node a vector, to score edges by dot products.

    The loss is the binary cross-entropy of each edge and of its random targets, which together
    weigh as much. ROC-AUC sets each held-out edge against a pair of its source that is no edge.
    Recall is the share of a source's held-out targets among its `top_k` best new ones, averaged
    over the sources.

    Args:
        network: The module to train.
        optimizer: Makes the optimizer from the parameters.
        top_k: The k of recall at k.
        scheduler: Makes a learning rate scheduler from the optimizer.
        scheduler_interval: How often the scheduler steps.
    """

    monitor = "val_roc_auc"
    _subject = "edges"

    def __init__(
        self,
        network: nn.Module,
        optimizer: OptimizerCallable = torch.optim.Adam,
        top_k: int = 10,
        scheduler: LRSchedulerCallable | None = None,
        scheduler_interval: Literal["epoch", "step"] = "epoch",
    ) -> None:
        super().__init__(network, optimizer, scheduler, scheduler_interval)
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, got {top_k}")
        self.top_k = top_k

    def forward(self, batch: Any) -> Tensor:
        """The vectors of all types' nodes."""
        return node_vectors(self.network, with_learned_vectors(self, batch.x), batch.graph)

    def training_step(self, batch: EdgeBatch) -> Tensor:
        z = self(batch)
        scores = (z[batch.source, None] * z[batch.targets]).sum(2)
        loss = _loss(scores[:, 0], scores[:, 1:])
        self._add_means("train", {"loss": loss}, len(scores), batch.weight)
        return loss * batch.weight

    def validation_step(self, batch: HeldOutEdges) -> None:
        self._evaluate("val", batch)

    def test_step(self, batch: HeldOutEdges) -> None:
        self._evaluate("test", batch)

    def _evaluate(self, split: str, batch: HeldOutEdges) -> None:
        if not batch.non_edges.numel():
            raise ValueError(f"the sources of the {split} edges have an edge to every target")
        z = self(batch)
        sources, targets = z[batch.source_rows], z[batch.target_rows]
        true, false = ((sources[s] * targets[t]).sum(1) for s, t in (batch.edges, batch.non_edges))
        labels = torch.cat([torch.ones_like(true), torch.zeros_like(false)])
        metrics = {
            "loss": _loss(true, false),
            "roc_auc": roc_auc(torch.cat([true, false]).cpu(), labels.cpu()).to(z.device),
            f"recall@{self.top_k}": self._recall(sources, targets, batch),
        }
        # A metric of ranks would make a plausible number of NaN.
        broken = z.isnan().any()
        self._add_means(
            split, {k: v.masked_fill(broken, torch.nan) for k, v in metrics.items()}, 1, 1
        )

    def _recall(self, sources: Tensor, targets: Tensor, batch: HeldOutEdges) -> Tensor:
        recalls = []
        for some in batch.ranked.split(_SCORES_A_BATCH // len(targets) + 1):
            answers = batch.answers.targets_of(some)
            others = batch.known.targets_of(some) & ~answers
            scores = (sources[some] @ targets.T).masked_fill(others, -torch.inf)
            best = scores.topk(min(self.top_k, len(targets))).indices
            recalls.append(answers.gather(1, best).sum(1) / answers.sum(1))
        return torch.cat(recalls).mean()


def _loss(true: Tensor, false: Tensor) -> Tensor:
    return (softplus(-true).mean() + softplus(false).mean()) / 2
