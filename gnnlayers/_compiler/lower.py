"""Computes an expression: by a kernel that exists if one matches, and else by a program."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import accumulator, reshaped_result, snapshot, wants_gradient
from gnnlayers._compiler import dense, primitive
from gnnlayers._compiler import program as programs
from gnnlayers._compiler.edges import Edges
from gnnlayers._compiler.expression import Expression, Joined, Leaf, Mapped, Pointwise, Reshaped
from gnnlayers._compiler.formula import Formula, evaluate, input_of, steps, substituted
from gnnlayers._compiler.program import SHARED, Output, Program, to_text
from gnnlayers._compiler.route import note
from gnnlayers._primitives import ABSENT, Message, Operand, gather, scatter, sddmm, spmm
from gnnlayers.graph import EDGE, RELATION, TARGET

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
    outer = data.shape[1:-1]
    if math.prod(outer) > 1 and tuple(outer) != tuple(tail[:-1]):
        data = data.expand(len(data), *tail[:-1], data.shape[-1])
    return data.reshape(len(data), math.prod(data.shape[1:-1]), data.shape[-1])


def _matched(
    formula: Formula, tables: dict[Leaf, Tensor], shape: Sequence[int], dtype: torch.dtype
) -> Message | None:
    """`weight * combine(lhs, rhs)`, which SpMM and SDDMM compute."""

    def operand(part: Formula) -> Operand | None:
        fits = part[0] == "input" and part[1].by != SHARED and tables[part[1]].dtype == dtype
        return Operand(tables[part[1]], part[1].by) if fits else None

    def combined(part: Formula) -> Message | None:
        name = part[0]
        if name == "relu" and part[1][0] == "add":
            name, part = "add_relu", part[1]
        operands: list[Any] = (
            [operand(part)] if name == "input" else [*map(operand, part.arguments)]
        )
        if name not in ("input", "add", "sub", "mul", "add_relu") or None in operands:
            return None
        whole = all(each.data.shape[1:] == tuple(shape) for each in operands)
        return Message("copy" if name == "input" else name, *operands) if whole else None

    if (message := combined(formula)) is not None or formula[0] != "mul":
        return message
    for factor, rest in (formula[1:], formula[:0:-1]):
        weight, message = operand(factor), combined(rest)
        if weight is not None and message is not None and weight.data.shape[2] == 1:
            scales = weight.data[..., 0].to(accumulator(dtype))
            return message._replace(weight=Operand(scales, weight.by))
    return None


def _copy_saved(text: str, leaves: list[Leaf]) -> None:
    """Copies the caller's tensors that backward reads. PyG would have saved a gathered copy, so its
    users may go on with `x += conv(x)`."""
    tracked = [number for number, leaf in enumerate(leaves) if wants_gradient(leaf.data)]
    if not tracked:
        return
    wanted = tuple(programs.Wanted(number, False, None) for number in tracked)
    is_extreme = programs.from_text(text).outputs[0].is_extreme
    picks = programs.backward(text, (True,), wanted).picks
    for number, leaf in enumerate(leaves):
        # A constant for each edge is taken to be the data set's, and would be dear to copy.
        may_change = leaf.is_callers and (leaf.by != EDGE or leaf.data.requires_grad)
        if may_change and (is_extreme or number in picks):
            leaf.data, leaf.is_callers = snapshot(leaf.data, leaves[tracked[0]].data), False


def _fused(edges: Edges, value: Pointwise, onto: int, reduce: str) -> Tensor:
    """As [rows, outer, inner]. `reduce` is as in an `Output`."""
    leaves, shape = value.leaves, (math.prod(value.tail[:-1]), value.tail[-1])
    formula = substituted(value.formula, {leaf: input_of(k) for k, leaf in enumerate(leaves)})
    wide = _computed_in(value)
    # Backward finds an extreme's edges by comparing with it, so it stays unrounded.
    output = Output(formula, onto, reduce, value.dtype if reduce in ("", "sum") else wide)
    text = to_text(Program(tuple(leaf.by for leaf in leaves), (output,), wide))
    _copy_saved(text, leaves)
    adj = edges.csr(any(leaf.by == RELATION for leaf in leaves) or onto == RELATION)
    tables = {leaf: _as_table(leaf.data, value.tail) for leaf in leaves}

    message = _matched(value.formula, tables, shape, value.dtype)
    if message is not None and reduce == "inner":
        message = message if message.combine == "mul" and message.weight is ABSENT else None
    # On a GPU the other combines share one kernel, which takes twice as long as a generated one.
    if (
        message is not None
        and message.combine not in ("copy", "mul")
        and edges.device.type == "cuda"
    ):
        message = None
    note("generate" if message is None else "match")
    if message is None:
        return primitive.run(adj, [*tables.values()], text, shape)[0].to(value.dtype)
    if reduce == "inner":
        return sddmm(adj, Message("copy", message.lhs), message.rhs)[..., None].to(value.dtype)
    if onto == EDGE:
        return sddmm(adj, message, shape=shape)
    return spmm(
        adj.by(onto), message if onto == TARGET else message.swapped(onto), reduce, shape=shape
    )


def _suits_kernels(edges: Edges, value: Pointwise) -> bool:
    return math.prod(value.tail) > NARROW and value.dtype.is_floating_point and edges.has_both_ends


def _shaped(out: Tensor, tail: Sequence[int], is_saved: bool = False) -> Tensor:
    return out.view(len(out), *tail) if is_saved else reshaped_result(out, (len(out), *tail))


def stored(edges: Edges, value: Expression) -> Tensor:
    """[edges, *tail]."""
    if isinstance(value, Joined):
        return torch.cat([stored(edges, part).to(value.dtype) for part in value.parts], -1)
    if isinstance(value, Mapped):
        note("split", "a linear map of the edges")
        return dense.linear(stored(edges, value.of).to(value.dtype), value.weight, value.bias)
    if isinstance(value, Reshaped):
        return stored(edges, value.of).reshape(edges.count, *value.tail)
    assert isinstance(value, Pointwise)
    if value.leaf is not None or not _suits_kernels(edges, value):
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
    """The sum, min or max of each node's edges, and 0 for a node without any."""
    if isinstance(value, Joined):
        parts = [_promoted(edges, part, value.dtype) for part in value.parts]
        return torch.cat([reduced(edges, part, onto, reduce) for part in parts], -1)
    if isinstance(value, Reshaped):
        return reduced(edges, value.of, onto, reduce).reshape(-1, *value.tail)
    if isinstance(value, Mapped) and reduce == "sum":
        note("rewrite")
        out = dense.linear(reduced(edges, value.of, onto, reduce).to(value.dtype), value.weight)
        if value.bias is None:
            return out
        degree = edges.csr_by(onto).rowptr.diff().view(-1, *[1] * len(value.tail))
        return torch.addcmul(out, degree.to(accumulator(out.dtype)), value.bias).to(out.dtype)
    if isinstance(value, Pointwise) and edges.has_both_ends and value.tail:
        leaf: Any = value.leaf
        if _suits_kernels(edges, value) or (leaf is not None and 0 not in value.tail):
            return _shaped(_fused(edges, value, onto, reduce), value.tail, reduce != "sum")
    rows = stored(edges, value)
    is_callers = isinstance(value, Pointwise) and value.leaf is not None and value.leaf.is_callers
    return scatter(
        edges.csr_by(onto), snapshot(rows) if is_callers and reduce != "sum" else rows, reduce
    )
