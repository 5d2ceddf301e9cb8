"""The padded buffers that a record reads, and which calls fit into them."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnlayers._capture.arguments import Arguments, History
from gnnlayers._capture.axes import Axes
from gnnlayers._capture.dispatch import memory_of
from gnnlayers._capture.refusal import Refusal
from gnnlayers.graph import groups_of, note_groups


def poison(tensor: Tensor) -> Tensor:
    """Fills it with what shows at once, if it reaches a result."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(math.nan)
    return tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max // 2)


def _largest(index: Tensor, last: bool) -> int:
    if (groups := groups_of(index)) is not None:
        return groups.largest
    return int(index[-1] if last else index.max())


class Inputs:
    def __init__(self, arguments: Arguments, history: History, device: torch.device) -> None:
        self._axis_of, self._sizes = history.axes(), arguments.sizes
        bases = range(len({*self._axis_of} - {None}))
        self._leaders = [self._axis_of.index(base) for base in bases]
        self.axes = Axes()
        for at in self._leaders:
            self.axes.add(self._sizes[at], history.most[at])
        self.least = self.axes.sizes  # until a probe has found that fewer rows will do
        self.counts = torch.empty(len(bases), dtype=torch.int64, device=device)
        self._device, self._arguments = device, arguments
        self._largest: dict[tuple[int, bool], int] = {}  # what `largest` has answered

        self.want_grads = [n for n, tensor in enumerate(arguments.tensors) if tensor.requires_grad]
        self.kept: dict[int, Tensor] = {}  # the caller's own tensors, by their numbers
        self.buffers: dict[int, Tensor] = {}
        self.aliases: dict[int, Tensor] = {}  # of the buffers, for the step to get
        self.padded = arguments.replaced(
            partial(self._make, history), self._at(self.axes.capacities)
        )
        # The step may edit a batch, as by moving it, so the probe needs its own.
        own = arguments.replaced(lambda number, _: arguments.tensors[number], self._sizes)
        self._arguments = Arguments(*own)
        self.fill(arguments)

    def _at(self, sizes: Any) -> list[int]:
        pairs = zip(self._axis_of, self._sizes, strict=True)
        return [size if base is None else sizes[base] for base, size in pairs]

    def _make(self, history: History, number: int, shape: list[int]) -> Tensor:
        given = self._arguments.tensors[number]
        if history.stays[number] and given.device == self._device and shape == [*given.shape]:
            return self.kept.setdefault(number, given)
        if memory_of(given) is None:
            raise Refusal(f"is given a new sparse tensor or {type(given).__name__} each time")
        if not given.is_leaf:
            raise Refusal("is given a tensor that is part of an autograd graph")
        self.buffers[number] = poison(self._like(given, shape))
        self.aliases[number] = self._alias(self.buffers[number], number)
        return self.aliases[number]

    def _like(self, given: Tensor, shape: list[int]) -> Tensor:
        return torch.empty_permuted(
            shape, given.dim_order(), dtype=given.dtype, device=self._device
        )

    def _alias(self, buffer: Tensor, number: int) -> Tensor:
        alias = buffer.detach().requires_grad_(number in self.want_grads)
        if (groups := groups_of(self._arguments.tensors[number])) is not None:
            note_groups(alias, groups)
        return alias

    def unwritten(self, sizes: list[int]) -> tuple[Any, Any]:
        """Arguments of these sizes, without values."""

        def make(number: int, shape: list[int]) -> Tensor:
            given = self._arguments.tensors[number]
            return given if number in self.kept else self._alias(self._like(given, shape), number)

        return self._arguments.replaced(make, self._at(sizes))

    def largest(self, tensor: Tensor, last: bool) -> int | None:
        """If it is a `batch` vector. Only calls with that value then fit."""
        for number, alias in self.aliases.items():
            is_batch = groups_of(alias) or str(self._arguments.names[number]).endswith("batch")
            if alias is tensor and is_batch and alias.dim() == 1 and not alias.is_floating_point():
                value = _largest(self._arguments.tensors[number], last)
                return self._largest.setdefault((number, last), value)
        return None

    def keep_only(self, used: set[Any]) -> None:
        """Forgets the recorded call, and the buffers whose memory is not among these."""
        self.buffers = {
            n: buffer for n, buffer in self.buffers.items() if memory_of(buffer) in used
        }
        del self._arguments, self.padded, self.aliases

    def live(self, arguments: Arguments) -> list[int]:
        return [arguments.sizes[at] for at in self._leaders]

    def fits(self, arguments: Arguments) -> bool:
        live, tensors = self.live(arguments), arguments.tensors
        return (
            arguments.sizes == self._at(live)
            and self.axes.allow(live, self.least)
            and all(tensors[number] is tensor for number, tensor in self.kept.items())
            and all(_largest(tensors[n], last) == v for (n, last), v in self._largest.items())
        )

    def fill(self, arguments: Arguments) -> None:
        """The padding keeps what it holds."""
        for number, buffer in self.buffers.items():
            given = arguments.tensors[number]
            given = given.detach() if given.requires_grad else given
            # The caller may reuse pinned memory as soon as the step returns.
            waits = given.is_cpu and buffer.is_cuda and given.is_pinned()
            buffer.as_strided(given.shape, buffer.stride()).copy_(given, non_blocking=not waits)
        if self._leaders:
            self.counts.copy_(torch.tensor(self.live(arguments), device="cpu"), non_blocking=True)
