"""`HeteroDictLinear`."""

import torch
import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend.fallback import fall_back
from gnnlayers.graph._checks import check_tensor
from gnnlayers.nn._pyg import DropIn, is_bare
from gnnlayers.ops._checks import as_factor, autocast
from gnnlayers.ops._typed import multiply_each

__all__ = ["HeteroDictLinear"]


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
        batches: dict[str, dict[str, tuple[Tensor, Tensor, Tensor | None]]] = {}
        for key, lin in self.lins.items():
            if key not in x_dict:
                continue
            name, x = f"x_dict[{key!r}]", x_dict[key]
            if getattr(lin, "in_channels", 0) == -1 and isinstance(x, Tensor):
                outs[key] = lin(x)  # a lazy child takes its width from its first call
            elif not is_bare(lin) or getattr(x, "layout", torch.strided) != torch.strided:
                fall_back("HeteroDictLinear", "a child is hooked or replaced, or its input sparse")
                outs[key] = lin(x)
            else:
                weight = autocast(lin.weight).t()
                check_tensor(name, x)
                rows = as_factor(name, x, (*x.shape[:-1], weight.shape[0]), weight)
                if x.dim() != 2:
                    rows = rows.reshape(x.shape[:-1].numel(), weight.shape[0])
                bias = None if lin.bias is None else autocast(lin.bias)
                batches.setdefault(f"{rows.dtype} {rows.device}", {})[key] = rows, weight, bias

        for batch in batches.values():
            for key, out in zip(batch, multiply_each(list(batch.values())), strict=True):
                x = x_dict[key]
                outs[key] = out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])
        return {key: outs[key] for key in self.lins if key in outs}
