"""Reads a `Data` or a `HeteroData` for the sampler. A `Data` has one type of each kind: None."""

from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from gnnlayers._backend import INTEGERS, as_index, check_shape, check_tensor
from gnnlayers.graph import EdgeFinder, EdgeList, Incoming, check_inferred

NodeType: TypeAlias = str | None
EdgeType: TypeAlias = tuple[str, str, str] | None


def ends(edge_type: EdgeType) -> tuple[NodeType, NodeType]:
    return (None, None) if edge_type is None else (edge_type[0], edge_type[2])


def node_stores(data: Any) -> dict[NodeType, Any]:
    return dict(data.node_items()) if isinstance(data, HeteroData) else {None: data.stores[0]}


def edge_stores(data: Any) -> dict[EdgeType, Any]:
    return dict(data.edge_items()) if isinstance(data, HeteroData) else {None: data.stores[0]}


def check_data(data: Any) -> None:
    if not isinstance(data, Data | HeteroData):
        raise TypeError(f"data must be a Data or a HeteroData, got {type(data).__name__}")
    for key, store in edge_stores(data).items():
        if "adj" in store or "adj_t" in store:
            raise ValueError(f"{_name(key, 'edge_index')} is needed in place of adj or adj_t")


def check_times(name: str, time: Any, count: int) -> None:
    check_tensor(name, time)
    check_shape(name, time, (count,))
    if not (time.is_floating_point() or time.dtype in INTEGERS):
        raise ValueError(f"{name} must hold integers or floats, got {time.dtype}")
    if time.is_floating_point() and time.isnan().any():
        raise ValueError(f"{name} must not hold NaN")


def _name(key: NodeType | EdgeType, attribute: str) -> str:
    return f"data.{attribute}" if key is None else f"data[{key!r}].{attribute}"


def _ordered_bits(time: Tensor) -> Tensor:
    """Integers that are in the same order as these floats."""
    bits = (time.detach().double() + 0.0).view(torch.int64)  # the sum makes -0.0 into 0.0
    return torch.where(bits < 0, bits ^ (2**63 - 1), bits)


class SortedGraph:
    """The edges of `data`, as they are now, checked and sorted on `device`."""

    def __init__(
        self, data: Any, time_attr: str | None, weight_attr: str | None, device: torch.device
    ) -> None:
        self.device, self.is_typed = device, isinstance(data, HeteroData)
        self._given = {key: store.get("edge_index") for key, store in edge_stores(data).items()}
        self._edge_indices = {key: _checked(key, given) for key, given in self._given.items()}
        self.num_nodes = {key: self._count(key, own) for key, own in node_stores(data).items()}
        self.node_types = {key: number for number, key in enumerate(self.num_nodes)}
        for key in self._edge_indices:
            if missing := [end for end in ends(key) if end not in self.node_types]:
                raise ValueError(f"data has the edge type {key}, but no node type {missing[0]!r}")
        self.edge_types = [*self._edge_indices]
        by_source = sorted(self.edge_types, key=lambda key: self.node_types[ends(key)[0]])
        self.relations = {key: number for number, key in enumerate(by_source)}

        self.node_times: dict[NodeType, Tensor] = {}  # on the host, as the seeds are
        self._has_float_times = False
        times = {} if time_attr is None else self._read_times(data, time_attr)
        weights = {} if weight_attr is None else self._read_weights(data, weight_attr)
        lists = [
            EdgeList(
                _name(key, "edge_index"),
                self._edge_indices[key],
                self.node_types[ends(key)[0]],
                self.node_types[ends(key)[1]],
                times.get(key),
                weights.get(key),
            )
            for key in by_source
        ]
        self.edges = Incoming.of_lists([*self.num_nodes.values()], lists, device)

    def fits(self, data: Any) -> bool:
        """Whether it has these very edges, among as many nodes."""
        counts = {key: store.num_nodes for key, store in node_stores(data).items()}
        own = {key: store.get("edge_index") for key, store in edge_stores(data).items()}
        if counts != self.num_nodes or own.keys() != self._given.keys():
            return False
        return all(own[key] is edge_index for key, edge_index in self._given.items())

    def _count(self, key: NodeType, store: Any) -> int:
        if (count := store.num_nodes) is None:
            raise ValueError(f"{_name(key, 'num_nodes')} is missing")
        if key is None and not store.node_attrs() and "num_nodes" not in store:
            edges = self._edge_indices[None].shape[1]
            check_inferred("data.edge_index", count, edges, "set data.num_nodes")
        return count

    def _read_times(self, data: Any, attribute: str) -> dict[EdgeType, Tensor]:
        """Each edge's time, which under times of nodes is its source's."""
        of_nodes = {k: own[attribute] for k, own in node_stores(data).items() if attribute in own}
        of_edges = {k: own[attribute] for k, own in edge_stores(data).items() if attribute in own}
        if of_nodes and not self.is_typed:
            (of_edges if data.is_node_attr(attribute) else of_nodes).clear()
        if bool(of_nodes) == bool(of_edges):
            raise ValueError(
                f"time_attr must name an attribute of either nodes or edges, got {attribute!r}"
            )
        for key, time in of_nodes.items():
            check_times(_name(key, attribute), time, self.num_nodes[key])
        for edge_type, time in of_edges.items():
            check_times(_name(edge_type, attribute), time, self._edge_indices[edge_type].shape[1])
        kinds = {time.is_floating_point() for time in [*of_nodes.values(), *of_edges.values()]}
        if len(kinds) > 1:
            raise ValueError(f"time_attr {attribute!r} must be integers in all types, or floats")
        self._has_float_times = kinds.pop()
        self.node_times = {key: time.detach().cpu() for key, time in of_nodes.items()}

        for edge_type, edge_index in self._edge_indices.items():
            time = of_nodes.get(ends(edge_type)[0])
            if time is not None and len(time):
                # A source that is out of range is reported when the edges are sorted.
                of_edges[edge_type] = time[edge_index[0].to(time.device).long() % len(time)]
        return {key: self.comparable(time) for key, time in of_edges.items()}

    def _read_weights(self, data: Any, attribute: str) -> dict[EdgeType, Tensor]:
        """A type that has none draws uniformly."""
        stores, weights = edge_stores(data), {}
        if not any(attribute in store for store in stores.values()):
            raise ValueError(f"weight_attr must name an attribute of edges, got {attribute!r}")
        for key, store in stores.items():
            name, edges = _name(key, attribute), self._edge_indices[key].shape[1]
            weight = store[attribute] if attribute in store else torch.ones(edges)
            check_tensor(name, weight)
            check_shape(name, weight, (edges,))
            weight = weight.detach().double()
            if not (weight.isfinite() & (weight >= 0)).all():
                raise ValueError(f"{name} must be finite and not negative")
            weights[key] = weight / weight.max() if weight.any() else weight  # so no sum overflows
        return weights

    def comparable(self, time: Tensor) -> Tensor:
        """As the int64 that the edges' times are kept in."""
        if self._has_float_times:
            return _ordered_bits(time)
        if time.is_floating_point():
            time = time.double().floor().clamp(-(2.0**63), 2.0**63 - 1024)
        return time.long()


def _checked(key: EdgeType, edge_index: Any) -> Tensor:
    if edge_index is None:
        return torch.empty(2, 0, dtype=torch.long)
    return as_index(_name(key, "edge_index"), edge_index, (2, None))


class SupervisedEdges:
    """Finds the edges that would give away a supervised pair of one edge type."""

    def __init__(self, graph: SortedGraph, edge_type: EdgeType) -> None:
        self._forward = [edge_type] if edge_type in graph.relations else []
        self._backward = _reverse_types(edge_type, graph.edge_types)
        if len(set(ends(edge_type))) == 1:  # then any of these types may have either direction
            self._forward = self._backward = [*dict.fromkeys(self._forward + self._backward)]
        self._finders = {
            key: EdgeFinder(graph.edges, graph.relations[key])
            for key in dict.fromkeys(self._forward + self._backward)
        }

    def positions(self, source: Tensor, target: Tensor) -> Tensor:
        """Rising, and on the host."""
        found = [self._finders[key].positions(source, target) for key in self._forward]
        found += [self._finders[key].positions(target, source) for key in self._backward]
        return torch.cat([source[:0], *found]).unique()


def _reverse_types(edge_type: EdgeType, edge_types: list[EdgeType]) -> list[EdgeType]:
    """The one that `ToUndirected` would name; failing that, all that run the other way."""
    opposite = [key for key in edge_types if ends(key) == ends(edge_type)[::-1]]
    if edge_type is None:
        return opposite
    name = edge_type[1]
    partner = name.removeprefix("rev_") if name.startswith("rev_") else f"rev_{name}"
    return [key for key in opposite if key is not None and key[1] == partner] or opposite
