"""Shortens a tape. Each pass leaves its results and its effects as they are."""

import dataclasses
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from gnnlayers._capture.dispatch import argument, aten, is_unwritten, leaves, mapped
from gnnlayers._capture.tape import Call, Memory, Tape, View

_BATCH_NORM = torch.ops.gnnlayers.batch_norm.default
_BATCH_NORM_BACKWARD = torch.ops.gnnlayers.batch_norm_backward.default


def shorten(tape: Tape) -> None:
    _drop_unused(tape)
    _share_repeats(tape)
    _fold_constants(tape)
    _drop_unused(tape)
    _Fusion(tape).run()


def _remove(tape: Tape, calls: set[Call], renamed: dict[int, int]) -> None:
    def final(buffer: int) -> int:
        return final(renamed[buffer]) if buffer in renamed else buffer

    def rename(view: View) -> View:
        return (
            dataclasses.replace(view, buffer=final(view.buffer)) if view.buffer in renamed else view
        )

    for stage in tape.stages:
        stage.calls = [call for call in stage.calls if call not in calls]
        for call in stage.calls if renamed else ():
            call.named, call.results = mapped(rename, View, [call.named, call.results])
            call.writes, call.makes = {*map(final, call.writes)}, {*map(final, call.makes)}
    tape.results = [*map(rename, tape.results)]


def _drop_unused(tape: Tape) -> None:
    needed, unused = {*tape.outside, *[view.buffer for view in tape.results]}, set()
    for call in reversed(tape.calls):
        effects = call.makes | call.writes
        if call.is_random or not effects or effects & needed:  # an assertion has none
            needed |= call.reads
        else:
            unused.add(call)
    _remove(tape, unused, {})


def _fold_constants(tape: Tape) -> None:
    """Runs the calls that constants alone decide, as the sort of a full batch's edges, only now."""
    calls = tape.calls
    folded = {call for call in calls if call.sources is not None and call.makes | call.writes}
    folded -= {call for call in folded if call.writes & tape.outside.keys()}
    while True:
        changed = {
            buffer for call in calls if call not in folded for buffer in call.makes | call.writes
        }
        read: set[int] = set()
        kept = set()
        for call in calls:
            if call not in folded:
                read |= call.reads
            elif (call.reads | call.makes) & changed or call.writes & read:
                kept.add(call)
        if not kept:
            break
        folded -= kept
    memory = Memory(tape)
    for call in filter(folded.__contains__, calls):
        memory.run(call)
        tape.frozen |= call.sources or set()
    _remove(tape, folded, {})
    used = tape.used()
    tape.outside |= {buffer: tensor for buffer, tensor in memory.buffers.items() if buffer in used}


def _hashable(value: Any) -> Any:
    if isinstance(value, list | dict):
        return tuple(map(_hashable, value.items() if isinstance(value, dict) else value))
    if isinstance(value, tuple):
        return tuple(map(_hashable, value))
    return id(value) if isinstance(value, Tensor) else (type(value), repr(value))


def _same_layout(first: View, second: View) -> bool:
    return dataclasses.replace(first, buffer=second.buffer) == second


def _share_repeats(tape: Tape) -> None:
    """Of equal calls, as each layer's sort of the same edges, keeps the first. A copy goes too, if
    nothing edits it or its original afterwards."""
    left = Counter(buffer for call in tape.calls for buffer in call.writes)
    repeats, renamed, found = set(), dict[int, int](), dict[Hashable, Call]()

    def current(view: View) -> Hashable:
        buffer = renamed.get(view.buffer, view.buffer)
        return buffer, left[buffer], view.offset, view.shape, view.stride, view.dtype

    for number, stage in enumerate(tape.stages):  # between two, the host edits the parameters
        for call in stage.calls:
            left.subtract(call.writes)
            is_final = call.makes and not any(left[buffer] for buffer in call.makes)
            if not is_final or call.writes or call.is_random or is_unwritten(call.op):
                continue
            if call.op is aten.clone.default and isinstance(source := call.named["self"], View):
                lasts = not left[source.buffer] and source.buffer not in tape.outside
                if lasts and _same_layout(source, call.results[0]):
                    renamed[call.results[0].buffer] = renamed.get(source.buffer, source.buffer)
                    repeats.add(call)
                    continue
            key = number, call.op, _hashable(mapped(current, View, call.named))
            if (first := found.setdefault(key, call)) is not call:
                pairs = zip(call.results, first.results, strict=True)
                renamed |= {
                    own.buffer: other.buffer for own, other in pairs if own.buffer in call.makes
                }
                repeats.add(call)
    _remove(tape, repeats, renamed)


class _Fusion:
    """Moves a ReLU and a residual into the batch norm before them, forward and backward; and drops
    the zeros that a scatter's sum is added to."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._gone, self._renamed = tape, set[Call](), dict[int, int]()
        self._calls = tape.calls
        self._place = {call: place for place, call in enumerate(self._calls)}
        self._stage = {call: stage for stage in tape.stages for call in stage.calls}
        self._maker = {buffer: call for call in self._calls for buffer in call.makes}
        self._readers: dict[int, list[Any]] = {}
        for call in self._calls:
            for view in leaves(View, call.named):
                self._readers.setdefault(view.buffer, []).append(call)
        for view in tape.results:
            self._readers.setdefault(view.buffer, []).append(None)

    def run(self) -> None:
        for call in self._calls:
            if call.op is _BATCH_NORM and (out := self._fuse_relu(call)) is not None:
                self._fuse_residual(call, out)
            elif call.op in (aten.add.Tensor, aten.add_.Tensor) and call not in self._gone:
                self._drop_zeros(call)
        _remove(self._tape, self._gone, self._renamed)

    def _users(self, view: View) -> list[Any]:
        return [call for call in self._readers.get(view.buffer, []) if call not in self._gone]

    def _is_unchanged(self, views: Any, first: Call, last: Call) -> bool:
        buffers = {view.buffer for view in leaves(View, views)}
        between = self._calls[self._place[first] + 1 : self._place[last]]
        edited = any(call.writes & buffers for call in between if call not in self._gone)
        return self._stage[first] is self._stage[last] and not edited

    def _fuse_relu(self, norm: Call) -> View | None:
        """Gives what the ReLU's result is called."""
        normed, mean, _ = norm.results
        relu, *others = self._users(normed) or [None]
        if relu is None or relu.op not in (aten.relu.default, aten.relu_.default):
            return None
        out = relu.results[0]
        if (
            relu.named["self"] != normed
            or not _same_layout(out, normed)
            or (others and out != normed)
        ):
            return None
        norm.named["relu"] = True
        self._gone.add(relu)
        if out != normed:
            self._renamed[normed.buffer] = out.buffer
        for backward in self._users(mean):
            if backward is not None and backward.op is _BATCH_NORM_BACKWARD:
                self._fuse_mask(norm, relu, backward)
        return out

    def _fuse_mask(self, norm: Call, relu: Call, backward: Call) -> None:
        upstream, out = backward.named["upstream"], relu.results[0]
        mask, bias = self._maker.get(upstream.buffer), norm.named.get("bias")
        if mask is None or mask.op is not aten.threshold_backward.default:
            return
        grad = mask.named["grad_output"]
        if (
            (mask.named["self"], mask.named["threshold"], mask.results) == (out, 0, [upstream])
            and (grad.shape, grad.dtype) == (upstream.shape, upstream.dtype)
            and self._users(upstream) == [backward]
            and self._is_unchanged(grad, mask, backward)
            and self._is_unchanged([out, bias], relu, backward)
        ):
            backward.named |= {"upstream": grad, "relu": True, "bias": bias}
            self._readers[grad.buffer].append(backward)
            self._gone.add(mask)

    def _fuse_residual(self, norm: Call, out: View) -> None:
        add, *others = self._users(out) or [None]
        if add is None or others or add.op is not aten.add.Tensor or _alpha(add) != 1:
            return
        terms = [add.named["self"], add.named["other"]]
        residual = terms[terms[0] == out]
        if (
            out not in terms
            or not isinstance(residual, View)
            or not _same_layout(add.results[0], out)
        ):
            return
        maker = self._maker.get(residual.buffer)
        if (
            (residual.shape, residual.dtype) == (out.shape, out.dtype)
            and (maker is None or self._place[maker] < self._place[norm])
            and self._is_unchanged(residual, norm, add)
        ):
            norm.named["residual"] = residual
            self._readers[residual.buffer].append(norm)
            self._renamed[out.buffer] = add.results[0].buffer
            self._gone.add(add)

    def _drop_zeros(self, add: Call) -> None:
        zeros, total, out = add.named["self"], add.named["other"], add.results[0]
        if not isinstance(zeros, View) or not isinstance(total, View) or _alpha(add) != 1:
            return
        fill = self._maker.get(zeros.buffer)
        if (
            fill is not None
            and fill.op in (aten.new_zeros.default, aten.zeros.default, aten.zeros_like.default)
            and fill.results == [zeros]
            and self._readers[zeros.buffer][0] is add
            and self._users(total) == [add]
            and total.buffer in self._maker
            and _same_layout(total, out)
        ):
            self._renamed[total.buffer] = out.buffer
            self._gone |= {add, fill} if out == zeros or self._users(zeros) == [add] else {add}


def _alpha(add: Call) -> Any:
    return argument(add.op, add.named, "alpha")
