"""`LinkNeighborLoader`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.loader
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader.utils import get_edge_label_index
from torch_geometric.sampler import NegativeSampling

from gnnlayers._backend import as_index, check_shape, check_tensor
from gnnlayers.graph import check_ranges
from gnnlayers.loader._sampled_loader import SampledLoader
from gnnlayers.loader._sampler import Options
from gnnlayers.loader._sorted_graph import (
    EdgeType,
    SortedGraph,
    SupervisedEdges,
    check_data,
    check_times,
    ends,
)
from gnnlayers.loader._subgraph import Labels

__all__ = ["LinkNeighborLoader"]


def _checked_pairs(graph: SortedGraph, data: Any, edge_label_index: Any) -> tuple[EdgeType, int]:
    """Their type and their number."""
    try:
        edge_type, pairs = get_edge_label_index(data, edge_label_index)
        sizes = [graph.num_nodes[end] for end in ends(edge_type)]
    except (AssertionError, AttributeError, LookupError, TypeError):
        raise ValueError(
            "edge_label_index must be an edge type of data, or a pair of an edge type and its "
            f"edges, got {edge_label_index!r}"
        ) from None
    pairs = as_index("edge_label_index", pairs, (2, None))
    check_ranges(["edge_label_index[0]", "edge_label_index[1]"], pairs.unbind(), sizes)
    return edge_type, pairs.shape[1]


def _on_host(neg_sampling: Any) -> Any:
    """Negatives are drawn where the seeds are."""
    if neg_sampling is None:
        return None
    try:
        given = NegativeSampling.cast(neg_sampling)
    except (TypeError, ValueError) as error:
        raise ValueError(f"neg_sampling is not valid: {error}") from None
    weights = {"src_weight": given.src_weight, "dst_weight": given.dst_weight}
    return dataclasses.replace(given, **{k: w.cpu() for k, w in weights.items() if w is not None})


class LinkNeighborLoader(SampledLoader, torch_geometric.loader.LinkNeighborLoader):
    """PyG's loader of the neighborhoods of pairs, on the CPU or a GPU and without pyg-lib.

    Args:
        hide_supervised_edges: Samples each batch as if the graph had no edge between the two nodes
            of any of its pairs, in either direction. A model can then not read its answers.
        device: As for `NeighborLoader`.
        distributed: As for `NeighborLoader`. The other arguments are PyG's.

    >>> path = Data(torch.eye(4), torch.tensor([[0, 1, 2, 1, 2, 3], [1, 2, 3, 0, 1, 2]]))
    >>> pair = torch.tensor([[1], [2]])
    >>> (batch,) = LinkNeighborLoader(path, [-1], pair, hide_supervised_edges=True)
    >>> batch.n_id[batch.edge_index].T.tolist()
    [[0, 1], [3, 2]]
    """

    def __init__(
        self,
        data: Data | HeteroData,
        num_neighbors: list[int] | dict[tuple[str, str, str], list[int]],
        edge_label_index: Any = None,
        edge_label: Tensor | None = None,
        edge_label_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        *,
        hide_supervised_edges: bool = False,
        device: torch.device | str | int | None = None,
        distributed: bool = False,
        **kwargs: Any,
    ) -> None:
        check_data(data)
        if neg_sampling is not None and neg_sampling_ratio:
            raise ValueError("neg_sampling_ratio cannot go with neg_sampling")
        options = Options(
            replace, subgraph_type, disjoint, temporal_strategy, time_attr, weight_attr
        ).checked(directed)
        sampler = self._make_sampler(data, num_neighbors, options, neighbor_sampler, device, kwargs)
        edge_type, pairs = _checked_pairs(sampler.graph, data, edge_label_index)
        if edge_label is not None:
            check_tensor("edge_label", edge_label)
            check_shape("edge_label", edge_label, (pairs, *edge_label.shape[1:]))
        if edge_label_time is not None:
            check_times("edge_label_time", edge_label_time, pairs)
        if hide_supervised_edges:
            sampler.supervised = SupervisedEdges(sampler.graph, edge_type)
        self.edge_label, self.edge_label_time = edge_label, edge_label_time
        self.hide_supervised_edges = hide_supervised_edges
        self._divide(pairs, distributed, kwargs)
        torch_geometric.loader.LinkNeighborLoader.__init__(
            self,
            data,
            num_neighbors,
            edge_label_index,
            edge_label,
            edge_label_time,
            neg_sampling=_on_host(neg_sampling),
            neg_sampling_ratio=neg_sampling_ratio,
            time_attr=time_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=sampler,
            **kwargs,
        )

    def _labels(self, metadata: Any) -> Labels:
        edge_type = self.input_data.input_type
        if self.neg_sampling is None or self.neg_sampling.is_binary():
            names = "input_id", "edge_label_index", "edge_label", "edge_label_time"
            return {edge_type: dict(zip(names, metadata, strict=True))}
        input_id, src_index, dst_pos_index, dst_neg_index, seed_time = metadata
        labels: Labels = {key: {"seed_time": seed_time} for key in ends(edge_type)}
        source, target = (labels[key] for key in ends(edge_type))
        source.update(src_index=src_index)
        target.update(dst_pos_index=dst_pos_index, dst_neg_index=dst_neg_index)
        own = labels.setdefault(edge_type, {})
        own.update(input_id=input_id, edge_label_index=None, edge_label_time=None)
        return labels
