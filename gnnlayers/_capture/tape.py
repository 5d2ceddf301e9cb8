"""A step as a list of calls on numbered buffers, which runs without the user's Python."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gnnlayers._capture.dispatch import Named, Op, leaves, mapped


@dataclass(frozen=True, slots=True)
class View:
    """A tensor, as its place in a buffer. So an op that only makes a view needs no call."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    def is_like(self, other: "View") -> bool:
        """In all but its buffer."""
        return replace(self, buffer=other.buffer) == other


@dataclass(eq=False)
class Call:
    op: Op
    named: Named  # with a `View` for each tensor
    results: list[View]
    writes: set[int] = field(default_factory=set)  # of the buffers among its arguments
    makes: set[int] = field(default_factory=set)
    is_random: bool = False
    sources: frozenset[int] | None = None  # the constants that alone decide it, if there are such

    @property
    def reads(self) -> set[int]:
        return {view.buffer for view in leaves(View, self.named)}


@dataclass(eq=False)
class Stage:
    """The calls up to one that the host has to make, as `optimizer.step()`, or up to the end."""

    calls: list[Call] = field(default_factory=list)
    grads: list[Tensor | None] = field(default_factory=list)  # each parameter's, after the calls
    then: Any = None  # that call


@dataclass(eq=False)
class Tape:
    stages: list[Stage] = field(default_factory=lambda: [Stage()])
    outside: dict[int, Tensor] = field(default_factory=dict)  # the buffers that no call makes
    frozen: set[int] = field(default_factory=set)  # those of them whose values it has built in
    results: list[View] = field(default_factory=list)

    @property
    def calls(self) -> list[Call]:
        return [call for stage in self.stages for call in stage.calls]

    def used(self) -> set[int]:
        return {view.buffer for view in self.results}.union(*[call.reads for call in self.calls])

    def new_buffer(self) -> int:
        return 1 + max(itertools.chain(self.outside, *[call.makes for call in self.calls]))

    def inputs(self) -> list[Tensor]:
        return [self.outside[buffer] for buffer in self.used() & self.outside.keys()]

    def replace_views(self, change: Callable[[View], View]) -> None:
        for call in self.calls:
            call.named, call.results = mapped(change, View, [call.named, call.results])
        self.results = [*map(change, self.results)]

    def remove(self, calls: set[Call], renamed: dict[int, int]) -> None:
        """`renamed` says which buffers take the place of those that they made."""

        def final(buffer: int) -> int:
            return final(renamed[buffer]) if buffer in renamed else buffer

        for stage in self.stages:
            stage.calls = [call for call in stage.calls if call not in calls]
        if renamed:
            self.replace_views(
                lambda v: replace(v, buffer=final(v.buffer)) if v.buffer in renamed else v
            )
            for call in self.calls:
                call.writes, call.makes = {*map(final, call.writes)}, {*map(final, call.makes)}


class Memory:
    """The buffers of one run."""

    def __init__(self, tape: Tape) -> None:
        self.buffers = dict(tape.outside)
        last = {buffer: call for call in tape.calls for buffer in call.reads | call.makes}
        self._ends: dict[Call, list[int]] = {}
        for buffer in last.keys() - tape.outside.keys() - {view.buffer for view in tape.results}:
            self._ends.setdefault(last[buffer], []).append(buffer)

    def tensor(self, view: View) -> Tensor:
        owner = self.buffers[view.buffer]
        place = owner.untyped_storage(), view.offset, view.shape, view.stride
        return torch.empty(0, dtype=view.dtype, device=owner.device).set_(*place)

    def run(self, call: Call) -> None:
        made = leaves(Tensor, call.op(**mapped(self.tensor, View, call.named)))
        for view, tensor in zip(call.results, made, strict=False):
            if view.buffer in call.makes:
                self.buffers[view.buffer] = _laid_out(tensor, view)

    def last_uses(self, call: Call) -> list[int]:
        return self._ends.get(call, [])

    def release(self, buffers: Iterable[int]) -> None:
        for buffer in buffers:
            del self.buffers[buffer]

    def run_all(self, calls: Iterable[Call]) -> None:
        for call in calls:
            self.run(call)
            self.release(self.last_uses(call))


def _laid_out(tensor: Tensor, view: View) -> Tensor:
    """Later calls find its elements by the strides that it had when it was recorded."""
    strides = zip(view.shape, view.stride, tensor.stride(), strict=True)
    alike = all(size <= 1 or then == now for size, then, now in strides)
    if tensor.numel() and not (alike and tensor.storage_offset() == view.offset):
        raise RuntimeError(f"an op gave the strides {tensor.stride()}, and before {view.stride}")
    return tensor
