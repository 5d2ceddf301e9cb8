"""PyG's data sets of many graphs, as batches on the device."""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Dataset

from gnnlayers.loader import DataLoader
from gnnlayers.train._report import count
from gnnlayers.train.data._base import Batches, GraphData, check_batch_size, open_dataset
from gnnlayers.train.data._graph_summary import joined, summarize
from gnnlayers.train.data._splits import SPLITS, Split, describe_split, parts_of, seeded_split

__all__ = ["GraphBatch", "GraphSetData"]


class GraphBatch(NamedTuple):
    """A PyG batch, and how many of its targets are no gaps."""

    graphs: Batch
    num_targets: int
    weight: float = 1.0  # see `Task`


class GraphSetData(GraphData):
    """A PyG data set whose graphs each have a row of targets `y`, with NaN for a gap.

    A data set that takes `split`, as `ZINC` does, is made once each for "train", "val" and "test".
    One with `get_idx_split`, as OGB's have, is split by that. Any other is split 80:10:10.

    `num_features` and `num_edge_features` are the width of float features, the number of categories
    in each column of integer ones, or 0. `num_classes` is the number of classes of an integer `y`,
    or of columns of a float one. `mean_log_degree` is of the training graphs.

    Args:
        dataset: Makes the data set from `root`.
        root: The folder of data sets.
        folder: A folder in `root`, for a data set that makes none of its own.
        batch_size: The graphs in a batch, over all devices.
        split_seed: Seeds the split of a data set that has none.
        float_targets: Takes an integer `y` for numbers or binary labels, and not for classes.
    """

    _subject, _fixed_steps = "graphs", True

    def __init__(
        self,
        dataset: Callable[[str], Dataset],
        root: str = "data",
        folder: str = "",
        batch_size: int = 128,
        split_seed: int = 0,
        float_targets: bool = False,
    ) -> None:
        self._configure(batch_size)
        ids, graphs, self._split = _read_splits(dataset, str(Path(root, folder)), split_seed)
        self._take(ids, graphs, float_targets)
        if self._split is not None:
            self._split.report_leaks(self._trained.get("split"))

    def _configure(self, batch_size: int) -> None:
        super().__init__()
        check_batch_size(batch_size)
        self.batch_size, self._device = batch_size, torch.device("cpu")

    def _take(
        self, ids: dict[str, list[int]], graphs: dict[str, Any], float_targets: bool = False
    ) -> None:
        self._ids, self._graphs = ids, graphs
        found = {split: summarize("dataset", graphs) for split, graphs in self._graphs.items()}
        self.num_features = joined("dataset", "x", [part.x for part in found.values()])
        edge_features = [part.edge_attr for part in found.values()]
        self.num_edge_features = joined("dataset", "edge_attr", edge_features)
        self.mean_log_degree = next(iter(found.values())).mean_log_degree  # of "train", if any
        self._num_nodes = sum(part.nodes for part in found.values())
        self._num_edges = sum(part.edges for part in found.values())

        self._targets: dict[str, Tensor] = {}
        for split, part in found.items():
            if part.y is None or part.y.isnan().all():
                raise ValueError(f"dataset has no targets y in its {split} graphs")
            self._targets[split] = part.y.float() if float_targets else part.y
        if len({(y.size(1), y.is_floating_point()) for y in self._targets.values()}) > 1:
            raise ValueError("dataset must have the same type and columns of y in all splits")
        y = torch.cat(list(self._targets.values()))
        self._has_classes = not y.is_floating_point()
        if self._has_classes and (y.size(1) > 1 or y.min() < 0):
            raise ValueError(
                "dataset must give each graph one class from 0 up; for other integers in y, "
                "set float_targets"
            )
        self.num_classes = max(int(y.max()) + 1, 2) if self._has_classes else y.size(1)

    @property
    def has_validation(self) -> bool:
        return "val" in self._graphs

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch  # which the loader has put there

    def _move(self, device: torch.device) -> None:
        self._device = device

    def _record(self) -> dict[str, Any]:
        return {"inputs": {"x": self.num_features, "edge_attr": self.num_edge_features}}

    def _item_names(self, ids: list[int]) -> dict[str, list[Any]]:
        """The columns by which `predict` names these graphs."""
        return {"graph": ids}

    def _counts(self) -> list[str]:
        sizes = {split: len(ids) for split, ids in self._ids.items()}
        parts = f"{count(self._num_nodes, 'node')} and {count(self._num_edges, 'directed edge')}"
        outputs = count(self.num_classes, "class" if self._has_classes else "target")
        return [
            f"Graphs: {sum(sizes.values()):,}, with {parts} in all",
            f"To predict: {outputs} of each graph",
            self._split.describe() if self._split else describe_split(sizes, "graph", None),
        ]

    def _loader(self, split: str) -> Any:
        counts = (~self._targets[split].isnan()).sum(1).tolist()

        def share(rows: list[int]) -> _Share:
            own = rows[self._rank :: self._ranks]
            mine, total = sum(counts[row] for row in own), sum(counts[row] for row in rows)
            return _Share(own or rows[:1], mine, mine * self._ranks / max(total, 1))

        shares = Batches(len(counts), self.batch_size, share, split == "train", self._generator)
        return _GraphBatches(self._graphs[split], shares, self._device)


class _Share(NamedTuple):
    """A rank's part of a global batch. The loss is a mean over targets, so they make its weight."""

    rows: list[int]
    num_targets: int
    weight: float


class _GraphBatches:
    def __init__(self, graphs: Any, shares: Batches, device: torch.device) -> None:
        self._shares = shares
        self._epoch: list[list[int]] = []
        self._loader = DataLoader(graphs, batch_sampler=self._epoch, device=device)

    def __len__(self) -> int:
        return len(self._shares)

    def __iter__(self) -> Iterator[GraphBatch]:
        shares = list(self._shares)
        self._epoch[:] = [share.rows for share in shares]
        for graphs, share in zip(self._loader, shares, strict=True):
            yield GraphBatch(graphs, share.num_targets, share.weight)


def _takes_split(dataset: Callable[..., Dataset]) -> bool:
    # From a config it is a `partial` that has all of the class's arguments as keywords.
    return "split" in {*getattr(dataset, "keywords", ()), *inspect.signature(dataset).parameters}


def _read_splits(
    dataset: Callable[..., Dataset], root: str, seed: int
) -> tuple[dict[str, list[int]], dict[str, Any], Split | None]:
    """Each split's places in the data set, and its graphs; and the split, if the set is one."""
    whole_split = None
    if _takes_split(dataset):
        graphs = {split: open_dataset(dataset, root, split=split) for split in SPLITS}
        ids = {split: list(range(len(part))) for split, part in graphs.items()}
    else:
        whole = open_dataset(dataset, root)
        if has_own := hasattr(whole, "get_idx_split"):
            given = whole.get_idx_split()
            given = {"val": given.get("valid", []), **given}
        else:
            given = seeded_split(torch.arange(len(whole)), seed, "dataset has", "graphs")
        ids = {split: _as_ids(given.get(split, []), len(whole)) for split in SPLITS}
        graphs = {split: _select(whole, rows) for split, rows in ids.items()}
        parts, keys = parts_of(ids, len(whole)), np.arange(len(whole))
        whole_split = Split(parts, keys, None if has_own else seed, "graph")
    for split in "train", "test":
        if not ids[split]:
            raise ValueError(f"dataset has no {split} graphs")
    return ids, {split: part for split, part in graphs.items() if ids[split]}, whole_split


def _as_ids(given: Any, size: int) -> list[int]:
    ids = torch.as_tensor(given)
    if ids.dim() != 1 or ids.dtype == torch.bool or not ((ids >= 0) & (ids < size)).all():
        raise ValueError(f"dataset's get_idx_split must give lists of numbers below {size}")
    return ids.long().tolist()


def _select(graphs: Any, rows: list[int]) -> Any:
    return graphs[rows] if isinstance(graphs, Dataset) else [graphs[row] for row in rows]
