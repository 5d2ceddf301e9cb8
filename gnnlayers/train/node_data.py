"""PyG's one-graph data sets as full batches of labelled nodes."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Data, Dataset

from gnnlayers import Graph
from gnnlayers.train._base import GraphData

__all__ = ["NodeBatch", "NodeData"]


class NodeBatch(NamedTuple):
    """A graph, its node features if it has any, and the ids and classes of a split's nodes."""

    x: Tensor | None
    graph: Graph
    nodes: Tensor
    labels: Tensor


class NodeData(GraphData):
    """A PyG data set of one graph, whose every split is a single batch.

    A split is given by `train_idx` and `train_y`, as in `Entities`, or by `train_mask` and `y`, as
    in `Planetoid`; likewise "test" and, optionally, "val". A graph without `edge_type` has one
    relation. One without `x` has one-hot ids as features, so `num_features` counts its nodes.

    Args:
        dataset: Makes the data set from `root`.
        root: The folder of data sets.
    """

    def __init__(self, dataset: Callable[[str], Dataset], root: str = "data") -> None:
        super().__init__()
        graphs = dataset(root)
        if len(graphs) != 1:
            raise ValueError(f"dataset must hold one graph, got {len(graphs)}")
        data = graphs[0]
        if not isinstance(data, Data):
            raise TypeError(f"dataset must hold a Data object, got {type(data).__name__}")

        edge_type = data.get("edge_type", torch.zeros_like(data.edge_index[0]))
        self.num_relations = int(edge_type.max()) + 1 if len(edge_type) else 1
        self.graph = Graph(data.edge_index, data.num_nodes, edge_type, self.num_relations)
        self._x: Tensor | None = data.x
        self._splits = _read_splits(data)
        self.num_features: int = data.num_nodes if data.x is None else data.x.size(1)
        self.num_classes = max(int(labels.max()) for _, labels in self._splits.values()) + 1
        # Without features the weights belong to node ids, which `Entities` draws anew whenever
        # it processes its files.
        self._numbering = _checksum(data.edge_index, edge_type) if data.x is None else None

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
        self.graph = self.graph.to(device)
        self._x = None if self._x is None else self._x.to(device)
        self._splits = {
            split: (nodes.to(device), labels.to(device))
            for split, (nodes, labels) in self._splits.items()
        }

    def _loader(self, split: str) -> DataLoader[Any]:
        batches: Any = [NodeBatch(self._x, self.graph, *self._splits[split])]
        return DataLoader(batches, batch_size=None)


def _read_splits(data: Data) -> dict[str, tuple[Tensor, Tensor]]:
    splits = {}
    for split in ("train", "val", "test"):
        nodes, labels = _read_split(data, split)
        if nodes.dim() != 1 or labels.shape != nodes.shape or labels.dtype != torch.long:
            raise ValueError(f"dataset must give each {split} node one int64 class")
        if len(nodes):
            splits[split] = nodes, labels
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
