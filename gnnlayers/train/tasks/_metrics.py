"""Metrics that need a whole split at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_auroc
from torchmetrics.utilities import dim_zero_cat


class SplitMetrics(Metric):
    """Keeps outputs and targets, and gives those of all ranks to a formula."""

    out: Any
    y: Any

    def __init__(self, formula: Callable[[Tensor, Tensor], dict[str, Tensor]]) -> None:
        super().__init__()
        self._formula = formula
        for name in "out", "y":
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, out: Tensor, y: Tensor) -> None:
        self.out.append(out)
        self.y.append(y)

    def compute(self) -> dict[str, float]:
        out, y = dim_zero_cat(self.out).cpu().double(), dim_zero_cat(self.y).cpu()
        # A metric of ranks or of an argmax would make a plausible number of NaN.
        broken = out.isnan().any()
        return {
            name: torch.nan if broken else float(v) for name, v in self._formula(out, y).items()
        }


def roc_auc(scores: Tensor, labels: Tensor) -> Tensor:
    # Ranks in [0, 1], since torchmetrics's sigmoid would make ties of large logits.
    ranks = scores.unique(return_inverse=True)[1].double() / len(scores)
    return binary_auroc(ranks, labels.long(), validate_args=False)
