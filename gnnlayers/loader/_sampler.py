"""The sampler of `NeighborLoader` and `LinkNeighborLoader`, behind PyG's interface."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.sampler import (
    BaseSampler,
    EdgeSamplerInput,
    HeteroSamplerOutput,
    NodeSamplerInput,
    NumNeighbors,
    SamplerOutput,
)
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from gnnlayers._backend import as_choice, as_index
from gnnlayers.graph import Sampled, Sampling, Seeds, check_ranges, new_hops
from gnnlayers.loader._sorted_graph import NodeType, SortedGraph, SupervisedEdges
from gnnlayers.ops import check_fan_outs


class Options(NamedTuple):
    replace: bool
    subgraph_type: str
    disjoint: bool
    temporal_strategy: str
    time_attr: str | None
    weight_attr: str | None

    def checked(self, directed: bool) -> "Options":
        """With what one option implies for another."""
        kind = getattr(self.subgraph_type, "value", self.subgraph_type) if directed else "induced"
        as_choice("subgraph_type", kind, [choice.value for choice in SubgraphType])
        as_choice("temporal_strategy", self.temporal_strategy, ("uniform", "last"))
        if self.temporal_strategy == "last" and self.time_attr is None:
            raise ValueError("temporal_strategy='last' needs time_attr")
        if self.temporal_strategy == "last" and self.weight_attr is not None:
            raise ValueError("temporal_strategy='last' leaves nothing for weight_attr to choose")
        disjoint = bool(self.disjoint) or self.time_attr is not None
        if disjoint and kind == "induced":
            raise ValueError("subgraph_type='induced' cannot go with disjoint or time_attr")
        return self._replace(replace=bool(self.replace), subgraph_type=kind, disjoint=disjoint)


class Sampler(BaseSampler):
    """Takes seeds on the host, and leaves its output on the graph's device."""

    def __init__(self, graph: SortedGraph, num_neighbors: Any, options: Options) -> None:
        self.graph, self.num_neighbors, self.options = graph, num_neighbors, options
        self.supervised: SupervisedEdges | None = None  # if they are to be hidden

    @property
    def num_neighbors(self) -> NumNeighbors:
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, given: Any) -> None:
        counts = given if isinstance(given, NumNeighbors) else NumNeighbors(given)
        if self.graph.is_typed and isinstance(counts.values, dict):
            try:  # on a copy, since PyG remembers the answer whatever the graph
                own = NumNeighbors(counts.values, counts.default).get_values(self.graph.edge_types)
            except (ValueError, TypeError) as error:
                raise ValueError(f"num_neighbors does not fit data: {error}") from None
        else:
            check_fan_outs(counts.values)
            own = dict.fromkeys(self.graph.edge_types, counts.values)
        for fan_outs in own.values():
            check_fan_outs(fan_outs)
        self._num_neighbors = counts
        self._fan_outs = [*zip(*[own[key] for key in self.graph.relations], strict=True)]

    def sample_from_nodes(self, index: NodeSamplerInput, **kwargs: Any) -> Any:
        return self._finished(node_sample(index, self._sample))

    def sample_from_edges(self, index: EdgeSamplerInput, neg_sampling: Any = None) -> Any:
        graph, hidden = self.graph, None
        if self.supervised is not None:
            hidden = self.supervised.positions(index.row.long(), index.col.long()).to(graph.device)
        num_nodes = graph.num_nodes if graph.is_typed else graph.num_nodes[None]
        node_times = graph.node_times if graph.is_typed else graph.node_times.get(None)
        sample, disjoint = partial(self._sample, hidden=hidden), self.options.disjoint
        out = edge_sample(index, sample, num_nodes, disjoint, node_times, neg_sampling)
        return self._finished(out)

    def _finished(self, out: Any) -> Any:
        return out.to_bidirectional() if self.options.subgraph_type == "bidirectional" else out

    def _sample(self, ids: Any, times: Any, hidden: Tensor | None = None) -> Any:
        """The ids and their times are tensors, or in a typed graph dictionaries of them."""
        if not self.graph.is_typed:
            ids, times = {None: ids}, None if times is None else {None: times}
        options, seeds = self.options, self._seeds(ids, times)
        hops, latest = new_hops(self._fan_outs), options.temporal_strategy == "last"
        found = Sampling(self.graph.edges, seeds, hops, options.replace, latest, hidden).run()
        if options.subgraph_type != "induced":
            return self._output(found)
        out = self._output(self._induced(found.nodes, hidden))
        out.num_sampled_nodes = out.num_sampled_edges = None
        return out

    def _seeds(self, given: dict[NodeType, Tensor], times: dict[NodeType, Tensor] | None) -> Seeds:
        graph, counts = self.graph, [0] * len(self.graph.node_types)
        ids, trees = {}, {}  # by their types' numbers. Trees are numbered in the order given.
        for key, own in given.items():
            own, number = as_index("seeds", own, (None,)).long(), graph.node_types[key]
            check_ranges(["seeds"], [own], [graph.num_nodes[key]])
            ids[number] = own + graph.edges.node_ptr[number]
            trees[number] = torch.arange(len(own), device="cpu") + sum(counts)
            counts[number] = len(own)

        rows = [[ids[number] for number in sorted(ids)]]
        if self.options.disjoint:
            rows.append([trees[number] for number in sorted(ids)])
        if self.options.time_attr is not None:
            times = times or {key: graph.node_times[key][own.long()] for key, own in given.items()}
            rows.append([graph.comparable(times[key]) for key in given])
        first, *others = torch.stack([*map(torch.cat, rows)]).to(graph.device)  # in one copy
        return Seeds(first, counts, *others)

    def _induced(self, nodes: Sequence[Tensor], hidden: Tensor | None) -> Sampled:
        """One more hop takes all edges into these nodes. Those from new nodes are dropped."""
        edges, counts = self.graph.edges, [*map(len, nodes)]
        ids = torch.cat([own + start for own, start in zip(nodes, edges.node_ptr, strict=False)])
        hop = new_hops([[-1] * len(edges.relations)])
        found = Sampling(edges, Seeds(ids, counts), hop, hidden=hidden).run()
        inside = [
            (source < counts[relation.source_type]).nonzero()[:, 0]
            for source, relation in zip(found.sources, edges.relations, strict=True)
        ]

        def kept(values: Sequence[Tensor]) -> list[Tensor]:
            return [own[index] for own, index in zip(values, inside, strict=True)]

        return found._replace(
            nodes=nodes,
            sources=kept(found.sources),
            targets=kept(found.targets),
            edges=kept(found.edges),
        )

    def _output(self, found: Sampled) -> Any:
        graph = self.graph

        def of_nodes(values: Sequence[Any]) -> Any:
            return dict(zip(graph.node_types, values, strict=True)) if graph.is_typed else values[0]

        def of_edges(values: Sequence[Any]) -> Any:
            by_type = {key: values[graph.relations[key]] for key in graph.edge_types}
            return by_type if graph.is_typed else values[0]

        return (HeteroSamplerOutput if graph.is_typed else SamplerOutput)(
            node=of_nodes(found.nodes),
            row=of_edges(found.sources),
            col=of_edges(found.targets),
            edge=of_edges(found.edges),
            batch=None if found.trees is None else of_nodes(found.trees),
            num_sampled_nodes=of_nodes(found.node_counts),
            num_sampled_edges=of_edges(found.edge_counts),
        )
