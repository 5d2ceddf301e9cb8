"""`HeteroDictLinear`."""

import math

import torch
import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend import (
    as_factor,
    autocast,
    check_tensor,
    fall_back,
    reshaped_result,
    why_without_kernels,
)
from gnnlayers._primitives import Factors, grouped_matmul
from gnnlayers.nn._children import is_unhooked
from gnnlayers.nn._pyg import DropIn

__all__ = ["HeteroDictLinear"]


def _why_by_child(lin: torch.nn.Module, x: Tensor) -> str | None:
    is_unusual = isinstance(x, Tensor) and (x.layout != torch.strided or x.is_complex())
    if is_unusual or not is_unhooked(lin):
        return "a child is hooked or replaced, or its input unusual"
    return why_without_kernels(x)


class HeteroDictLinear(DropIn, torch_geometric.nn.HeteroDictLinear):
    """One linear map for each key of a dictionary, in one call, with PyG's constructor.

    >>> layer = HeteroDictLinear({"paper": 8, "author": 3}, 4)
    >>> layer({"author": torch.randn(5, 3)})["author"].shape
    torch.Size([5, 4])
    """

    def forward(self, x_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Maps each [*, in_channels[key]]. The result has the constructor's order, and skips keys
        that the constructor or the input lacks."""
        outs: dict[str, Tensor] = {}
        # A launch takes one dtype and device, which the children need not share.
        batches: dict[str, dict[str, Factors]] = {}
        for key, lin in self.lins.items():
            if key not in x_dict:
                continue
            name, x = f"x_dict[{key!r}]", x_dict[key]
            if getattr(lin, "in_channels", 0) == -1 and isinstance(x, Tensor):
                outs[key] = lin(x)  # a lazy child takes its width from its first call
            elif (reason := _why_by_child(lin, x)) is not None:
                fall_back("HeteroDictLinear", reason)
                outs[key] = lin(x)
            else:
                weight = autocast(lin.weight).t()
                check_tensor(name, x)
                rows = as_factor(name, x, (*x.shape[:-1], weight.shape[0]), weight)
                if x.dim() != 2:
                    rows = rows.reshape(math.prod(x.shape[:-1]), weight.shape[0])
                bias = None if lin.bias is None else autocast(lin.bias)
                batches.setdefault(f"{rows.dtype} {rows.device}", {})[key] = Factors(
                    rows, weight, bias
                )

        for batch in batches.values():
            for key, out in zip(batch, grouped_matmul(list(batch.values())), strict=True):
                x = x_dict[key]
                shape = *x.shape[:-1], out.shape[1]
                outs[key] = out if x.dim() == 2 else reshaped_result(out, shape)
        return {key: outs[key] for key in self.lins if key in outs}
