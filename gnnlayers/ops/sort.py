"""`index_sort`."""

import torch
from torch import Tensor

from gnnlayers._backend import MOST_ROWS, as_index, modes
from gnnlayers.graph import sort, value_ranges

__all__ = ["index_sort"]


def index_sort(inputs: Tensor, max_value: int | None = None) -> tuple[Tensor, Tensor]:
    """Sorts a vector of integers stably, and returns it with the int64 permutation.

    `max_value` is an upper bound that the values are checked against. The sort finds their range
    itself, which on a GPU syncs once; under `torch.compile` or capture it sorts all bits instead.

    >>> index_sort(torch.tensor([2, 0, 2, 0, 1]))
    (tensor([0, 0, 1, 2, 2]), tensor([1, 3, 4, 0, 2]))
    """
    keys, bound = as_index("inputs", inputs, (None,)), 0
    wide = keys.dtype == torch.int64
    if modes.can_read(keys):
        ((low, high),) = value_ranges([keys])
        if max_value is not None and high > max_value:
            raise ValueError(
                f"max_value must be at least the largest input, {high}, got {max_value}"
            )
        if low >= 0 and high < 2**62:
            bound, wide = high + 1, high >= MOST_ROWS
    values, perm = sort(keys if wide else keys.int(), bound)
    return values.to(inputs.dtype), perm.long()
