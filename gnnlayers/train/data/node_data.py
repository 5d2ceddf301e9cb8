"""PyG's one-graph data sets as full or sampled batches of labeled nodes."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torch_geometric.data import Data, Dataset

from gnnlayers import Graph
from gnnlayers.train.data._base import Batches, rows_on
from gnnlayers.train.data._one_graph import OneGraphData, only_graph
from gnnlayers.train.data._samples import NodeSamples
from gnnlayers.train.data._splits import SPLITS, Split, parts_of
from gnnlayers.train.data._targets import Objective, describe_outputs
from gnnlayers.train.data._typed_graph import PLAIN, TypedGraph

__all__ = ["NodeBatch", "NodeData"]


class NodeBatch(NamedTuple):
    """A graph, its node features if it has any, and the ids and labels of a split's nodes.

    With several node types, `x` is a dictionary by type and `graph` one of `edge_index` tensors.
    """

    x: Tensor | dict[str, Tensor] | None
    graph: Graph | dict[tuple[str, str, str], Tensor]
    nodes: Tensor
    labels: Tensor
    weight: float = 1.0  # see `Task`


class NodeData(OneGraphData):
    """A PyG data set of one graph, whose every split is a single batch unless it is sampled.

    A split is given by `train_idx` and `train_y`, as in `Entities`, or by `train_mask` and `y`, as
    in `Planetoid`; likewise "test" and, optionally, "val". A graph without `edge_type` has one
    relation. One without `x` has one-hot ids as features, so `num_features` counts its nodes.

    In a `HeteroData`, `target_type` is the one node type that has a split, `num_features` is a
    dictionary by type, and a type without `x` has the single feature 1.

    Args:
        dataset: Makes the data set from `root`.
        root: The folder of data sets.
        folder: A folder in `root`, for a data set that makes none of its own.
        num_neighbors: If given, a batch is the sampled neighborhood of some of a split's nodes,
            with so many edges of each type for a node at each hop. Without features, its `x` is
            the nodes' ids.
        batch_size: The labeled nodes in a sampled batch, over all devices.
        keep_on_host: Samples on the CPU, for a graph that the device cannot hold.
        objective: What the labels are. The command takes it from the task.
        join_types: Gives the network all types as one graph, with a relation for each edge type.
            The command sets it for a network of ours or PyG's that knows no types.
        id_channels: The width of a learned vector for each node of a type without features.
    """

    _subject = "nodes"

    def __init__(
        self,
        dataset: Callable[[str], Dataset],
        root: str = "data",
        folder: str = "",
        num_neighbors: list[int] | None = None,
        batch_size: int = 1024,
        keep_on_host: bool = False,
        objective: Objective = "classes",
        join_types: bool = False,
        id_channels: int = 0,
    ) -> None:
        self._configure(num_neighbors, batch_size, keep_on_host, objective)
        data = only_graph(dataset, str(Path(root, folder)))
        whole = TypedGraph.from_pyg(data, join_types)
        whole.give_ids([key for key, own in whole.nodes.items() if own.x is None], id_channels)
        node_type = PLAIN
        if whole.typed:
            types = [k for k, own in data.node_items() if "train_mask" in own or "train_idx" in own]
            if len(types) != 1:
                raise ValueError(f"dataset must have a split on one node type, got {types}")
            node_type, data = types[0], data[types[0]]
        splits = _read_splits(data, objective)
        self._take(whole, node_type, splits)
        y = torch.cat([labels for _, labels in splits.values()])
        self.num_classes = int(y.max()) + 1 if objective == "classes" else y.size(1)
        count = whole.nodes[node_type].count
        parts = parts_of({split: nodes.cpu() for split, (nodes, _) in splits.items()}, count)
        self._split = Split(parts, np.arange(count), None, "node")
        self._split.report_leaks(self._trained.get("split"))

    def _configure(
        self,
        num_neighbors: list[int] | None,
        batch_size: int,
        keep_on_host: bool,
        objective: Objective,
    ) -> None:
        super().__init__(num_neighbors, batch_size)
        if keep_on_host and num_neighbors is None:
            raise ValueError("keep_on_host needs num_neighbors: a full batch is the whole graph")
        self.keep_on_host, self._objective = keep_on_host, objective

    def _take(
        self, whole: TypedGraph, node_type: str, splits: dict[str, tuple[Tensor, Tensor]]
    ) -> None:
        self._take_graph(whole)
        self._node_type, self._splits = node_type, splits
        self.target_type = node_type if whole.typed else None
        self._fixed_steps = self.num_neighbors is None and not whole.id_channels
        # Without features the weights belong to node ids, which `Entities` draws anew whenever
        # it processes its files.
        self._numbering = None
        if not whole.typed and whole.nodes[PLAIN].x is None:
            self._numbering = _checksum(self.graph.edge_index, self.graph.edge_type)

    @property
    def has_validation(self) -> bool:
        return "val" in self._splits

    def state_dict(self) -> dict[str, Any]:
        return {"numbering": self._numbering}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["numbering"] != self._numbering:
            raise ValueError(
                "ckpt_path was trained on a graph with other node ids: "
                "point root at the processed folder that it was trained with"
            )

    def _move(self, device: torch.device) -> None:
        if not self.keep_on_host:
            super()._move(device)
            self._splits = move_data_to_device(self._splits, device)

    def _record(self) -> dict[str, Any]:
        return super()._record() | {"node_type": self._node_type}

    def _counts(self) -> list[str]:
        outputs = describe_outputs(self._objective, self.num_classes)
        split = [self._split.describe()] if self._split else []
        return [*self._whole.describe(), f"To predict: {outputs} of each {self._node_type}", *split]

    def _loader(self, split: str) -> Any:
        nodes, labels = self._splits[split]
        if self.num_neighbors is None:
            own, weight = self._own_part(torch.arange(len(nodes), device=nodes.device))
            # The same tensors every epoch, which a captured step therefore does not copy.
            batch = self._batch(self._whole, self.graph, nodes[own], labels[own], weight)
            return Batches(1, 1, lambda _: batch)
        samples = NodeSamples(self._whole, self.graph, self._node_type, self.num_neighbors)
        make = partial(self._sampled, samples, nodes, labels)
        return Batches(len(nodes), self.batch_size, make, split == "train", self._generator)

    def _sampled(
        self, samples: NodeSamples, nodes: Tensor, labels: Tensor, rows: list[int]
    ) -> NodeBatch:
        own, weight = self._own_part(rows_on(rows, nodes.device))
        part, graph = samples.around(nodes[own])
        seeds = torch.arange(len(own), device=own.device)
        return self._batch(part, graph, seeds, labels[own], weight)

    def _batch(
        self, part: TypedGraph, graph: Any, nodes: Tensor, labels: Tensor, weight: float
    ) -> NodeBatch:
        start = part.starts()[self._node_type] if part.joined else 0
        return NodeBatch(*self._inputs_of(part, graph), nodes + start, labels, weight)


def _read_splits(data: Data, objective: Objective) -> dict[str, tuple[Tensor, Tensor]]:
    splits = {}
    for split in SPLITS:
        nodes, labels = _read_split(data, split)
        if nodes.dim() != 1 or labels.shape[:1] != nodes.shape:
            raise ValueError(f"dataset must give each {split} node one int64 class or one row")
        if objective == "classes" and (labels.dim() != 1 or labels.dtype != torch.long):
            raise ValueError(f"dataset must give each {split} node one int64 class")
        if len(nodes):
            numbers = objective != "classes"
            splits[split] = nodes, labels.reshape(len(nodes), -1).float() if numbers else labels
        elif split != "val":
            raise ValueError(
                f"dataset has no {split} nodes: it needs {split}_mask and y, "
                f"or {split}_idx and {split}_y"
            )
    return splits


def _read_split(data: Data, split: str) -> tuple[Tensor, Tensor]:
    if f"{split}_idx" in data and f"{split}_y" in data:
        return data[f"{split}_idx"], data[f"{split}_y"]
    if f"{split}_mask" in data and "y" in data:
        mask = data[f"{split}_mask"]
        if mask.dim() != 1:
            raise ValueError(
                f"dataset has several splits in {split}_mask {list(mask.shape)}: "
                "select one with a transform"
            )
        nodes = mask.nonzero()[:, 0]
        return nodes, data.y[nodes]
    nothing = torch.empty(0, dtype=torch.long)
    return nothing, nothing


def _checksum(edge_index: Tensor, edge_type: Tensor) -> int:
    return zlib.crc32(torch.vstack([edge_index, edge_type]).cpu().numpy().tobytes())
