"""A folder with an edge list and a table of nodes, as data for node classification."""

import math
from array import array
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from gnnlayers.train.data._splits import seeded_split
from gnnlayers.train.data.node_data import NodeData
from gnnlayers.train.readers._tables import Table, find_table
from gnnlayers.train.readers.triples import COLUMNS

__all__ = ["EdgeListData"]

_ENDS = {
    "source": ("head", "node1", *COLUMNS["head"]),
    "target": ("tail", "node2", *COLUMNS["tail"]),
}
_NODES = {"node": ("id", "name"), "label": ("class", "category", "y")}
_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


class EdgeListData(NodeData):
    """A folder with the tables `edges` and `nodes`, each a .txt, .tsv or .csv, perhaps gzipped.

    `edges` has a source and a target a line, and perhaps a `relation` column. `nodes` has a header
    with the columns `node`, `label` and perhaps `split`; all others are numeric features.

    Args:
        name: A folder in `root`, or its path.
        root: The folder of data sets.
        undirected: Whether messages also run against each edge.
        split_seed: Draws the splits of the labelled nodes, where no column gives them.
        num_neighbors: See `NodeData`, as for the rest.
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
    ) -> None:
        folder = next((path for path in (Path(root, name), Path(name)) if path.is_dir()), None)
        if folder is None:
            raise FileNotFoundError(f"name {name!r} is no folder, here or in root {root!r}")
        nodes, fields, classes = _read_nodes(_table(folder, "nodes"), split_seed)
        edges, relations = _read_edges(_table(folder, "edges"), nodes, undirected)
        data = Data(edge_index=edges[:2], edge_type=edges[2], num_nodes=len(nodes), **fields)
        super().__init__(lambda _: [data], root, "", num_neighbors, batch_size, keep_on_host)
        self.num_classes = len(classes)
        self._names = {"nodes": list(nodes), "classes": classes, "relations": relations}


def _table(folder: Path, stem: str) -> Path:
    if (path := find_table(folder, [stem])) is None:
        raise FileNotFoundError(f"{folder / stem}.csv is missing (or .tsv, .txt, each with .gz)")
    return path


def _numbers(table: Table, number: int, row: list[str], places: list[int], marks: set[str]) -> Any:
    for place in places:
        text = row[place]
        if table.delimiter == ";":  # the delimiter of the places that write a decimal comma
            marks.update(mark for mark in ",." if mark in text)
            text = text.replace(",", ".")
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not abs(value) < 3e38:
            raise table.error(number, f"{table.header[place]} must be a number, got {row[place]!r}")
        if len(marks) > 1:
            raise table.error(number, f"both . and , are in numbers, as in {row[place]!r}; use one")
        yield value


def _read_nodes(path: Path, seed: int) -> tuple[dict[str, int], dict[str, Tensor], list[str]]:
    table = Table(path, _NODES, {"split": ()}, needs_header=True)
    places = table.places
    # A column without a name is the index that pandas writes.
    numeric = [i for i, name in enumerate(table.header) if name and i not in places.values()]
    nodes: dict[str, int] = {}
    labels, features, marks = [], array("f"), set[str]()
    splits: dict[str, list[int]] = {split: [] for split in _SPLITS.values()}
    for number, row in table.rows(filled=["node"]):
        node, label = row[places["node"]], row[places["label"]]
        if node in nodes:
            raise table.error(number, f"the node {node!r} is repeated")
        if split := "split" in places and row[places["split"]]:
            if split.lower() not in _SPLITS or not label:
                cause = f"split must be train, val or test, on a node with a label, got {split!r}"
                raise table.error(number, cause)
            splits[_SPLITS[split.lower()]].append(len(nodes))
        nodes[node] = len(nodes)
        labels.append(label)
        features.extend(_numbers(table, number, row, numeric, marks))

    classes = sorted(set(labels) - {""})
    class_of = {label: i for i, label in enumerate(classes)}
    y = torch.tensor([class_of.get(label, -1) for label in labels], dtype=torch.long)
    chosen = {split: torch.tensor(ids, dtype=torch.long) for split, ids in splits.items()}
    if "split" not in places:
        chosen = seeded_split((y >= 0).nonzero()[:, 0], seed, f"{path} has", "labelled nodes")
    fields = {f"{split}_idx": ids for split, ids in chosen.items()}
    fields |= {f"{split}_y": y[ids] for split, ids in chosen.items()}
    if numeric:
        fields["x"] = torch.from_numpy(np.frombuffer(features, np.float32)).view(len(nodes), -1)
    return nodes, fields, classes


def _read_edges(path: Path, nodes: dict[str, int], undirected: bool) -> tuple[Tensor, list[str]]:
    """Distinct (source, target, relation) columns, and the relations' names."""
    table = Table(path, _ENDS, {"relation": COLUMNS["relation"]})
    source, target, relation = (table.places.get(c, -1) for c in (*_ENDS, "relation"))
    ids, seen = array("q"), dict[str, int]()
    for number, row in table.rows(filled=list(table.places)):
        try:
            kind = 0 if relation < 0 else seen.setdefault(row[relation], len(seen))
            ids.extend((nodes[row[source]], nodes[row[target]], kind))
        except KeyError as error:
            raise table.error(number, f"the table of nodes lacks {error.args[0]!r}") from None
    if not ids:
        raise ValueError(f"{path} has no edges")
    edges, relations = np.frombuffer(ids, np.int64).reshape(-1, 3), sorted(seen)
    if relations:
        edges[:, 2] = np.argsort([seen[name] for name in relations])[edges[:, 2]]
    if undirected:
        edges = np.concatenate([edges, edges[:, [1, 0, 2]] + [0, 0, len(relations)]])
    edges = edges[np.lexsort(edges.T)]
    distinct = np.concatenate([[True], (edges[1:] != edges[:-1]).any(1)])
    return torch.from_numpy(edges[distinct].T.copy()), relations
