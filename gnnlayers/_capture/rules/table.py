"""The table of rules, and the call that a rule is given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._capture import dispatch
from gnnlayers._capture.axes import Axis
from gnnlayers._capture.dispatch import Named, Op, leaves
from gnnlayers._capture.lookahead import Lookahead
from gnnlayers._capture.padding import Padding
from gnnlayers._capture.plain import Seen, SeenCall
from gnnlayers._capture.refusal import Refusal

MIXES_ROWS = "mixes the rows of nodes or edges in a way that has no masked form"


@dataclass
class PaddedCall:
    """An op of the padded run, beside its twin of the plain run."""

    op: Op
    named: Named
    plain: SeenCall
    padding: Padding
    lookahead: Lookahead

    def __getitem__(self, name: str) -> Any:
        return dispatch.argument(self.op, self.named, name)

    def pair(self, name: str) -> tuple[Any, Any]:
        return dispatch.argument(self.op, self.plain.named, name), self[name]

    def axes(self, name: str, item: int | None = None) -> list[Axis]:
        """Of a tensor argument, or of an item of a list of them."""
        seen, tensor = (each if item is None else each[item] for each in self.pair(name))
        return self.padding.axes.of_shape(seen.shape, tensor.shape)

    def dim(self, of: str = "self", name: str = "dim") -> int:
        return self[name] % max(self[of].dim(), 1)

    def filled(self, name: str, value: Any = 0, dims: Iterable[int] | None = None) -> Tensor:
        """A tensor argument with `value` in its padding, along these dims or along all."""
        axes = [axis if dims is None or d in dims else () for d, axis in enumerate(self.axes(name))]
        return self.padding.filled(self[name], axes, value)

    def run(self, /, **changed: Any) -> Any:
        return self.op(**self.named | changed)

    @property
    def in_place(self) -> bool:
        return self.op.overloadpacket.__name__.endswith("_")

    def is_padded(self) -> bool:
        tensors = zip(leaves(Seen, self.plain.named), leaves(Tensor, self.named), strict=True)
        return any(seen.shape != tensor.shape for seen, tensor in tensors)

    def moved(self) -> list[str]:
        """The arguments with a number that the padding has changed."""
        return self.plain.moved(self.named)


class Rule(NamedTuple):
    apply: Callable[[PaddedCall], Any]
    sized: tuple[str, ...] | None  # the arguments whose numbers may have moved; None for any
    always: bool  # whether it also serves calls without padding


_rules: dict[str, Rule] = {}


def rule(names: str, sized: str | None = "", always: bool = False) -> Callable[[Any], Any]:
    """For these ops, in all their overloads and in place too. Ours are named "gnnlayers.spmm"."""

    def register(apply: Any) -> Any:
        entry = Rule(apply, None if sized is None else tuple(sized.split()), always)
        _rules.update(dict.fromkeys(names.split(), entry))
        return apply

    return register


def lower(call: PaddedCall) -> Any:
    op, moved = call.op, call.moved()
    found = _rules.get(str(op.overloadpacket).removeprefix("aten.").removesuffix("_"))
    if found is None and torch.Tag.pointwise in op.tags:
        found = _rules["pointwise"]
    if not (moved or call.is_padded() or (found and found.always)):
        return call.run()
    if found is None:
        raise Refusal(dispatch.why_host(op, call.named) or MIXES_ROWS)
    if found.sized is not None and not set(moved) <= set(found.sized):
        raise Refusal("passes on a number that it has from the number of nodes or edges")
    return found.apply(call)
