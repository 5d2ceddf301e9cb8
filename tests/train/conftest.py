import gzip

import pytest


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    """Keeps `runs/` and `data/` out of the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_kg(tmp_path):
    """Writes `data/tiny/{train,valid,test}.txt` from triples spelled like "a r b, b r c"."""

    def write(**splits):
        folder = tmp_path / "data" / "tiny"
        folder.mkdir(parents=True)
        for split, triples in splits.items():
            lines = triples.replace(", ", "\n").replace(" ", "\t")
            (folder / f"{split}.txt").write_text(lines)

    return write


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
