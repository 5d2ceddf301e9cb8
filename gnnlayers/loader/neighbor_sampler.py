"""`NeighborSampler`."""

from collections.abc import Sequence
from typing import Any

from torch_geometric.data import Data
from torch_geometric.sampler import BaseSampler, NodeSamplerInput, SamplerOutput

from gnnlayers.graph import Graph, Incoming
from gnnlayers.ops import check_fan_outs, sample_neighbors

__all__ = ["NeighborSampler"]


class NeighborSampler(BaseSampler):
    """`gnnlayers.ops.sample_neighbors` for PyG's `NodeLoader`, which then gives the batches of a
    `NeighborLoader`: seeds first, and every node and edge attribute, `edge_type` included.

    It knows no times, and PyG's `NeighborLoader` drops `time_attr` when it is given a sampler.
    For times and all other options, use `gnnlayers.loader.NeighborLoader`.

    Args:
        graph: A `Graph` of the loader's `edge_index`, or the loader's `Data`. Its device samples.
        num_neighbors: The edges to draw for a node at each hop; -1 takes all.

    >>> from torch_geometric.loader import NodeLoader
    >>> data = Data(torch.eye(4), torch.tensor([[0, 1, 2], [1, 2, 3]]))
    >>> (batch,) = NodeLoader(data, NeighborSampler(data, [5, 5]), input_nodes=torch.tensor([3]))
    >>> batch.n_id.tolist()
    [3, 2, 1]
    """

    def __init__(self, graph: Graph | Data, num_neighbors: Sequence[int]) -> None:
        if isinstance(graph, Data):
            graph = Graph(graph.edge_index, graph.num_nodes)
        check_fan_outs(num_neighbors)
        Incoming.of_graph(graph)  # sorted here, and not in each worker
        self.graph, self.num_neighbors = graph, list(num_neighbors)

    def sample_from_nodes(self, index: NodeSamplerInput, **kwargs: Any) -> SamplerOutput:
        if index.time is not None:
            raise ValueError("input_time is not supported: this sampler is uniform over all edges")
        sample = sample_neighbors(self.graph, index.node, self.num_neighbors)
        source, target = sample.graph.edge_index
        return SamplerOutput(
            sample.nodes,
            source,
            target,
            sample.edges,
            num_sampled_nodes=sample.num_sampled_nodes,
            num_sampled_edges=sample.num_sampled_edges,
            metadata=(index.input_id, None),
        )

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> SamplerOutput:
        raise NotImplementedError("NeighborSampler starts from nodes: use it in a NodeLoader")
