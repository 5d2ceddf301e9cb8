"""Computes an expression: in torch if it is narrow, and else by a launch for each formula."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import accumulator, modes, reshaped_result, snapshot, wants_gradient
from gnnlayers._compiler import dense
from gnnlayers._compiler import program as programs
from gnnlayers._compiler.edges import Edges
from gnnlayers._compiler.expression import (
    Expression,
    Joined,
    Leaf,
    Mapped,
    Pointwise,
    Reshaped,
    Summed,
)
from gnnlayers._compiler.formula import evaluate, input_of, steps, substituted
from gnnlayers._compiler.joint import Joint
from gnnlayers._compiler.launch import Launch
from gnnlayers._compiler.program import SHARED, Output, Program, to_text
from gnnlayers._compiler.route import note
from gnnlayers._primitives import Message, gather, scatter
from gnnlayers.graph import EDGE, RELATION

# Up to so many elements an edge, as an attention's scores have, storing them beats compiling.
NARROW = 8


def _gathered(edges: Edges, leaf: Leaf) -> Tensor:
    if leaf.by in (EDGE, SHARED):
        return leaf.data
    return gather(edges.csr_by(leaf.by), leaf.data)


def _by_torch(edges: Edges, value: Pointwise) -> Tensor:
    """With every step stored."""
    if (leaf := value.leaf) is not None:
        return _gathered(edges, leaf)
    like = value.leaves[0].data.new_empty(0, dtype=_computed_in(value))

    def read(leaf: Leaf) -> Tensor:
        return _gathered(edges, leaf).to(like.dtype)

    out = evaluate(steps([value.formula]), read, like)[value.formula]
    return out.expand(edges.count, *value.tail).to(value.dtype).clone()


def _computed_in(value: Pointwise) -> torch.dtype:
    is_double = torch.float64 in [value.dtype, *[leaf.data.dtype for leaf in value.leaves]]
    return torch.float64 if is_double else torch.float32


def _as_table(data: Tensor, tail: Sequence[int]) -> Tensor:
    """[rows, outer, inner]."""
    if data.dim() == 2:
        return data.unsqueeze(1)
    outer = data.shape[1:-1]
    if math.prod(outer) > 1 and tuple(outer) != tuple(tail[:-1]):
        data = data.expand(len(data), *tail[:-1], data.shape[-1])
    return data.reshape(len(data), math.prod(data.shape[1:-1]), data.shape[-1])


def _copy_saved(text: str, leaves: list[Leaf]) -> bool:
    """Copies the caller's tensors that backward reads, and says whether all can now be saved
    cheaply. PyG would have saved a gathered copy, so its users may go on with `x += conv(x)`."""
    tracked = [number for number, leaf in enumerate(leaves) if wants_gradient(leaf.data)]
    if not tracked:
        return False
    read = programs.read_by_backward(text, *tracked)
    for leaf in map(leaves.__getitem__, read):
        # A constant for each edge is taken to be the data set's, and would be dear to copy.
        if leaf.is_callers and (leaf.by != EDGE or leaf.data.requires_grad):
            leaf.data, leaf.is_callers = snapshot(leaf.data, leaves[tracked[0]].data), False
    unread = [leaf for number, leaf in enumerate(leaves) if number not in read]
    return not any(leaf.is_callers or leaf.by == EDGE for leaf in unread)


class _Lowered(NamedTuple):
    launch: Launch
    value: Pointwise
    saves_all: bool  # whether its tables can be saved, in eager mode, and more be made of them

    def tables(self) -> list[Tensor]:
        return [_as_table(data, self.value.tail) for data in self.value.tensors]

    def message(self) -> Message | None:
        return self.launch.message(
            self.value.tensors if len(self.value.tail) == 1 else self.tables()
        )


def _output(value: Pointwise, leaves: list[Leaf], onto: int, reduce: str) -> Output:
    formula = substituted(value.formula, {leaf: input_of(k) for k, leaf in enumerate(leaves)})
    # Backward finds an extreme's edges by comparing with it, so it stays unrounded.
    dtype = value.dtype if reduce in ("", "sum") else _computed_in(value)
    return Output(formula, onto, reduce, dtype)


def _lowered(edges: Edges, value: Pointwise, onto: int, reduce: str) -> _Lowered:
    leaves, shape = value.leaves, (math.prod(value.tail[:-1]), value.tail[-1])
    by, output = tuple([leaf.by for leaf in leaves]), _output(value, leaves, onto, reduce)
    text = to_text(Program(by, (output,), _computed_in(value)))
    saves_all = _copy_saved(text, leaves) and modes.is_eager()
    launch = Launch(edges.csr(RELATION in (*by, onto)), text, shape, value.dtype)
    return _Lowered(launch, value, saves_all)


class _Siblings(NamedTuple):
    """The results of formulas that read no other leaves than the first one."""

    first: Pointwise
    joint: Joint

    def takes(self, value: Pointwise) -> bool:
        first = self.first
        is_alike = (value.tail, _computed_in(value)) == (first.tail, _computed_in(first))
        return is_alike and {*value.leaves} <= {*first.leaves}


def _may_join(edges: Edges, value: Pointwise, onto: int, reduce: str) -> bool:
    """Ties are found by comparing with an extreme, so one that has been rounded is of no use."""
    is_exact = reduce in ("", "sum") or (reduce != "inner" and value.dtype == _computed_in(value))
    is_tracked = value.leaf is None and wants_gradient(*value.tensors)
    return edges.siblings is not None and onto != RELATION and is_exact and is_tracked


def _fused(edges: Edges, value: Pointwise, onto: int, reduce: str) -> Tensor:
    """As [rows, outer, inner] or [rows, inner]. `reduce` is as in an `Output`, or a mean."""
    averages, reduce = reduce == "mean", "sum" if reduce == "mean" else reduce
    joins = _may_join(edges, value, onto, reduce)
    siblings = next((each for each in edges.siblings if each.takes(value)), None) if joins else None
    with torch.set_grad_enabled(siblings is None and torch.is_grad_enabled()):
        lowered = _lowered(edges, value, onto, reduce)
    # A match has a faster backward of its own.
    if siblings is None and (message := lowered.message()) is not None:
        return lowered.launch.matched(message, averages)
    tables = lowered.tables()
    if siblings is None and joins and lowered.saves_all:
        edges.siblings.append(siblings := _Siblings(value, lowered.launch.joint(tables)))
    if siblings is None:
        out = lowered.launch.run(tables)
    else:
        with torch.no_grad():
            out = lowered.launch.run(tables)
        output = _output(value, siblings.first.leaves, onto, reduce)
        out = siblings.joint.adopt(out, output, saves=output.is_extreme)
    return out / edges.divisor(onto, out.dtype)[:, None, None] if averages else out


def _suits_kernels(edges: Edges, value: Pointwise) -> bool:
    return math.prod(value.tail) > NARROW and value.dtype.is_floating_point and edges.has_both_ends


def is_stored_by_choice(value: Pointwise) -> bool:
    return value.leaf is None and math.prod(value.tail) <= NARROW


def _shaped(out: Tensor, tail: Sequence[int], is_saved: bool = False) -> Tensor:
    if out.shape[1:] == tail:
        return out
    return out.view(len(out), *tail) if is_saved else reshaped_result(out, (len(out), *tail))


def _is_launched(edges: Edges, value: Pointwise) -> bool:
    return value.leaf is None and _suits_kernels(edges, value)


def _mapped(edges: Edges, value: Mapped) -> Tensor:
    """Backward computes the map's input again, if all that it is made of is saved anyway."""
    note("split", "a linear map of the edges")
    of, weight = value.of, value.weight
    if not (isinstance(of, Pointwise) and of.dtype == value.dtype and _is_launched(edges, of)):
        return dense.linear(stored(edges, of).to(value.dtype), weight, value.bias)
    lowered = _lowered(edges, of, EDGE, "")
    launch, tables = lowered.launch, lowered.tables()
    if lowered.saves_all and wants_gradient(weight):
        return reshaped_result(launch.mapped(tables, weight, value.bias), (-1, *value.tail))
    return dense.linear(_shaped(launch.run(tables), of.tail), weight, value.bias)


def stored(edges: Edges, value: Expression) -> Tensor:
    """[edges, *tail]."""
    if isinstance(value, Joined):
        return torch.cat([stored(edges, part).to(value.dtype) for part in value.parts], -1)
    if isinstance(value, Mapped):
        return _mapped(edges, value)
    if isinstance(value, Reshaped):
        return stored(edges, value.of).reshape(edges.count, *value.tail)
    if isinstance(value, Summed):
        return stored(edges, value.of).sum(value.dim)
    assert isinstance(value, Pointwise)
    if not _is_launched(edges, value):
        return _by_torch(edges, value)
    return _shaped(_fused(edges, value, EDGE, ""), value.tail)


def summed(edges: Edges, value: Pointwise) -> Tensor:
    """Over the last axis."""
    if not _suits_kernels(edges, value):
        return _by_torch(edges, value).sum(-1)
    return _fused(edges, value, EDGE, "inner").view(edges.count, *value.tail[:-1])


def _promoted(edges: Edges, value: Expression, dtype: torch.dtype) -> Expression:
    if value.dtype == dtype:
        return value
    return Pointwise.of(Leaf(stored(edges, value).to(dtype), EDGE, is_callers=False))


def reduced(edges: Edges, value: Expression, onto: int, reduce: str) -> Tensor:
    """The sum, mean, min or max of each node's edges, and 0 for a node without any."""
    is_extreme = reduce in ("min", "max")
    if isinstance(value, Pointwise) and edges.has_both_ends and value.tail:
        is_gather = value.leaf is not None and 0 not in value.tail
        if is_gather or _suits_kernels(edges, value):
            return _shaped(_fused(edges, value, onto, reduce), value.tail, is_extreme)
    if isinstance(value, Joined):
        parts = [_promoted(edges, part, value.dtype) for part in value.parts]
        return torch.cat([reduced(edges, part, onto, reduce) for part in parts], -1)
    if isinstance(value, Reshaped):
        return _shaped(reduced(edges, value.of, onto, reduce).contiguous(), value.tail, is_extreme)
    if isinstance(value, Summed) and not is_extreme:
        note("rewrite")
        return reduced(edges, value.of, onto, reduce).sum(value.dim)
    if isinstance(value, Mapped) and not is_extreme:
        note("rewrite")
        out = dense.linear(reduced(edges, value.of, onto, reduce).to(value.dtype), value.weight)
        if value.bias is None:
            return out
        degree = edges.csr_by(onto).rowptr.diff().view(-1, *[1] * len(value.tail))
        times = degree.clamp(max=1) if reduce == "mean" else degree
        return torch.addcmul(out, times.to(accumulator(out.dtype)), value.bias).to(out.dtype)
    rows = stored(edges, value)
    is_callers = isinstance(value, Pointwise) and value.leaf is not None and value.leaf.is_callers
    return scatter(
        edges.csr_by(onto), snapshot(rows) if is_callers and is_extreme else rows, reduce
    )
