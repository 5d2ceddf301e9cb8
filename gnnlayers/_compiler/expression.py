"""What a lazy tensor stands for: a value for each edge, not yet computed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from gnnlayers._compiler.formula import Formula, input_of, inputs, substituted

Change = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Leaf:
    """A real tensor, of which each edge reads a row. Its other axes broadcast."""

    data: Tensor
    by: int
    is_callers: bool = True  # who may edit it afterwards, so that backward needs a copy
    is_safe: bool = False  # whether every row is one that some edge reads


@dataclass(frozen=True, eq=False)
class Expression:
    tail: tuple[int, ...]  # the shape of one edge's value
    dtype: torch.dtype

    @property
    def tensors(self) -> list[Tensor]:
        raise NotImplementedError

    def replaced(self, change: Change) -> "Expression":
        """With each of its `tensors` changed, in their order."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Pointwise(Expression):
    """A formula of leaves, which all have its number of axes."""

    formula: Formula
    size: int = 1  # of the formula, written out

    @staticmethod
    def of(leaf: Leaf) -> "Pointwise":
        return Pointwise(tuple(leaf.data.shape[1:]), leaf.data.dtype, input_of(leaf))

    @cached_property
    def leaves(self) -> list[Leaf]:
        return [self.formula[1]] if self.formula[0] == "input" else inputs([self.formula])

    @property
    def leaf(self) -> Leaf | None:
        """If it is nothing but that."""
        is_bare = self.formula[0] == "input" and self.formula[1].data.dtype == self.dtype
        return self.formula[1] if is_bare else None

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf.data for leaf in self.leaves]

    def replaced(self, change: Change, tail: tuple[int, ...] | None = None) -> "Pointwise":
        new = {leaf: input_of(replace(leaf, data=change(leaf.data))) for leaf in self.leaves}
        return replace(
            self, formula=substituted(self.formula, new), tail=self.tail if tail is None else tail
        )


@dataclass(frozen=True, eq=False)
class Joined(Expression):
    """Parts side by side along the last axis. A linear map splits them again."""

    parts: tuple[Expression, ...]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors]

    def replaced(self, change: Change) -> "Joined":
        return replace(self, parts=tuple(part.replaced(change) for part in self.parts))


@dataclass(frozen=True, eq=False)
class _OfAnother(Expression):
    """A step that has no tensors of its own."""

    of: Expression

    @property
    def tensors(self) -> list[Tensor]:
        return self.of.tensors

    def replaced(self, change: Change) -> Expression:
        return replace(self, of=self.of.replaced(change))


class Reshaped(_OfAnother):
    """For a formula whose leaves cannot take the new shape, as when heads are joined."""


@dataclass(frozen=True, eq=False)
class Summed(_OfAnother):
    """A sum over an axis, as over heads, put off since it may move past the edges' sum."""

    dim: int


@dataclass(frozen=True, eq=False)
class Mapped(Expression):
    """A linear map of the edges' values, put off since it may move past their sum."""

    of: Expression
    weight: Tensor  # [out, in], in its dtype
    bias: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.of.tensors, self.weight, *([] if self.bias is None else [self.bias])]

    def replaced(self, change: Change) -> "Mapped":
        of, weight = self.of.replaced(change), change(self.weight)
        return replace(
            self, of=of, weight=weight, bias=None if self.bias is None else change(self.bias)
        )
