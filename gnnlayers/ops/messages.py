"""DGL's two message passing ops: onto the nodes, and onto the edges."""

from typing import Any

from torch import Tensor

from gnnlayers._backend.edits import snapshot
from gnnlayers._backend.kernels import accumulator
from gnnlayers.graph import Graph
from gnnlayers.graph._arguments import plain_graph, stated_size
from gnnlayers.graph._checks import check_shape
from gnnlayers.graph._stray import check_inferred
from gnnlayers.ops._broadcast import broadcast, flat_rows
from gnnlayers.ops._checks import as_choice, as_rows, autocast
from gnnlayers.ops._edges import dot_edges, reduce_edges, wants_gradient
from gnnlayers.ops._message import EDGE, SOURCE, TARGET, Message, Operand

__all__ = ["gsddmm", "gspmm"]

_OPS = "add", "sub", "mul", "div", "copy_lhs", "copy_rhs"
_NAMES = "lhs_data", "rhs_data"
_SIDES = {"u": SOURCE, "v": TARGET, "e": EDGE}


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
    groupings, mask = plain_graph("graph", graph, size, given.device, of=of)
    if size[1] is None and stated_size(graph)[1] is None:
        rows, count = groupings.sizes["target"], groupings.indices["target"].shape[0]
        check_inferred("graph", rows, count, "pass a Graph with its size")
    if reduce_op in ("min", "max"):
        lhs, rhs = (t if t is None else snapshot(t, lhs, rhs) for t in (lhs, rhs))
    sides = {"target": True} if lhs is None else {"target": True, "source": wants_gradient(lhs)}
    edges = groupings.edges(sides, mask)
    if rhs is not None:
        check_shape("rhs_data", rhs, (edges.sizes[EDGE], *rhs.shape[1:]))

    def copy(data: Tensor) -> Tensor:
        message = Message("copy", Operand(data, EDGE if lhs is None else SOURCE))
        return reduce_edges(edges, message, TARGET, reduce_op)

    def combine(lhs: Tensor, rhs: Tensor, shape: list[int]) -> Tensor:
        message = Message(op, Operand(lhs, SOURCE), Operand(rhs, EDGE))
        if op in ("mul", "div") and rhs.shape[-1] != shape[-1]:
            # One number for each edge and head is a weight, which the kernel reads only once.
            weight = rhs.squeeze(-1).to(accumulator(rhs.dtype))
            if op == "div":
                if mask is not None:  # a masked edge's 0 would make its gradient NaN
                    weight = weight.where(mask if weight.dim() == 1 else mask[:, None], 1)
                weight = weight.reciprocal()
            message = Message("copy", message.lhs, None, Operand(weight, EDGE))
        return reduce_edges(edges, message, TARGET, reduce_op, shape=shape)

    if lhs is None or rhs is None:
        return flat_rows(rhs if lhs is None else lhs, copy)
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
        lhs_data, rhs_data: [rows of the target, *], broadcast as in `gspmm`.
        lhs_target, rhs_target: u (an edge's source), v (its target) or e (the edge itself).

    >>> x = torch.tensor([[1.0, 2], [3, 4]])
    >>> gsddmm(torch.tensor([[0, 1], [1, 1]]), "dot", x, x).tolist()
    [[11.0], [25.0]]
    """
    op = as_choice("op", op, (*_OPS, "dot"))
    lhs_target = as_choice("lhs_target", lhs_target, _SIDES)
    rhs_target = as_choice("rhs_target", rhs_target, _SIDES)
    lhs, rhs = _operands(op, lhs_data, rhs_data)
    left, right = _SIDES[lhs_target], _SIDES[rhs_target]
    given = [
        (n, t, s)
        for n, t, s in zip(_NAMES, (lhs, rhs), (left, right), strict=True)
        if t is not None
    ]

    rows: list[Any] = [None] * 3
    grouped = [False] * 3
    for _, data, side in given:
        rows[side], grouped[side] = data.shape[0], grouped[side] or wants_gradient(data)
    of, size = " or ".join([name for name, _, _ in given]), (rows[SOURCE], rows[TARGET])
    groupings, mask = plain_graph("graph", graph, size, given[0][1].device, of=of)
    edges = groupings.edges({"target": grouped[TARGET], "source": grouped[SOURCE]}, mask)
    for name, data, side in given:
        check_shape(name, data, (edges.sizes[side], *data.shape[1:]))

    def copy(data: Tensor) -> Tensor:
        return reduce_edges(edges, Message("copy", Operand(data, given[0][2])), EDGE)

    def combine(lhs: Tensor, rhs: Tensor, shape: list[int]) -> Tensor:
        a, b = Operand(lhs, left), Operand(rhs, right)
        if op == "dot":
            return dot_edges(edges, Message("copy", a), b, shape=shape).to(lhs.dtype)
        return reduce_edges(edges, Message(op, a, b), EDGE, shape=shape)

    if len(given) == 1:
        return flat_rows(given[0][1], copy)
    return broadcast(_NAMES, lhs, rhs, combine, dot=op == "dot")
