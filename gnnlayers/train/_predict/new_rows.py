"""A checkpoint's graph, with the nodes and edges of new tables."""

import argparse
import sys
from dataclasses import replace
from typing import Any

import torch

from gnnlayers.train._predict.trained import Trained
from gnnlayers.train._report import count, warn
from gnnlayers.train.data._edge_tables import (
    EdgeEncoding,
    edge_index,
    message_edges,
    places,
    read_edges,
)
from gnnlayers.train.data._features import Feature, encode
from gnnlayers.train.data._graph_tables import named_by_edges
from gnnlayers.train.data._node_tables import feature_columns, read_nodes
from gnnlayers.train.data._typed_graph import PLAIN, PLAIN_EDGES, EdgeType, TypedGraph
from gnnlayers.train.readers._roles import LABEL, SPLIT, listing
from gnnlayers.train.readers._tables import Table
from gnnlayers.train.readers.options import EdgeTable, NodeTable


class GrownGraph:
    """The graph after `--nodes` and `--edges`.

    Attributes:
        names: Of each type's nodes; numbers where the data had none.
        given: For a type, the nodes that the new tables are about, in their order.
    """

    def __init__(self, trained: Trained, args: argparse.Namespace) -> None:
        record, self._trained = trained.record, trained
        self.graph = TypedGraph.from_record(record["inputs"])
        known = record["names"].get("nodes", {})
        self.names: dict[str, list[Any]] = {
            key: list(known.get(key, range(own.count))) for key, own in self.graph.nodes.items()
        }
        self.given: dict[str, list[int]] = {}
        if args.nodes or args.edges:
            if not known:
                raise ValueError("ckpt_path was not trained on tables, so it takes no new rows")
            self._tables = record.get("tables") or _format_1_tables(record)
            self._add(args.nodes or [], args.edges or [])
        self.graph = self.graph.to(trained.device)

    def _add(self, node_files: list[str], edge_files: list[str]) -> None:
        tabled = [key for key, about in self._tables["nodes"].items() if "key" in about]
        read = [self._add_nodes(*_typed("--nodes", text, tabled)) for text in node_files]
        types = {key[1]: key for key in self._tables["edges"]}
        for text in edge_files:
            name, path = _typed("--edges", text, list(types))
            read.append(self._add_edges(types[name], path, set(tabled)))
        for table in read:
            print(*table.describe(), sep="\n", file=sys.stderr)

    def _add_nodes(self, node_type: str, path: str) -> Table:
        about = self._tables["nodes"][node_type]
        features = [Feature(**feature) for feature in about["features"]]
        unused: Any = {"label": None, "split": None, "features": None, "ignore": []}
        source = self._trained.source(path, NodeTable, about, **unused)
        by_position = "tables" not in self._trained.record
        roles = {"label": LABEL.optional(), "split": SPLIT} if by_position else {}
        table = read_nodes(source, node_type, roles)
        if by_position:
            features = self._by_position(table)
        x, nodes = encode(table, features), self.graph.nodes[node_type]
        new = places(table["id"], self.names[node_type]) < 0
        if changed := int((~new).sum()):
            table.uses[table.roles["id"][0]] += f"; {changed:,} known, whose features are replaced"
        self._append(node_type, table["id"].filter(new).to_pylist())
        rows = places(table["id"], self.names[node_type])
        if nodes.x is not None and x is not None:
            nodes.x = nodes.x.index_copy(0, torch.from_numpy(rows), x)
        self.given.setdefault(node_type, []).extend(rows.tolist())
        return table

    def _by_position(self, table: Table) -> list[Feature]:
        """Format 1 has no names of columns."""
        columns, x = feature_columns(table), self.graph.nodes[PLAIN].x
        if len(columns) != (width := 0 if x is None else x.size(1)):
            cause = f"ckpt_path has {count(width, 'feature')}, but there are {listing(columns)}"
            raise table.source.error(None, cause)
        warn(f"ckpt_path knows its features only by position, and takes {listing(columns)}")
        return [Feature(column, "number") for column in columns]

    def _append(self, node_type: str, names: list[str]) -> None:
        nodes = self.graph.nodes[node_type]
        if names and nodes.x is None and nodes.ids is None and not self.graph.typed:
            raise ValueError(
                f"the node {names[0]!r} is new, but this network has a weight for each node that "
                "it was trained on; train with features, or with data.id_channels"
            )
        self.names[node_type] += names
        nodes.count += len(names)
        if nodes.x is not None:
            nodes.x = torch.cat([nodes.x, nodes.x.new_zeros(len(names), nodes.x.size(1))])
        if nodes.ids is not None:
            nodes.ids = torch.cat([nodes.ids, nodes.ids.new_zeros(len(names))])

    def _add_edges(self, edge_type: EdgeType, path: str, tabled: set[str]) -> Table:
        about = self._tables["edges"][edge_type]
        source = self._trained.source(path, EdgeTable, about, split=None, time=None)
        table = read_edges(source, edge_type, {})
        for node_type, names in named_by_edges({edge_type: table}, tabled).items():
            self._append(node_type, sorted(set(names).difference(self.names[node_type])))
        index = edge_index(table, self.names[edge_type[0]], self.names[edge_type[2]])
        if edge_type == self._trained.record.get("edge_type") and edge_type[0] not in tabled:
            self.given.setdefault(edge_type[0], []).extend(index[0].tolist())

        encoding = EdgeEncoding.from_record(about["encoding"])
        edges, undirected = encoding.encode(table, index).merged(), self._tables["undirected"]
        for key, new in message_edges(
            edges, edge_type, len(encoding.relations), undirected
        ).items():
            old = self.graph.edges[key]
            old = replace(old, relation=old.relation if encoding.relations else None)
            self.graph.edges[key] = (new + old).distinct()
        return table


def _typed(option: str, text: str, types: list[str]) -> tuple[str, str]:
    """TYPE=FILE, or just the file where there is one type."""
    name, _, path = text.partition("=")
    if name in types and path:
        return name, path
    if len(types) == 1:
        return types[0], text
    if not types:
        raise ValueError("ckpt_path was trained without a table of nodes: give only --edges")
    raise ValueError(f"{option} must be TYPE=FILE with one of {listing(types)}, got {text!r}")


def _format_1_tables(record: dict[str, Any]) -> dict[str, Any]:
    encoding = EdgeEncoding(record["names"]["relations"]).record()
    return {
        "nodes": {PLAIN: {"key": "data.nodes", "features": []}},
        "edges": {PLAIN_EDGES: {"key": "data.edges", "encoding": encoding}},
        "undirected": record["config"]["data"]["init_args"].get("undirected", True),
    }
