"""The segment matmul in plain torch, without a loop over segments, a sync or a matrix per row."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gnnlayers._backend import accumulator, modes
from gnnlayers.graph import count_below


def _with_spare_row(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])


def take_rows(x: Tensor, index: Tensor | None) -> Tensor:
    """`x[index]`, with zeros for an index of -1."""
    if index is None:
        return x
    wide = _with_spare_row(x).to(accumulator(x.dtype))  # so that the gradient is summed in it
    return wide.index_select(0, torch.where(index < 0, x.shape[0], index)).to(x.dtype)


def spread(index: Tensor, rows: int, like: Tensor) -> Tensor:
    """A scatter's index for the rows of `like`, in which -1 names one more row."""
    index = torch.where(index < 0, rows, index).long()
    return index.view(index.shape[0], *[1] * (like.dim() - 1)).expand_as(like)


def add_rows(x: Tensor, index: Tensor | None, rows: int) -> Tensor:
    """The sums of the rows of `x` by `index`, without those of index -1."""
    if index is None:
        return x
    wide = x.to(accumulator(x.dtype))
    sums = wide.new_zeros(rows + 1, *x.shape[1:])
    return sums.scatter_add(0, spread(index, rows, wide), wide)[:rows].to(x.dtype)


class Tiles:
    """Pads segments to whole tiles of their mean length, so that one batched product serves all."""

    def __init__(self, ptr: Tensor, rows: int) -> None:
        self._types = types = ptr.shape[0] - 1
        self._height = height = rows // (types + 1) + 1
        self._count = rows // height + types
        ptr = ptr.long().clamp(0, rows)
        if modes.why_only_torch() is None:  # ONNX has no such guard against one that decreases
            ptr = ptr.cummax(0).values
        position = torch.arange(rows, device=ptr.device)
        kind = count_below(ptr, rows, or_equal=True).long() - 1
        start = ptr[kind.clamp(min=0)]
        place = (start // height + kind) * height + position - start
        self._place = torch.where((kind < 0) | (kind == types), -1, place)
        first_tiles = ptr[:-1] // height + torch.arange(types, device=ptr.device)
        self._type = count_below(first_tiles, self._count, or_equal=True) - 1

    def _tiled(self, x: Tensor, heads: int) -> Tensor:
        """[rows, heads * width] as [tiles, heads, height, width]."""
        padded = add_rows(x, self._place, self._count * self._height)
        return padded.reshape(self._count, self._height, heads, x.shape[1] // heads).transpose(1, 2)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        heads, n = math.prod(weight.shape[1:-2]), weight.shape[-1]
        weight = weight.reshape(self._types, heads, *weight.shape[-2:])
        out = self._tiled(x, heads) @ take_rows(weight, self._type)
        if bias is not None:
            out = out + take_rows(bias.reshape(self._types, heads, 1, n), self._type)
        return take_rows(
            out.transpose(1, 2).reshape(self._count * self._height, heads * n), self._place
        )

    def gradient(self, x: Tensor, y: Tensor, lead: Sequence[int]) -> tuple[Tensor, Tensor]:
        x, y = (self._tiled(factor, math.prod(lead[1:])) for factor in (x, y))
        weight = add_rows(x.mT @ y, self._type, self._types)
        bias = add_rows(y.sum(2), self._type, self._types)
        return weight.reshape(*lead, *weight.shape[2:]), bias.reshape(*lead, bias.shape[2])
