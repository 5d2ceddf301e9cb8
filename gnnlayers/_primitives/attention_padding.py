"""The attention kernel's lanes hold four or eight columns of a head, so other widths get zeros.

Those change no score, and the result's are cut off.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gnnlayers._backend import OptTensor
from gnnlayers._primitives.attention_reference import Operands

_WIDEST_LEAN_HEAD = 128  # with four columns to a lane


def padded_width(like: Tensor, heads: int, channels: int, has_edge_rows: bool) -> int:
    """At which the kernel reads heads of that dtype and device."""
    is_single = like.dtype == torch.float32 or (like.is_cpu and like.dtype.itemsize == 2)
    if like.is_cpu and is_single and channels * heads == 1:
        return 1  # which has a kernel of scalars
    is_lean = is_single and channels <= _WIDEST_LEAN_HEAD and not has_edge_rows
    return channels + -channels % (4 if is_lean else 8)


class Padding(NamedTuple):
    heads: int
    channels: int  # of a head of the result
    width: int  # with the zeros

    def parameter(self, tensor: OptTensor) -> OptTensor:
        """A linear map's weight or a bias, whose first axis has the heads side by side."""
        if tensor is None:
            return None
        by_head = tensor.reshape(self.heads, tensor.shape[0] // self.heads, *tensor.shape[1:])
        amounts = *[0, 0] * (tensor.dim() - 1), 0, self.width - by_head.shape[1]
        return pad(by_head, amounts).flatten(0, 1) if amounts[-1] else tensor

    def operands(self, operands: Operands, score: str) -> Operands:
        """Some may be padded already."""
        *others, bias = operands.by_head(score, self.heads)
        return Operands(*[*map(self._rows, others), self.parameter(bias)])

    def _rows(self, rows: OptTensor) -> OptTensor:
        if rows is None or rows.dim() == 2 or rows.shape[2] == self.width:  # two axes are scalars
            return rows
        return pad(rows, (0, self.width - rows.shape[2]))
