"""`DataLoader`."""

import itertools
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch_geometric.loader

from gnnlayers._backend import modes, why_unserved
from gnnlayers.loader._columns import UnpackableError
from gnnlayers.loader._datasets import Fingerprint, graphs_of, read
from gnnlayers.loader._epoch import Epoch, as_device, gathered, moved, windows
from gnnlayers.loader._pack import Pack

__all__ = ["DataLoader"]

_log = logging.getLogger("gnnlayers")
_CPU = torch.device("cpu")


class DataLoader(torch_geometric.loader.DataLoader):
    """PyG's loader, with its batches in its order, each made by one gather from flat tensors.

    The data set is packed when the first epoch begins. One that cannot be goes through PyG's
    collate, and the logger "gnnlayers" says why at level INFO.

    Args:
        device: Where the batches are to be. The other arguments are PyG's.

    >>> from torch_geometric.data import Data
    >>> graphs = [Data(x=torch.ones(n, 4), edge_index=torch.tensor([[0], [1]])) for n in (2, 3)]
    >>> next(iter(DataLoader(graphs, batch_size=2)))
    DataBatch(x=[5, 4], edge_index=[2, 2], batch=[5], ptr=[3])
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        follow_batch: list[str] | None = None,
        exclude_keys: list[str] | None = None,
        *,
        device: torch.device | str | int | None = None,
        **kwargs: Any,
    ) -> None:
        self.device = as_device(device)
        self._pack: Pack | None = None
        self._packed: Fingerprint | None = None
        self._has_begun = False
        super().__init__(dataset, batch_size, shuffle, follow_batch, exclude_keys, **kwargs)
        self._collate = self.collate_fn

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pack": None, "_packed": None}

    def _gathering_device(self) -> torch.device:
        if self.device is None or self.device.type != "cuda":
            return _CPU
        index = torch.cuda.current_device() if self.device.index is None else self.device.index
        return _CPU if why_unserved(gpu := torch.device("cuda", index)) else gpu

    def _new_pack(self) -> Pack:
        if self.batch_sampler is None or self.collate_fn is not self._collate:
            raise UnpackableError("batch_size is None, or collate_fn is replaced")
        if reason := why_unserved(_CPU):
            raise UnpackableError(reason)
        if not len(graphs := graphs_of(self.dataset)):
            raise UnpackableError("it is empty")
        stores = read(graphs, set(self.exclude_keys or ()))
        values = [column.values for store in stores for column in store.columns.values()]
        if self.device is None and not all(getattr(value, "is_cpu", True) for value in values):
            raise UnpackableError("it is not on the CPU, and no device is given")
        followed = set(self.follow_batch or ())
        return Pack(graphs[0], stores, len(graphs), followed, self._gathering_device())

    def _current_pack(self) -> Pack | None:
        now = Fingerprint(self.dataset)
        if self._packed is None or not now.matches(self._packed):
            self._pack = self._packed = None  # frees the old one first
            try:
                self._pack = modes.outside_inference(self._new_pack)
            except UnpackableError as reason:
                _log.info("DataLoader leaves the data set to PyG's collate: %s", reason)
            self._packed = now
        return self._pack

    def __iter__(self) -> Iterator[Any]:
        move = partial(moved, device=self.device)
        if (pack := self._current_pack()) is None:
            return Epoch(map(move, super().__iter__()), self)

        drawn = windows(self.batch_sampler, iter(self.batch_sampler))
        # Torch's loader draws a seed for its workers here, and they ask for indices at once.
        if not (self.persistent_workers and self._has_begun):
            torch.empty((), dtype=torch.int64).random_(generator=self.generator)
        if self.num_workers > 0:
            drawn = itertools.chain([*itertools.islice(drawn, 1)], drawn)
        self._has_begun = True

        pin = self.pin_memory and pack.device == _CPU and torch.cuda.is_available()
        batches = gathered(pack, drawn, pin)
        is_there = self.device is None or self.device.type == pack.device.type
        return Epoch(batches if is_there else map(move, batches), self)
