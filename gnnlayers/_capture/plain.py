"""Watches a real step, without padding, and changes nothing of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gnnlayers._capture import dispatch
from gnnlayers._capture.dispatch import Mode, Named, Op, aten, leaves, mapped, memory_of, place_of


@dataclass(frozen=True, slots=True)
class Seen:
    """A tensor without its values."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    memory: Any  # None unless it outlives the step, as a parameter does


@dataclass(eq=False)
class SeenCall:
    op: Op
    named: Named
    result: Any
    values: list[Tensor] = field(default_factory=list)  # what it drew, or took from Python

    def moved(self, named: Named) -> list[str]:
        """The arguments in which another run's call differs, other than by a tensor's shape."""
        return [
            name
            for name in named | self.named
            if _differ(*[dispatch.argument(self.op, each, name) for each in (self.named, named)])
        ]


def _differ(plain: Any, other: Any) -> bool:
    if isinstance(plain, Seen) and isinstance(other, Tensor | Seen):
        memory = other.memory if isinstance(other, Seen) else memory_of(other)
        return len(plain.shape) != len(other.shape) or plain.memory not in (None, memory)
    if isinstance(plain, Seen) or isinstance(other, Tensor | Seen):
        return True
    if isinstance(plain, list) and isinstance(other, list | tuple):
        return len(plain) != len(other) or any(map(_differ, plain, other))
    return plain != other and (plain == plain or other == other)  # NaN is NaN


class Snapshot:
    """The values of some tensors. Putting them back changes no version."""

    def __init__(self, tensors: Iterable[Tensor | None] = ()) -> None:
        self.copies: dict[Any, tuple[Tensor, Tensor]] = {}
        self.add(tensors)

    def add(self, tensors: Iterable[Tensor | None]) -> None:
        for tensor in tensors:
            if tensor is not None and memory_of(tensor) is not None:
                place = place_of(tensor)
                if place not in self.copies:
                    self.copies[place] = tensor.data, tensor.data.clone()

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self.copies.values()]

    def restore(self) -> None:
        for tensor, copy in reversed(self.copies.values()):
            tensor.copy_(copy)


class PlainTrace(Mode):
    def __init__(self, device: torch.device, given: Iterable[Tensor | None]) -> None:
        """`given` are the step's own tensors, which another run replaces."""
        super().__init__()
        self.calls: list[SeenCall] = []
        self.before = Snapshot()  # of all that it has written and that outlives it
        self._device = device
        self._given = {memory_of(tensor) for tensor in given if tensor is not None}
        self._own = set(self._given)
        self._drawn_to, self._was_set = self._generators(), False

    def _generators(self) -> list[Tensor]:
        with dispatch.unobserved():
            on_gpu = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
            return [torch.get_rng_state(), *on_gpu]

    def finds_generator_set(self) -> bool:
        """Whether anything but the ops has moved one, which a replay would not."""
        self._was_set |= not all(map(torch.equal, self._drawn_to, self._generators()))
        return self._was_set

    def _seen(self, tensor: Tensor) -> Seen:
        memory = memory_of(tensor)
        stride = () if memory is None else tensor.stride()
        lasting = None if memory in self._own else memory
        return Seen(tensor.shape, stride, tensor.dtype, tensor.device, lasting)

    def on_op(self, op: Op, named: Named) -> Any:
        is_lift = op is aten.lift_fresh.default
        if is_lift:
            self._own.add(memory_of(named["self"]))
        written = leaves(Tensor, dispatch.written(op, named))
        self.before.add(tensor for tensor in written if memory_of(tensor) not in self._own)
        call = SeenCall(op, mapped(self._seen, Tensor, named), None)
        if is_random := dispatch.is_random(op, named):
            self.finds_generator_set()
        result = op(**named)
        if is_random:
            self._drawn_to = self._generators()
        made = list(leaves(Tensor, result))
        if not op.is_view:
            self._own |= {*map(memory_of, made)} - {*map(memory_of, leaves(Tensor, named))}
        call.result = mapped(self._seen, Tensor, result)
        if is_lift or is_random:
            call.values = [tensor.detach().clone() for tensor in made]
        if not (op is aten._to_copy.default and self._uploads(named["self"], result)):
            self.calls.append(call)
        return result

    def _uploads(self, tensor: Tensor, copy: Tensor) -> bool:
        """As `batch.to(device)` does. Another run finds its inputs there already."""
        is_moved = tensor.device != copy.device == self._device
        return is_moved and tensor.dtype == copy.dtype and memory_of(tensor) in self._given
