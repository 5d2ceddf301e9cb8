"""The molecules of the Open Graph Benchmark, from its own files."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Data, InMemoryDataset

from gnnlayers.train.readers._downloads import fetch_file

__all__ = ["OGBMolecules"]

_URL = "https://snap.stanford.edu/ogb/data/graphproppred/csv_mol_download"
_SAME_NAME = "bace bbbp clintox esol freesolv hiv muv pcba sider tox21 toxcast"
_ARCHIVES = {f"ogbg-mol{name}": name for name in _SAME_NAME.split()}
_ARCHIVES["ogbg-mollipo"] = "lipophilicity"


class OGBMolecules(InMemoryDataset):
    """An `ogbg-mol*` data set (Hu et al., NeurIPS 2020), with OGB's features and scaffold split.

    Its `y` is float, with NaN for a gap. The `ogb` package is not needed, whose class cannot load
    its own files since torch 2.6.

    Args:
        root: The folder of data sets. OGB's archive is downloaded into `root/name/raw`.
        name: As in OGB, such as "ogbg-molhiv".
        transform: Changes a graph at each use.
    """

    def __init__(
        self, root: str, name: str, transform: Callable[[Data], Data] | None = None
    ) -> None:
        if name not in _ARCHIVES:
            raise ValueError(f"name must be one of {', '.join(_ARCHIVES)}, got {name!r}")
        self._stem = _ARCHIVES[name]
        super().__init__(os.path.join(root, name), transform)
        self.load(self.processed_paths[0])

    @property
    def raw_file_names(self) -> str:
        return f"{self._stem}.zip"

    @property
    def processed_file_names(self) -> str:
        return "data.pt"

    def download(self) -> None:
        fetch_file(f"{_URL}/{self.raw_file_names}", Path(self.raw_paths[0]))

    def _table(self, name: str, dtype: Any = np.int64) -> Tensor:
        path, member = self.raw_paths[0], f"{self._stem}/{name}.csv.gz"
        try:
            with ZipFile(path) as archive, archive.open(member) as file:
                # A blank line is a gap in the only label.
                options = {"header": None, "compression": "gzip", "skip_blank_lines": False}
                return torch.tensor(pd.read_csv(file, dtype=dtype, **options).to_numpy())
        except (BadZipFile, EOFError, KeyError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({member}: {error}); delete it") from error

    def process(self) -> None:
        nodes, bonds = (self._table(f"raw/num-{of}-list")[:, 0] for of in ("node", "edge"))
        ends, edges = self._table("raw/edge"), (2 * bonds).tolist()
        # The files list each bond once.
        edge_index = torch.cat([ends, ends.flip(1)], 1).view(-1, 2).T
        columns = zip(
            self._table("raw/node-feat").split(nodes.tolist()),
            edge_index.split(edges, 1),
            self._table("raw/edge-feat").repeat_interleave(2, 0).split(edges),
            self._table("raw/graph-label", np.float32).split(1),
            strict=True,
        )
        graphs = [Data(x=x, edge_index=index, edge_attr=attr, y=y) for x, index, attr, y in columns]
        self.save(graphs, self.processed_paths[0])

    def get_idx_split(self) -> dict[str, Tensor]:
        """The graphs of "train", "valid" and "test", by scaffold."""
        splits = "train", "valid", "test"
        return {split: self._table(f"split/scaffold/{split}")[:, 0] for split in splits}
