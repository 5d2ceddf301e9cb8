"""Rules for the functions that compute: elementwise ones, linear maps and sums over an axis."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import FLOATS, modes, snapshot
from gnnlayers._compiler.builders import BUILDERS, LITERALS, takes
from gnnlayers._compiler.dense import FASTER
from gnnlayers._compiler.expression import Leaf, Pointwise, Summed
from gnnlayers._compiler.formula import input_of, number
from gnnlayers._compiler.hoist import mapped, node_leaf, on_nodes, safe_rows
from gnnlayers._compiler.lazy import Lazy
from gnnlayers._compiler.lower import NARROW, summed
from gnnlayers._compiler.program import SHARED
from gnnlayers._compiler.trace import Call, Trace, rule
from gnnlayers.graph import EDGE

_MOST_STEPS, _MOST_LEAVES = 100, 8  # of an argument; a larger one is stored


def is_plain(value: Any) -> bool:
    return type(value) in modes.PLAIN and value.layout == torch.strided and not value.is_complex()


def without_edges(trace: Trace, value: Any, axes: int = 0) -> Any:
    """On such stand-ins torch itself says what shape and type a result has, or what is wrong."""
    if isinstance(value, Lazy):
        return torch.empty((0, *value.shape[1:]), dtype=value.dtype, device=value.device)
    has_rows = isinstance(value, Tensor) and value.dim() == axes > 0
    return value.detach()[:0] if has_rows and len(value) == trace.edges.count else value


class _Result(NamedTuple):
    tail: tuple[int, ...]
    dtype: torch.dtype


def _result_of(trace: Trace, call: Call, tensors: list[Tensor], asks_torch: bool) -> _Result | None:
    """None if torch would refuse the call, which it then does with the real shapes."""
    first, shapes = tensors[0], {tensor.shape for tensor in tensors}
    axes, widest = max(map(len, shapes)), max(shapes, key=torch.Size.numel)
    is_usual = first.dtype in FLOATS and len(widest) == axes and widest[0] == trace.edges.count
    is_usual = is_usual and len({(tensor.dtype, tensor.device) for tensor in tensors}) == 1
    for shape in shapes - {widest}:
        sizes = zip(shape[::-1], widest[::-1], strict=False)
        is_usual = is_usual and all(own in (1, size) for own, size in sizes)
    if is_usual and not (asks_torch or modes.any_autocast()):
        return _Result(tuple(widest[1:]), first.dtype)
    try:
        out = call.run(lambda value: without_edges(trace, value, axes))
    except (TypeError, RuntimeError):
        return None
    return _Result(tuple(out.shape[1:]), out.dtype)


def _hoisted(trace: Trace, call: Call, tensors: list[Tensor], axes: int) -> Pointwise | None:
    """The very function on the nodes, if it reads one end and constants."""
    leaves, by = {}, None
    for tensor in tensors:
        if isinstance(tensor, Lazy):
            leaf = node_leaf(trace.edges, tensor.current())
            if leaf is None or by not in (None, leaf.by):
                return None
            leaves[id(tensor)], by = leaf, leaf.by
        elif tensor.dim() == axes and len(tensor) != 1:
            return None
    assert by is not None

    def rows(value: Any) -> Any:
        if (leaf := leaves.get(id(value))) is None:
            return value
        data = safe_rows(trace.edges, leaf)
        return snapshot(data, *tensors) if leaf.is_callers else data

    return on_nodes(call._replace(func=FASTER.get(call.func, call.func)).run(rows), by)


def _inlined(lazy: Lazy, out: _Result) -> Pointwise:
    part = lazy.current()
    if (
        not isinstance(part, Pointwise)
        or part.size > _MOST_STEPS
        or len(part.leaves) > _MOST_LEAVES
    ):
        return lazy.computed()
    # What is narrower than the result would be computed again for each column.
    return part if part.leaf is not None or part.tail == out.tail else lazy.computed()


def _constant(value: Any, out: _Result, device: torch.device, wide: torch.dtype) -> Any:
    """A number or a real tensor as a formula. Any other argument stays what it is."""
    if isinstance(value, Real) and not isinstance(value, bool):
        if value in LITERALS:
            return number(float(value))
        value = torch.full((), float(value), dtype=wide, device=device)
    if not isinstance(value, Tensor):
        return value
    data = value.to(device, value.dtype if value.dtype in (*FLOATS, torch.bool) else wide)
    data = data[(None,) * missing] if (missing := len(out.tail) + 1 - data.dim()) else data
    return input_of(Leaf(data, SHARED if len(data) == 1 else EDGE))


def _built(trace: Trace, build: Any, args: Any, kwargs: Any, out: _Result) -> Pointwise | None:
    given, size = [*args, *kwargs.values()], 2
    is_double = any(getattr(each, "dtype", None) is torch.float64 for each in given)
    wide = torch.float64 if is_double else torch.float32
    for place, value in enumerate(given):
        if isinstance(value, Lazy):
            part = _inlined(value, out)
            given[place], size = part.formula, size + 3 * part.size // 2
        else:
            given[place] = _constant(value, out, trace.edges.device, wide)
    formula = build(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
    return None if formula is None else Pointwise(out.tail, out.dtype, formula, size)


def _has_usual_arguments(call: Call, given: list[Any], axes: int) -> bool:
    # With tensors for bounds, torch's clamp has its own rules for the gradients at a tie.
    if is_clamp := call.name.startswith(("clamp", "clip")):
        given = [given[0], *[bound for bound in given[1:] if bound is not None]]
    for place, value in enumerate(given):
        if isinstance(value, Tensor):
            fits = value.dim() == axes if isinstance(value, Lazy) else is_plain(value)
            if not fits or (is_clamp and place):
                return False
        elif not isinstance(value, Real | str):
            return False
    return True


def _is_narrow_and_stored(tensors: list[Tensor], out: _Result, call: Call) -> bool:
    """Beside a real tensor of its own size, as in a softmax, a narrow formula would save nothing.
    A product may yet be a weighted sum."""
    return (
        math.prod(out.tail) <= NARROW
        and call.name != "mul"
        and any(type(t) is not Lazy and t.shape[1:] == out.tail and len(t) > 1 for t in tensors)
    )


@rule(" ".join(BUILDERS))
def pointwise(trace: Trace, call: Call, *args: Any, **kwargs: Any) -> Any:
    build, compares = BUILDERS[call.name]
    if call.func is Tensor.where:
        args = (*args[1:2], *args[:1], *args[2:])
    given = [*args, *kwargs.values()]
    tensors = [value for value in given if isinstance(value, Tensor)]
    axes, first = max([len(tensor.shape) for tensor in tensors]), given[0]
    if not (takes(build, len(args), *kwargs) and _has_usual_arguments(call, given, axes)):
        return None
    if call.in_place and (not isinstance(first, Lazy) or first.is_computed or first.has_aliases):
        return None
    out = _result_of(trace, call, tensors, compares or call.name in ("where", "masked_fill"))
    if out is None or not (compares or out.dtype in FLOATS):
        return None
    if _is_narrow_and_stored(tensors, out, call):
        return None
    if call.in_place and out != (first.shape[1:], first.dtype):
        return None

    value = None if compares else _hoisted(trace, call, tensors, axes)
    if (value := value or _built(trace, build, args, kwargs, out)) is None:
        return None
    value = value.replaced(Tensor.detach) if compares else value
    if not call.in_place:
        return trace.lazy(value)
    first.expression, first.value = value, None
    return first


@rule("dropout alpha_dropout")
def dropout(
    trace: Trace, call: Call, input: Any, *, p: float, training: bool, inplace: bool
) -> Any:
    """One that draws is left to torch, and so takes the numbers that PyG's would."""
    return input if 0 <= p <= 1 and (p == 0 or not training) else None


@rule("detach")
def detach(trace: Trace, call: Call, input: Lazy) -> Any:
    if call.in_place or input.is_computed:
        return None
    return trace.view(input, input.expression.replaced(Tensor.detach), Tensor.detach)


@rule("to float double half bfloat16 type_as")
def cast(trace: Trace, call: Call, input: Any, other: Any = None, *, dtype: Any = None) -> Any:
    out = call.run(lambda value: without_edges(trace, value))
    if not isinstance(input, Lazy):
        return out
    if (out.device, out.dtype) == (input.device, input.dtype):
        return input
    # A cast down has to round, which a formula never does.
    widens = (
        out.device == input.device and out.dtype in FLOATS and out.itemsize > input.dtype.itemsize
    )
    if not widens or not isinstance(value := input.current(), Pointwise):
        return None
    return trace.lazy(replace(value, dtype=out.dtype))


def _dot(trace: Trace, value: Any, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """A linear map to one number, as an attention's score is, needs no stored input."""
    is_wide = isinstance(value, Pointwise) and math.prod(value.tail) > NARROW
    if not is_wide or len(weight) > 1 or node_leaf(trace.edges, value):
        return None
    factors = input_of(Leaf(weight.view(*[1] * len(value.tail), -1), SHARED))
    terms = replace(value, formula=value.formula * factors, dtype=weight.dtype)
    out = summed(trace.edges, terms).unsqueeze(-1)
    return out if bias is None else out + bias


@rule("linear")
def linear(trace: Trace, call: Call, input: Any, weight: Any, bias: Any = None) -> Any:
    constants = [weight] if bias is None else [weight, bias]
    if not isinstance(input, Lazy) or input.dim() < 2 or not all(map(is_plain, constants)):
        return None
    if weight.dim() != 2 or weight.shape[1] != input.shape[-1] or not weight.numel():
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    dtype, value = input.dtype, input.current()
    if modes.any_autocast() or any((t.dtype, t.device) != (dtype, input.device) for t in constants):
        dtype = torch.nn.functional.linear(without_edges(trace, input), weight, bias).dtype
    weight, bias = weight.to(dtype), bias if bias is None else bias.to(dtype)
    with modes.without_autocast():
        out = _dot(trace, value, weight, bias)
        return trace.lazy(mapped(trace.edges, value, weight, bias)) if out is None else out


@rule("matmul mm")
def matmul(trace: Trace, call: Call, input: Any, other: Any) -> Any:
    is_matrix = is_plain(other) and other.dim() == 2 and (call.name == "matmul" or input.dim() == 2)
    return linear(trace, call, input, other.T) if is_matrix else None


# Functions that keep rows apart unless their dim is the first; and that dim, of their arguments.
_ALONG: dict[str, Callable[..., Any]] = {
    "normalize": lambda input, p=2, dim=1, eps=0, out=None: dim,
    "softmax log_softmax sum mean amax amin": lambda input, dim=None, *_, **__: dim,
    "norm linalg_norm linalg_vector_norm": lambda input, p=2, dim=None, *_, **__: dim,
    "layer_norm": lambda input, normalized_shape, *_, **__: -len(normalized_shape),
}
_DIM_OF = {name: dim_of for names, dim_of in _ALONG.items() for name in names.split()}


@rule(" ".join(_DIM_OF))
def along_a_row(trace: Trace, call: Call, input: Any, *args: Any, **kwargs: Any) -> Any:
    dim = _DIM_OF[call.name](input, *args, **kwargs)
    others = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    keeps_rows = isinstance(input, Lazy) and type(dim) is int and dim % input.dim() != 0
    if not (keeps_rows and all(map(is_plain, others))):
        return None
    value = _hoisted(trace, call, [input, *others], input.dim())
    return value and trace.lazy(value)


@rule("sum mean")
def total(trace: Trace, call: Call, input: Lazy, dim: Any, keepdim: bool = False) -> Any:
    value, dims = input.current(), [*dim] if isinstance(dim, list | tuple) else [dim]
    if input.is_computed or not (isinstance(value, Pointwise) and value.dtype in FLOATS):
        return None
    if len(dims) != 1 or type(dims[0]) is not int or (dim := dims[0] % input.dim()) == 0:
        return None
    like = call.run(lambda each: without_edges(trace, each))
    value, size = replace(value, dtype=like.dtype), input.shape[dim]
    if dim == input.dim() - 1:
        out = summed(trace.edges, value)
        out = out if call.name == "sum" else out / size
        return out[..., None] if keepdim else out
    if keepdim or call.name == "mean" or like.dtype != input.dtype:
        return None
    return trace.lazy(Summed(tuple(like.shape[1:]), like.dtype, value, dim))
