"""`NeighborLoader`."""

from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.loader
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader.utils import get_input_nodes

from gnnlayers._backend import as_index, check_shape
from gnnlayers.graph import check_ranges
from gnnlayers.loader._sampled_loader import SampledLoader
from gnnlayers.loader._sampler import Options
from gnnlayers.loader._sorted_graph import NodeType, SortedGraph, check_data, check_times
from gnnlayers.loader._subgraph import Labels

__all__ = ["NeighborLoader"]


def _checked_seeds(graph: SortedGraph, data: Any, input_nodes: Any) -> tuple[NodeType, int]:
    """Their type and their number."""
    node_type, given = None, input_nodes
    if graph.is_typed:
        is_pair = isinstance(input_nodes, tuple | list) and len(input_nodes) == 2
        node_type, given = input_nodes if is_pair else (input_nodes, None)
        if not isinstance(node_type, str) or node_type not in graph.node_types:
            raise ValueError(
                f"input_nodes must be one of the node types {[*graph.node_types]}, "
                f"or a pair of one and its nodes, got {node_type!r}"
            )
    if isinstance(given, Tensor) and given.dtype == torch.bool:
        check_shape("input_nodes", given, (graph.num_nodes[node_type],))
    try:
        ids = get_input_nodes(data, input_nodes)[1]
    except (TypeError, ValueError):
        raise ValueError(f"input_nodes must be ids or a mask, got {given!r}") from None
    ids = as_index("input_nodes", ids, (None,))
    check_ranges(["input_nodes"], [ids], [graph.num_nodes[node_type]])
    return node_type, len(ids)


class NeighborLoader(SampledLoader, torch_geometric.loader.NeighborLoader):
    """PyG's loader of sampled neighborhoods, on the CPU or a GPU and without pyg-lib.

    The edges are sorted once, when it is made. The other attributes are read for each batch.

    Args:
        device: Where to sample, and where the batches are to be. Attributes that lie elsewhere
            stay there, and only a batch's rows are copied. Workers always sample on the CPU.
        distributed: Gives each process of `torch.distributed` its share of the seeds.
            The other arguments are PyG's.

    >>> data = Data(torch.eye(4), torch.tensor([[0, 1, 2], [1, 2, 3]]))
    >>> (batch,) = NeighborLoader(data, [5, 5], input_nodes=torch.tensor([3]))
    >>> batch.n_id.tolist(), batch.edge_index.tolist()
    ([3, 2, 1], [[1, 2], [0, 1]])
    """

    def __init__(
        self,
        data: Data | HeteroData,
        num_neighbors: list[int] | dict[tuple[str, str, str], list[int]],
        input_nodes: Any = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        *,
        device: torch.device | str | int | None = None,
        distributed: bool = False,
        **kwargs: Any,
    ) -> None:
        check_data(data)
        options = Options(
            replace, subgraph_type, disjoint, temporal_strategy, time_attr, weight_attr
        ).checked(directed)
        sampler = self._make_sampler(data, num_neighbors, options, neighbor_sampler, device, kwargs)
        node_type, seeds = _checked_seeds(sampler.graph, data, input_nodes)
        if input_time is not None:
            check_times("input_time", input_time, seeds)
        elif time_attr is not None and node_type not in sampler.graph.node_times:
            raise ValueError(f"input_time is needed, since the seeds have no {time_attr!r}")
        self._divide(seeds, distributed, kwargs)
        torch_geometric.loader.NeighborLoader.__init__(
            self,
            data,
            num_neighbors,
            input_nodes,
            input_time,
            time_attr=time_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=sampler,
            **kwargs,
        )

    def _labels(self, metadata: Any) -> Labels:
        input_id, seed_time = metadata
        labels = {"input_id": input_id, "seed_time": seed_time, "batch_size": len(input_id)}
        return {self.input_data.input_type: labels}
