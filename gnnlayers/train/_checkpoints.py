"""What a checkpoint holds beyond Lightning's, and saving one so that a kill cannot harm it."""

import os
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

KEY, FORMAT = "gnnlayers", 1
LAST = "last.ckpt"


def checked_record(checkpoint: Any) -> dict[str, Any]:
    """Our part of a checkpoint."""
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise ValueError("ckpt_path is not a checkpoint of gnnlayers")
    if (found := checkpoint[KEY]["format"]) != FORMAT:
        raise ValueError(f"ckpt_path has format {found}, and not {FORMAT}: upgrade gnnlayers")
    return checkpoint[KEY]


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"--ckpt_path {str(path)!r} is not a file")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        cure = "pass one that `gnnlayers fit` has written"
        raise ValueError(
            f"--ckpt_path {str(path)!r} is damaged or no checkpoint: {cure}"
        ) from error
    checked_record(checkpoint)
    return checkpoint


@contextmanager
def replacing(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Opens a file that takes the place of `path` once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own draft lies in the temporary folder, from which a move may be a copy."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path), "wb") as file:
            torch.save(checkpoint, file)


class SaveLast(Checkpoint):
    """Saves after each epoch, but for those that would let saving take a tenth of the time."""

    def __init__(self) -> None:
        self._due = 0.0

    @staticmethod
    def save(trainer: Trainer) -> str:
        best: Any = trainer.checkpoint_callback
        path = os.path.join(best.dirpath, LAST)
        trainer.save_checkpoint(path, weights_only=False)  # with the optimizer, to resume
        return path

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.strategy.broadcast((start := time.monotonic()) >= self._due):
            self.save(trainer)
            self._due = start + 10 * (time.monotonic() - start)
