"""Torch's elementwise functions as formulas. A builder may give None to pass."""

from collections.abc import Callable
from typing import Any

from gnnlayers._compiler.formula import ONE, Formula, number, where
from gnnlayers._compiler.formula import call as apply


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
BUILDERS = {
    name: (build, table is _COMPARISONS)
    for table in (_ARITHMETIC, _COMPARISONS)
    for names, build in table.items()
    for name in names.split()
}
