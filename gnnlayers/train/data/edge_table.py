"""Tables of edges, and perhaps of nodes, as data for predicting more edges."""

import numpy as np
import pyarrow.compute as pc

from gnnlayers.train._report import warn
from gnnlayers.train.data._features import Feature
from gnnlayers.train.data._graph_tables import GraphFiles, GraphTables
from gnnlayers.train.data._pairs import Pairs
from gnnlayers.train.data._splits import (
    NONE,
    TRAIN,
    Split,
    given_parts,
    latest_parts,
    name_keys,
    scrambled,
)
from gnnlayers.train.data.edge_data import EdgeData
from gnnlayers.train.readers._cells import like_dates, like_numbers
from gnnlayers.train.readers._roles import SPLIT, Role, listing
from gnnlayers.train.readers._tables import Table
from gnnlayers.train.readers.options import EdgeTable, NodeTable

__all__ = ["EdgeTableData"]


class EdgeTableData(EdgeData):
    """A table of edges, such as ratings; or a folder with such tables, and perhaps some of nodes.

    Args:
        name: A file or folder in `root`, or its path.
        root: The folder of data sets.
        edges: Names the edges' file and columns. With a `source_type` and another `target_type`,
            the two ends are different kinds of nodes.
        nodes: The same for a table of the nodes' features.
        edge_tables: In place of `edges`, a table for each edge type.
        node_tables: In place of `nodes`, a table for each node type that has features.
        edge_type: Which of `edge_tables` to predict, by default the first.
        undirected: Whether messages also run against each edge.
        scale: Whether numbers are scaled to the training rows' mean and standard deviation.
        split_seed: Draws the split, unless the edges have a `split` or a `time`.
        batch_size: See `EdgeData`, as for the rest.
    """

    def __init__(
        self,
        name: str,
        root: str = "data",
        edges: EdgeTable | None = None,
        nodes: NodeTable | None = None,
        edge_tables: dict[str, EdgeTable] | None = None,
        node_tables: dict[str, NodeTable] | None = None,
        edge_type: str | None = None,
        undirected: bool = True,
        scale: bool = True,
        split_seed: int = 0,
        batch_size: int = 4096,
        num_negatives: int = 5,
        num_neighbors: list[int] | None = None,
        join_types: bool = True,
        id_channels: int = 32,
    ) -> None:
        self._configure(num_neighbors, batch_size, num_negatives)
        self._files = GraphFiles(name, root, nodes, edges, node_tables, edge_tables)
        self._predicted, self._undirected, self._scale = edge_type, undirected, scale
        self._seed, self._join_types, self._id_channels = split_seed, join_types, id_channels
        self._read_again()

    def _read_again(self) -> None:
        sources = self._files.edge_sources(False)
        key = next((key for key in sources if self._predicted in (None, key[1])), None)
        if key is None:
            names = listing([name for _, name, _ in sources])
            raise ValueError(f"edge_type must be one of {names}, got {self._predicted!r}")
        roles = {key: {"split": SPLIT, "time": Role(required=False)}}
        nodes = self._files.node_sources(False, False)
        tables = GraphTables(nodes, {}, sources, roles, self._trained)
        table = tables.edges[key]
        if not self._files.typed and not table.options.source_type:
            _doubt_one_type(table)

        pairs = Pairs(tables.index[key], key, {k: len(own) for k, own in tables.names.items()})
        split = self._split_of(table, pairs, tables).following(self._trained.get("split"))
        train = np.flatnonzero(np.isin(split.parts, (TRAIN, NONE))[pairs.of_edges.numpy()])
        whole = tables.encode({}, {key: train}, self._scale, self._undirected, self._join_types)
        tables.give_ids(whole, list(whole.nodes), self._id_channels)
        self._take(whole, pairs, split)
        self._take_tables(tables)

    def _split_of(self, table: Table, pairs: Pairs, tables: GraphTables) -> Split:
        source_type, _, target_type = pairs.edge_type
        source = name_keys(tables.names[source_type])[pairs.index[0].numpy()]
        target = name_keys(tables.names[target_type])[pairs.index[1].numpy()]
        keys = scrambled(source, 0) + scrambled(target, 0 if pairs.undirected else 1)
        subject, of_rows = f"{table.source.path} has", pairs.of_edges.numpy()
        # A pair with several rows goes by the earliest, since the model would see that one.
        if "time" in table.roles:
            first = np.full(len(pairs), np.inf)
            np.minimum.at(first, of_rows, _times(table))
            held, free = max(len(pairs) // 10, 1), np.ones(len(pairs), bool)
            return Split(latest_parts(first, held, free, subject), keys, None, "edge", "by time")
        if "split" in table.roles:
            given = given_parts(table)
            table.check(given == NONE, "the split is missing")
            parts = np.full(len(pairs), given.max())
            np.minimum.at(parts, of_rows, given)
            why = "from the held-out edges, as a repeat or a mirror of an earlier split's"
            table.note_dropped(given != parts[of_rows], "row", why)
            return Split(parts, keys, None, "edge")
        return Split(pairs.drawn(self._seed, subject), keys, self._seed, "edge")


def _times(table: Table) -> np.ndarray:
    (column,) = table.roles["time"]
    kind = "date" if like_dates(table["time"]).any() else "number"
    times = Feature(column, kind).quantities(table, column)
    table.check(np.isnan(times), f"{column} is missing")
    return times


def _doubt_one_type(table: Table) -> None:
    """Customer 7 and product 7 would be one node, and customers candidates for customers."""
    sources, targets = table["source"].unique(), table["target"].unique()
    apart = not pc.any(pc.is_in(sources, targets)).as_py()
    numbered = table.options.source is not None and like_numbers(sources).all()
    if apart or numbered:
        flags = f"{table.source.flag('source_type')} and {table.source.flag('target_type')}"
        cause = "sources and targets are read as one type of node"
        warn(f"{table.source.path}: {cause}; name their types with {flags}")
