"""Elementwise formulas, their derivatives, and each function's form in torch and in CUDA."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

_ENDS = "input", "number"  # which have no arguments
CUDA_TYPES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "uint8_t",
}


class Formula(tuple[Any, ...]):
    """A function's name and its arguments; or ("input", key), or ("number", its repr)."""

    __slots__ = ()

    def __add__(self, other: Any) -> "Formula":
        return call("add", self, other)

    def __sub__(self, other: Any) -> "Formula":
        return call("sub", self, other)

    def __mul__(self, other: Any) -> "Formula":
        return call("mul", self, other)

    def __truediv__(self, other: Any) -> "Formula":
        return call("div", self, other)

    def __neg__(self) -> "Formula":
        return call("neg", self)

    @property
    def arguments(self) -> tuple["Formula", ...]:
        return () if self[0] in _ENDS else self[1:]


def number(value: float) -> Formula:
    return Formula(("number", repr(float(value))))


def input_of(key: Any) -> Formula:
    return Formula(("input", key))


def call(name: str, *arguments: Any) -> Formula:
    return Formula((name, *[a if isinstance(a, Formula) else number(a) for a in arguments]))


def where(condition: Formula, chosen: Any, other: Any = 0) -> Formula:
    return call("where", condition, chosen, other)


ONE = number(1)


class Function(NamedTuple):
    in_torch: Callable[..., Any]
    in_cuda: str  # of the arguments {0}, {1}, ...
    # Of the gradient, the result and the arguments: each argument's gradient, or None.
    backward: Callable[..., tuple[Formula | None, ...]] = lambda g, y, *xs: (None,) * len(xs)


def _of_extreme(g: Formula, wins: Formula, ties: Formula) -> Formula:
    return where(ties, g * 0.5, where(wins, g))


def _of_power(g: Formula, y: Formula, x: Formula, p: Formula) -> tuple[Formula, Formula]:
    by_base = where(call("eq", p, 0), 0, g * p * call("pow", x, p - 1))
    return by_base, where(call("eq", x, 0), 0, g * y * call("log", x))


def _as_float(compare: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: compare(a, b).to(a.dtype)


# A comparison gives 0 or 1. At a kink, each derivative is the one that torch takes.
FUNCTIONS = {
    "add": Function(torch.add, "{0} + {1}", lambda g, y, a, b: (g, g)),
    "sub": Function(torch.sub, "{0} - {1}", lambda g, y, a, b: (g, -g)),
    "mul": Function(torch.mul, "{0} * {1}", lambda g, y, a, b: (g * b, g * a)),
    "div": Function(torch.div, "{0} / {1}", lambda g, y, a, b: (g / b, -g * (y / b))),
    "pow": Function(torch.pow, "pow({0}, {1})", _of_power),
    "neg": Function(torch.neg, "-{0}", lambda g, y, x: (-g,)),
    "exp": Function(torch.exp, "quick_exp({0})", lambda g, y, x: (g * y,)),
    "expm1": Function(torch.expm1, "expm1({0})", lambda g, y, x: (g * (y + 1),)),
    "log": Function(torch.log, "log({0})", lambda g, y, x: (g / x,)),
    "log1p": Function(torch.log1p, "log1p({0})", lambda g, y, x: (g / (x + 1),)),
    "sqrt": Function(torch.sqrt, "sqrt({0})", lambda g, y, x: (g / (y * 2),)),
    "rsqrt": Function(torch.rsqrt, "rsqrt({0})", lambda g, y, x: (g * (y * y * y) * -0.5,)),
    "sin": Function(torch.sin, "sin({0})", lambda g, y, x: (g * call("cos", x),)),
    "cos": Function(torch.cos, "cos({0})", lambda g, y, x: (-g * call("sin", x),)),
    "tanh": Function(torch.tanh, "tanh({0})", lambda g, y, x: (g * (ONE - y * y),)),
    "sigmoid": Function(torch.sigmoid, "sigmoid({0})", lambda g, y, x: (g * (ONE - y) * y,)),
    "erf": Function(
        torch.erf, "erf({0})", lambda g, y, x: (g * call("exp", -(x * x)) * (2 / math.pi**0.5),)
    ),
    "softplus": Function(
        torch.nn.functional.softplus,
        "softplus({0})",
        lambda g, y, x: (where(call("gt", x, 20), g, g * call("sigmoid", x)),),
    ),
    "abs": Function(torch.abs, "fabs({0})", lambda g, y, x: (g * call("sign", x),)),
    "relu": Function(torch.relu, "{0} <= 0 ? 0 : {0}", lambda g, y, x: (call("if_above", g, y),)),
    # The first argument, unless the second is at most 0.
    "if_above": Function(
        lambda g, y: torch.ops.aten.threshold_backward(g, y, 0),
        "{1} <= 0 ? 0 : {0}",
        lambda g, _, a, y: (call("if_above", g, y), None),
    ),
    "maximum": Function(
        torch.maximum,
        "most({0}, {1})",
        lambda g, y, a, b: tuple(
            _of_extreme(g, call("gt", p, q), call("eq", a, b)) for p, q in ((a, b), (b, a))
        ),
    ),
    "where": Function(
        lambda c, a, b: torch.where(c != 0, a, b),
        "{0} != 0 ? {1} : {2}",
        lambda g, y, c, a, b: (None, where(c, g), where(c, 0, g)),
    ),
    "sign": Function(torch.sign, "A({0} > 0) - A({0} < 0)"),
    "gt": Function(_as_float(torch.gt), "A({0} > {1})"),
    "ge": Function(_as_float(torch.ge), "A({0} >= {1})"),
    "eq": Function(_as_float(torch.eq), "A({0} == {1})"),
}


def steps(formulas: Iterable[Formula]) -> list[Formula]:
    """Each distinct part once, behind its arguments."""
    found: dict[Formula, None] = {}
    for formula in formulas:
        _visit(formula, found)
    return [*found]


def _visit(formula: Formula, found: dict[Formula, None]) -> None:
    if formula not in found:
        if formula[0] not in _ENDS:
            for argument in formula[1:]:
                _visit(argument, found)
        found[formula] = None


def inputs(formulas: Iterable[Formula]) -> list[Any]:
    return [step[1] for step in steps(formulas) if step[0] == "input"]


def substituted(formula: Formula, new: Mapping[Any, Formula]) -> Formula:
    """With these formulas for its inputs."""
    done: dict[Formula, Formula] = {}
    for step in steps([formula]):
        if step[0] in _ENDS:
            done[step] = new[step[1]] if step[0] == "input" else step
        else:
            done[step] = Formula((step[0], *map(done.__getitem__, step[1:])))
    return done[formula]


def gradients(seeds: Iterable[tuple[Formula, Formula]]) -> dict[Any, Formula]:
    """Of the sum of `formula * gradient` over these pairs, by each input that it depends on."""
    terms: dict[Formula, list[Formula]] = {}
    for formula, gradient in seeds:
        terms.setdefault(formula, []).append(gradient)
    found = {}
    for step in reversed(steps([*terms])):
        if step not in terms or step[0] == "number":
            continue
        total = functools.reduce(Formula.__add__, terms[step])
        if step[0] == "input":
            found[step[1]] = total
            continue
        parts = FUNCTIONS[step[0]].backward(total, step, *step.arguments)
        for argument, part in zip(step.arguments, parts, strict=True):
            if part is not None:
                terms.setdefault(argument, []).append(part)
    return found


def evaluate(
    order: list[Formula], read: Callable[[Any], Any], like: torch.Tensor
) -> dict[Formula, Any]:
    """The value in torch of each of these `steps`. Numbers get the type and device of `like`."""
    values: dict[Formula, Any] = {}
    for step in order:
        if step[0] == "input":
            values[step] = read(step[1])
        elif step[0] == "number":
            values[step] = like.new_full((), float(step[1]))
        else:
            values[step] = FUNCTIONS[step[0]].in_torch(*[values[a] for a in step.arguments])
    return values


def _literal(text: str) -> str:
    special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "INFINITY * 0"}
    return f"A({special.get(text) or float(text).hex()})"


def in_cuda(
    formulas: Iterable[Formula], read: Callable[[Any], str], prefix: str = "s"
) -> tuple[list[str], dict[Formula, str]]:
    """A statement for each of their `steps`, which computes in the type `A`; and their names."""
    lines, names = [], dict[Formula, str]()
    for step in steps(formulas):
        if step[0] in _ENDS:
            value = read(step[1]) if step[0] == "input" else _literal(step[1])
        else:
            value = FUNCTIONS[step[0]].in_cuda.format(*[names[a] for a in step.arguments])
        names[step] = f"{prefix}{len(names)}"
        lines.append(f"const A {names[step]} = {value};")
    return lines, names
