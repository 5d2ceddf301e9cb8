"""Downloads, from a mock of the network."""

import io
import re
import tarfile
import urllib.error
from pathlib import Path

import pytest

from gnnlayers.train import KnowledgeGraphData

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
def served(monkeypatch):
    """What each URL's ending gives. Each is served once."""
    contents = {}

    def urlopen(url, timeout):
        for ending in contents:
            if url.endswith(ending):
                return io.BytesIO(contents.pop(ending))
        raise urllib.error.URLError("no route")

    monkeypatch.setattr("urllib.request.urlopen", urlopen)
    return contents


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


def test_an_archive_is_downloaded_once(served):
    served["ConvE/master/WN18RR.tar.gz"] = archive("./train.txt", "x/valid.txt", "../test.txt", "y")
    for _ in range(2):
        assert KnowledgeGraphData("WN18RR").entities == ["a", "b"]
    assert files() == sorted(f"data/WN18RR/{name}" for name in NAMES)


def test_an_inductive_split_is_downloaded_into_an_empty_folder(served):
    Path("data/fb237_v1").mkdir(parents=True)
    paths = [f"data/{folder}/{name}" for folder in ("fb237_v1", "fb237_v1_ind") for name in NAMES]
    served.update({f"grail/master/{path}": TRIPLE for path in paths})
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
    ],
    ids=["halfway", "offline", "a page", "cut short", "incomplete"],
)
def test_a_failure_says_which_files_to_put_where_and_leaves_none(served, name, contents):
    served.update(contents)
    folder = re.escape(str(Path("data", name).resolve()))
    with pytest.raises(FileNotFoundError, match=f"{', '.join(NAMES)} from https.* into {folder}"):
        KnowledgeGraphData(name)
    assert not files()
