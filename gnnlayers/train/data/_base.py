"""What the command line needs of every data module."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from gnnlayers import Graph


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


class GraphData(LightningDataModule, ABC):
    """Graphs that stay on the device, with the splits "train", "test" and perhaps "val"."""

    _fixed_steps = False  # whether its batches are worth capturing

    def __init__(self) -> None:
        super().__init__()
        self._names: dict[str, list[str]] = {}  # the vocabularies
        self._rank, self._ranks = 0, 1
        self._generator: torch.Generator | None = None  # for the draws that all ranks share
        self._saved: dict[str, Any] | None = None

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
    def _inputs(self) -> dict[str, Any]:
        """What the network needs for predicting, as plain CPU tensors."""

    def _for_checkpoint(self) -> dict[str, Any]:
        if self._saved is None:
            self._saved = {"names": self._names, "inputs": self._inputs()}
        return self._saved

    def _check_names(self, record: dict[str, Any]) -> None:
        for kind, names in self._names.items():
            if record.get("names", {}).get(kind, names) != names:
                raise ValueError(f"ckpt_path was trained on other {kind} than this data has")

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


def graph_arguments(graph: Graph) -> dict[str, Any]:
    """The arguments that make it again."""
    types = graph.edge_type
    return {
        "edge_index": graph.edge_index.int().cpu(),
        "size": graph.size[0],
        "edge_type": None if types is None else types.int().cpu(),
        "num_relations": graph.num_relations,
    }
