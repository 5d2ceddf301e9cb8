"""What the data modules of one graph share, whether its nodes or its edges are predicted."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch_geometric.data import Dataset

from gnnlayers.ops import check_fan_outs
from gnnlayers.train._networks import Convention, convention_of
from gnnlayers.train._report import warn
from gnnlayers.train.data._base import GraphData, check_batch_size, open_dataset
from gnnlayers.train.data._graph_tables import GraphTables
from gnnlayers.train.data._typed_graph import TypedGraph


class OneGraphData(GraphData):
    """Gives a network the whole graph, or a sample of it, in the form that the network takes."""

    num_features: Any
    graph: Any

    def __init__(self, num_neighbors: list[int] | None, batch_size: int) -> None:
        super().__init__()
        check_fan_outs(num_neighbors or [])
        check_batch_size(batch_size)
        self.num_neighbors, self.batch_size = num_neighbors, batch_size
        self._convention = Convention()
        self._served: type | None = None  # the kind of network that was last warned about
        self._tables: dict[str, Any] | None = None

    def _take_graph(self, whole: TypedGraph) -> None:
        self._whole, self.graph = whole, whole.connections(Convention())
        self.num_features, self.num_relations = whole.num_features, whole.num_relations
        self.edge_types = list(whole.edges) if whole.typed else []
        if whole.has("edge_attr"):
            self.num_edge_features = whole.num_edge_features

    def _take_tables(self, tables: GraphTables) -> None:
        self._names = {"nodes": tables.names, "relations": tables.relations}
        self._tables, self._about_files = tables.record(), tables.describe()

    def _serve(self, network: nn.Module) -> None:
        """Makes the batches for this network, and says once what it cannot read."""
        convention = convention_of(network)
        if self._served is not type(network):
            self._served, name = type(network), type(network).__name__
            for values, noun in ("edge_weight", "weights"), ("edge_attr", "features"):
                if self._whole.has(values) and values not in convention.keywords:
                    warn(f"the edge {noun} are not used, since {name} takes no {values}")
        self._convention = convention
        if convention.edge_index and self._whole.features(convention) is None:
            raise ValueError("the nodes have no features: give them learned ones with id_channels")

    def _inputs_of(self, part: TypedGraph, graph: Any = None) -> tuple[Any, Any]:
        """A network's `x` and `graph`."""
        return part.features(self._convention), part.connections(self._convention, graph)

    def _move(self, device: torch.device) -> None:
        self._whole = self._whole.to(device)
        self.graph = (
            self.graph.to(device) if self._whole.joined else self._whole.connections(Convention())
        )

    def _record(self) -> dict[str, Any]:
        return {"inputs": self._whole.record()} | ({"tables": self._tables} if self._tables else {})


def only_graph(dataset: Callable[[str], Dataset], root: str) -> Any:
    graphs = open_dataset(dataset, root)
    if len(graphs) != 1:
        raise ValueError(f"dataset must hold one graph, got {len(graphs)}")
    return graphs[0]
