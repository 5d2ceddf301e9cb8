"""Torch's elementwise functions as formulas. A builder may give None to pass."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gnnlayers._compiler.formula import (
    ONE,
    Formula,
    gradients,
    input_of,
    inputs,
    number,
    substituted,
    where,
)
from gnnlayers._compiler.formula import call as apply

# Any other number is an operand, so that a new value needs no new kernel.
LITERALS = {0, 1, 2, 3, 20, -1, 0.5, -0.5}


@functools.lru_cache(4096)
def takes(function: Any, count: int, *names: str) -> bool:
    """Whether it can be called with so many arguments, and these keywords."""
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


class Builder(NamedTuple):
    build: Callable[..., Formula | None]
    compares: bool = False

    def formula(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Formula | None:
        return self.build(*args, **kwargs) if takes(self.build, len(args), *kwargs) else None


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


def _lerp(a: Formula, end: Formula, weight: Formula) -> Formula:
    """From the nearer end, so that a weight of 0 or 1 gives that end."""
    is_near = apply("gt", 0.5, apply("abs", weight))
    return where(is_near, a + weight * (end - a), end - (end - a) * (ONE - weight))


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
    "lerp": _lerp,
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
BUILDERS = {
    name: Builder(build, table is _COMPARISONS)
    for table in (_ARITHMETIC, _COMPARISONS)
    for names, build in table.items()
    for name in names.split()
}


def _backward_of(build: Callable[..., Formula | None]) -> Callable[..., Formula | None]:
    def backward(grad: Formula, x: Formula, *args: Any, **kwargs: Any) -> Formula | None:
        # The gradient may be made of x too, and yet is a constant here.
        if (result := build(input_of(None), *args, **kwargs)) is None:
            return None
        found = gradients([(result, grad)])[None]
        return substituted(found, {key: input_of(key) for key in inputs([found])} | {None: x})

    return backward


def _zero(*_: Any, **__: Any) -> Formula:
    return number(0)


def _elu_backward(
    grad: Formula, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Formula
) -> Formula | None:
    slope = x + alpha if is_result else _scaled(apply("exp", x), alpha)
    return where(apply("ge", 0, x), grad * slope, grad) if scale == input_scale == ONE else None


# Torch's dispatcher has these too, or has them with other arguments.
_ATEN: dict[str, Callable[..., Formula | None]] = {
    "clone": lambda x, *, memory_format=None: x,
    "copy": lambda x, source: source,
    "fill": lambda x, value: value,
    **dict.fromkeys(["zeros", "zeros_like", "empty", "empty_like", "empty_strided"], _zero),
    "rsub": lambda a, other: other - a,
    "elu": lambda x, alpha=1: _elu(x, alpha),
    "elu_backward": _elu_backward,
    "threshold_backward": lambda grad, x, least: where(apply("ge", least, x), 0, grad),
    "leaky_relu_backward": lambda grad, x, slope, is_result: where(
        apply("gt", x, 0), grad, grad * slope
    ),
    "sigmoid_backward": lambda grad, y: grad * (ONE - y) * y,
    "tanh_backward": lambda grad, y: grad * (ONE - y * y),
    "native_dropout_backward": lambda grad, mask, scale: grad * mask * scale,
    **{
        f"{name}_backward": _backward_of(_ARITHMETIC[name]) for name in ("silu", "gelu", "softplus")
    },
}


def aten_builder(op: Any) -> Builder | None:
    """Of an op of the dispatcher, in place or not, whose numbers are given as formulas."""
    if getattr(op, "namespace", None) != "aten":
        return None
    name = op.overloadpacket.__name__.removesuffix("_")
    return Builder(_ATEN[name]) if name in _ATEN else BUILDERS.get(name)
