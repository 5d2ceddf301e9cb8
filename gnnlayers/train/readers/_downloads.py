"""Finds a knowledge graph's folder, and downloads the well-known data sets."""

import tarfile
import tempfile
import zlib
from pathlib import Path, PurePosixPath

import pooch

FILES = "train.txt", "valid.txt", "test.txt"

_BUNDLED = Path(__file__).parent / "datasets"
_CONVE = "https://raw.githubusercontent.com/TimDettmers/ConvE"
_GRAIL = "https://raw.githubusercontent.com/kkteru/grail/2a3dffa719518e7e6250e355a2fb37cd932de91e"
# An archive of the three files, or their folder.
_SOURCES = {
    "FB15k-237": f"{_CONVE}/9e3ad48b3f7bdf1f512dca1723b77bce500508e1/FB15k-237.tar.gz",
    "WN18RR": f"{_CONVE}/86eb7dcbbea5f1074529db70654517713030ba62/WN18RR.tar.gz",
} | {
    name: f"{_GRAIL}/data/{name}"
    for parent in ("fb237", "WN18RR")
    for version in range(1, 5)
    for name in (f"{parent}_v{version}", f"{parent}_v{version}_ind")
}
_CHECKSUMS = {
    file: checksum
    for checksum, file in map(str.split, (_BUNDLED / "SHA256SUMS").read_text().splitlines())
}
# Requests raises kinds of OSError, and pooch a ValueError.
_FAILURES = OSError, ValueError, EOFError, tarfile.TarError, zlib.error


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
    try:
        _download(name, own)
    except _FAILURES as error:
        raise FileNotFoundError(
            f"could not download {name} ({error}). Put {', '.join(FILES)} from "
            f"{_SOURCES[name]} into {own.resolve()}"
        ) from error
    return own


def fetch_file(url: str, path: Path) -> None:
    """The file appears whole or not at all."""
    try:
        _fetch(url, path)
    except _FAILURES as error:
        raise FileNotFoundError(
            f"could not download {url} ({error}). Put that file into {path.parent.resolve()}"
        ) from error


def _fetch(url: str, path: Path) -> None:
    # Unlike `pooch.retrieve`, this does not ask the user to note a checksum.
    pooch.Pooch(path.parent, "", {path.name: None}, {path.name: url}).fetch(path.name)


def _download(name: str, folder: Path) -> None:
    """The folder appears whole or not at all, also when several processes download it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        (draft := Path(temporary, folder.name)).mkdir()
        if (url := _SOURCES[name]).endswith(".tar.gz"):
            _fetch(url, archive := Path(temporary, "archive.tar.gz"))
            _unpack(archive, draft)
        else:
            for file in FILES:
                _fetch(f"{url}/{file}", draft / file)
        for file in FILES:
            found = pooch.file_hash(draft / file)
            if found != _CHECKSUMS.get(f"{name}/{file}", found):
                raise ValueError(f"{file} has the wrong checksum")
        try:
            draft.rename(folder)
        except OSError:
            if not all((folder / file).exists() for file in FILES):
                raise


def _unpack(path: Path, folder: Path) -> None:
    # Members are read, never extracted, so their paths decide nothing.
    with tarfile.open(path) as archive:
        for member in archive:
            file = PurePosixPath(member.name).name
            if member.isfile() and file in FILES and (data := archive.extractfile(member)):
                (folder / file).write_bytes(data.read())
