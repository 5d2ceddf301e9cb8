"""`HeteroLinear`."""

import torch_geometric.nn
from torch import Tensor

from gnnlayers.graph._arguments import grouped_index
from gnnlayers.graph._checks import check_tensor, checked_ptr
from gnnlayers.nn._pyg import DropIn
from gnnlayers.ops._checks import as_factor, autocast
from gnnlayers.ops._typed import typed_matmul, unsorted_matmul

__all__ = ["HeteroLinear"]


class HeteroLinear(DropIn, torch_geometric.nn.HeteroLinear):
    """`out[i] = x[i] @ weight[type_vec[i]] + bias[type_vec[i]]`, with PyG's constructor.

    >>> import torch
    >>> layer = HeteroLinear(8, 4, num_types=3)
    >>> layer(torch.randn(5, 8), torch.tensor([2, 0, 1, 0, 2])).shape
    torch.Size([5, 4])
    """

    def forward(
        self, x: Tensor, type_vec: Tensor | None = None, *, ptr: Tensor | None = None
    ) -> Tensor:
        """
        Args:
            x: [*, in_channels].
            type_vec: Integers [*] in any order, whatever `is_sorted` says.
            ptr: In place of `type_vec`, for rows sorted by type: type t has rows
                `ptr[t]:ptr[t + 1]`. See `gnnlayers.ops.segment_matmul`.
        """
        weight = autocast(self.weight)
        bias = None if self.bias is None else autocast(self.bias)
        types, in_channels, out_channels = weight.shape
        check_tensor("x", x)
        rows = as_factor("x", x, (*x.shape[:-1], in_channels), weight)
        if x.dim() != 2:
            rows = rows.reshape(x.shape[:-1].numel(), in_channels)

        if ptr is not None:
            ptr = checked_ptr("ptr", ptr, types, rows.shape[0], x.device, of="num_types")
            out = typed_matmul(rows, ptr, weight, bias)
        elif type_vec is not None:
            by_type = grouped_index("type_vec", type_vec, x.shape[:-1], types, x.device)[2]
            out = unsorted_matmul(rows, by_type, weight, bias)
        else:
            raise ValueError("type_vec is missing: pass it, or ptr for rows sorted by type")
        out = out.to(x.dtype)  # as in PyG, under autocast too
        return out if x.dim() == 2 else out.view(*x.shape[:-1], out_channels)
