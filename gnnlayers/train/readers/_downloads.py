"""Finds a knowledge graph's folder, and downloads the well-known data sets."""

import http.client
import io
import sys
import tarfile
import tempfile
import urllib.request
import zlib
from pathlib import Path, PurePosixPath

from gnnlayers.train._checkpoints import replacing

FILES = {"train": "train.txt", "val": "valid.txt", "test": "test.txt"}

_BUNDLED = Path(__file__).parent / "datasets"
_CONVE = "https://raw.githubusercontent.com/TimDettmers/ConvE/master"
_GRAIL = "https://raw.githubusercontent.com/kkteru/grail/master/data"
# An archive of the three files, or their folder.
_SOURCES = {name: f"{_CONVE}/{name}.tar.gz" for name in ("FB15k-237", "WN18RR")} | {
    name: f"{_GRAIL}/{name}"
    for parent in ("fb237", "WN18RR")
    for version in range(1, 5)
    for name in (f"{parent}_v{version}", f"{parent}_v{version}_ind")
}
_TIMEOUT_SECONDS = 30


def find_folder(argument: str, name: str, root: str) -> Path:
    """`root/name` if it holds anything; else the bundled data set, a download, or `name` itself."""
    own = Path(root, name)
    if own.is_file() or (own.is_dir() and any(own.iterdir())):
        return own
    if name == "UMLS":
        return _BUNDLED / name
    if name not in _SOURCES:
        if Path(name).exists():
            return Path(name)
        raise FileNotFoundError(
            f"{argument} {name!r} is neither a file or folder, here or in root {root!r}, nor a "
            f"known data set (UMLS, {', '.join(_SOURCES)})"
        )
    print(f"Downloading {_SOURCES[name]}", file=sys.stderr)
    try:
        _save(_fetch_files(_SOURCES[name]), own)
    except (OSError, EOFError, http.client.HTTPException, tarfile.TarError, zlib.error) as error:
        raise FileNotFoundError(
            f"could not download {name} ({error}). Put {', '.join(FILES.values())} from "
            f"{_SOURCES[name]} into {own.resolve()}"
        ) from error
    return own


def fetch_file(url: str, path: Path) -> None:
    """The file appears whole or not at all."""
    print(f"Downloading {url}", file=sys.stderr)
    try:
        content = _fetch(url)
    except (OSError, http.client.HTTPException) as error:
        raise FileNotFoundError(
            f"could not download {url} ({error}). Put that file into {path.parent.resolve()}"
        ) from error
    with replacing(path, "wb") as file:
        file.write(content)


def _fetch(url: str) -> bytes:
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        return response.read()


def _fetch_files(source: str) -> dict[str, bytes]:
    if not source.endswith(".tar.gz"):
        return {file: _fetch(f"{source}/{file}") for file in FILES.values()}
    files = {}
    # Members are read, never extracted, so their paths decide nothing.
    with tarfile.open(fileobj=io.BytesIO(_fetch(source))) as archive:
        for member in archive:
            file = PurePosixPath(member.name).name
            if member.isfile() and file in FILES.values() and (data := archive.extractfile(member)):
                files[file] = data.read()
    if len(files) < len(FILES):
        raise OSError("the archive lacks a file")
    return files


def _save(files: dict[str, bytes], folder: Path) -> None:
    """The folder appears whole or not at all, also when several processes download it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        draft = Path(temporary, folder.name)
        draft.mkdir()
        for file, content in files.items():
            (draft / file).write_bytes(content)
        try:
            draft.rename(folder)
        except OSError:
            if not all((folder / file).exists() for file in files):
                raise
