"""Writing a file so that it is never found half written."""

import glob
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import psutil


@contextmanager
def replacing(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Opens a file that takes the place of `path` once it is whole and on the disk.

    A link stays a link, a file keeps its permissions, and a pipe or a device is written to.
    """
    try:
        if path.exists() and not path.is_file():
            with path.open(mode, **options) as file:
                yield file
        else:
            with _draft_of(path.resolve()) as draft, draft.open(mode, **options) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"could not write {path}: {error.strerror}") from None


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """Each process has its own. Those that killed processes have left are removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name}.{platform.node()}."
    for old in path.parent.glob(f"{glob.escape(prefix)}*.partial"):
        owner = old.stem.removeprefix(prefix)
        if owner.isdigit() and not psutil.pid_exists(int(owner)):
            old.unlink(missing_ok=True)
    draft = path.with_name(f"{prefix}{os.getpid()}.partial")
    try:
        draft.touch()
        if path.exists():
            shutil.copymode(path, draft)
            draft.chmod(draft.stat().st_mode | 0o200)
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
