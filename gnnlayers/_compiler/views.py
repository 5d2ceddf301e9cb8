"""Rules for the functions that only arrange: views, `cat` and `stack`, and new tensors."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import FLOATS, modes, wants_gradient
from gnnlayers._compiler.expression import Expression, Joined, Leaf, Pointwise, Reshaped
from gnnlayers._compiler.formula import input_of, substituted
from gnnlayers._compiler.lazy import Lazy
from gnnlayers._compiler.rules import is_plain, without_edges
from gnnlayers._compiler.tall import tower_of
from gnnlayers._compiler.trace import Call, Trace, rule
from gnnlayers.graph import EDGE


def _broadcasts_simply(value: Pointwise) -> bool:
    """Whether each leaf has the whole shape, or one number for an edge."""
    return all(t.shape[1:] == value.tail or t.shape[1:].numel() == 1 for t in value.tensors)


def _ones(data: Tensor, tail: tuple[int, ...]) -> Tensor:
    return data.reshape(len(data), *[1] * len(tail))


def _reshaped(value: Expression, tail: tuple[int, ...]) -> Expression:
    value = value.of if isinstance(value, Reshaped) else value
    if value.tail == tail:
        return value
    old = [dim for dim, size in enumerate(value.tail, 1) if size != 1]

    def with_other_ones(data: Tensor) -> Tensor:
        sizes = iter([data.shape[dim] for dim in old])
        return data.reshape(len(data), *[1 if size == 1 else next(sizes) for size in tail])

    def reshape(data: Tensor) -> Tensor:
        return data.reshape(len(data), *tail) if data.shape[1:] == value.tail else _ones(data, tail)

    if isinstance(value, Pointwise):
        if [value.tail[dim - 1] for dim in old] == [size for size in tail if size != 1]:
            return value.replaced(with_other_ones, tail)
        if _broadcasts_simply(value):
            return value.replaced(reshape, tail)
    return Reshaped(tail, value.dtype, value)


def _views(call: Call, tensor: Tensor) -> list[Tensor]:
    """What the call makes of another tensor."""
    found = call.func(tensor, *call.args[1:], **call.kwargs)
    return [found] if isinstance(found, Tensor) else [*found]


def _pick(call: Call, number: int, tensor: Tensor) -> Tensor:
    return _views(call, tensor)[number]


def _leafs_views(trace: Trace, call: Call, data: Tensor) -> list[Tensor]:
    """Towers that each take `x[:, k]` share an `unbind`, and so write the whole gradient once."""
    tower = tower_of(call.args[1]) if call.name == "__getitem__" else None
    if tower is None or not (wants_gradient(data) and modes.is_eager()):
        return _views(call, data)
    if (key := (id(data), data._version)) not in trace.towers:
        trace.towers[key] = data, data.unbind(1)
    return [trace.towers[key][1][tower]]


def _sliced(
    trace: Trace, call: Call, value: Expression, tails: list[tuple[int, ...]]
) -> list[Any] | None:
    """The call's views, whose shapes are `tails`."""
    index = call.args[1] if call.name == "__getitem__" else ...
    items = index if isinstance(index, tuple) else (index,)
    if items[0] not in (..., slice(None)):  # the first axis has another length in a leaf
        return None
    if isinstance(value, Joined) and ... not in items and len(items) <= len(value.tail):
        (tail,) = tails
        parts: Any = [
            _sliced(trace, call, part, [(*tail[:-1], part.tail[-1])]) for part in value.parts
        ]
        return [Joined(tail, value.dtype, tuple(own for (own,) in parts))] if all(parts) else None
    if not (isinstance(value, Pointwise) and _broadcasts_simply(value)):
        return None
    made = {id(t): _leafs_views(trace, call, t) for t in value.tensors if t.shape[1:] == value.tail}

    def piece(number: int, data: Tensor) -> Tensor:
        return made[id(data)][number] if id(data) in made else _ones(data, tails[number])

    return [value.replaced(partial(piece, number), tail) for number, tail in enumerate(tails)]


def _is_basic(argument: Any, takes_lists: bool) -> bool:
    is_listed = isinstance(argument, tuple) or (takes_lists and isinstance(argument, list))
    items = argument if is_listed else [argument]
    return all(item is None or item is ... or type(item) in (int, slice) for item in items)


@rule("view reshape flatten unflatten squeeze unsqueeze contiguous")
@rule("__getitem__ split chunk unbind narrow select")
def view(trace: Trace, call: Call, input: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Lazy) or input.is_computed or call.in_place or not call.args:
        return None
    if not all(_is_basic(each, call.name != "__getitem__") for each in (*args, *kwargs.values())):
        return None
    with modes.unobserved():
        whole = torch.empty(input.shape, dtype=input.dtype, device="meta")
        found = call.func(whole, *args, **kwargs)
    outs = [found] if isinstance(found, Tensor) else found
    rows = whole.shape[:1], whole.stride()[:1]
    if not whole.numel() or any((out.shape[:1], out.stride()[:1]) != rows for out in outs):
        return None

    tails = [tuple(out.shape[1:]) for out in outs]
    if len(outs) == 1 and outs[0].numel() == whole.numel():
        values = [_reshaped(input.expression, tails[0])]
    elif not (values := _sliced(trace, call, input.expression, tails) or []):
        return None
    views = [trace.view(input, value, partial(_pick, call, k)) for k, value in enumerate(values)]
    return views[0] if isinstance(found, Tensor) else tuple(views)


def _expression(trace: Trace, tensor: Tensor) -> Expression:
    return tensor.current() if isinstance(tensor, Lazy) else Pointwise.of(Leaf(tensor, EDGE))


@rule("cat concat concatenate")
def cat(trace: Trace, call: Call, tensors: Any, dim: int = 0) -> Any:
    first = tensors[0]
    if first.dim() < 2 or dim % first.dim() != first.dim() - 1 or len(first) != trace.edges.count:
        return None
    for tensor in tensors:
        is_usual = isinstance(tensor, Lazy) or is_plain(tensor)
        is_usual = is_usual and tensor.dtype in FLOATS and 0 not in tensor.shape
        if not is_usual or (tensor.shape[:-1], tensor.device) != (first.shape[:-1], first.device):
            return None
    values = [_expression(trace, tensor) for tensor in tensors]
    parts = [part for v in values for part in (v.parts if isinstance(v, Joined) else [v])]
    out = torch.cat([without_edges(trace, tensor, first.dim()) for tensor in tensors], dim)
    return trace.lazy(Joined(tuple(out.shape[1:]), out.dtype, tuple(parts)))


def _form(value: Expression) -> Any:
    """Equal for formulas that differ only in their leaves' values; None if it cannot be stacked."""
    if not isinstance(value, Pointwise) or any(t.shape[1:] != value.tail for t in value.tensors):
        return None
    kinds = {leaf: input_of((k, leaf.by, leaf.data.dtype)) for k, leaf in enumerate(value.leaves)}
    return substituted(value.formula, kinds), value.tail, value.dtype


@rule("stack")
def stack(trace: Trace, call: Call, tensors: Any, dim: int = 0) -> Any:
    """Of towers or heads that compute the same formula, it stacks the nodes' rows."""
    if any(tensor.shape[:1] != (trace.edges.count,) for tensor in tensors):
        return None
    values: list[Any] = [_expression(trace, tensor) for tensor in tensors]
    first, forms, new = values[0], {*map(_form, values)}, {}
    if len(forms) > 1 or None in forms or dim % (len(first.tail) + 2) == 0:
        return None
    for leaves in zip(*[value.leaves for value in values], strict=True):
        data = torch.stack([leaf.data for leaf in leaves], dim)
        is_safe = all(leaf.is_safe for leaf in leaves)
        new[leaves[0]] = input_of(Leaf(data, leaves[0].by, is_callers=False, is_safe=is_safe))
    formula = substituted(first.formula, new)
    return trace.lazy(replace(first, formula=formula, tail=tuple(data.shape[1:])))


@rule("zeros ones new_zeros new_ones", on_real=True)
@rule("new_full new_empty new_tensor")
def new(trace: Trace, call: Call, *args: Any, **kwargs: Any) -> Any:
    out = call.run(partial(without_edges, trace))
    if call.name.endswith("zeros") and not out.requires_grad:
        trace.zeros[id(out)] = out
    return out


@rule("expand_as view_as")
def shaped_as(trace: Trace, call: Call, input: Tensor, other: Tensor) -> Any:
    return None if isinstance(input, Lazy) else getattr(input, call.name[:-3])(other.shape)


@rule("zeros_like ones_like full_like empty_like rand_like randn_like")
def like(trace: Trace, call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    unwritten = torch.empty(input.shape, dtype=input.dtype, device=input.device)
    return call.func(unwritten, *args, **kwargs)
