import gzip

import numpy as np
import pytest
import scipy.sparse
import torch
from torch_geometric.data import Data


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    """Keeps `runs/` and `data/` out of the checkout."""
    monkeypatch.chdir(tmp_path)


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
