"""Runs a step again at other sizes, op by op beside its plain run."""

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gnnlayers._capture import dispatch
from gnnlayers._capture.axes import Axes, Axis, length
from gnnlayers._capture.dispatch import Mode, Named, Op, aten, leaves, mapped, memory_of
from gnnlayers._capture.inputs import Inputs
from gnnlayers._capture.lookahead import Lookahead
from gnnlayers._capture.padding import Padding
from gnnlayers._capture.plain import Seen, SeenCall
from gnnlayers._capture.recorder import Recorder
from gnnlayers._capture.refusal import Mismatch, Refusal, users_line
from gnnlayers._capture.rules import PaddedCall, lower
from gnnlayers._capture.tape import Call

_OTHER_OPS = "takes another course when it runs again with more nodes or edges"


@dataclass
class Drawn:
    """On a tape, behind a random op: what the plain run drew, for the check to use."""

    values: Tensor
    axes: list[Axis]


@dataclass
class Twin:
    """A call of the plain run, and what padding made of its numbers and shapes."""

    plain: SeenCall
    moved: Named
    shapes: list[torch.Size]
    number: int | None  # if that is its result


class _Follower(Mode):
    def __init__(self) -> None:
        super().__init__()
        self.refusal: Refusal | None = None  # kept, since the step may catch it
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def blaming(self, op: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = error if isinstance(error, Refusal) else Refusal(f"fails when padded ({error})")
            where = f"{op}{users_line(self._thread)}"
            self.refusal = self.refusal or type(cause)(f"{cause}: {where}")
            raise self.refusal from error


class Lowering(_Follower):
    """Puts each op's masked form on the recorder's tape."""

    def __init__(
        self, plain: list[SeenCall], inputs: Inputs, recorder: Recorder, look_ahead: bool
    ) -> None:
        super().__init__()
        self.twins: list[Twin] = []
        self._plain, self._inputs, self._recorder = plain, inputs, recorder
        self._padding = Padding(inputs.axes, inputs.counts)
        self._lookahead = Lookahead(recorder, self._padding, look_ahead)

    def finish(self) -> None:
        if len(self.twins) != len(self._plain):
            raise Mismatch(_OTHER_OPS)

    def read_on_host(self, function: Any, tensor: Tensor) -> None:
        with self.blaming(function.__name__):
            self._recorder.read_on_host(tensor)

    def on_op(self, op: Op, named: Named) -> Any:
        with self.blaming(op):
            if len(self.twins) == len(self._plain) or self._plain[len(self.twins)].op is not op:
                raise Mismatch(_OTHER_OPS)
            plain = self._plain[len(self.twins)]
            call = PaddedCall(op, named, plain, self._padding, self._lookahead)
            if op is aten.lift_fresh.default and not are_equal(plain.values[0], named["self"]):
                raise Mismatch("makes a tensor from Python numbers that change")
            moved = {name: call[name] for name in call.moved()}
            if any(True for _ in leaves(Tensor, moved)):
                raise Mismatch("reads another tensor each time")
            result = self._known(call)
            result = lower(call) if result is None else result
            shapes = [tensor.shape for tensor in leaves(Tensor, result)]
            self.twins.append(Twin(plain, moved, shapes, result if type(result) is int else None))
            if dispatch.is_random(op, named):
                self._note_draws(plain.values, list(leaves(Tensor, result)))
            return result

    def _known(self, call: PaddedCall) -> Tensor | None:
        """`batch.max()` or `batch[-1]`, which the host knows before a replay."""
        is_last = call.op is aten.select.int and call["index"] == -1
        if not (is_last or call.op is aten.max.default):
            return None
        value = self._inputs.largest(call["self"], last=is_last)
        like = call["self"]
        return (
            None if value is None else torch.full((), value, dtype=like.dtype, device=like.device)
        )

    def _note_draws(self, drawn: list[Tensor], results: list[Tensor]) -> None:
        for values, result in zip(drawn, results, strict=True):
            axes = self._padding.axes.of_shape(values.shape, result.shape)
            view = self._recorder.view(result)
            self._recorder.append(Call(Drawn(values, axes), {"self": view}, [], {view.buffer}))


def are_equal(first: Tensor, second: Tensor) -> bool:
    with dispatch.unobserved():
        alike = first.shape == second.shape and first.dtype == second.dtype
        return alike and torch.allclose(first, second, 0, 0, equal_nan=True)


class Probe(_Follower):
    """Asks whether the step does the same at smaller sizes, as it may not after an `if` on one. It
    computes nothing, since there are no data of those sizes."""

    def __init__(self, twins: list[Twin], axes: Axes, sizes: list[int]) -> None:
        super().__init__()
        self._twins, self._axes, self._sizes = iter(twins), axes, sizes

    def finish(self) -> None:
        if next(self._twins, None) is not None:
            raise Mismatch(_OTHER_OPS)

    def on_op(self, op: Op, named: Named) -> Any:
        with self.blaming(op):
            if (twin := next(self._twins, None)) is None or twin.plain.op is not op:
                raise Mismatch(_OTHER_OPS)
            for name in {*twin.plain.moved(named), *twin.moved} - {"stride"}:
                plain, own = (dispatch.argument(op, n, name) for n in (twin.plain.named, named))
                if name not in twin.moved or not self._follows(plain, twin.moved[name], own):
                    raise Mismatch(_OTHER_OPS)
            if op is aten.lift_fresh.default and not are_equal(twin.plain.values[0], named["self"]):
                raise Mismatch(_OTHER_OPS)
            if twin.number not in (None, twin.plain.result):
                return length(self._axes.of(twin.plain.result, twin.number), self._sizes)
            if op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
                return op(**named)
            if op._schema.is_mutable and not isinstance(twin.plain.result, list):
                return twin.plain.result and dispatch.written(op, named)[0]
            # As cuDNN's RNNs hand their weights back.
            given = {memory_of(tensor): tensor for tensor in leaves(Tensor, named)}
            shapes = iter(twin.shapes)

            def result(seen: Seen) -> Tensor:
                empty = self._empty(seen, next(shapes))
                return empty if seen.memory is None else given.get(seen.memory, empty)

            return mapped(result, Seen, twin.plain.result)

    def _follows(self, plain: Any, padded: Any, own: Any) -> bool:
        if isinstance(plain, list):
            return len(plain) == len(own) and all(map(self._follows, plain, padded, own))
        if plain == padded:
            return own == plain
        with contextlib.suppress(Refusal):
            formula = self._axes.formula(plain, padded)
            return math.isclose(formula.of(length(formula.axis, self._sizes)), own, rel_tol=1e-12)
        return length(self._axes.of(plain, padded), self._sizes) == own

    def _empty(self, seen: Seen, padded: torch.Size) -> Tensor:
        shape = list(seen.shape)
        for dim, pair in enumerate(zip(seen.shape, padded, strict=True)):
            with contextlib.suppress(Refusal):  # as for a work list, which only our kernels read
                shape[dim] = (
                    length(axis, self._sizes) if (axis := self._axes.of(*pair)) else pair[0]
                )
        order = sorted(range(len(shape)), key=lambda dim: -seen.stride[dim])
        return torch.empty_permuted(shape, order, dtype=seen.dtype, device=seen.device)
