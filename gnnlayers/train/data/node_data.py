"""PyG's one-graph data sets as full or sampled batches of labelled nodes."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torch_geometric.data import Data, Dataset, HeteroData

from gnnlayers import Graph
from gnnlayers.ops import check_fan_outs, sample_neighbors
from gnnlayers.train.data._base import Batches, GraphData, graph_arguments, rows_on

__all__ = ["NodeBatch", "NodeData"]


class NodeBatch(NamedTuple):
    """A graph, its node features if it has any, and the ids and classes of a split's nodes.

    With several node types, `x` is a dictionary by type and `graph` one of `edge_index` tensors.
    """

    x: Tensor | dict[str, Tensor] | None
    graph: Graph | dict[tuple[str, str, str], Tensor]
    nodes: Tensor
    labels: Tensor
    weight: float = 1.0  # see `Task`


class NodeData(GraphData):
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
            with so many edges for a node at each hop. Without features, its `x` is the nodes' ids.
        batch_size: The labelled nodes in a sampled batch, over all devices.
        keep_on_host: Samples on the CPU, for a graph that the device cannot hold.
    """

    def __init__(
        self,
        dataset: Callable[[str], Dataset],
        root: str = "data",
        folder: str = "",
        num_neighbors: list[int] | None = None,
        batch_size: int = 1024,
        keep_on_host: bool = False,
    ) -> None:
        super().__init__()
        check_fan_outs(num_neighbors or [])
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        if keep_on_host and num_neighbors is None:
            raise ValueError("keep_on_host needs num_neighbors: a full batch is the whole graph")
        self.num_neighbors, self.batch_size = num_neighbors, batch_size
        self.keep_on_host, self._fixed_steps = keep_on_host, num_neighbors is None
        graphs = dataset(str(Path(root, folder)))
        if len(graphs) != 1:
            raise ValueError(f"dataset must hold one graph, got {len(graphs)}")
        data = graphs[0]
        self.graph: Any
        self.num_features: Any
        self.target_type: str | None = None
        self.edge_types: list[tuple[str, str, str]] = []
        self._x: Any
        self._numbering: int | None = None
        if isinstance(data, HeteroData):
            labelled = self._take_types(data)
        elif isinstance(data, Data):
            labelled = self._take_graph(data)
        else:
            found = type(data).__name__
            raise TypeError(f"dataset must hold a Data or a HeteroData object, got {found}")
        self._splits = _read_splits(labelled)
        self.num_classes = max(int(labels.max()) for _, labels in self._splits.values()) + 1

    def _take_graph(self, data: Data) -> Data:
        edge_type = data.get("edge_type", torch.zeros_like(data.edge_index[0]))
        self.num_relations = int(edge_type.max()) + 1 if len(edge_type) else 1
        self.graph = Graph(data.edge_index, data.num_nodes, edge_type, self.num_relations)
        self._x = data.x
        self.num_features = data.num_nodes if data.x is None else data.x.size(1)
        # Without features the weights belong to node ids, which `Entities` draws anew whenever
        # it processes its files.
        self._numbering = _checksum(data.edge_index, edge_type) if data.x is None else None
        return data

    def _take_types(self, data: HeteroData) -> Any:
        if self.num_neighbors is not None:
            raise ValueError("num_neighbors needs one node type: transform with to_homogeneous")
        stores = dict(data.node_items())
        labelled = [key for key, own in stores.items() if "train_mask" in own or "train_idx" in own]
        if len(labelled) != 1:
            raise ValueError(f"dataset must have a split on one node type, got {labelled}")
        self.target_type, self.edge_types = labelled[0], data.edge_types
        self.num_relations = len(self.edge_types)
        self.graph = {key: data[key].edge_index for key in self.edge_types}
        self._x = {
            key: own.x if "x" in own else torch.ones(own.num_nodes, 1)
            for key, own in stores.items()
        }
        self.num_features = {key: x.size(1) for key, x in self._x.items()}
        return stores[labelled[0]]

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
            everything = self.graph, self._x, self._splits
            self.graph, self._x, self._splits = move_data_to_device(everything, device)

    def _inputs(self) -> dict[str, Any]:
        if isinstance(self.graph, Graph):
            return {
                "x": None if self._x is None else _compact(self._x),
                "graph": graph_arguments(self.graph),
            }
        edges = {key: edge_index.int().cpu() for key, edge_index in self.graph.items()}
        return {"x": {key: _compact(x) for key, x in self._x.items()}, "edges": edges}

    def _loader(self, split: str) -> Any:
        items = torch.stack(self._splits[split], 1)
        if self.num_neighbors is None:
            own, weight = self._own_part(items)
            # The same tensors every epoch, which a captured step therefore does not copy.
            batch = NodeBatch(self._x, self.graph, own[:, 0].clone(), own[:, 1].clone(), weight)
            return Batches(1, 1, lambda _: batch)
        make = partial(self._sampled, items, self.num_neighbors)
        return Batches(len(items), self.batch_size, make, split == "train", self._generator)

    def _sampled(self, items: Tensor, num_neighbors: list[int], rows: list[int]) -> NodeBatch:
        own, weight = self._own_part(items[rows_on(rows, items.device)])
        graph, nodes, *_ = sample_neighbors(self.graph, own[:, 0], num_neighbors)
        x = nodes if self._x is None else self._x.index_select(0, nodes)
        return NodeBatch(x, graph, torch.arange(len(own), device=own.device), own[:, 1], weight)


def _compact(x: Tensor) -> Tensor:
    """A bag of words would be most of a checkpoint."""
    sparse = x.layout == torch.strided and 10 * x.count_nonzero() < x.numel()
    return x.cpu().to_sparse() if sparse else x.cpu()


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
