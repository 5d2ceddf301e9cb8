"""Tables of nodes and edges, as data for predicting the nodes' labels."""

from typing import Any

import torch

from gnnlayers.train._report import count, warn
from gnnlayers.train.data._graph_tables import GraphFiles, GraphTables
from gnnlayers.train.data._labeled_rows import read_labeled_rows
from gnnlayers.train.data._node_tables import report_giveaways
from gnnlayers.train.data._splits import SPLITS, name_keys
from gnnlayers.train.data._targets import Objective
from gnnlayers.train.data._typed_graph import PLAIN, TypedGraph
from gnnlayers.train.data.node_data import NodeData
from gnnlayers.train.readers._roles import LABEL, SPLIT, listing
from gnnlayers.train.readers._source import Source
from gnnlayers.train.readers.options import EdgeTable, NodeTable

__all__ = ["EdgeListData"]

_ID_CHANNELS = 32


class EdgeListData(NodeData):
    """A folder with the tables `nodes` and `edges`, or with a table for each type of them.

    `edges` has a source and a target a row, and perhaps a `relation` and a `weight` column. `nodes`
    has a header with the columns `node`, `label` and perhaps `split`; the others are features.

    Args:
        name: A folder in `root`, or its path.
        root: The folder of data sets.
        undirected: Whether messages also run against each edge.
        split_seed: Draws the splits of the labeled nodes, where no column gives them.
        num_neighbors: See `NodeData`, as for `batch_size`, `keep_on_host` and `objective`.
        nodes: Names the file of nodes and its columns, where they are called otherwise.
        edges: The same for the edges.
        node_tables: In place of `nodes`, a table for each node type. One of them has a `label`.
        edge_tables: In place of `edges`, a table for each edge type.
        scale: Whether numbers are scaled to the training rows' mean and standard deviation.
        join_types: See `NodeData`.
        id_channels: The width of a learned vector for each node of a type without features. By
            default 32 with types, and 0 without.
    """

    def __init__(
        self,
        name: str,
        root: str = "data",
        undirected: bool = True,
        split_seed: int = 0,
        num_neighbors: list[int] | None = None,
        batch_size: int = 1024,
        keep_on_host: bool = False,
        nodes: NodeTable | None = None,
        edges: EdgeTable | None = None,
        node_tables: dict[str, NodeTable] | None = None,
        edge_tables: dict[str, EdgeTable] | None = None,
        scale: bool = True,
        objective: Objective = "classes",
        join_types: bool = False,
        id_channels: int | None = None,
    ) -> None:
        self._configure(num_neighbors, batch_size, keep_on_host, objective)
        self._files = GraphFiles(name, root, nodes, edges, node_tables, edge_tables)
        self._undirected, self._seed, self._scale = undirected, split_seed, scale
        self._join_types = join_types
        self._id_channels = _ID_CHANNELS * self._files.typed if id_channels is None else id_channels
        self._read_again()

    def _read_again(self) -> None:
        sources = self._files.node_sources(True, self._verbatim)
        node_type = _labeled_type(sources) if self._files.typed else PLAIN
        roles = {node_type: {"label": LABEL, "split": SPLIT}}
        edges = self._files.edge_sources(self._verbatim)
        tables = GraphTables(sources, roles, edges, {}, self._trained)

        table, keys = tables.nodes[node_type], name_keys(tables.names[node_type])
        rows = read_labeled_rows(table, keys, "node", self._objective, self._seed, self._trained)
        train = rows.split.rows("train")
        fitted = {node_type: train.numpy()}
        whole = tables.encode(fitted, {}, self._scale, self._undirected, self._join_types)
        featureless = [key for key, own in whole.nodes.items() if own.x is None]
        tables.give_ids(whole, featureless, self._id_channels)
        if "nodes" in self._trained.get("names", {}):
            _check_against(self._trained, tables, whole)
        elif (x := whole.nodes[node_type].x) is not None:
            report_giveaways(table, tables.features[node_type], x[train], rows.y[train])
        _report_isolated(whole, node_type)

        chosen = {split: rows.split.rows(split) for split in SPLITS}
        splits = {split: (ids, rows.y[ids]) for split, ids in chosen.items() if len(ids)}
        self._take(whole, node_type, splits)
        self._take_tables(tables)
        self._target, self._split, self.num_classes = rows.target, rows.split, rows.width

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Nothing, since these nodes are matched by name."""


def _labeled_type(sources: dict[str, Source]) -> str:
    types = [key for key, source in sources.items() if source.options.label or len(sources) == 1]
    if len(types) != 1:
        raise ValueError(f"exactly one of node_tables must have a label, got {listing(types) or 0}")
    return types[0]


def _check_against(trained: dict[str, Any], tables: GraphTables, whole: TypedGraph) -> None:
    """What cannot be matched by name has to be the same."""
    unnamed_columns = "tables" not in trained  # format 1
    one_hot = not whole.typed and whole.nodes[PLAIN].x is None and not whole.id_channels
    if (unnamed_columns or one_hot) and tables.names != trained["names"]["nodes"]:
        raise ValueError("ckpt_path was trained on other nodes than this data has")
    if tables.relations != trained["names"]["relations"]:
        raise ValueError("ckpt_path was trained on other relations than this data has")
    if unnamed_columns:
        x, before = whole.nodes[PLAIN].x, trained["inputs"]["nodes"][PLAIN]["x"]
        if getattr(x, "shape", None) != getattr(before, "shape", None):
            raise ValueError("ckpt_path was trained on another number of feature columns")
        if x is not None and not torch.equal(x, before.to_dense().cpu()):
            warn("the features differ from ckpt_path's, which knows its columns only by position")


def _report_isolated(whole: TypedGraph, node_type: str) -> None:
    reached = torch.zeros(whole.nodes[node_type].count, dtype=torch.bool)
    for (_, _, target), edges in whole.edges.items():
        if target == node_type:
            reached[edges.index[1]] = True
    if 2 * (isolated := int((~reached).sum())) > len(reached):
        warn(f"no edge leads to {isolated:,} of the {count(len(reached), 'node')} to predict")
