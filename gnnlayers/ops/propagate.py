"""`propagate`: message passing with a message of one's own, without a `MessagePassing` class."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import as_choice, as_count, check_index, check_tensor
from gnnlayers._compiler import Lazy, Trace, aggregate, why_untraceable

_REDUCERS = "sum", "mean", "min", "max"
_ENDS = "_j", "_i"  # of row 0 and of row 1


def _arguments(
    message: Any, edge_index: Tensor, tensors: dict[str, Any], sizes: list[Any]
) -> dict[str, Any]:
    """Also notes each end's number of nodes in `sizes`."""
    found, names = {}, inspect.signature(message).parameters
    for name, parameter in names.items():
        if name in tensors:
            found[name] = tensors[name]
        elif name[-2:] in _ENDS and name[:-2] in tensors:
            end, given = _ENDS.index(name[-2:]), tensors[name[:-2]]
            rows = given[end] if isinstance(given, tuple) else given
            check_tensor(name[:-2], rows, edge_index.device)
            if rows.dim() == 0 or sizes[end] not in (None, len(rows)):
                raise ValueError(
                    f"{name[:-2]} must have a row for each node, got shape {list(rows.shape)}"
                )
            sizes[end], found[name] = len(rows), rows.index_select(0, edge_index[end])
        elif name not in ("index", "size_i") and parameter.default is parameter.empty:
            raise TypeError(f"message takes {name}, but no such tensor is given")
    sizes[1] = sizes[0] if sizes[1] is None else sizes[1]
    special = {"index": edge_index[1], "size_i": sizes[1]}
    return {name: value for name, value in special.items() if name in names} | found


def _reduced(messages: Any, index: Tensor, nodes: int, reduce: str) -> Tensor:
    if not isinstance(messages, Tensor) or messages.shape[:1] != index.shape:
        found = list(messages.shape) if isinstance(messages, Tensor) else type(messages).__name__
        raise ValueError(f"message must give a row for each of the {len(index)} edges, got {found}")
    if type(messages) is Lazy and (out := aggregate(messages, index, 0, nodes, reduce)) is not None:
        return out
    column = (-1, *[1] * (messages.dim() - 1))
    out = messages.new_zeros(nodes, *messages.shape[1:])
    spread = index.view(column).expand(messages.shape)
    if reduce in ("min", "max"):
        return out.scatter_reduce(0, spread, messages, f"a{reduce}", include_self=False)
    out = out.scatter_add(0, spread, messages)
    if reduce == "sum":
        return out
    ones = torch.ones(len(index), device=index.device)
    counts = ones.new_zeros(nodes).scatter_add(0, index, ones).clamp(min=1)
    return (out / counts.view(column)).to(out.dtype)


def propagate(
    message: Callable[..., Any],
    edge_index: Tensor,
    reduce: str | None = "sum",
    *,
    size: int | None = None,
    **tensors: Any,
) -> Any:
    """`out[i] = REDUCE over edges (j, i) of message(...)`, with no message stored if possible.

    Args:
        message: Plain torch code, which may return a tuple. As in PyG, an argument `x_j` gets the
            tensor `x` of each edge's source, and `x_i` that of its target. `index` and `size_i` get
            the targets and their number, as for a softmax. Any other name gets its tensor as it is.
        edge_index: Integers [2, E].
        reduce: "sum", "mean", "min" or "max", which give 0 for a node without edges; or None for
            each edge's message.
        size: The number of targets. By default that of a tensor read by `_i`, or else by `_j`.
        tensors: Those with a row for each node may be pairs, of the sources' and the targets'.

    >>> x, edge_index = torch.tensor([[1.0], [2], [4]]), torch.tensor([[1, 2, 0], [2, 0, 2]])
    >>> propagate(lambda x_i, x_j: (x_j - x_i).square(), edge_index, "mean", x=x).flatten().tolist()
    [9.0, 0.0, 6.5]
    """
    if not callable(message):
        raise TypeError(f"message must be a function, got {type(message).__name__}")
    check_index("edge_index", edge_index, (2, None))
    reduce = reduce if reduce is None else as_choice("reduce", reduce, _REDUCERS)
    sizes = [None, size if size is None else as_count("size", size)]
    edge_index = edge_index.long()

    def run() -> Any:
        out = message(**_arguments(message, edge_index, tensors, sizes))
        if reduce is None:
            return out
        if (nodes := sizes[1]) is None:
            raise ValueError("size must be given, since message reads no tensor of the nodes")
        if isinstance(out, tuple):
            return tuple(_reduced(each, edge_index[1], nodes, reduce) for each in out)
        return _reduced(out, edge_index[1], nodes, reduce)

    return run() if why_untraceable(edge_index) else Trace(edge_index).run(run)
