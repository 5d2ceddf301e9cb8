"""The sizes of a data set's graphs, from which the host works out where each lies in a batch."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gnnlayers.graph import Selection, Tables

ONES = 0  # the counter whose offset is a graph's place in its batch


class Counters:
    """Numbers that each graph has. Equal ones are kept once, so there are seldom more than four."""

    def __init__(self, graphs: int) -> None:
        self.graphs = graphs
        self.counts = np.ones((1, graphs), np.int64)
        self.starts = np.arange(graphs, dtype=np.int64)[None]

    def add(self, counts: np.ndarray) -> int:
        for counter, known in enumerate(self.counts):
            if np.array_equal(known, counts):
                return counter
        self.counts = np.vstack([self.counts, counts])
        self.starts = np.vstack([self.starts, counts.cumsum() - counts])
        return len(self.counts) - 1

    def _checked(self, given: list[Any]) -> np.ndarray:
        ids = np.array(given if type(given[0]) is int else [np.asarray(i) for i in given])
        if ids.dtype.kind not in "iu" or ids.size != len(given):
            raise TypeError(f"the sampler must yield integers, got {given[0]!r} among others")
        if (bad := (ids < -self.graphs) | (ids >= self.graphs)).any():
            raise IndexError(
                f"the sampler gave index {ids[bad][0]}, but dataset has {self.graphs} graphs"
            )
        return ids.astype(np.int64).ravel() % self.graphs

    def select(
        self, batches: Sequence[Sequence[Any]], device: torch.device
    ) -> list[tuple[Selection, np.ndarray]]:
        """Each batch's selection and its graphs' ids. They share one upload of their tables."""
        lengths = np.array([len(batch) for batch in batches])
        if not lengths.all():
            raise ValueError("batch_sampler gave a batch of no graphs")
        ids = self._checked([*itertools.chain.from_iterable(batches)])
        lasts = (lengths + 1).cumsum() - 1  # the columns of the totals
        firsts, is_graph = lasts - lengths, np.ones(lasts[-1] + 1, bool)
        is_graph[lasts] = False
        columns = np.zeros(len(is_graph), np.int64)
        columns[is_graph] = ids

        counts = self.counts.take(columns, 1)
        offsets = counts.cumsum(1) - counts
        offsets -= offsets[:, firsts].repeat(lengths + 1, 1)
        tables = Tables(torch.from_numpy(np.stack([offsets, self.starts.take(columns, 1)])), device)
        found = zip(firsts.tolist(), lengths.tolist(), offsets[:, lasts].T.tolist(), strict=True)
        return [
            (Selection(tables, first, graphs, totals), columns[first : first + graphs])
            for first, graphs, totals in found
        ]
