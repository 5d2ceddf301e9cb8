"""`HeteroConv`."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor
from torch_geometric.nn.conv.hetero_conv import group
from torch_geometric.nn.module_dict import ModuleDict

from gnnlayers._backend import modes
from gnnlayers.nn._hetero import Call, convolve
from gnnlayers.nn._pyg import DropIn

__all__ = ["HeteroConv"]


@functools.lru_cache(1 << 14)
def _edge_type(key: str) -> tuple[Any, str]:
    """With its name in a message."""
    edge_type = ModuleDict.to_external_key(key)
    return edge_type, f"edge_index_dict[{edge_type}]"


_ABSENT = object()


def _of_ends(values: Any, source: str, target: str) -> Any:
    if source == target:
        return values.get(source, _ABSENT)
    is_given = source in values or target in values
    return (values.get(source), values.get(target)) if is_given else _ABSENT


class HeteroConv(DropIn, torch_geometric.nn.HeteroConv):
    """A layer for each edge type, with PyG's constructor:

        out[target] = AGGR over edge types t = (source, _, target) of convs[t](x, edge_index[t])

    Four or more layers of one class and shape run as one, whether they are PyG's or ours.

    >>> from torch_geometric.nn import SAGEConv
    >>> types = ("user", "buys", "item"), ("user", "rates", "item")
    >>> conv = HeteroConv({key: SAGEConv((8, 3), 4) for key in types})
    >>> x_dict = {"user": torch.randn(2, 8), "item": torch.randn(3, 3)}
    >>> conv(x_dict, dict.fromkeys(types, torch.tensor([[0, 1], [1, 2]])))["item"].shape
    torch.Size([3, 4])
    """

    def forward(self, *args_dict: Any, **kwargs_dict: Any) -> dict[str, Tensor]:
        """Each argument is a dictionary by node type or by edge type. A keyword is the layers' own
        with `_dict` behind it. An edge type that is in none of them is skipped."""
        if not (modes.is_eager() and all(name.endswith("_dict") for name in kwargs_dict)):
            return super().forward(*args_dict, **kwargs_dict)
        calls = [*self._calls(args_dict, {k[:-5]: values for k, values in kwargs_dict.items()})]
        if self.aggr not in ("sum", "mean"):
            apart = convolve([call._replace(key=number) for number, call in enumerate(calls)])
            outs: dict[Any, list[Any]] = {call.key: [] for call in calls}
            for call, parts in zip(calls, apart.values(), strict=True):
                outs[call.key] += parts
            return {target: group(parts, self.aggr) for target, parts in outs.items()}
        counts = Counter([call.key for call in calls])
        return {key: self._total(parts, counts[key]) for key, parts in convolve(calls).items()}  # type: ignore[misc]

    def _calls(self, args: Any, kwargs: dict[str, Any]) -> Iterator[Call]:
        dictionaries = [*zip(itertools.repeat(None), args), *kwargs.items()]
        for key, conv in self.convs._modules.items():
            edge_type, name = _edge_type(key)
            own, named, has_edges = [], {}, False
            for keyword, values in dictionaries:
                if edge_type in values:
                    value, has_edges = values[edge_type], True
                elif (value := _of_ends(values, edge_type[0], edge_type[-1])) is _ABSENT:
                    continue
                if keyword is None:
                    own.append(value)
                else:
                    named[keyword] = value
            if has_edges:
                yield Call(conv, own, named, name, edge_type[-1])

    def _total(self, parts: list[Any], count: int) -> Tensor:
        if count == 1:
            return parts[0]
        # Autocast gives a sum its own dtype.
        out = (
            parts[0] if len(parts) == 1 and not modes.any_autocast() else torch.stack(parts).sum(0)
        )
        return out / count if self.aggr == "mean" else out
