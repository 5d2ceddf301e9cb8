"""Rules for the functions that only arrange: views, `cat` and `stack`, and new tensors."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import FLOATS, modes
from gnnlayers._compiler.expression import Expression, Joined, Leaf, Pointwise, Reshaped
from gnnlayers._compiler.formula import input_of, substituted
from gnnlayers._compiler.lazy import Lazy
from gnnlayers._compiler.rules import is_plain, without_edges
from gnnlayers._compiler.trace import Call, Trace, rule
from gnnlayers.graph import EDGE


def _reshaped(value: Expression, tail: tuple[int, ...]) -> Expression:
    value = value.of if isinstance(value, Reshaped) else value
    if value.tail == tail:
        return value
    if isinstance(value, Pointwise):
        old = [dim for dim, size in enumerate(value.tail, 1) if size != 1]
        only_ones = [value.tail[dim - 1] for dim in old] == [size for size in tail if size != 1]

        def reshape(data: Tensor) -> Tensor:
            if not only_ones:
                return data.reshape(
                    len(data), *(tail if data.shape[1:] == value.tail else [1] * len(tail))
                )
            sizes = iter([data.shape[dim] for dim in old])
            return data.reshape(len(data), *[1 if size == 1 else next(sizes) for size in tail])

        if only_ones or all(_is_whole_or_one(data, value) for data in value.tensors):
            return value.replaced(reshape, tail)
    return Reshaped(tail, value.dtype, value)


def _is_whole_or_one(data: Tensor, value: Expression) -> bool:
    return data.shape[1:] == value.tail or data.shape[1:].numel() == 1


def _sliced(
    value: Expression, views: Any, tails: list[tuple[int, ...]], keeps_last: bool
) -> list[Any] | None:
    """`views` gives a tensor's list of them, whose shapes are `tails`."""
    if isinstance(value, Joined) and keeps_last:
        parts = [
            _sliced(p, views, [(*tail[:-1], p.tail[-1]) for tail in tails], True)
            for p in value.parts
        ]
        if any(part is None for part in parts):
            return None
        return [
            Joined(tail, value.dtype, own)
            for tail, own in zip(tails, zip(*parts, strict=True), strict=True)
        ]
    if not isinstance(value, Pointwise) or not all(
        _is_whole_or_one(t, value) for t in value.tensors
    ):
        return None
    made = {id(data): views(data) for data in value.tensors if data.shape[1:] == value.tail}

    def piece(k: int, data: Tensor) -> Tensor:
        return (
            made[id(data)][k] if id(data) in made else data.reshape(len(data), *[1] * len(tails[k]))
        )

    return [value.replaced(lambda data, k=k: piece(k, data), tail) for k, tail in enumerate(tails)]  # type: ignore[misc]


def _is_basic(index: Any) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return all(item is None or item is ... or type(item) in (int, slice) for item in items)


@rule(
    """view reshape flatten unflatten squeeze unsqueeze contiguous
    __getitem__ split chunk unbind narrow select"""
)
def view(trace: Trace, call: Call, input: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Lazy) or input.is_computed or call.in_place:
        return None
    if not all(
        map(
            _is_basic,
            [
                tuple(a) if isinstance(a, list | torch.Size) and call.name != "__getitem__" else a
                for a in (*args, *kwargs.values())
            ],
        )
    ):
        return None

    def views(tensor: Tensor) -> list[Tensor]:
        found = call.func(tensor, *args, **kwargs)
        return [found] if isinstance(found, Tensor) else [*found]

    with modes.unobserved():
        whole = torch.empty(input.shape, dtype=input.dtype, device="meta")
        is_single = isinstance(call.func(whole, *args, **kwargs), Tensor)
        shapes = views(whole)
    row = whole.stride(0)
    if not row or any(
        not out.dim() or len(out) != len(whole) or out.stride(0) != row for out in shapes
    ):
        return None
    tails, value = [tuple(out.shape[1:]) for out in shapes], input.expression
    if len(shapes) == 1 and shapes[0].numel() == whole.numel():
        values: Any = [_reshaped(value, tails[0])]
    elif _names_edges(call):
        return None
    else:
        keeps_last = all(
            out.dim() > 1 and (out.shape[-1], out.stride(-1)) == (whole.shape[-1], 1)
            for out in shapes
        )
        if (
            values := _sliced(value, views, tails, keeps_last and _leaves_last(call, whole))
        ) is None:
            return None
    outs = [trace.view(input, each, partial(_pick, views, k)) for k, each in enumerate(values)]
    return outs[0] if is_single else tuple(outs)


def _pick(views: Any, number: int, tensor: Tensor) -> Tensor:
    return views(tensor)[number]


def _names_edges(call: Call) -> bool:
    """Whether an index bounds the first axis, which in a leaf has another length."""
    first = call.args[1] if call.name == "__getitem__" else ...
    first = first[0] if isinstance(first, tuple) else first
    return first is not ... and first != slice(None)


def _leaves_last(call: Call, whole: Tensor) -> bool:
    index = call.args[1] if call.name == "__getitem__" else (...,)
    return isinstance(index, tuple) and ... not in index and len(index) < whole.dim()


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


@rule("stack")
def stack(trace: Trace, call: Call, tensors: Any, dim: int = 0) -> Any:
    """Of towers or heads that compute the same formula, it stacks the nodes' rows."""
    values = [_expression(trace, tensor) for tensor in tensors]
    forms = set()
    for value in values:
        if not isinstance(value, Pointwise) or any(
            t.shape[1:] != value.tail for t in value.tensors
        ):
            return None
        kinds = {
            leaf: input_of((k, leaf.by, leaf.data.dtype)) for k, leaf in enumerate(value.leaves)
        }
        forms.add((substituted(value.formula, kinds), value.tail, value.dtype))
    first: Any = values[0]
    if (
        len(forms) > 1
        or dim % (len(first.tail) + 2) == 0
        or any(len(t) != trace.edges.count for t in tensors)
    ):
        return None
    new = {}
    for leaves in zip(*[value.leaves for value in values], strict=True):  # type: ignore[attr-defined]
        data = torch.stack([leaf.data for leaf in leaves], dim)
        is_safe = all(leaf.is_safe for leaf in leaves)
        new[leaves[0]] = input_of(Leaf(data, leaves[0].by, is_callers=False, is_safe=is_safe))
    return trace.lazy(
        replace(first, formula=substituted(first.formula, new), tail=tuple(data.shape[1:]))
    )


@rule("new_zeros", on_real=True)
@rule("new_ones new_full new_empty new_tensor")
def new(trace: Trace, call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    out = call.func(without_edges(trace, input), *args, **kwargs)
    if call.name == "new_zeros" and not out.requires_grad:
        trace.zeros[id(out)] = out
    return out


@rule("expand_as view_as")
def shaped_as(trace: Trace, call: Call, input: Tensor, other: Tensor) -> Any:
    return None if isinstance(input, Lazy) else getattr(input, call.name[:-3])(other.shape)


@rule("zeros_like ones_like full_like empty_like rand_like randn_like")
def like(trace: Trace, call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return call.func(
        torch.empty(input.shape, dtype=input.dtype, device=input.device), *args, **kwargs
    )
