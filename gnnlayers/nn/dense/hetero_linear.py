"""`HeteroLinear`."""

import math
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor
from torch.nn.parameter import is_lazy

from gnnlayers._backend import (
    as_factor,
    autocast,
    check_tensor,
    dense,
    fall_back,
    reshaped_result,
    snapshot,
    why_unserved,
)
from gnnlayers._primitives import Factors, segment_matmul, unsorted_matmul
from gnnlayers.graph import checked_ptr, index_csr
from gnnlayers.nn._adjacency import types_on
from gnnlayers.nn._pyg import DropIn

__all__ = ["HeteroLinear"]


class HeteroLinear(DropIn, torch_geometric.nn.HeteroLinear):
    """`out[i] = x[i] @ weight[type_vec[i]] + bias[type_vec[i]]`, with PyG's constructor.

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
        check_tensor("x", x := dense(x))
        if x.is_complex() and type_vec is not None:
            fall_back("HeteroLinear", f"x is {x.dtype}, not floating-point")
            return super().forward(x, type_vec)
        weight = autocast(self.weight)
        bias = None if self.bias is None else autocast(self.bias)
        types, in_channels, out_channels = weight.shape
        rows = as_factor("x", x, (*x.shape[:-1], in_channels), weight)
        if x.dim() != 2:
            rows = rows.reshape(math.prod(x.shape[:-1]), in_channels)

        if ptr is not None:
            ptr = checked_ptr("ptr", ptr, types, rows.shape[0], x.device, of="num_types")
            out = segment_matmul(Factors(rows, weight, bias), ptr)
        elif type_vec is not None:
            type_vec = types_on(x.device, type_vec)
            if self._suits_pyg(x, type_vec) and (reason := why_unserved(x.device)):
                fall_back("HeteroLinear", reason)
                return super().forward(x, type_vec)
            by_type = index_csr("type_vec", type_vec, x.shape[:-1], types, x.device)
            if weight.requires_grad and not self.is_sorted:  # PyG saves a sorted copy
                rows = snapshot(rows, weight)
            out = unsorted_matmul(Factors(rows, weight, bias), by_type)
        else:
            raise ValueError("type_vec is missing: pass it, or ptr for rows sorted by type")
        out = out.to(x.dtype)  # as in PyG, under autocast too
        return out if x.dim() == 2 else reshaped_result(out, (*x.shape[:-1], out_channels))

    def _suits_pyg(self, x: Tensor, type_vec: Any) -> bool:
        """With `is_sorted`, its code gives wrong rows for types that are not."""
        is_usual = x.dim() == 2 and not x.is_meta and getattr(type_vec, "dtype", None) == torch.long
        return is_usual and not self.is_sorted

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # A lazy weight cannot be detached.
        super()._save_to_state_dict(destination, prefix, keep_vars or is_lazy(self.weight))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        weight = state_dict.get(f"{prefix}weight")
        if is_lazy(self.weight) and isinstance(weight, Tensor) and not is_lazy(weight):
            self.in_channels = weight.shape[-2]
            self.weight.materialize((self.num_types, self.in_channels, self.out_channels))
        super()._load_from_state_dict(state_dict, prefix, *args)
