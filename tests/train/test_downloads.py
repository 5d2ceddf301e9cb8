"""Downloads, from a mock of the network."""

import hashlib
import io
import pickle
import re
import tarfile
from pathlib import Path

import pytest
from torch_geometric.datasets import Planetoid

from gnnlayers.train import KnowledgeGraphData, NodeData
from gnnlayers.train.readers import _downloads

TRIPLE = b"a\tr\tb\n"
NAMES = "train.txt", "valid.txt", "test.txt"


def archive(*names):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = len(TRIPLE)
            tar.addfile(member, io.BytesIO(TRIPLE))
    return buffer.getvalue()


@pytest.fixture
def _of_one_triple(monkeypatch):
    checksums = dict.fromkeys(_downloads._CHECKSUMS, hashlib.sha256(TRIPLE).hexdigest())
    monkeypatch.setattr(_downloads, "_CHECKSUMS", checksums)


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


@pytest.mark.usefixtures("_of_one_triple")
def test_an_archive_is_downloaded_once(served):
    served["/WN18RR.tar.gz"] = archive("./train.txt", "x/valid.txt", "../test.txt", "y")
    for _ in range(2):
        assert KnowledgeGraphData("WN18RR").entities == ["a", "b"]
    assert files() == sorted(f"data/WN18RR/{name}" for name in NAMES)


@pytest.mark.usefixtures("_of_one_triple")
def test_an_inductive_split_is_downloaded_into_an_empty_folder(served):
    Path("data/fb237_v1").mkdir(parents=True)
    paths = [f"data/{folder}/{name}" for folder in ("fb237_v1", "fb237_v1_ind") for name in NAMES]
    served.update(dict.fromkeys(paths, TRIPLE))
    KnowledgeGraphData("fb237_v1", test_name="fb237_v1_ind")
    assert files() == sorted(paths)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("WN18RR_v1", {"train.txt": TRIPLE}),
        ("FB15k-237", {}),
        ("FB15k-237", {"gz": b"<html>"}),
        ("FB15k-237", {"gz": archive(*NAMES)[:60]}),
        ("FB15k-237", {"gz": archive("train.txt")}),
        ("FB15k-237", {"gz": archive(*NAMES)}),
        ("fb237_v1", dict.fromkeys(NAMES, TRIPLE)),
    ],
    ids=["halfway", "offline", "a page", "cut short", "incomplete", "other archive", "other files"],
)
def test_a_failure_says_which_files_to_put_where_and_leaves_none(served, name, contents):
    served.update(contents)
    folder = re.escape(str(Path("data", name).resolve()))
    with pytest.raises(FileNotFoundError, match=f"{', '.join(NAMES)} from https.* into {folder}"):
        KnowledgeGraphData(name)
    assert not files()


def test_every_source_is_a_commit_and_every_bundled_config_has_checksums():
    assert all(re.search("/[0-9a-f]{40}/", url) for url in _downloads._SOURCES.values())
    names = "FB15k-237", "WN18RR", "fb237_v1", "fb237_v1_ind", "WN18RR_v1", "WN18RR_v1_ind"
    assert {f"{name}/{file}" for name in names for file in NAMES} <= _downloads._CHECKSUMS.keys()


def test_what_an_interrupted_download_of_pygs_has_left_is_named():
    (raw := Path("data/Cora/raw")).mkdir(parents=True)
    for name in ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index"):
        (raw / f"ind.cora.{name}").write_bytes(pickle.dumps(list(range(100)))[:50])
    with pytest.raises(ValueError, match="interrupted, so delete the data set's folder in 'data'"):
        NodeData(lambda root: Planetoid(root, "Cora"))
