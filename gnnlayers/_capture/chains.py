"""Makes one call of each chain of elementwise calls on a tape.

A chain grows by moving down to the next call that reads one of its values. It stays where it is as
soon as any other call needs what it writes, or writes what it reads.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._capture.dispatch import leaves, parameters
from gnnlayers._capture.tape import Call, Stage, Tape, View
from gnnlayers._compiler import (
    LITERALS,
    MOST_ELEMENTS,
    Chain,
    Formula,
    aten_builder,
    input_of,
    inputs,
    number,
    run_chain,
    substituted,
)

_MOST_LINKS = 24  # of a chain, whose kernel has to hold all its operands in registers


class _Link(NamedTuple):
    """An elementwise call. Its formula's inputs are numbers, and views of its result's shape."""

    call: Call
    formula: Formula
    dtype: torch.dtype

    @property
    def out(self) -> View:
        return self.call.results[0]

    @property
    def views(self) -> list[View]:
        return [key for key in inputs([self.formula]) if isinstance(key, View)]


def _expanded(view: View, shape: tuple[int, ...]) -> View:
    strides = [stride * (size > 1) for size, stride in zip(view.shape, view.stride, strict=True)]
    return replace(view, shape=shape, stride=(0,) * (len(shape) - len(strides)) + (*strides,))


def _flat(view: View) -> View | None:
    """Equal for contiguous views of the same elements; None for any other."""
    count = 1
    for size, stride in zip(view.shape[::-1], view.stride[::-1], strict=True):
        if size > 1 and stride != count:
            return None
        count *= size
    return replace(view, shape=(count,), stride=(1,))


def _link(call: Call, is_here: Callable[[View], bool]) -> _Link | None:
    """Half types are left out, since each of their steps has to round."""
    views = [*leaves(View, [call.named, call.results])]
    dtypes = {view.dtype for view in views} - {torch.bool}
    if dtypes not in ({torch.float32}, {torch.float64}) or not all(map(is_here, views)):
        return None
    if len(call.results) != 1 or "out" in call.named or not (builder := aten_builder(call.op)):
        return None
    (out,), (dtype,) = call.results, dtypes
    fits = _flat(out) is not None and 0 < math.prod(out.shape) <= MOST_ELEMENTS
    if not fits or out.dtype != (torch.bool if builder.compares else dtype):
        return None

    def argument(value: Any) -> Any:
        if type(value) in (int, float):
            return number(value) if value in LITERALS else input_of(float(value))
        return input_of(_expanded(value, out.shape)) if isinstance(value, View) else value

    args, kwargs = [], {}
    for name, parameter in parameters(call.op).items():
        if name in call.named and parameter.kwarg_only:
            kwargs[name] = argument(call.named[name])
        elif name in call.named:
            args.append(argument(call.named[name]))
    formula = builder.formula(args, kwargs)
    return None if formula is None else _Link(call, formula, dtype)


def _is_one_kernel(links: list[_Link]) -> bool:
    """Whether a thread that writes an element is the only one to read it."""
    outs = {link.out.buffer: _flat(link.out) for link in links}
    views = [view for link in links for view in (link.out, *link.views) if view.buffer in outs]
    kinds = {(link.dtype, math.prod(link.out.shape)) for link in links}
    is_local = all(_flat(view) == outs[view.buffer] for view in views)
    return is_local and len(kinds) == 1 and len(links) <= _MOST_LINKS


def _chains(stage: Stage, is_here: Callable[[View], bool]) -> list[list[_Link]]:
    growing, done = list[list[_Link]](), list[list[_Link]]()
    for call in stage.calls:
        link, reads, others = _link(call, is_here), call.reads, []
        chain = [] if link is None else [link]
        for other in growing:
            feeds = any(each.out.buffer in reads for each in other)
            if chain and feeds and _is_one_kernel(other + chain):
                chain = other + chain
            elif feeds or (call.writes and any(each.call.reads & call.writes for each in other)):
                done.append(other)
            else:
                others.append(other)
        growing = [*others, chain] if chain else others
    return [chain for chain in done + growing if len(chain) > 1]


@dataclass(eq=False)
class Fused:
    """The op of a chain."""

    chain: Chain
    results: dict[int, View]  # by their formulas' numbers
    device: torch.device
    __name__ = "elementwise"

    def __call__(self, operands: list[Any], edited: list[Tensor | None]) -> list[Tensor]:
        outs = {
            k: torch.empty_strided(view.shape, view.stride, dtype=view.dtype, device=self.device)
            if given is None
            else given
            for (k, view), given in zip(self.results.items(), edited, strict=True)
        }
        run_chain(self.chain, operands, outs)
        return [*outs.values()]


def _fused(links: list[_Link], readers: Counter[int], device: torch.device) -> Call:
    operands, latest, formulas = dict[Any, int](), dict[int, int](), list[Formula]()

    def slot(key: Any) -> Formula:
        if isinstance(key, View) and key.buffer in latest:
            return input_of(~latest[key.buffer])
        return input_of(operands.setdefault(key, len(operands)))

    for link in links:
        formulas.append(substituted(link.formula, {k: slot(k) for k in inputs([link.formula])}))
        latest[link.out.buffer] = len(formulas) - 1
    made = {buffer for link in links for buffer in link.call.makes}
    own = Counter(buffer for link in links for buffer in link.call.reads)
    unseen = {buffer for buffer in made if readers[buffer] == own[buffer]}
    results = {k: links[k].out for buffer, k in latest.items() if buffer not in unseen}
    edited = [None if view.buffer in made else view for view in results.values()]
    op = Fused(Chain(formulas, links[0].dtype), results, device)
    named = {"operands": [*operands], "edited": edited}
    return Call(op, named, [*results.values()], latest.keys() - made, made - unseen)


def fuse_chains(tape: Tape, device: torch.device) -> None:
    def is_here(view: View) -> bool:
        return view.buffer not in tape.outside or tape.outside[view.buffer].device == device

    readers = Counter(buffer for call in tape.calls for buffer in call.reads)
    readers.update(view.buffer for view in tape.results)
    for stage in tape.stages:
        chains = _chains(stage, is_here)
        moved = {link.call for chain in chains for link in chain[:-1]}
        fused = {chain[-1].call: _fused(chain, readers, device) for chain in chains}
        stage.calls = [fused.get(call, call) for call in stage.calls if call not in moved]
