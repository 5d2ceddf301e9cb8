"""One graph of any number of types, and the inputs that a network takes for it."""

from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from gnnlayers import Graph
from gnnlayers.train._networks import EDGE_VALUES, Convention, WithIds, WithValues
from gnnlayers.train._report import count

EdgeType = tuple[str, str, str]
PLAIN, PLAIN_EDGES = "node", ("node", "to", "node")  # the types of a graph that has none


@dataclass
class Nodes:
    count: int
    x: Tensor | None = None
    ids: Tensor | None = None  # of their learned vectors
    origin: Tensor | None = None  # in a sample, their numbers in the whole graph

    def select(self, rows: Tensor) -> "Nodes":
        return Nodes(len(rows), _rows(self.x, rows), _rows(self.ids, rows), rows)


@dataclass
class Edges:
    index: Tensor
    relation: Tensor | None = None
    edge_weight: Tensor | None = None
    edge_attr: Tensor | None = None

    def __len__(self) -> int:
        return self.index.size(1)

    def _values(self) -> list[Tensor | None]:
        return [self.relation, self.edge_weight, self.edge_attr]

    def select(self, rows: Tensor) -> "Edges":
        return Edges(self.index[:, rows], *(_rows(values, rows) for values in self._values()))

    def flipped(self) -> "Edges":
        return replace(self, index=self.index.flip(0))

    def __add__(self, other: "Edges") -> "Edges":
        pairs = zip(self._values(), other._values(), strict=True)
        values = [None if a is None or b is None else torch.cat([a, b]) for a, b in pairs]
        return Edges(torch.cat([self.index, other.index], 1), *values)

    def _groups(self) -> tuple[Tensor, Tensor]:
        """The first of each group of equal edges, by relation and target; and each one's group."""
        size = int(self.index.max()) + 1 if len(self) else 1
        keys = self.index[1] * size + self.index[0]
        keys = keys if self.relation is None else keys + self.relation * size**2
        distinct, group = keys.unique(return_inverse=True)
        numbers = torch.arange(len(self))
        return torch.full_like(distinct, len(self)).scatter_reduce(0, group, numbers, "amin"), group

    def distinct(self) -> "Edges":
        """The first of equal edges."""
        return self.select(self._groups()[0])

    def merged(self) -> "Edges":
        """Equal edges as one, with the sum of their weights and the mean of their features."""
        first, group = self._groups()
        out = self.select(first)
        for values, own, how in (
            (self.edge_weight, out.edge_weight, "sum"),
            (self.edge_attr, out.edge_attr, "mean"),
        ):
            if values is not None and own is not None:
                index = group.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
                own.scatter_reduce_(0, index, values, how, include_self=False)
        return out


@dataclass
class TypedGraph:
    """Nodes and edges by type.

    Args:
        typed: Whether the data has types, or is a plain graph.
        joined: Whether a network takes all types as one graph. Each type's features then have
            columns of their own, and each edge type is a relation.
        relations_a_type: The number of relations of a plain graph.
        num_ids: The number of learned vectors, that of unknown nodes included.
    """

    nodes: dict[str, Nodes]
    edges: dict[EdgeType, Edges]
    typed: bool = False
    joined: bool = True
    relations_a_type: int = 1
    id_channels: int = 0
    num_ids: int = 0

    @staticmethod
    def from_pyg(data: Any, joined: bool) -> "TypedGraph":
        if isinstance(data, HeteroData):
            nodes = {key: Nodes(own.num_nodes, own.get("x")) for key, own in data.node_items()}
            edges = {key: Edges(own.edge_index) for key, own in data.edge_items()}
            return TypedGraph(nodes, edges, typed=True, joined=joined)
        if not isinstance(data, Data):
            found = type(data).__name__
            raise TypeError(f"dataset must hold a Data or a HeteroData object, got {found}")
        relation = data.get("edge_type")
        relations = 1 if relation is None or not len(relation) else int(relation.max()) + 1
        edges = {PLAIN_EDGES: Edges(data.edge_index, relation)}
        return TypedGraph({PLAIN: Nodes(data.num_nodes, data.x)}, edges, relations_a_type=relations)

    @staticmethod
    def from_record(record: dict[str, Any]) -> "TypedGraph":
        nodes = {key: Nodes(**_restored(own)) for key, own in record["nodes"].items()}
        edges = {key: Edges(**_restored(own)) for key, own in record["edges"].items()}
        return replace(TypedGraph(**record), nodes=nodes, edges=edges)

    def record(self) -> dict[str, Any]:
        nodes = {key: _stored(own) for key, own in self.nodes.items()}
        edges = {key: _stored(own) for key, own in self.edges.items()}
        return vars(self) | {"nodes": nodes, "edges": edges}

    def to(self, device: torch.device | str) -> "TypedGraph":
        nodes, edges = move_data_to_device((self.nodes, self.edges), torch.device(device))
        return replace(self, nodes=nodes, edges=edges)

    def give_ids(self, types: list[str], channels: int) -> None:
        """Numbers the nodes of these types from 1, for their learned vectors."""
        if channels < 0:
            raise ValueError(f"id_channels must be at least 0, got {channels}")
        for key in types if channels else ():
            start, self.id_channels = max(self.num_ids, 1), channels
            self.num_ids = start + self.nodes[key].count
            self.nodes[key].ids = torch.arange(start, self.num_ids)

    @property
    def device(self) -> torch.device:
        return next(iter(self.edges.values())).index.device if self.edges else torch.device("cpu")

    @property
    def num_relations(self) -> int:
        return len(self.edges) * self.relations_a_type

    @property
    def num_features(self) -> Any:
        """A plain graph without features or learned vectors has one-hot ids."""
        widths = {key: 0 if own.x is None else own.x.size(1) for key, own in self.nodes.items()}
        if not self.typed:
            return widths[PLAIN] + self.id_channels or self.nodes[PLAIN].count
        if self.joined:
            return sum(widths.values()) + len(widths) + self.id_channels
        learned = {key: (own.ids is not None) * self.id_channels for key, own in self.nodes.items()}
        return {key: widths[key] + learned[key] or 1 for key in self.nodes}

    @property
    def num_edge_features(self) -> int:
        return sum(e.edge_attr.size(1) for e in self.edges.values() if e.edge_attr is not None)

    def starts(self) -> dict[str, int]:
        """Where each type's nodes begin among all."""
        counts = (own.count for own in self.nodes.values())
        return dict(zip(self.nodes, accumulate(counts, initial=0), strict=False))

    def rows_of(self, node_type: str) -> slice:
        start = self.starts()[node_type]
        return slice(start, start + self.nodes[node_type].count)

    def features(self, convention: Convention) -> Any:
        """A network's `x`."""
        if not self.typed:
            return self._features_of(PLAIN, by_origin=True)
        if not self.joined:
            embedded = convention.embedded_types
            return {key: self._features_of(key, key in embedded) for key in self.nodes}
        blocks, ids = [], []
        for own in self.nodes.values():
            mark = torch.ones(own.count, 1, device=self.device)  # tells the types apart
            blocks.append(mark if own.x is None else torch.cat([own.x, mark], 1))
            ids.append(mark.new_zeros(own.count).long() if own.ids is None else own.ids)
        x = torch.block_diag(*blocks)
        return WithIds(x, torch.cat(ids)) if self.id_channels else x

    def _features_of(self, node_type: str, by_origin: bool) -> Any:
        own = self.nodes[node_type]
        if own.ids is not None:
            return WithIds(own.x, own.ids)
        if own.x is not None:
            return own.x
        if by_origin and (own.origin is not None or not self.typed):
            return own.origin
        return torch.ones(own.count, 1, device=self.device)

    def joined_edges(self) -> Edges:
        """All types' edges, between all types' nodes."""
        if not self.typed:
            own = self.edges[PLAIN_EDGES]
            return own if own.relation is not None else replace(own, relation=0 * own.index[0])
        starts, index, relation, weights, attrs = self.starts(), [], [], [], []
        for number, ((source, _, target), own) in enumerate(self.edges.items()):
            index.append(own.index + own.index.new_tensor([[starts[source]], [starts[target]]]))
            relation.append(torch.full_like(own.index[0], number))
            ones = torch.ones(len(own), device=self.device)
            weights.append(ones if own.edge_weight is None else own.edge_weight)
            attrs.append(ones.new_empty(len(own), 0) if own.edge_attr is None else own.edge_attr)
        weight = torch.cat(weights) if self.has("edge_weight") else None
        attr = torch.block_diag(*attrs) if self.has("edge_attr") else None
        return Edges(torch.cat(index, 1), torch.cat(relation), weight, attr)

    def has(self, values: str) -> bool:
        return any(getattr(own, values) is not None for own in self.edges.values())

    def connections(self, convention: Convention, graph: Graph | None = None) -> Any:
        """A network's `graph`. One that is made already may be given."""
        names: list[str] = [n for n in EDGE_VALUES if n in convention.keywords and self.has(n)]
        if not self.joined:
            by_type = {n: {key: getattr(e, n) for key, e in self.edges.items()} for n in names}
            indices = {key: own.index for key, own in self.edges.items()}
            return WithValues(indices, by_type) if by_type else indices
        edges = self.joined_edges()
        keywords = {name: getattr(edges, name) for name in names}
        if "edge_type" in convention.keywords:
            keywords["edge_type"] = edges.relation
        if not convention.edge_index and graph is None:
            size = sum(own.count for own in self.nodes.values())
            graph = Graph(edges.index, size, edges.relation, self.num_relations)
        made = edges.index if convention.edge_index else graph
        return WithValues(made, keywords) if keywords else made

    def describe(self) -> list[str]:
        nodes = sum(own.count for own in self.nodes.values())
        edges = sum(map(len, self.edges.values()))
        totals = count(nodes, "node"), count(edges, "directed edge")
        lines = [f"Graph: {', '.join(totals)}, {count(self.num_relations, 'relation')}"]
        for key, own in self.nodes.items():
            inputs = count(0 if own.x is None else own.x.size(1), "feature")
            learned = "" if own.ids is None else f" and {self.id_channels} learned ones"
            lines.append(f"  {key}: {own.count:,}, with {inputs}{learned}")
        if self.typed:
            lines += [f"  {' '.join(key)}: {len(own):,}" for key, own in self.edges.items()]
        return lines


def _rows(values: Tensor | None, rows: Tensor) -> Tensor | None:
    if values is None:
        return None
    return values[rows] if rows.dtype == torch.bool else values.index_select(0, rows)


def _stored(part: Nodes | Edges) -> dict[str, Any]:
    stored = {}
    for name in (own.name for own in fields(part)):
        value = getattr(part, name)
        if isinstance(value, Tensor) and name in ("index", "relation", "ids"):
            value = value.int()
        elif isinstance(value, Tensor) and value.layout == torch.strided:
            # A bag of words would be most of a checkpoint.
            value = value.to_sparse() if 10 * value.count_nonzero() < value.numel() else value
        stored[name] = value.cpu() if isinstance(value, Tensor) else value
    return stored


def _restored(stored: dict[str, Any]) -> dict[str, Any]:
    tensors = {name: value for name, value in stored.items() if isinstance(value, Tensor)}
    numbers = {name: tensors[name].long() for name in tensors.keys() & {"index", "relation", "ids"}}
    return stored | {name: value.to_dense() for name, value in tensors.items()} | numbers
