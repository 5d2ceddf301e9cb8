"""Integers that a step reads from its arguments' values, as the size of `x[batch.mask]`.

The few calls that lead to such a number also run by themselves, before each replay. The host reads
it, and replays only a record that serves it.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from torch import Tensor

from gnnlayers._capture.arguments import LEAST_ROWS
from gnnlayers._capture.axes import Axis, Span, fixed, joined
from gnnlayers._capture.dispatch import hashable, leaves, mapped, unobserved
from gnnlayers._capture.padding import Padding
from gnnlayers._capture.recorder import Recorder
from gnnlayers._capture.refusal import Refusal
from gnnlayers._capture.tape import Call, Stage, Tape, View

_CURE = " (which `look_ahead=True` can follow)"


@dataclass(frozen=True)
class Expected:
    """On a tape: the step took this number for the live rows of an axis."""

    axis: Axis
    is_new: bool = False  # whether the axis begins here, so that any number within its bounds does


class Lookahead:
    def __init__(self, recorder: Recorder, padding: Padding, is_enabled: bool) -> None:
        self._recorder, self._padding, self._is_enabled = recorder, padding, is_enabled

    def is_constant(self, tensor: Tensor) -> bool:
        return self._recorder.is_constant(tensor)

    def _read(self, number: Tensor, reason: str) -> int:
        if not self._recorder.is_foreseen(number):
            raise Refusal(reason)
        with unobserved():
            return int(number)

    def _expect(self, number: Tensor, axis: Axis, is_new: bool = False) -> Axis:
        self._recorder.append(
            Call(Expected(axis, is_new), {"self": self._recorder.view(number)}, [])
        )
        return axis

    def _known(self, value: int, extras: tuple[int, ...]) -> Axis:
        """An axis with so many live rows, give or take these."""
        sizes = self._padding.axes.sizes
        found = [Span(sizes.index(value - k), 1, k) for k in extras if value - k in sizes]
        return tuple(found[:1])

    def number(self, number: Tensor, reason: str) -> Axis:
        """Of one that Python gets. It is built in, unless it is a size or a size's last index."""
        value = self._read(number, reason)
        if not self._is_enabled:
            raise Refusal(reason + _CURE)
        return self._expect(number, self._known(value, (0, -1)) or (fixed(value),))

    def rows(self, count: Tensor, reason: str, whole: Axis = ()) -> Axis:
        """Of a selection of so many rows. One that keeps the `whole` of an axis, or none of it,
        changes no shape from batch to batch: that is how PyG drops loops that are not there."""
        value, axes = self._read(count, reason), self._padding.axes
        known = (fixed(value),) if value < LEAST_ROWS else self._known(value, (0,))
        # A dense batch of equal graphs is kept whole too, and yet its rows are the nodes.
        is_unpadded = not joined(whole) and bool(known) and self._is_enabled
        if whole and value in (0, axes.pair(whole)[0]) and not is_unpadded:
            return self._expect(count, whole if value else (fixed(0),))
        if not self._is_enabled:
            raise Refusal(reason + _CURE)
        if known:
            return self._expect(count, known)
        self._padding.counts.append(count)
        return self._expect(count, axes.add(value), is_new=True)


def _leading_to(view: View, calls: list[Call], outside: dict[int, Tensor]) -> Tape:
    needed, found = {view.buffer}, []
    for call in reversed(calls):
        if (call.makes | call.writes) & needed:
            needed |= call.reads
            found.append(replace(call, named={**call.named}))  # which later passes edit
    own = {buffer: outside[buffer] for buffer in needed & outside.keys()}
    return Tape([Stage(found[::-1])], own, results=[view])


def split_off(tape: Tape) -> list[tuple[Expected, Tape]]:
    """Takes out each expected number, with a copy of the calls that compute it. Of those that are
    computed alike, as when each layer makes the same dense batch, it keeps the first."""
    calls, found = tape.calls, dict[Hashable, tuple[Expected, Tape]]()
    recipes, contents = dict[Hashable, int](), dict[int, Hashable]()

    def content(view: View) -> Hashable:
        return contents.get(view.buffer, view.buffer), replace(view, buffer=0)

    marks = {call for call in calls if isinstance(call.op, Expected)}
    for place, call in enumerate(calls if marks else ()):
        arguments = hashable(mapped(content, View, call.named))
        if call in marks and (key := (call.op.axis, arguments)) not in found:
            found[key] = call.op, _leading_to(call.named["self"], calls[:place], tape.outside)
        recipe = place if call.is_random else recipes.setdefault((id(call.op), arguments), place)
        for number, view in enumerate(leaves(View, [call.named, call.results])):
            if view.buffer in call.makes | call.writes:
                contents[view.buffer] = recipe, number
    tape.remove(marks, {})
    return [*found.values()]
