"""The ops that programs exported by release 0.1.0 hold, as adapters onto today's primitives.

Each has the schema `(Tensor[] values, bool[] given, Tensor?[] indices, options...) -> Tensor[]`.
`given` says where `values` leaves out a None, and a graph is in the layout of `CSR.flatten`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import MOST_ROWS
from gnnlayers._primitives.attention import Attention
from gnnlayers._primitives.attention_reference import Operands
from gnnlayers._primitives.matmul import Factors, Rows, SegmentMatmul, WeightGradient, _Pair
from gnnlayers._primitives.message import ABSENT, BackwardMask, Epilogue, Message, Operand
from gnnlayers._primitives.norm import LayerNorm
from gnnlayers._primitives.root_weight import WithRootWeight
from gnnlayers._primitives.rspmm import RSpMM
from gnnlayers._primitives.sddmm import SDDMM
from gnnlayers._primitives.softmax import Softmax
from gnnlayers._primitives.spgemm import Matrix, SpGEMM, SpGEMMPattern
from gnnlayers._primitives.spmm import SpMM, spmm
from gnnlayers.graph import CSR, EDGE, SOURCE, TARGET, BuildCSR, CheckPtr, sort

_Tensors = Sequence[Any]

_library = torch.library.Library("gnnlayers", "FRAGMENT")
_EDGE_OPTIONS = (
    "str combine, str gate_combine, SymInt[] sides, SymInt[] sizes, SymInt[] shape, str reducer, "
    "SymInt onto, bool finite_empty, bool split_ties"
)


def _adapter(name: str, options: str) -> Callable[[Callable[..., _Tensors]], None]:
    def register(function: Callable[..., _Tensors]) -> None:
        def run(values: _Tensors, given: list[bool], *rest: Any) -> list[Tensor]:
            remaining = iter(values)
            return list(function([next(remaining) if g else None for g in given], *rest))

        _library.define(
            f"{name}(Tensor[] values, bool[] given, Tensor?[] indices, {options}) -> Tensor[]"
        )
        _library.impl(name, torch.compiler.disable(run), "CompositeImplicitAutograd")

    return register


@_adapter("check_index", "str name, SymInt bound")
def _(values: _Tensors, indices: _Tensors, name: str, bound: int) -> _Tensors:
    index = values[0] if values[0].dtype == torch.int64 else values[0].int()
    return BuildCSR([index], [bound], [name]).run()


@_adapter("place_ptr", "str name, SymInt rows, Device device")
def _(values: _Tensors, indices: _Tensors, *options: Any) -> _Tensors:
    return CheckPtr(values[0], *options).run()


@_adapter("sort", "SymInt bound")
def _(values: _Tensors, indices: _Tensors, bound: int) -> _Tensors:
    return sort(values[0], bound)


@_adapter("segment", "SymInt groups")
def _(values: _Tensors, indices: _Tensors, rows: int) -> _Tensors:
    work, rowptr = BuildCSR([*values], [rows], sorts=1, is_sorted=True).run()
    return rowptr, work.view(work.shape[0] // 4, 4)


@_adapter("group", "SymInt[] groups")
def _(values: _Tensors, indices: _Tensors, rows: list[int]) -> _Tensors:
    built, outs = BuildCSR([*values], [*rows, 0][: len(values)], sorts=len(rows)).build()[0], []
    for k, work in enumerate(built.work):
        work = work.view(work.shape[0] // 4, 4)
        outs += [built.row[k], built.perm[k], built.rowptr[k], work, *built.col[k : k + 1]]
    return outs


@_adapter("add_loops", "SymInt nodes")
def _(values: _Tensors, indices: _Tensors, nodes: int) -> _Tensors:
    # The ends' sizes are not known, and the edges were checked before.
    return BuildCSR([*values], [MOST_ROWS] * 2, loops=nodes).run()


def _edge_call(values: _Tensors, indices: _Tensors, options: Sequence[Any]) -> tuple[Any, ...]:
    """The graph, the message, the operand to dot it with, and the backward mask."""
    combine, gate, sides, sizes = options[:4]
    if len(sizes) == 1:  # no operand has an index
        edges = torch.arange(sizes[0], dtype=torch.int32, device=values[0].device)
        indices, sizes = [indices[0], edges, *[None] * 4], sizes * 2
    operands = [
        ABSENT if v is None else Operand(v, by) for v, by in zip(values, sides, strict=True)
    ]
    combine, gate = ("add_relu" if name == "rectify" else name for name in (combine, gate))
    mask = BackwardMask()
    if gate:
        derivative = "lhs" if gate == "add_relu" else ""
        mask = BackwardMask(Message(gate, *operands[4:7]), operands[7], derivative)
    return CSR.unflatten(indices, sizes), Message(combine, *operands[:3]), operands[3], mask


@_adapter("reduce_edges", _EDGE_OPTIONS)
def _(values: _Tensors, indices: _Tensors, *options: Any) -> _Tensors:
    adj, message, _, mask = _edge_call(values, indices, options)
    shape, reduce, onto, *flags = options[4:]
    if onto == EDGE:
        return SDDMM(adj, message, shape, ABSENT, mask).run()
    adj, message, mask = adj.by(onto).prepare(TARGET), message.swapped(onto), mask.swapped(onto)
    return SpMM(adj, message, shape, reduce, Epilogue(), mask, *flags).run()


@_adapter("dot_edges", _EDGE_OPTIONS)
def _(values: _Tensors, indices: _Tensors, *options: Any) -> _Tensors:
    adj, message, dot, mask = _edge_call(values, indices, options)
    return SDDMM(adj, message, options[4], dot, mask).run()


@_adapter("row_sum", "SymInt[] sizes, SymInt onto, bool mean")
def _(values: _Tensors, indices: _Tensors, sizes: list[int], onto: int, mean: bool) -> _Tensors:
    (x, addend, eps), (before, after, *graph) = values, indices
    weight = ABSENT if before is None else Operand(before, SOURCE)
    adj = CSR.unflatten(graph, sizes).by(onto).prepare(TARGET)
    epilogue = Epilogue(after, addend if eps is None else x, eps)
    message = Message("copy", Operand(x, SOURCE), ABSENT, weight)
    return SpMM(adj, message, x.shape[1:], "mean" if mean else "sum", epilogue).run()


@_adapter("rectified_sum", "SymInt[] sizes")
def _(values: _Tensors, indices: _Tensors, sizes: list[int]) -> _Tensors:
    x, edge_attr, eps = values
    message = Message("add_relu", Operand(x, SOURCE), Operand(edge_attr, EDGE))
    return [spmm(CSR.unflatten(indices, sizes), message, "sum", Epilogue(None, x, eps))]


def _rows(size: int, index: Any, perm: Any, rowptr: Any, work: Any) -> Rows:
    if rowptr is None:
        return Rows(index, size)
    tensors = [None, index, perm, rowptr, work, index.index_select(0, perm)]
    return Rows.of(CSR.unflatten(tensors, [index.shape[0], rowptr.shape[0] - 1]))


@_adapter("rooted_relations", "SymInt[] sizes")
def _(values: _Tensors, indices: _Tensors, sizes: list[int]) -> _Tensors:
    nodes: Any = _rows(0, *indices[2:6]).csr
    adj = CSR.unflatten(indices[6:], sizes)
    return WithRootWeight(adj, nodes, indices[1], indices[0], *values).run()


@_adapter("relate", "str combine, str aggregate, SymInt[] sizes, float empty_bound")
def _(values: _Tensors, indices: _Tensors, *options: Any) -> _Tensors:
    (combine, aggregate, sizes, bound), (input, relation, weight, boundary) = options, values
    operands = input, relation, weight, boundary, indices[0]
    return RSpMM(CSR.unflatten(indices[1:], sizes), *operands, combine, aggregate, bound).run()


@_adapter("attend", "str score, SymInt[] sizes, float factor, float dropout, bool digests")
def _(values: _Tensors, indices: _Tensors, score: str, sizes: list[int], *options: Any) -> _Tensors:
    (value, source, target, edge, att, bias), (factor, dropout, saves) = values, options
    atts = att.split(1) if score == "additive" and att is not None else (att, None)
    operands = Operands(value, source, target, edge, atts[0], atts[1], bias)
    adj, heads = CSR.unflatten(indices[1:], sizes), value.shape[1]
    outs = Attention(adj, operands, heads, score, factor, dropout, indices[0], saves).run()
    return [*outs[:3], *outs[4:]]


@_adapter("normalise", "float epsilon, bool rectifies")
def _(values: _Tensors, indices: _Tensors, eps: float, relu: bool) -> _Tensors:
    return LayerNorm(values[0], values[1], values[2], eps, relu).run()


@_adapter("softmax", "SymInt[] sizes")
def _(values: _Tensors, indices: _Tensors, sizes: list[int]) -> _Tensors:
    return Softmax(CSR.unflatten(indices, sizes), values[0]).run()


@_adapter("typed_matmul", "SymInt rows")
def _(values: _Tensors, indices: _Tensors, rows: int) -> _Tensors:
    factors = [Factors(*values[at : at + 3]) for at in range(0, len(values) - 1, 3)]
    named = _rows(values[0].shape[0], *indices[:4]), _rows(rows, *indices[4:])
    return SegmentMatmul(factors, values[-1], *named).run()


@_adapter("weight_gradient", "SymInt[] lead, bool bias")
def _(values: _Tensors, indices: _Tensors, lead: list[int], bias: bool) -> _Tensors:
    pairs = [_Pair(*values[at : at + 2]) for at in range(0, len(values) - 1, 2)]
    named = _rows(values[0].shape[0], *indices[:4]), _rows(values[1].shape[0], *indices[4:])
    return WeightGradient(pairs, values[-1], *named, lead, bias).run()


@_adapter("product_pattern", "SymInt width")
def _(values: _Tensors, indices: _Tensors, width: int) -> _Tensors:
    return SpGEMMPattern(Matrix(*values[:3]), Matrix(*values[3:]), width).run()


@_adapter("sparse_product", "SymInt width, SymInt unknown")
def _(values: _Tensors, indices: _Tensors, width: int, unknown: int) -> _Tensors:
    three = [*values[:unknown], None, *values[unknown:]]
    a, b, c = (Matrix(*indices[3 * m : 3 * m + 3], three[m]) for m in range(3))  # type: ignore[call-arg]
    return SpGEMM(a, b, c, indices[9], width, "abc"[unknown]).run()
