"""The live counts and masks of a padded run, on its device.

Padded rows may hold anything, NaN and wild indices too. So whatever reads them selects with a mask,
and never multiplies by one.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._capture.axes import Axes, Axis, Formula, length
from gnnlayers._capture.refusal import Refusal
from gnnlayers._primitives import LiveIndex


class Padding:
    """Repeated calls repeat their ops, of which the finished tape keeps one."""

    def __init__(self, axes: Axes, counts: Tensor) -> None:
        self.axes, self.counts, self.device = axes, [*counts], counts.device
        self._masks: dict[Axis, Tensor] = {}
        # Each layer norm's, by the memory of its means, since its backward is not told.
        self.epsilons: dict[Any, float] = {}

    def count(self, *axes: Axis) -> Tensor:
        """The product of their live rows."""
        return functools.reduce(torch.mul, [length(axis, self.counts) for axis in axes])

    def live_segment(self, axis: Axis) -> Tensor:
        """The `ptr` of the live rows, for an axis whose padding comes last."""
        return torch.arange(2, device=self.device) * self.count(axis)

    def elements(self, shape: Sequence[int], axes: Sequence[Axis]) -> Tensor:
        """How many are live."""
        others = math.prod(size for size, axis in zip(shape, axes, strict=True) if not axis)
        return self.count(*filter(None, axes)) * others

    def number(self, formula: Formula) -> Tensor:
        rows = self.count(formula.axis)
        return formula.of(rows if isinstance(formula.factor, int) else rows.double())

    def mask(self, axis: Axis) -> Tensor:
        if axis not in self._masks:
            parts = [
                torch.arange(span.length(self.axes.capacities), device=self.device)
                < span.length(self.counts)
                for span in axis
            ]
            self._masks[axis] = torch.cat(parts) if len(parts) > 1 else parts[0]
        return self._masks[axis]

    def filled(self, tensor: Tensor, axes: Sequence[Axis], value: Any = 0) -> Tensor:
        """With `value` in the padded rows of these axes."""
        for dim, axis in enumerate(axes):
            if axis:
                mask = self.mask(axis).view(-1, *[1] * (tensor.dim() - 1 - dim))
                fill = torch.full((), value, dtype=tensor.dtype, device=self.device)
                tensor = torch.where(mask, tensor, fill)
        return tensor

    def index(
        self, index: Tensor, axes: Sequence[Axis], size: int, target: Axis, /, **options: bool
    ) -> Tensor:
        """An index into an axis of this `size`, made safe by `LiveIndex`, which has the options."""
        padded = [dim for dim, axis in enumerate(axes) if axis]
        if len(target) > 1:
            raise Refusal("indexes nodes or edges that it has concatenated")
        if len(padded) > 1:
            raise Refusal("has an index with two axes of nodes or edges")
        compact = index.view(1) if index.dim() == 0 else index
        for dim in range(index.dim()):
            if index.stride(dim) == 0 and dim not in padded:
                compact = compact[(slice(None),) * dim + (slice(1),)]
        dim = padded[0] if padded else 0
        rows = compact.movedim(dim, 0)
        flat = rows.reshape(len(rows), math.prod(rows.shape[1:]))
        bound = self.count(target) if target else torch.full((), size, device=self.device)
        mask = self.mask(axes[dim]) if padded else None
        (safe,) = LiveIndex(flat, mask, bound, **options).run()
        safe = safe.view(rows.shape).movedim(0, dim)
        return safe.view(()) if index.dim() == 0 else safe.expand(index.shape)
