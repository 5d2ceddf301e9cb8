"""Many graphs in flat tensors, and the kernel that lays some of them end to end.

A *counter* is a number that each graph has, such as that of its nodes or of its edges. Its running
sums are where a graph's items start in the data set, and their *offsets* in a batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import core, modes

MOST_INCREMENTS = 8  # as in csrc/common/gather_graphs.h


class Field(NamedTuple):
    """How to make one tensor of a batch, whose shape is [*before, rows, *after]."""

    source: Tensor | None  # contiguous, with all graphs' rows; None for zeros
    dtype: torch.dtype
    counter: int  # of a graph's rows
    # The counters whose offsets are added: one for all elements, or one for each of a row's.
    increments: tuple[int, ...] = ()
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    closed: bool = False  # by one more row, which holds the increments' totals, as a `ptr` is
    relative: bool = False  # the source is already incremented, as if the data set were one batch
    lists_work: bool = False  # the source is a `rowptr`, of which a GPU's work list is made


class Tables:
    """The offsets and the starts of some batches' graphs, as int64 [2, counters, columns]."""

    def __init__(self, host: Tensor, device: torch.device) -> None:
        self.host, self.device = host.pin_memory() if device.type == "cuda" else host, device
        self._copies: dict[int, Tensor] = {}

    def on_device(self) -> Tensor:
        if self.device.type != "cuda":
            return self.host
        # Each stream has its own, since another might read it unfinished or freed.
        if (stream := modes.current_stream(self.device.index)) not in self._copies:
            self._copies[stream] = self.host.to(self.device, non_blocking=True)
        return self._copies[stream]


class Selection(NamedTuple):
    """The graphs of one batch. They have a column of the tables each, and the totals one more."""

    tables: Tables
    first_column: int
    graphs: int
    totals: list[int]  # of each counter

    def offsets(self, counter: int) -> Tensor:
        """On the host, as [graphs + 1]."""
        return self.tables.host[0, counter].narrow(0, self.first_column, self.graphs + 1)


def write_fields(fields: list[Field], selection: Selection, outs: list[Tensor]) -> None:
    table = selection.tables.on_device()
    core.on(table).gather_graphs(table, selection.first_column, selection.graphs, fields, outs)


def gather_fields(fields: list[Field], selection: Selection, pin: bool = False) -> list[Tensor]:
    """The batch's tensors, by one launch. With `pin`, those on a CPU are in pinned memory."""
    totals, device = selection.totals, selection.tables.device
    outs = [
        torch.empty(
            size=(*field.before, totals[field.counter] + field.closed, *field.after),
            dtype=field.dtype,
            device=device,
            pin_memory=pin,
        )
        for field in fields
    ]
    write_fields(fields, selection, outs)
    return outs
