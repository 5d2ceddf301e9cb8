"""What the command line needs of every data module."""

import hashlib
import http.client
import pickle
import tarfile
import urllib.error
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from gzip import BadGzipFile
from typing import Any, ClassVar

import aiohttp
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from gnnlayers.train.data._splits import Split
from gnnlayers.train.data._targets import Target

_TRAINED: ContextVar[dict[str, Any] | None] = ContextVar("trained", default=None)
_INTERRUPTED = (
    *(urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError, EOFError),
    *(pickle.UnpicklingError, zipfile.BadZipFile, tarfile.TarError, BadGzipFile, zlib.error),
)


class Batches:
    """Global batches of the numbers below `count`, the same on every rank, through `make`.

    It is no `DataLoader`, whose sampler Lightning would replace with one that repeats items.
    """

    def __init__(
        self,
        count: int,
        size: int,
        make: Callable[[list[int]], Any],
        shuffle: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        rows: Any = range(count)
        self._loader = DataLoader(rows, size, shuffle, collate_fn=make, generator=generator)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader


@contextmanager
def reading_as(record: dict[str, Any] | None) -> Iterator[None]:
    """A data module that is made in here reads its files as that checkpoint's data did."""
    token = _TRAINED.set(record if record and "subject" in record else None)
    try:
        yield
    finally:
        _TRAINED.reset(token)


class GraphData(LightningDataModule, ABC):
    """Graphs that stay on the device, with the splits "train", "test" and perhaps "val"."""

    _subject: ClassVar[str]  # what is predicted: triples, nodes, edges or graphs
    _fixed_steps = False  # whether its batches are worth capturing

    def __init__(self) -> None:
        super().__init__()
        self._rank, self._ranks = 0, 1
        self._generator: torch.Generator | None = None  # for the draws that all ranks share
        self._names: dict[str, Any] = {}  # the vocabularies
        self._target = Target()
        self._split: Split | None = None
        self._about_files: list[str] = []
        self._follow(_TRAINED.get())

    @property
    @abstractmethod
    def has_validation(self) -> bool:
        """Whether there is a "val" split."""

    @abstractmethod
    def _move(self, device: torch.device) -> None:
        """Moves everything that batches are made of."""

    @abstractmethod
    def _loader(self, split: str) -> Any:
        """Makes the batches of a split."""

    @abstractmethod
    def _record(self) -> dict[str, Any]:
        """What predicting needs, as plain CPU tensors under "inputs"; and perhaps more."""

    @abstractmethod
    def _counts(self) -> list[str]:
        """The lines of `describe` on the graph and its split."""

    def _read_again(self) -> None:
        """Follows `_trained`, which has changed."""
        if self._split is not None:
            self._split.report_leaks(self._trained.get("split"))

    def describe(self) -> str:
        """What was made of the data: each column's use, the counts, the split, what was dropped."""
        return "\n".join([*self._about_files, *self._counts()])

    def _follow(self, record: dict[str, Any] | None) -> None:
        if record is not None and record["subject"] != self._subject:
            found = f"data has {self._subject} to predict"
            raise ValueError(f"ckpt_path was trained on {record['subject']}, but {found}")
        self._trained = record or {}
        self._verbatim = self._trained.get("verbatim", False)
        self._saved: dict[str, Any] | None = None

    def _adopt(self, record: dict[str, Any]) -> None:
        """Takes on a checkpoint's encodings and split, unless it has them already."""
        if "subject" not in record or record["digest"] == self._trained.get("digest"):
            return
        if record["digest"] != self._for_checkpoint()["digest"]:
            self._follow(record)
            self._read_again()
            if self.trainer is not None:
                self._move(self.trainer.strategy.root_device)

    def _for_checkpoint(self) -> dict[str, Any]:
        if self._saved is None:
            record = {
                "subject": self._subject,
                "verbatim": self._verbatim,
                "names": self._names,
                "target": asdict(self._target),
                "split": None if self._split is None else self._split.record(),
                **self._record(),
            }
            reading = [record.get(key) for key in ("verbatim", "names", "target", "tables")]
            digest = hashlib.sha256(repr(reading).encode())
            digest.update(self._split.as_bytes() if self._split else repr(record["split"]).encode())
            self._saved = record | {"digest": digest.hexdigest()}
        return self._saved

    def _own_part(self, items: Tensor) -> tuple[Tensor, float]:
        """This rank's rows of a global batch, and their weight."""
        if self._ranks == 1:
            return items, 1.0
        own = items[self._rank :: self._ranks]
        return own if len(own) else items[:1], len(own) * self._ranks / len(items)

    def setup(self, stage: str) -> None:
        if (trainer := self.trainer) is None:
            return
        # Left to Lightning, the graph would be copied to the device again with every batch.
        self._move(trainer.strategy.root_device)
        self._rank, self._ranks = trainer.global_rank, trainer.world_size
        if self._ranks > 1:
            seed = trainer.strategy.broadcast(torch.initial_seed())
            self._generator = torch.Generator().manual_seed(seed)

    def __str__(self) -> str:
        return type(self).__name__  # Lightning's would run through every batch

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> list[Any]:
        return [self._loader("val")] if self.has_validation else []

    def test_dataloader(self) -> Any:
        return self._loader("test")


def rows_on(rows: list[int], device: torch.device) -> Tensor:
    # A blocking copy would wait for the step before.
    return torch.tensor(rows).to(device, non_blocking=True)


def check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")


def open_dataset(dataset: Callable[..., Any], root: str, **options: Any) -> Any:
    """PyG takes what an interrupted download has left for the whole file."""
    try:
        return dataset(root, **options)
    except (*_INTERRUPTED, aiohttp.ClientError) as error:
        raise ValueError(
            f"dataset could not be downloaded or read ({type(error).__name__}: {error}); "
            f"a download may have been interrupted, so delete the data set's folder in {root!r}"
        ) from error
