"""For tensors whose rows are partly padding. A captured step calls these below autograd."""

import torch
from torch import Tensor

from gnnlayers._backend import OptTensor, Primitive, accumulator, core, primitive

# Each 16 rows of the table take a pass over the index, so a larger one is better served by a sort.
LARGEST_TABLE = 256

_ROWS_IN_PART, _MOST_PARTS = 128, 128


@primitive("live_index")
class LiveIndex(Primitive):
    """The index with 0 in the rows that the mask leaves out; or, if it `drops` them, in int32 and
    with -1. Every other value must lie below `bound`."""

    index: Tensor  # [rows, width], int32 or int64
    mask: OptTensor  # bool [rows]
    bound: Tensor  # one int64
    drops: bool = False
    wraps: bool = False  # whether a negative value counts from the bound

    def allocate(self) -> list[Tensor]:
        dtype = torch.int32 if self.drops else self.index.dtype
        return [core.empty(self.index, *self.index.shape, dtype=dtype)]

    def kernel(self) -> list[Tensor]:
        (out,) = self.allocate()
        core.on(out).live_index(self, out)
        return [out]


@primitive("table_sum")
class TableSum(Primitive):
    """Adds each row of x to the row of a small table that `index` names, or to none for -1. It
    gives one table for each part of the rows, in the accumulator's type."""

    x: Tensor  # [rows, width]
    index: Tensor  # int32 [rows]
    entries: int

    def allocate(self) -> list[Tensor]:
        (rows, width), wide = self.x.shape, accumulator(self.x.dtype)
        parts = min(rows // _ROWS_IN_PART + 1, _MOST_PARTS)
        return [core.empty(self.x, parts, self.entries, width, dtype=wide)]

    def kernel(self) -> list[Tensor]:
        (sums,) = self.allocate()
        core.on(self.x).table_sum(self.x, self.index, sums)
        return [sums]


def table_sum(x: Tensor, index: Tensor, entries: int) -> Tensor:
    """As [entries, width], in the accumulator's type."""
    return TableSum(x, index, entries).run()[0].sum(0)


@primitive("live_sum")
class LiveSum(Primitive):
    """The sum of the rows whose index is 0 and not -1, as [1, width] in the accumulator's type."""

    x: Tensor
    index: Tensor
    ptr: OptTensor  # those rows as one segment, if they are; by it a product can take this over

    def allocate(self) -> list[Tensor]:
        return [core.empty(self.x, 1, self.x.shape[1], dtype=accumulator(self.x.dtype))]

    def kernel(self) -> list[Tensor]:
        return [TableSum(self.x, self.index, 1).kernel()[0].sum(0)]
