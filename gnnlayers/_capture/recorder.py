"""Writes the ops that run under it on a tape.

It also follows which buffers are constant: made from nothing but the indices and masks that a full
batch keeps. The host may read those, which is how `out[data.train_mask]` can be replayed. And
it follows which are foreseen: made from those and the arguments, and so to be had before a replay.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gnnlayers._capture import dispatch
from gnnlayers._capture.dispatch import Mode, Named, Op, aten, leaves, mapped, memory_of
from gnnlayers._capture.refusal import Refusal
from gnnlayers._capture.tape import Call, Tape, View


class Recorder(Mode):
    def __init__(
        self, device: torch.device, may_change: Callable[[Tensor], bool], given: set[Any]
    ) -> None:
        """`given` is the memory of the arguments that the step leaves as they are."""
        super().__init__()
        self.tape, self._device, self._may_change = Tape(), device, may_change
        self._buffers: dict[Any, int] = {}
        self._sources: dict[int, frozenset[int]] = {}
        self._given, self._foreseen = given, set[int]()
        self._seeds: set[Any] = set()
        self._literals: dict[Any, Tensor] = {}

    def view(self, tensor: Tensor) -> Any:
        """A sparse tensor stays what it is."""
        if tensor.layout != torch.strided:
            return tensor
        if (memory := memory_of(tensor)) is None or tensor.is_conj() or tensor.is_neg():
            raise Refusal(f"uses a {type(tensor).__name__} whose memory is not its value")
        if memory not in self._buffers:
            buffer = self._buffers[memory] = len(self._buffers)
            self.tape.outside[buffer] = tensor
            if memory in self._given:
                self._foreseen.add(buffer)
            # Floats are weights or features, and one integer is a counter. What is on the host
            # beside a GPU is built in whatever it is.
            is_index = not tensor.is_floating_point() and tensor.numel() > 1
            if (is_index or not self._is_here(tensor)) and not (
                tensor.is_inference() or self._may_change(tensor)
            ):
                self._sources[buffer] = frozenset([buffer])
        place = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return View(self._buffers[memory], *place, tensor.dtype)

    def is_constant(self, tensor: Tensor) -> bool:
        return self.view(tensor).buffer in self._sources

    def is_foreseen(self, tensor: Tensor) -> bool:
        return self.view(tensor).buffer in self._foreseen

    def append(self, call: Call) -> None:
        self.tape.stages[-1].calls.append(call)

    def on_op(self, op: Op, named: Named) -> Any:
        if op is aten.lift_fresh.default:  # `torch.tensor(...)`, which later ops may edit
            return self._built_in(named["self"], frozenset())
        if named.get("generator") is not None:
            raise Refusal("draws from a generator of its own")
        if op in (aten.where.self, aten.copy_.default) and self._is_here(
            next(leaves(Tensor, named))
        ):
            named = mapped(self._uploaded, Tensor, named)
        call = Call(op, mapped(self.view, Tensor, named), [])
        call.is_random = dispatch.is_random(op, named)
        call.writes = {view.buffer for view in leaves(View, dispatch.written(op, call.named))}
        is_sparse = any(True for _ in leaves(Tensor, call.named))
        varies = call.is_random or is_sparse or dispatch.is_unwritten(op)
        if not varies and call.reads <= self._sources.keys():
            call.sources = frozenset().union(*[self._sources[buffer] for buffer in call.reads])
        if (reason := dispatch.why_host(op, named)) and call.sources is None:
            raise Refusal(reason)

        result = op(**named)
        made = list(leaves(Tensor, result))
        if any(memory_of(tensor) is None for tensor in made) and not op.is_view:
            raise Refusal("makes a sparse tensor, or one of a subclass")
        new = [tensor for tensor in made if memory_of(tensor) not in self._buffers]
        if not call.writes and (op.is_view or (made and not new)):
            return result
        # Outside a graph, attention leaves the seed for its backward on the host.
        is_seeded = call.is_random and any(map(self._is_here, made))
        self._seeds |= {memory_of(t) for t in made if is_seeded and not self._is_here(t)}
        seeds = self._seeds if is_seeded else ()
        used = [t for t in [*leaves(Tensor, named), *made] if memory_of(t) not in seeds]
        if not all(map(self._is_here, used)):
            reason = reason or f"computes outside {self._device}"
            if call.sources is None:
                self._check_scalars(used, made, reason)
        if reason and call.sources is not None:
            return self._on_host(call, result, reason)

        for tensor in new:
            call.makes.add(self._buffers.setdefault(memory_of(tensor), len(self._buffers)))
        call.results = [self.view(tensor) for tensor in made]
        is_foreseen = not (call.is_random or is_sparse) and all(
            buffer in self._foreseen or buffer in self._sources for buffer in call.reads
        )
        for buffer in call.makes | call.writes:
            (self._foreseen.add if is_foreseen else self._foreseen.discard)(buffer)
            if call.sources is None:
                self._sources.pop(buffer, None)
            else:
                self._sources[buffer] = call.sources
        if call.makes or call.writes or result is None:
            self.append(call)
        return result

    def _shared(self, literal: Tensor) -> Tensor:
        """One tensor for equal numbers, so that the calls that read them are equal too."""
        if literal.dim():
            return literal
        key = literal.dtype, literal.device, repr(literal.item())
        return self._literals.setdefault(key, literal)

    def _is_here(self, tensor: Tensor) -> bool:
        return tensor.device == self._device

    def _uploaded(self, tensor: Tensor) -> Tensor:
        """For an op that would upload a constant by itself, which a graph cannot."""
        upload = {"self": tensor, "device": self._device}
        return tensor if self._is_here(tensor) else self.on_op(aten._to_copy.default, upload)

    def _check_scalars(self, used: list[Tensor], made: list[Tensor], reason: str) -> None:
        """A GPU's op may take a number from the host, which then is part of the record."""
        for tensor in used:
            if tensor.device != self._device and tensor.numel():
                is_made = any(tensor is other for other in made)
                sources = None if is_made else self._sources.get(self.view(tensor).buffer)
                if sources is None or tensor.dim():
                    raise Refusal(reason)
                self.tape.frozen |= sources

    def _on_host(self, call: Any, result: Any, reason: str) -> Any:
        """Of a constant call that no replay could make."""
        if call.writes:
            raise Refusal(reason)
        self.tape.frozen |= call.sources
        if isinstance(result, tuple):
            return tuple(self._built_in(tensor, call.sources) for tensor in result)
        return self._built_in(result, call.sources) if isinstance(result, Tensor) else result

    def _built_in(self, value: Tensor, sources: frozenset[int]) -> Tensor:
        value = self._shared(value)
        self._sources[self.view(value).buffer] = sources
        return self.on_op(aten.clone.default, {"self": value}) if self._is_here(value) else value

    def read_on_host(self, tensor: Tensor) -> None:
        """As by `tolist`, which no op tells of."""
        if (sources := self._sources.get(self.view(tensor).buffer)) is None:
            raise Refusal(dispatch.READS_VALUE)
        self.tape.frozen |= sources
