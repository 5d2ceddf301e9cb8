"""`global_add_pool`, `global_mean_pool` and `global_max_pool`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend import as_rows, snapshot
from gnnlayers._primitives import scatter
from gnnlayers.nn._by_graph import batch_csr, graph_count, suits_kernels

__all__ = ["global_add_pool", "global_max_pool", "global_mean_pool"]

Function = TypeVar("Function", bound=Callable[..., Tensor])


def _scripted_as_pygs(function: Function) -> Function:
    """TorchScript cannot compile ours."""
    vars(function)["__prepare_scriptable__"] = lambda: getattr(
        torch_geometric.nn, function.__name__
    )
    return function


def _pool(name: str, reduce: str, x: Tensor, batch: Any, size: int | None) -> Tensor:
    if not suits_kernels(name, x, batch):
        return getattr(torch_geometric.nn, name)(x, batch, graph_count(batch, size))
    rows = as_rows("x", x if x.dim() <= 2 else x.movedim(-2, 0))
    adj = batch_csr(rows, batch, size, "size")
    out = scatter(adj, snapshot(rows) if reduce == "max" else rows, reduce)
    return out if x.dim() <= 2 else out.movedim(0, -2).contiguous()


@_scripted_as_pygs
def global_add_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """The sum of each graph's rows, in a fixed order.

    Args:
        x: [N] or [*, N, F].
        batch: Integers [N] in any order, each row's graph. None makes them one graph.
        size: The number of graphs. Without it, that of the `gnnlayers.loader.DataLoader` batch
            that `batch` belongs to, or else `batch.max() + 1`.

    >>> global_add_pool(torch.tensor([[1.0], [2], [5]]), torch.tensor([0, 0, 1]), 3).tolist()
    [[3.0], [5.0], [0.0]]
    """
    return _pool("global_add_pool", "sum", x, batch, size)


@_scripted_as_pygs
def global_mean_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """As `global_add_pool`, but the mean. That of an empty graph is 0."""
    return _pool("global_mean_pool", "mean", x, batch, size)


@_scripted_as_pygs
def global_max_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """As `global_add_pool`, but the maximum. That of an empty graph is 0, and ties share its
    gradient evenly."""
    return _pool("global_max_pool", "max", x, batch, size)
