"""DGL's two message passing ops: onto the nodes, and onto the edges."""

from typing import Any

from torch import Tensor

from gnnlayers import _primitives
from gnnlayers._backend import (
    accumulator,
    as_choice,
    as_rows,
    autocast,
    check_shape,
    snapshot,
    wants_gradient,
)
from gnnlayers._primitives import Message, Operand, broadcast, flat_rows, sddmm, spmm
from gnnlayers.graph import EDGE, SOURCE, TARGET, Graph, as_csr, check_inferred, stated_size

__all__ = ["gsddmm", "gspmm"]

_OPS = "add", "sub", "mul", "div", "copy_lhs", "copy_rhs"
_NAMES = "lhs_data", "rhs_data"
_ROLES = {"u": SOURCE, "v": TARGET, "e": EDGE}


def _operands(op: str, lhs: Any, rhs: Any) -> tuple[Any, Any]:
    """The checked operands; None for the one that a copy leaves out."""
    lhs = None if op == "copy_rhs" else autocast(as_rows("lhs_data", lhs))
    return lhs, None if op == "copy_lhs" else autocast(as_rows("rhs_data", rhs, like=lhs))


def gspmm(
    graph: Graph | Tensor,
    op: str,
    reduce_op: str,
    lhs_data: Tensor | None,
    rhs_data: Tensor | None,
) -> Tensor:
    """`out[i] = reduce_op over edges e = (j, i) of op(lhs_data[j], rhs_data[e])`.

    A node without incoming edges gets 0. Tied extremes share their gradient evenly.

    Args:
        graph: A `Graph`, or an `edge_index` among as many nodes as `lhs_data` has rows.
        op: add, sub, mul, div, copy_lhs or copy_rhs. A copy ignores the other operand.
        reduce_op: sum, mean, min or max.
        lhs_data: [sources, *].
        rhs_data: [edges, *]. The axes after the first broadcast, counted from the last.

    >>> edge_index = torch.tensor([[0, 1], [2, 2]])
    >>> gspmm(edge_index, "mul", "sum", torch.tensor([1.0, 10, 0]), torch.tensor([2.0, 3])).tolist()
    [0.0, 0.0, 32.0]
    """
    op = as_choice("op", op, _OPS)
    reduce_op = as_choice("reduce_op", reduce_op, ("sum", "mean", "min", "max"))
    lhs, rhs = _operands(op, lhs_data, rhs_data)
    size: tuple[Any, Any] = None, None
    if lhs is not None:
        size = lhs.shape[0], lhs.shape[0] if stated_size(graph) == size else None
    of, given = ("rhs_data", rhs) if lhs is None else ("lhs_data", lhs)
    infers = size[1] is None and stated_size(graph)[1] is None
    sorts = 0 if infers or lhs is None else 2 if wants_gradient(lhs) else 1
    adj = as_csr("graph", graph, size, given.device, of, sorts=sorts)
    if infers:
        check_inferred("graph", adj.size(TARGET), adj.num_edges, "pass a Graph with its size")
    if reduce_op in ("min", "max"):
        lhs, rhs = (t if t is None else snapshot(t, lhs, rhs) for t in (lhs, rhs))
    if rhs is None:
        return flat_rows(lhs, lambda x: spmm(adj, Message("copy", Operand(x, SOURCE)), reduce_op))
    check_shape("rhs_data", rhs, (adj.num_edges, *rhs.shape[1:]))
    if lhs is None:
        return _primitives.scatter(adj.view(("target",), adj.mask), rhs, reduce_op)

    def combine(lhs: Tensor, rhs: Tensor, shape: list[int]) -> Tensor:
        message = Message(op, Operand(lhs, SOURCE), Operand(rhs, EDGE))
        if op in ("mul", "div") and rhs.shape[-1] != shape[-1]:
            # One number for each edge and head is a weight, which the kernel reads only once.
            weight = rhs.squeeze(-1).to(accumulator(rhs.dtype))
            if op == "div":
                if (mask := adj.mask) is not None:  # a masked edge's 0 would make its gradient NaN
                    weight = weight.where(mask if weight.dim() == 1 else mask[:, None], 1)
                weight = weight.reciprocal()
            message = Message("copy", message.lhs, weight=Operand(weight, EDGE))
        return spmm(adj, message, reduce_op, shape=shape)

    return broadcast(_NAMES, lhs, rhs, combine)


def gsddmm(
    graph: Graph | Tensor,
    op: str,
    lhs_data: Tensor | None,
    rhs_data: Tensor | None,
    lhs_target: str = "u",
    rhs_target: str = "v",
) -> Tensor:
    """`out[e] = op(lhs_data[lhs_target of e], rhs_data[rhs_target of e])`, in the edges' order.

    A masked edge gets 0.

    Args:
        graph: A `Graph` or an `edge_index`.
        op: As in `gspmm`, or dot, which sums the product over the last axis and keeps it as 1.
        lhs_data: [rows of its target, *].
        rhs_data: Likewise. The two broadcast as in `gspmm`.
        lhs_target: u (an edge's source), v (its target) or e (the edge itself).
        rhs_target: Likewise.

    >>> x = torch.tensor([[1.0, 2], [3, 4]])
    >>> gsddmm(torch.tensor([[0, 1], [1, 1]]), "dot", x, x).tolist()
    [[11.0], [25.0]]
    """
    op = as_choice("op", op, (*_OPS, "dot"))
    lhs_target = as_choice("lhs_target", lhs_target, _ROLES)
    rhs_target = as_choice("rhs_target", rhs_target, _ROLES)
    lhs, rhs = _operands(op, lhs_data, rhs_data)
    left, right = _ROLES[lhs_target], _ROLES[rhs_target]
    named = zip(_NAMES, (Operand(lhs, left), Operand(rhs, right)), strict=True)
    given = {name: operand for name, operand in named if operand.data is not None}
    rows = {by: data.shape[0] for data, by in given.values()}
    first, size = next(iter(given.values())), (rows.get(SOURCE), rows.get(TARGET))
    adj = as_csr("graph", graph, size, first.data.device, " or ".join(given))
    for name, (data, by) in given.items():
        check_shape(name, data, (adj.size(by), *data.shape[1:]))

    def combine(lhs: Tensor, rhs: Tensor, shape: list[int]) -> Tensor:
        a, b = Operand(lhs, left), Operand(rhs, right)
        if op == "dot":
            return sddmm(adj, Message("copy", a), b, shape=shape).to(lhs.dtype)
        return sddmm(adj, Message(op, a, b), shape=shape)

    if len(given) == 1:
        return _primitives.gather(adj, first.data, first.by)
    return broadcast(_NAMES, lhs, rhs, combine, dot=op == "dot")
