"""What a checkpoint holds beyond Lightning's, and saving one so that a kill cannot harm it."""

import os
import pickle
import time
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from gnnlayers.train._files import replacing
from gnnlayers.train._migration import from_format_1

KEY, FORMAT = "gnnlayers", 2
LAST = "last.ckpt"

_DAMAGE = zipfile.BadZipFile, RuntimeError, EOFError, OSError, ValueError, pickle.UnpicklingError


def checked_record(checkpoint: Any) -> dict[str, Any]:
    """Our part of a checkpoint, in today's format."""
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise ValueError("ckpt_path is not a checkpoint of gnnlayers")
    if (found := checkpoint[KEY]["format"]) not in (1, FORMAT):
        raise ValueError(f"ckpt_path has format {found}, and not {FORMAT}: upgrade gnnlayers")
    return from_format_1(checkpoint[KEY]) if found == 1 else checkpoint[KEY]


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"--ckpt_path {str(path)!r} is not a file")
    try:
        # torch writes checksums, but does not read them.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except _DAMAGE as error:
        cure = "pass one that `gnnlayers fit` has written"
        raise ValueError(
            f"--ckpt_path {str(path)!r} is damaged or no checkpoint: {cure}"
        ) from error
    checkpoint[KEY] = checked_record(checkpoint)
    return checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own draft lies in the temporary folder, from which a move may be a copy."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        with replacing(Path(path), "wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # torch hides a full disk behind its failure to close the archive.
                raise (error.__context__ or error) from None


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
