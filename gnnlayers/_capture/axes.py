"""Which axes are padded, and where their live rows are.

A step runs once plainly and once padded. An axis is padded if its two sizes differ, and that pair
of sizes names it. Each of the inputs' axes gains another prime number of rows, so pairs do not
coincide, and a size or a number that the step works out from them can be traced back.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gnnlayers._capture.refusal import Refusal

_POWERS, _OFFSETS = (1, -1, 0.5, -0.5, 2, -2), (0, -1, 1)
# From this gap on, a size is unlikely to pass for a multiple of it by chance.
_LEAST_GAP = 31


class Span(NamedTuple):
    """A run of live rows, with its padding behind it."""

    base: int  # which of the arguments' axes it follows, or which selection's
    scale: int = 1
    extra: int = 0

    def length(self, sizes: Any) -> Any:
        size = sizes[self.base] if self.scale else 0
        size = size if self.scale == 1 else size * self.scale
        return size + self.extra if self.extra else size


Axis = tuple[Span, ...]  # several spans after a `cat`; none if the axis is not padded


def fixed(size: int) -> Span:
    return Span(0, 0, size)


def length(axis: Axis, sizes: Any) -> Any:
    first, *rest = [span.length(sizes) for span in axis]
    return sum(rest, first)


def joined(spans: Sequence[Span]) -> Axis:
    """Rows without padding belong to the span behind them."""
    axis, lead = [], 0
    for span in spans:
        if span.scale:
            axis.append(span._replace(extra=span.extra + lead))
        lead = 0 if span.scale else lead + span.extra
    return (*axis, fixed(lead)) if axis and lead else tuple(axis)


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


class Formula(NamedTuple):
    """`factor * (live rows + offset) ** power`."""

    axis: Axis
    factor: float
    offset: int
    power: float

    def of(self, rows: Any) -> Any:
        value = rows + self.offset if self.offset else rows
        value = value if self.power == 1 else value**self.power
        return value if self.factor == 1 else value * self.factor


class Axes:
    def __init__(self) -> None:
        self.sizes, self.capacities = list[int](), list[int]()  # of those that others follow
        self.limits: set[tuple[Span, Span]] = set()  # the first may have no more live rows
        self._named: dict[tuple[int, int], Axis] = {}

    def add(self, size: int, most: int = 0) -> Axis:
        """A sum of many graphs' sizes varies by about its root. The `most` that was seen fits too,
        unless it is far larger."""
        room = int(0.03 * size + 3 * math.sqrt(size)) + (most - size) * (size < most <= 1.5 * size)
        taken = {*map(operator.sub, self.capacities, self.sizes)}
        primes = filter(_is_prime, itertools.count(max(room, _LEAST_GAP)))
        self.sizes.append(size)
        self.capacities.append(size + next(gap for gap in primes if gap not in taken))
        self.declare(axis := (Span(len(self.sizes) - 1),))
        return axis

    def allow(self, live: Sequence[int], least: Sequence[int]) -> bool:
        """Whether the first axes may have so many live rows."""
        if not all(map(operator.le, least, live)) or any(map(operator.gt, live, self.capacities)):
            return False
        return all(
            first.length(live) <= second.length(live)
            for first, second in self.limits
            if all(span.base < len(live) or not span.scale for span in (first, second))
        )

    def pair(self, axis: Axis) -> tuple[int, int]:
        return length(axis, self.sizes), length(axis, self.capacities)

    def declare(self, axis: Axis) -> None:
        if axis and self._named.setdefault(self.pair(axis), axis) != axis:
            raise Refusal("lays out the same number of nodes or edges in two ways")

    def of(self, plain: int, padded: int) -> Axis:
        if plain == padded:
            return ()
        if (plain, padded) not in self._named:
            for base, (size, capacity) in enumerate(zip(self.sizes, self.capacities, strict=True)):
                scale, rest = divmod(padded - plain, capacity - size)
                if scale > 0 and not rest and abs(extra := plain - scale * size) <= 2:
                    self.declare((Span(base, scale, extra),))
                    break
            else:
                raise Refusal("works out a shape from the number of nodes or edges")
        return self._named[plain, padded]

    def of_shape(self, plain: Sequence[int], padded: Sequence[int]) -> list[Axis]:
        return [self.of(*pair) for pair in zip(plain, padded, strict=True)]

    def formula(self, plain: Any, padded: Any) -> Formula:
        """Of a Python number that differs between the two runs, as the divisor of a mean does."""
        is_int = type(plain) is type(padded) is int
        if is_int or type(plain) is type(padded) is float:
            powers = (1, 2) if is_int else _POWERS
            for (pair, axis), offset, power in itertools.product(
                self._named.items(), _OFFSETS, powers
            ):
                if min(pair) + offset > 0:
                    first, second = ((rows + offset) ** power for rows in pair)
                    factor = plain // first if is_int else plain / first
                    found = factor * first, factor * second
                    if math.dist(found, (plain, padded)) <= 1e-13 * abs(plain):
                        return Formula(axis, factor, offset, power)
        raise Refusal("works out a number from the number of nodes or edges")

    def pieces(self, axis: Axis, sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The start and the length of each run of live rows."""
        start = 0
        for span in axis:
            yield start, span.length(sizes)
            start += span.length(self.capacities)
