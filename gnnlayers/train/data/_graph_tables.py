"""The tables of one graph, from the options that name them to the graph's tensors."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from gnnlayers.train._report import count, warn
from gnnlayers.train.data._edge_tables import (
    ENDS,
    EdgeEncoding,
    edge_index,
    message_edges,
    name_matrix_rows,
    places,
    read_edges,
)
from gnnlayers.train.data._features import Feature, encode
from gnnlayers.train.data._node_tables import fit_node_features, read_nodes
from gnnlayers.train.data._typed_graph import PLAIN, PLAIN_EDGES, Edges, EdgeType, Nodes, TypedGraph
from gnnlayers.train.readers._roles import Roles, listing
from gnnlayers.train.readers._source import Source
from gnnlayers.train.readers._tables import Table, find_table, no_table
from gnnlayers.train.readers.options import EdgeTable, NodeTable


@dataclass
class GraphFiles:
    """A data module's arguments that say where its tables are."""

    name: str
    root: str
    nodes: NodeTable | None
    edges: EdgeTable | None
    node_tables: dict[str, NodeTable] | None
    edge_tables: dict[str, EdgeTable] | None

    def __post_init__(self) -> None:
        ends = self.edges or EdgeTable()
        self.typed = bool(
            self.node_tables or self.edge_tables or ends.source_type != ends.target_type
        )
        if self.typed and self.nodes not in (None, NodeTable()):
            raise ValueError("nodes is for a graph without types: use node_tables")
        if self.edge_tables and ends != EdgeTable():
            raise ValueError("give either edges or edge_tables")
        paths = Path(self.root, self.name), Path(self.name)
        if (place := next((path for path in paths if path.exists()), None)) is None:
            raise FileNotFoundError(
                f"name {self.name!r} is no folder or file, here or in root {self.root!r}"
            )
        self.place, self.folder = place, place if place.is_dir() else place.parent

    def node_sources(self, required: bool, verbatim: bool) -> dict[str, Source]:
        if self.typed:
            return {
                key: self._source(options, f"data.node_tables.{key}", key, verbatim)
                for key, options in (self.node_tables or {}).items()
            }
        given = self.nodes not in (None, NodeTable())
        found = self.place.is_dir() and find_table(self.folder, ["nodes"], "--data.nodes.file")
        if not (required or given or found):
            return {}
        return {PLAIN: self._source(self.nodes or NodeTable(), "data.nodes", "nodes", verbatim)}

    def edge_sources(self, verbatim: bool) -> dict[EdgeType, Source]:
        sources = {}
        for name, options in (self.edge_tables or {"to": self.edges or EdgeTable()}).items():
            key = f"data.edge_tables.{name}" if self.edge_tables else "data.edges"
            if not self.edge_tables and not self.place.is_dir() and not options.file:
                source = Source(self.place, options, key, verbatim)
            else:
                source = self._source(options, key, name if self.edge_tables else "edges", verbatim)
            sources[self._edge_type(name, source) if self.typed else PLAIN_EDGES] = source
        return sources

    def _edge_type(self, name: str, source: Source) -> EdgeType:
        types = list(self.node_tables or [PLAIN])
        ends = [getattr(source.options, f"{end}_type") for end in ENDS]
        if ends == [None, None] and len(types) == 1:
            return types[0], name, types[0]
        if None in ends:
            flags = f"{source.flag('source_type')} and {source.flag('target_type')}"
            raise ValueError(f"{flags} must name the types of the nodes that the edges join")
        return ends[0], name, ends[1]

    def _source(self, options: Any, key: str, stem: str, verbatim: bool) -> Source:
        flag = f"--{key}.file"
        if options.file:
            path = self.folder / options.file
        else:
            path = find_table(self.folder, [stem.lower(), f"{stem.lower()}s"], flag)
        if path is None or not path.exists():
            raise no_table(self.folder, options.file or f"{stem}.csv", flag)
        return Source(path, options, key, verbatim)


class GraphTables:
    """The tables, with their nodes numbered. `encode` makes the graph, once the split is known.

    Args:
        node_sources: A type without a table has the nodes that its edges name.
        node_roles: The roles to look for in each node table, besides the ids.
        trained: A checkpoint's record, whose encodings and order of nodes are then kept.
    """

    def __init__(
        self,
        node_sources: dict[str, Source],
        node_roles: Mapping[str, Roles],
        edge_sources: dict[EdgeType, Source],
        edge_roles: Mapping[EdgeType, Roles],
        trained: dict[str, Any],
    ) -> None:
        self._trained = trained
        self.nodes = {
            key: read_nodes(source, key, node_roles.get(key, {}))
            for key, source in node_sources.items()
        }
        self.edges = {
            key: read_edges(source, key, edge_roles.get(key, {}))
            for key, source in edge_sources.items()
        }
        self.names = {key: table["id"].to_pylist() for key, table in self.nodes.items()}
        for (source, _, target), table in self.edges.items():
            name_matrix_rows(
                table, {"source": self.names.get(source), "target": self.names.get(target)}
            )
        self.names |= named_by_edges(self.edges, set(self.nodes))
        if self.nodes and (
            unlinked := set(self.nodes) - {t for key in self.edges for t in key[::2]}
        ):
            warn(f"no edge table has the node types {listing(sorted(unlinked))}")
        if before := trained.get("names", {}).get("nodes"):
            self._order_like(before)
        self.index = {
            key: edge_index(table, self.names[key[0]], self.names[key[2]])
            for key, table in self.edges.items()
        }
        self.features: dict[str, list[Feature]] = {}
        self.edge_encodings: dict[EdgeType, EdgeEncoding] = {}

    def _order_like(self, before: dict[str, list[str]]) -> None:
        """The checkpoint's types and nodes come first, in its order."""
        known = self._trained.get("tables", {}).get("edges", self.edges)
        if set(before) != set(self.names) or set(known) != set(self.edges):
            types = listing([*before, *(" ".join(key) for key in known)])
            raise ValueError(f"ckpt_path was trained on other types than this data has: {types}")
        self.edges = {key: self.edges[key] for key in known}
        self.names = {key: self.names[key] for key in before}
        for key, names in self.names.items():
            place = places(pa.array(names), before[key])
            order = np.where(place < 0, len(before[key]), place).argsort(kind="stable")
            self.names[key] = [names[row] for row in order]
            if key in self.nodes:
                self.nodes[key].keep(order)

    def encode(
        self,
        node_rows: dict[str, np.ndarray],
        edge_rows: dict[EdgeType, np.ndarray],
        scale: bool,
        undirected: bool,
        joined: bool,
    ) -> TypedGraph:
        """Fits the encodings to the given rows, or for other tables to all. Of a table of edges,
        only those rows become edges."""
        before, self.undirected = self._trained.get("tables"), undirected
        nodes: dict[str, Nodes] = {}
        edges: dict[EdgeType, Edges] = {}
        for key, names in self.names.items():
            table = self.nodes.get(key)
            if before:
                self.features[key] = [Feature(**f) for f in before["nodes"][key]["features"]]
                if table is None and self.features[key]:
                    raise ValueError(f"ckpt_path was trained with a table of the {key} features")
            elif table is not None:
                rows = node_rows.get(key, np.arange(len(table)))
                self.features[key] = fit_node_features(table, rows, scale)
            nodes[key] = Nodes(
                len(names), None if table is None else encode(table, self.features[key])
            )

        for edge_type, table in self.edges.items():
            rows = edge_rows.get(edge_type, np.arange(len(table)))
            if before:
                encoding = EdgeEncoding.from_record(before["edges"][edge_type]["encoding"])
            else:
                encoding = EdgeEncoding.fit(table, rows, scale)
            self.edge_encodings[edge_type] = encoding
            own = encoding.encode(table, self.index[edge_type]).select(torch.from_numpy(rows))
            merged = own.merged()
            if repeats := len(own) - len(merged):
                added = ", whose weights were added up" * (encoding.weight is not None)
                table.dropped.append(f"{count(repeats, 'repeated edge')}{added}")
            edges |= message_edges(merged, edge_type, len(encoding.relations), undirected)
        typed = list(self.edges) != [PLAIN_EDGES]
        relations = len(self.relations) * (1 + undirected) or 1
        return TypedGraph(nodes, edges, typed, joined or not typed, relations)

    @property
    def relations(self) -> list[str]:
        """Of a plain graph."""
        encoding = self.edge_encodings.get(PLAIN_EDGES)
        return encoding.relations if encoding else []

    def give_ids(self, graph: TypedGraph, types: list[str], channels: int) -> None:
        """As `TypedGraph.give_ids`, but a node that a checkpoint knows has its vector there."""
        if "nodes" not in self._trained.get("names", {}):
            return graph.give_ids(types, channels)
        before = self._trained["inputs"]
        graph.id_channels, graph.num_ids = before.get("id_channels", 0), before.get("num_ids", 0)
        for key, names in self.names.items():
            known = self._trained["names"]["nodes"][key]
            if (ids := before["nodes"][key].get("ids")) is not None:
                graph.nodes[key].ids = _with_unknown(ids)[places(pa.array(names), known)]

    def record(self) -> dict[str, Any]:
        """What it takes to read more such tables."""

        def about(table: Table | None) -> dict[str, Any]:
            return (
                {} if table is None else {"key": table.source.key, "options": asdict(table.options)}
            )

        features = {key: [asdict(f) for f in self.features.get(key, [])] for key in self.names}
        return {
            "nodes": {
                k: about(self.nodes.get(k)) | {"features": own} for k, own in features.items()
            },
            "edges": {
                key: about(table) | {"encoding": self.edge_encodings[key].record()}
                for key, table in self.edges.items()
            },
            "undirected": self.undirected,
        }

    def describe(self) -> list[str]:
        tables = [*self.nodes.values(), *self.edges.values()]
        return [line for table in tables for line in table.describe()]


def named_by_edges(edges: dict[EdgeType, Table], tabled: set[str]) -> dict[str, list[str]]:
    """The nodes of the types that have no table, in sorted order."""
    names: dict[str, set[str]] = {}
    for edge_type, table in edges.items():
        for end, node_type in zip(ENDS, edge_type[::2], strict=True):
            if node_type not in tabled:
                names.setdefault(node_type, set()).update(table[end].unique().to_pylist())
    return {key: sorted(own) for key, own in names.items()}


def _with_unknown(ids: Tensor) -> Tensor:
    """Place -1 has id 0."""
    return torch.cat([ids.long(), torch.zeros(1, dtype=torch.long)])
