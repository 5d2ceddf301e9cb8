"""A table of SMILES and labels, as data for the tasks on whole graphs."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from gnnlayers.train.data._labeled_rows import read_labeled_rows
from gnnlayers.train.data._splits import SPLITS, name_keys
from gnnlayers.train.data._targets import Objective
from gnnlayers.train.data.graph_set import GraphSetData
from gnnlayers.train.readers._molecules import (
    ATOM_CATEGORIES,
    BOND_CATEGORIES,
    name_columns,
    read_molecules,
)
from gnnlayers.train.readers._roles import LABEL, SPLIT
from gnnlayers.train.readers._source import Source
from gnnlayers.train.readers.options import MoleculeTable

__all__ = ["MoleculeTableData"]


class MoleculeTableData(GraphSetData):
    """A table with the columns `smiles`, `label` and perhaps `split`. Needs RDKit.

    Atoms and bonds have the features of PyG's `from_smiles`. A molecule that does not parse is
    reported with its line, and dropped. A drawn split keeps the copies of a molecule together.

    Args:
        name: A file in `root`, or its path.
        root: The folder of data sets.
        molecules: Names the columns, where they are called otherwise.
        batch_size: The molecules in a batch, over all devices.
        split_seed: Draws the split, where no column gives it.
        objective: What the labels are. The command takes it from the task.
    """

    def __init__(
        self,
        name: str,
        root: str = "data",
        molecules: MoleculeTable | None = None,
        batch_size: int = 128,
        split_seed: int = 0,
        objective: Objective = "classes",
    ) -> None:
        self._configure(batch_size)
        path = next((path for path in (Path(root, name), Path(name)) if path.is_file()), None)
        if path is None:
            raise FileNotFoundError(f"name {name!r} is no file, here or in root {root!r}")
        self._source = Source(path, molecules or MoleculeTable(), "data.molecules")
        self._seed, self._objective = split_seed, objective
        self._read_again()

    def _read_again(self) -> None:
        table, molecules = read_molecules(self._source, {"label": LABEL, "split": SPLIT})
        table.note_dropped(~molecules.parsed, "molecule", "that did not parse")
        table.keep(molecules.parsed)
        keys, objective = name_keys(molecules.canonical), self._objective
        rows = read_labeled_rows(table, keys, "molecule", objective, self._seed, self._trained)
        for graph, y in zip(molecules.graphs, rows.y.split(1), strict=True):
            graph.y = y
        ids = {split: rows.split.rows(split).tolist() for split in SPLITS}
        self._take(ids, {s: [molecules.graphs[i] for i in own] for s, own in ids.items() if own})

        # A new molecule may have any atom, and a split may lack a class.
        self.num_features, self.num_edge_features = ATOM_CATEGORIES, BOND_CATEGORIES
        self.num_classes, self._target, self._split = rows.width, rows.target, rows.split
        self._about_files = table.describe()
        self._name_columns = name_columns(table)
        trained = {n for g in self._graphs.get("train", []) for n in g.x[:, 0].tolist()}
        self._elements = sorted(trained.union(self._trained.get("elements", [])))

    def _item_names(self, ids: list[int]) -> dict[str, list[Any]]:
        return {role: cells.take(ids).to_pylist() for role, cells in self._name_columns.items()}

    def _record(self) -> dict[str, Any]:
        tables = {"molecules": {"key": self._source.key, "options": asdict(self._source.options)}}
        return super()._record() | {"tables": tables, "elements": self._elements}
