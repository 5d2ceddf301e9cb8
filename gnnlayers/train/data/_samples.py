"""Sampled neighborhoods of a graph's nodes or edges."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.sampler import NegativeSampling

from gnnlayers import Graph
from gnnlayers.loader import LinkNeighborLoader, NeighborLoader
from gnnlayers.ops import sample_neighbors
from gnnlayers.train.data._typed_graph import PLAIN, PLAIN_EDGES, EdgeType, TypedGraph

# Left to infer it, PyG logs through the root logger, which gives all our warnings a prefix.
_IN_PROCESS: dict[str, Any] = {"filter_per_worker": False}


class NodeSamples:
    """The part of a graph around some nodes of one type, which come first in it."""

    def __init__(
        self, whole: TypedGraph, graph: Graph, node_type: str, num_neighbors: list[int]
    ) -> None:
        self._whole, self._graph, self._num_neighbors = whole, graph, num_neighbors
        if whole.typed:
            self._loader = NeighborLoader(
                _structure(whole), num_neighbors, node_type, **_IN_PROCESS
            )

    def around(self, seeds: Tensor) -> tuple[TypedGraph, Graph | None]:
        """A plain graph's part comes with its `Graph`, which is sorted already."""
        if self._whole.typed:
            return _filled(self._whole, self._loader(seeds.cpu())), None
        sample = sample_neighbors(self._graph, seeds, self._num_neighbors)
        edges = self._whole.edges[PLAIN_EDGES].select(sample.edges)
        edges.index = sample.graph.edge_index
        nodes = self._whole.nodes[PLAIN].select(sample.nodes)
        return replace(self._whole, nodes={PLAIN: nodes}, edges={PLAIN_EDGES: edges}), sample.graph


class EdgeSamples:
    """The part of a graph around some of `edges` and their random targets, without those edges."""

    def __init__(
        self,
        whole: TypedGraph,
        edge_type: EdgeType,
        edges: Tensor,
        num_neighbors: list[int],
        num_negatives: int,
    ) -> None:
        self._whole, self._edge_type = whole, edge_type
        self._loader = LinkNeighborLoader(
            _structure(whole),
            num_neighbors,
            (edge_type, edges.cpu()),
            neg_sampling=NegativeSampling("triplet", num_negatives),
            hide_supervised_edges=True,
            **_IN_PROCESS,
        )

    def around(self, rows: Tensor) -> tuple[TypedGraph, Tensor, Tensor]:
        """The part; and in it the edges' sources, and their true and random targets."""
        batch, device = self._loader(rows.cpu()), self._whole.device
        sources, targets = batch[self._edge_type[0]], batch[self._edge_type[2]]
        candidates = torch.column_stack([targets.dst_pos_index, targets.dst_neg_index])
        return _filled(self._whole, batch), sources.src_index.to(device), candidates.to(device)


def _structure(whole: TypedGraph) -> HeteroData:
    data = HeteroData()
    for node_type, nodes in whole.nodes.items():
        data[node_type].num_nodes = nodes.count
    for edge_type, edges in whole.edges.items():
        data[edge_type].edge_index = edges.index
    return data


def _filled(whole: TypedGraph, batch: HeteroData) -> TypedGraph:
    """A batch of `_structure`, with its nodes' and edges' values."""
    nodes = {key: own.select(batch[key].n_id.to(whole.device)) for key, own in whole.nodes.items()}
    edges = {
        key: replace(own.select(batch[key].e_id.to(whole.device)), index=batch[key].edge_index)
        for key, own in whole.edges.items()
    }
    return replace(whole, nodes=nodes, edges=edges)
