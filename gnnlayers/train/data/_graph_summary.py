"""What a network and a task need to know of a data set of graphs, from one pass over it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from gnnlayers.loader import DataLoader
from gnnlayers.models._encoder import Features

_GRAPHS_A_PASS = 1024


class Summary(NamedTuple):
    x: Features
    edge_attr: Features
    y: Tensor | None  # [graphs, targets]
    mean_log_degree: float
    nodes: int
    edges: int


def summarize(subject: str, graphs: Any) -> Summary:
    """`subject` names the graphs in errors."""
    if not isinstance(graphs[0], Data) or graphs[0].edge_index is None:
        raise ValueError(f"{subject} must hold Data objects with an edge_index, got {graphs[0]}")
    x, edge_attr, y, logs, nodes, edges = [], [], [], 0.0, 0, 0
    # A generator of its own leaves the seed's draws to the training.
    for batch in DataLoader(graphs, _GRAPHS_A_PASS, generator=torch.Generator()):
        x.append(_features(subject, "x", batch.x))
        edge_attr.append(_features(subject, "edge_attr", batch.edge_attr))
        y.append(_targets(subject, batch, graphs[0].y))
        logs += float(batch.edge_index[1].bincount().double().log1p().sum())
        nodes, edges = nodes + batch.num_nodes, edges + batch.num_edges
    return Summary(
        joined(subject, "x", x),
        joined(subject, "edge_attr", edge_attr),
        None if y[0] is None else torch.cat(y),
        logs / max(nodes, 1),
        nodes,
        edges,
    )


def _features(subject: str, name: str, features: Tensor | None) -> Features:
    if features is None:
        return 0
    if features.dim() > 2:
        found = list(features.shape)
        raise ValueError(f"{subject} must have {name} of shape [rows, columns], got {found}")
    columns = features[:, None] if features.dim() == 1 else features
    if columns.is_floating_point() or columns.size(1) == 0:
        return columns.size(1)
    if len(columns) == 0:
        return [1] * columns.size(1)
    if columns.min() < 0:
        raise ValueError(f"{subject} has a negative category in {name}: make numbers floats")
    return (columns.amax(0).long() + 1).tolist()


def _targets(subject: str, batch: Any, first: Any) -> Any:
    if first is None:
        return None
    shape = torch.as_tensor(first).shape
    if len(shape) > 2 or shape[:-1].numel() > 1 or not isinstance(batch.y, Tensor):
        raise ValueError(f"{subject} must have one row of y for each graph, got {list(shape)}")
    if batch.y.numel() != batch.num_graphs * shape.numel():
        raise ValueError(f"{subject} must have a y of one size for each graph, not one by node")
    return batch.y.reshape(batch.num_graphs, -1)


def joined(subject: str, name: str, parts: Sequence[Features]) -> Features:
    """The features that fit all of the parts."""
    if len({part if isinstance(part, int) else (len(part),) for part in parts}) > 1:
        raise ValueError(f"{subject} must have the same type and columns of {name} in all graphs")
    counts = [part for part in parts if isinstance(part, list)]
    return [max(column) for column in zip(*counts, strict=True)] if counts else parts[0]
