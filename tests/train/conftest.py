import csv
import gzip
import io
import pickle
import re
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import requests
import scipy.sparse
import torch
from torch_geometric.data import Data

from gnnlayers.train.cli import run


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    """Keeps `runs/` and `data/` out of the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def served(monkeypatch):
    """Stands in for the network: what each URL's ending gives. Each is served once."""
    contents = {}

    def get(url, **options):
        for ending in contents:
            if url.endswith(ending):
                response = requests.Response()
                response.status_code, response.raw = 200, io.BytesIO(contents.pop(ending))
                return response
        raise requests.ConnectionError("no network")

    monkeypatch.setattr(requests, "get", get)
    return contents


class Command:
    """`gnnlayers`, in this process. `out` and `said` are the last call's output and warnings."""

    def __init__(self, capsys, caplog):
        self._capsys, self._caplog = capsys, caplog

    def __call__(self, *args):
        self._capsys.readouterr()
        self._caplog.clear()
        try:
            return run([*map(str, args)])
        finally:
            self.out, errors = self._capsys.readouterr()
            self.said = errors + self._caplog.text

    def fit(self, config, *args, epochs=1):
        """Its metrics. It leaves the best checkpoint as `best`, and the last as `last`."""
        quiet = "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"
        metrics = self("fit", "-c", config, f"--trainer.max_epochs={epochs}", *quiet, *args)
        self.best = Path(re.search("Testing (.*)", self.out)[1])
        self.last = self.best.with_name("last.ckpt")
        return metrics

    def predict(self, *args):
        self("predict", "--ckpt_path", self.last, "--device=cpu", *args)
        return list(csv.DictReader(io.StringIO(self.out)))

    def error(self, *args):
        with pytest.raises(SystemExit) as stop:
            self(*args)
        assert stop.value.code == 2
        return self.said


@pytest.fixture
def command(capsys, caplog):
    return Command(capsys, caplog)


@pytest.fixture
def write_table():
    """Writes columns, given by name, as delimited text."""

    def write(path, columns, delimiter=","):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "w", newline="", encoding="utf-8") as file:
            rows = zip(*columns.values(), strict=True)
            csv.writer(file, delimiter=delimiter).writerows([columns, *rows])
        return str(path)

    return write


@pytest.fixture
def write_kg(tmp_path):
    """Writes `data/tiny/{train,valid,test}.txt` from triples spelled like "a r b, b r c"."""

    def write(name="tiny", **splits):
        folder = tmp_path / "data" / name
        folder.mkdir(parents=True)
        for split, triples in splits.items():
            lines = triples.replace(", ", "\n").replace(" ", "\t")
            (folder / f"{split}.txt").write_text(lines)

    return write


@pytest.fixture
def two_rings(tmp_path):
    """Writes `rings/`: forty nodes in two rings, whose features give away their ring."""
    (folder := tmp_path / "rings").mkdir()
    nodes = [f"n{i},{'=odd' if i % 2 else 'even'},{i % 2},{1 - i % 2}" for i in range(40)]
    (folder / "nodes.csv").write_text("\n".join(["node,label,a,b", *nodes]))
    (folder / "edges.txt").write_text("\n".join(f"n{i} n{(i + 2) % 40}" for i in range(40)))


@pytest.fixture
def tiny_aifb(tmp_path):
    """Writes AIFB's raw files for twelve people, whose class is the group that they link to."""
    raw = tmp_path / "data" / "aifb" / "raw"
    raw.mkdir(parents=True)
    rows = [(f"urn:person{i}", f"urn:group{i % 2}") for i in range(12)]
    graph = "".join(f"<{person}> <urn:in> <{group}> .\n" for person, group in rows)
    (raw / "aifb_stripped.nt.gz").write_bytes(gzip.compress(graph.encode()))
    for name, part in {
        "completeDataset": rows,
        "trainingSet": rows[:8],
        "testSet": rows[8:],
    }.items():
        lines = ["\t".join(row) for row in [("person", "label_affiliation"), *part]]
        (raw / f"{name}.tsv").write_text("\n".join(lines))


@pytest.fixture
def tiny_cora(tmp_path, monkeypatch):
    """Stands in for Cora's files: two rings of nodes, whose features give away their ring."""
    raw = tmp_path / "data" / "Cora" / "raw"
    raw.mkdir(parents=True)
    for name in ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index"):
        (raw / f"ind.cora.{name}").touch()
    nodes = torch.arange(12)
    masks = {f"{split}_mask": nodes // 4 == i for i, split in enumerate(("train", "val", "test"))}
    data = Data(torch.eye(2)[nodes % 2], torch.stack([nodes, nodes.roll(2)]), y=nodes % 2, **masks)
    monkeypatch.setattr("torch_geometric.datasets.planetoid.read_planetoid_data", lambda *_: data)


@pytest.fixture
def tiny_imdb(tmp_path):
    """Writes IMDB's raw files for twelve alike films, whose class is their director."""
    raw = tmp_path / "data" / "IMDB" / "raw"
    raw.mkdir(parents=True)
    films, links = np.arange(12), np.zeros((15, 15))
    links[films, 12 + films % 2] = links[films, 14] = 1
    matrices = {f"features_{i}": x for i, x in enumerate([np.ones((12, 1)), np.eye(2), np.eye(1)])}
    for name, matrix in (matrices | {"adjM": links + links.T}).items():
        scipy.sparse.save_npz(raw / name, scipy.sparse.csr_matrix(matrix))
    np.save(raw / "labels", films % 2)
    splits = dict(zip(("train_idx", "val_idx", "test_idx"), films.reshape(3, 4), strict=True))
    np.savez(raw / "train_val_test_idx", **splits)


@pytest.fixture
def tiny_zinc(tmp_path):
    """Writes ZINC's raw files for chains of atoms, whose target is a tenth of their length."""
    (raw := tmp_path / "data" / "ZINC" / "raw").mkdir(parents=True)
    for split, count in {"train": 11, "val": 5, "test": 7}.items():
        molecules = []
        for atoms in (2 + i % 6 for i in range(count)):
            bonds = torch.randint(1, 4, (atoms - 1,)).diag(1)
            molecules.append(
                {
                    "atom_type": torch.randint(4, (atoms,)),
                    "bond_type": bonds + bonds.T,
                    "logP_SA_cycle_normalized": torch.tensor([atoms / 10]),
                }
            )
        (raw / f"{split}.pickle").write_bytes(pickle.dumps(molecules))
        (raw / f"{split}.index").write_text(",".join(map(str, range(count))) + "\n")


@pytest.fixture
def tiny_molhiv(tmp_path):
    """Writes OGB's archive for chains of three atoms, whose label is their first feature.

    Of the 23, the first 11 train, the next 5 validate, and every fifth has a gap for its label.
    """
    (raw := tmp_path / "data" / "ogbg-molhiv" / "raw").mkdir(parents=True)
    graphs = range(23)
    tables = {
        "raw/num-node-list": [3] * 23,
        "raw/num-edge-list": [2] * 23,
        "raw/node-feat": [f"{i % 2},{(i + atom) % 3}" for i in graphs for atom in range(3)],
        "raw/edge": ["0,1", "1,2"] * 23,
        "raw/edge-feat": ["0,1", "2,0"] * 23,
        "raw/graph-label": ["" if i % 5 == 4 else i % 2 for i in graphs],
        "split/scaffold/train": graphs[:11],
        "split/scaffold/valid": graphs[11:16],
        "split/scaffold/test": graphs[16:],
    }
    with ZipFile(raw / "hiv.zip", "w") as archive:
        for name, rows in tables.items():
            text = "".join(f"{row}\n" for row in rows)
            archive.writestr(f"hiv/{name}.csv.gz", gzip.compress(text.encode()))
    return raw / "hiv.zip"
