"""Rules for the functions that compute: elementwise ones, linear maps and sums over a last axis."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import FLOATS, modes, snapshot
from gnnlayers._compiler.expression import Leaf, Pointwise
from gnnlayers._compiler.formula import ONE, Formula, input_of, number, where
from gnnlayers._compiler.formula import call as apply
from gnnlayers._compiler.hoist import mapped, node_leaf, on_nodes, safe_rows
from gnnlayers._compiler.lazy import Lazy
from gnnlayers._compiler.lower import NARROW, summed
from gnnlayers._compiler.program import SHARED
from gnnlayers._compiler.trace import Call, Trace, rule, takes
from gnnlayers.graph import EDGE

# Any other number is an operand, so that a new value needs no new kernel.
_LITERALS = {0, 1, 2, 3, 20, -1, 0.5, -0.5}
_MOST_STEPS, _MOST_LEAVES = 100, 8  # of an argument; a larger one is stored


def _scaled(x: Formula, factor: Any) -> Formula:
    return x if factor in (1, ONE) else x * factor


def _power(x: Formula, exponent: Formula) -> Formula:
    known = {
        1: x,
        2: x * x,
        3: x * x * x,
        -1: ONE / x,
        0.5: apply("sqrt", x),
        -0.5: apply("rsqrt", x),
    }
    return {number(power): value for power, value in known.items()}.get(exponent) or apply(
        "pow", x, exponent
    )


def _clamp(x: Formula, min: Any = None, max: Any = None) -> Formula:
    x = x if min is None else where(apply("gt", min, x), min, x)
    return x if max is None else where(apply("gt", x, max), max, x)


def _elu(x: Formula, alpha: Any = 1, inplace: bool = False) -> Formula:
    return where(apply("gt", x, 0), x, _scaled(apply("expm1", _clamp(x, max=0)), alpha))


def _softplus(x: Formula, beta: Any = ONE, threshold: Any = None) -> Formula | None:
    return apply("softplus", x) if beta == ONE and threshold in (None, number(20)) else None


def _gelu(x: Formula, approximate: str = "none") -> Formula | None:
    return x * (apply("erf", x * 0.5**0.5) + 1) * 0.5 if approximate == "none" else None


def _named(name: str) -> Callable[..., Formula]:
    return lambda x, inplace=False: apply(name, x)


_UNARY = "neg exp expm1 log log1p sqrt rsqrt sin cos tanh sigmoid erf abs sign relu"
_ARITHMETIC: dict[str, Callable[..., Formula | None]] = {
    **{name: _named(name) for name in _UNARY.split()},
    "add": lambda a, other, *, alpha=1: a + _scaled(other, alpha),
    "sub": lambda a, other, *, alpha=1: a - _scaled(other, alpha),
    "__rsub__": lambda a, other: other - a,
    "mul": lambda a, other: a * other,
    "div true_divide": lambda a, other: a / other,
    "__rdiv__": lambda a, other: other / a,
    "reciprocal": lambda x: ONE / x,
    "pow": _power,
    "square": lambda x: x * x,
    "addcmul": lambda a, b, c, *, value=1: a + _scaled(b * c, value),
    "maximum": lambda a, other: apply("maximum", a, other),
    "minimum": lambda a, other: -apply("maximum", -a, -other),
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(
        apply("gt", x, 0), x, x * negative_slope
    ),
    "silu": lambda x, inplace=False: x * apply("sigmoid", x),
    "elu": _elu,
    "gelu": _gelu,
    "softplus": _softplus,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "where": lambda condition, a, other: where(condition, a, other),
}
_COMPARISONS: dict[str, Callable[..., Formula | None]] = {
    "gt": lambda a, other: apply("gt", a, other),
    "ge": lambda a, other: apply("ge", a, other),
    "lt": lambda a, other: apply("gt", other, a),
    "le": lambda a, other: apply("ge", other, a),
    "eq __eq__": lambda a, other: apply("eq", a, other),
    "ne": lambda a, other: ONE - apply("eq", a, other),
}
_BUILDERS = {
    name: (build, table is _COMPARISONS)
    for table in (_ARITHMETIC, _COMPARISONS)
    for names, build in table.items()
    for name in names.split()
}


def is_plain(value: Any) -> bool:
    return type(value) in modes.PLAIN and value.layout == torch.strided and not value.is_complex()


def without_edges(trace: Trace, value: Any, axes: int = 0) -> Any:
    """On such stand-ins torch itself says what shape and type a result has, or what is wrong."""
    if isinstance(value, Lazy):
        return torch.empty((0, *value.shape[1:]), dtype=value.dtype, device=value.device)
    has_edges = (
        isinstance(value, Tensor) and value.dim() == axes > 0 and len(value) == trace.edges.count
    )
    return value.detach()[:0] if has_edges else value


class _Result(NamedTuple):
    tail: tuple[int, ...]
    dtype: torch.dtype


def _result_of(
    trace: Trace, call: Call, tensors: list[Tensor], axes: int, compares: bool
) -> _Result | None:
    """None if torch would refuse the call, which it then does with the real shapes."""
    first, shapes = tensors[0], [tensor.shape for tensor in tensors]
    widest = max(shapes, key=torch.Size.numel)
    is_usual = first.dtype in FLOATS and len(widest) == axes and widest[0] == trace.edges.count
    for tensor, shape in zip(tensors, shapes, strict=True):
        is_usual = is_usual and (tensor.dtype, tensor.device) == (first.dtype, first.device)
        is_usual = is_usual and all(
            a in (1, b) for a, b in zip(shape[::-1], widest[::-1], strict=False)
        )
    if is_usual and not (compares or modes.any_autocast() or call.name in ("where", "masked_fill")):
        return _Result(tuple(widest[1:]), first.dtype)
    try:
        out = call.run(lambda value: without_edges(trace, value, axes))
    except (TypeError, RuntimeError):
        return None
    return _Result(tuple(out.shape[1:]), out.dtype)


def _hoisted(trace: Trace, call: Call, tensors: list[Tensor], axes: int) -> Pointwise | None:
    """The very function on the nodes, if it reads one end and constants."""
    leaves = {id(t): node_leaf(trace.edges, t.current()) for t in tensors if isinstance(t, Lazy)}
    ends = {None if leaf is None else leaf.by for leaf in leaves.values()}
    has_edges = any(id(t) not in leaves and t.dim() == axes and len(t) != 1 for t in tensors)
    if has_edges or len(ends) > 1 or (by := ends.pop()) is None:
        return None

    def rows(value: Any) -> Any:
        if (leaf := leaves.get(id(value))) is None:
            return value
        data = safe_rows(trace.edges, leaf)
        return snapshot(data, *tensors) if leaf.is_callers else data

    return on_nodes(call.run(rows), by)


def _formula(
    trace: Trace, value: Any, out: _Result, wide: torch.dtype, parts: list[Pointwise]
) -> Any:
    if isinstance(value, Lazy):
        part = value.current()
        # What is narrower than the result would be computed again for each column.
        fits = isinstance(part, Pointwise) and (part.leaf is not None or part.tail == out.tail)
        if not (
            isinstance(part, Pointwise)
            and fits
            and part.size <= _MOST_STEPS
            and len(part.leaves) <= _MOST_LEAVES
        ):
            part = value.computed()
        parts.append(part)
        return part.formula
    if type(value) in (int, float):
        if value in _LITERALS:
            return number(value)
        value = torch.full((), value, dtype=wide, device=trace.edges.device)
    if not isinstance(value, Tensor):
        return value
    data = value.to(
        trace.edges.device, value.dtype if value.dtype in (*FLOATS, torch.bool) else wide
    )
    data = data[(None,) * missing] if (missing := len(out.tail) + 1 - data.dim()) else data
    return input_of(Leaf(data, SHARED if len(data) == 1 else EDGE))


@rule(" ".join(_BUILDERS))
def pointwise(trace: Trace, call: Call, *args: Any, **kwargs: Any) -> Any:
    build, compares = _BUILDERS[call.name]
    if call.func is Tensor.where:
        args = (*args[1:2], *args[:1], *args[2:])
    given = [*args, *kwargs.values()]
    tensors = [value for value in given if isinstance(value, Tensor)]
    axes, first = max(tensor.dim() for tensor in tensors), call.args[0] if call.args else None
    if not all(
        tensor.dim() == axes if isinstance(tensor, Lazy) else is_plain(tensor) for tensor in tensors
    ):
        return None
    if call.in_place and (not isinstance(first, Lazy) or first.is_computed or first.has_aliases):
        return None
    if not takes(build, len(args), *kwargs) or any(isinstance(value, complex) for value in given):
        return None
    out = _result_of(trace, call, tensors, axes, compares)
    if out is None or not (compares or out.dtype in FLOATS):
        return None
    if call.in_place and out != (first.shape[1:], first.dtype):  # type: ignore[union-attr]
        return None

    value = None if compares else _hoisted(trace, call, tensors, axes)
    if value is None:
        wide = torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
        parts: list[Pointwise] = []
        formulas = [_formula(trace, each, out, wide, parts) for each in given]
        if (
            formula := build(
                *formulas[: len(args)], **dict(zip(kwargs, formulas[len(args) :], strict=True))
            )
        ) is None:
            return None
        value = Pointwise(
            out.tail, out.dtype, formula, 3 * sum(part.size for part in parts) // 2 + 2
        )
    if isinstance(first, Lazy) and call.in_place:
        first.expression, first.value = value, None
    return trace.lazy(value) if not call.in_place else first


@rule("dropout alpha_dropout")
def dropout(
    trace: Trace,
    call: Call,
    input: Any,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Any:
    """One that draws is left to torch, and so takes the numbers that PyG's would."""
    return (
        input
        if call.func is not torch.dropout and 0 <= p <= 1 and (p == 0 or not training)
        else None
    )


@rule("detach")
def detach(trace: Trace, call: Call, input: Lazy) -> Any:
    return None if call.in_place else trace.lazy(input.current().replaced(Tensor.detach))


@rule("to float double half bfloat16 type_as")
def cast(trace: Trace, call: Call, input: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Lazy):
        return call.run(lambda value: without_edges(trace, value))
    out, value = call.run(lambda value: without_edges(trace, value)), input.current()
    if out.device != input.device or len(args) + len(kwargs) > 1:
        return None
    if out.dtype == input.dtype:
        return input
    # A cast down has to round, which a formula never does.
    widens = out.dtype in FLOATS and out.itemsize > input.dtype.itemsize
    return (
        trace.lazy(replace(value, dtype=out.dtype))
        if widens and isinstance(value, Pointwise)
        else None
    )


@rule("linear")
def linear(trace: Trace, call: Call, input: Any, weight: Any, bias: Any = None) -> Any:
    constants = [weight] if bias is None else [weight, bias]
    if not isinstance(input, Lazy) or input.dim() < 2 or not all(map(is_plain, constants)):
        return None
    if weight.dim() != 2 or weight.shape[1] != input.shape[-1] or not weight.numel():
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    dtype = input.dtype
    if modes.any_autocast() or any((t.dtype, t.device) != (dtype, input.device) for t in constants):
        dtype = torch.nn.functional.linear(without_edges(trace, input), weight, bias).dtype
    weight, bias, value = (
        weight.to(dtype),
        bias if bias is None else bias.to(dtype),
        input.current(),
    )
    with modes.without_autocast():
        is_wide = isinstance(value, Pointwise) and math.prod(value.tail) > NARROW
        if (
            isinstance(value, Pointwise)
            and is_wide
            and len(weight) == 1
            and not node_leaf(trace.edges, value)
        ):
            factors = input_of(Leaf(weight.view(*[1] * len(value.tail), -1), SHARED))
            out = summed(trace.edges, replace(value, formula=value.formula * factors, dtype=dtype))[
                ..., None
            ]
            return out if bias is None else out + bias
        return trace.lazy(mapped(trace.edges, value, weight, bias))


@rule("matmul mm")
def matmul(trace: Trace, call: Call, input: Any, other: Any) -> Any:
    is_matrix = is_plain(other) and other.dim() == 2 and (call.name == "matmul" or input.dim() == 2)
    return linear(trace, call, input, other.T) if is_matrix else None


def _is_last(dim: Any, input: Tensor) -> bool:
    return input.dim() > 1 and (dim if isinstance(dim, list | tuple) else [dim]) in (
        [-1],
        [input.dim() - 1],
        (-1,),
    )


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
    if (
        not isinstance(input, Lazy)
        or type(dim) is not int
        or dim % input.dim() == 0
        or not all(map(is_plain, others))
    ):
        return None
    value = _hoisted(trace, call, [input, *others], input.dim())
    return value and trace.lazy(value)


@rule("sum mean")
def total(trace: Trace, call: Call, input: Lazy, dim: Any, keepdim: bool = False) -> Any:
    value = input.current()
    if (
        not (_is_last(dim, input) and isinstance(value, Pointwise) and value.dtype in FLOATS)
        or input.is_computed
    ):
        return None
    dtype = call.run(lambda each: without_edges(trace, each)).dtype
    out = summed(trace.edges, replace(value, dtype=dtype))
    out = out if call.name == "sum" else out / value.tail[-1]
    return out[..., None] if keepdim else out
