"""Softmax over groups of rows: one reduce for each group's statistics, and one map."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import kernels
from gnnlayers._backend.edits import snapshot
from gnnlayers._backend.op import Op, Saved, Tensors
from gnnlayers.graph import Graph
from gnnlayers.graph._arguments import plain_graph, segments
from gnnlayers.graph._cache import cached
from gnnlayers.graph._checks import check_index, check_shape, checked_index
from gnnlayers.graph._group import group
from gnnlayers.graph._groupings import Edges
from gnnlayers.graph._stray import has_stray_ids, renumbered
from gnnlayers.ops._broadcast import flat_rows
from gnnlayers.ops._checks import as_choice, as_rows
from gnnlayers.ops._edges import reduce_edges
from gnnlayers.ops._message import EDGE, Message, Operand

__all__ = ["edge_softmax", "softmax_csr"]

_GROUP = 1


class _Sizes(NamedTuple):
    sizes: list[int]


def _per_group(edges: Edges, combine: str, reducer: str, *operands: Tensor) -> list[Tensor]:
    grouping, (order, *_) = edges.grouped_by(_GROUP)
    like, count = operands[0], 2 if reducer == "softmax" else 1
    outs = [like.new_empty(edges.sizes[_GROUP], like.shape[1]) for _ in range(count)]
    reads: list[Any] = [(operand, order) for operand in operands] + [None] * (4 - len(operands))
    mask = None if edges.mask is None else (edges.mask, order)
    kernels.reduce((reads, combine, "", mask, like.shape[1:]), reducer, grouping, outs)
    return outs


def _per_edge(edges: Edges, combine: str, *reads: kernels.Read) -> list[Tensor]:
    """`combine(lhs, rhs) * factor`."""
    lhs, rhs, factor = reads
    out, mask = kernels.empty(lhs[0], *lhs[0].shape), edges.mask
    masking = None if mask is None else (mask, None)
    kernels.map_edges(
        ([lhs, rhs, None, factor], combine, "", masking, out.shape[1:]), out.dtype, out
    )
    return [out]


def _spread(edges: Edges, combine: str, rows: Tensor, of_groups: Tensor) -> Tensor:
    message = Message(combine, Operand(rows, EDGE), Operand(of_groups, _GROUP))
    return reduce_edges(edges, message, EDGE)


class _Softmax(Op[_Sizes]):
    """Scores [rows, columns] in float32 or float64 -> weights."""

    def allocate(self, values: Tensors, indices: Tensors, options: _Sizes) -> list[Tensor]:
        return [kernels.empty(values[0], *values[0].shape)]

    def kernel(self, values: Tensors, indices: Tensors, options: _Sizes) -> list[Tensor]:
        edges, (scores,) = Edges(options.sizes, indices), values
        largest, scale = _per_group(edges, "copy", "softmax", scores)
        index = edges.index_of(_GROUP)
        return _per_edge(edges, "decay", (scores, None), (largest, index), (scale, index))

    def reference(self, values: Tensors, indices: Tensors, options: _Sizes) -> list[Tensor]:
        edges, (scores,) = Edges(options.sizes, indices), values
        largest = reduce_edges(
            edges, Message("copy", Operand(scores.detach(), EDGE)), _GROUP, "max"
        )
        terms = _spread(
            edges, "sub", scores, largest.clamp(min=torch.finfo(scores.dtype).min)
        ).exp()
        total = reduce_edges(edges, Message("copy", Operand(terms, EDGE)), _GROUP)
        return [_spread(edges, "div", terms, torch.where(total == 0, 1, total))]

    def keep(
        self, values: Tensors, outputs: Tensors, needs: Sequence[bool], options: _Sizes
    ) -> Tensors:
        return [*values, *outputs]

    def backward(self, grads: Tensors, saved: Saved, options: _Sizes) -> list[Tensor | None]:
        # The fused gradient has no derivative of its own.
        route = _gradient.reference if torch.is_grad_enabled() else _gradient
        return [*route([saved.outputs[0], grads[0]], saved.indices, options)]


class _Gradient(Op[_Sizes]):
    """Weights and their gradient -> `weights * (grad - the group's sum of weights * grad)`."""

    differentiable = False

    def allocate(self, values: Tensors, indices: Tensors, options: _Sizes) -> list[Tensor]:
        return [kernels.empty(values[0], *values[0].shape)]

    def kernel(self, values: Tensors, indices: Tensors, options: _Sizes) -> list[Tensor]:
        edges, (weights, grad) = Edges(options.sizes, indices), values
        (mean,) = _per_group(edges, "mul", "sum", weights, grad)
        return _per_edge(
            edges, "sub", (grad, None), (mean, edges.index_of(_GROUP)), (weights, None)
        )

    def reference(self, values: Tensors, indices: Tensors, options: _Sizes) -> list[Tensor]:
        edges, (weights, grad) = Edges(options.sizes, indices), values
        terms = Message("mul", Operand(weights, EDGE), Operand(grad, EDGE))
        return [weights * _spread(edges, "sub", grad, reduce_edges(edges, terms, _GROUP))]


_softmax = _Softmax("softmax", _Sizes)
_gradient = _Gradient("softmax_gradient", _Sizes)


def softmax_over(edges: Edges, scores: Tensor) -> Tensor:
    """Of the edges in each row of side 1."""
    wide = scores.to(kernels.accumulator(scores.dtype))
    weights = flat_rows(wide, lambda rows: _softmax([rows], edges.tensors, _Sizes(edges.sizes))[0])
    return weights.to(scores.dtype)


def _subset(eids: Tensor, node: Tensor, mask: Tensor | None, nodes: int) -> Edges:
    eids = checked_index(eids, "eids", node.shape[0])
    picked = eids.clamp(min=0)
    dropped = eids < 0 if mask is None else (eids < 0) | ~mask.index_select(0, picked)
    index = node.index_select(0, picked).masked_fill(dropped, -1)
    return Edges.of_index(index, *group(index, nodes))


def edge_softmax(
    graph: Graph | Tensor, logits: Tensor, eids: Tensor | None = None, norm_by: str = "dst"
) -> Tensor:
    """The softmax of `logits` over each node's edges, for each trailing position apart.

    A node whose logits are all -inf gives zeros, and so does a masked edge.

    Args:
        graph: A `Graph` or an `edge_index`.
        logits: [edges, *], or with `eids` one row for each of them.
        eids: Integers that pick the edges to normalise among; by default, all.
        norm_by: dst for a node's incoming edges, src for its outgoing ones.

    >>> edge_softmax(torch.tensor([[0, 1, 2], [2, 2, 0]]), torch.zeros(3)).tolist()
    [0.5, 0.5, 1.0]
    """
    norm_by = as_choice("norm_by", norm_by, ("dst", "src"))
    side, device = "target" if norm_by == "dst" else "source", as_rows("logits", logits).device
    groupings, mask = plain_graph("graph", graph, (None, None), device, of="logits")
    if side not in groupings.parts and has_stray_ids(graphs := [groupings]):
        groupings = groupings.part("renumbered", lambda: renumbered(graphs)[1][0])
    if eids is None:
        edges = groupings.edges({side: True}, mask)
    else:
        check_index("eids", eids, (None,), device)
        tensors = [eids, groupings.indices[side], mask]
        edges = cached(_subset, tensors, groupings.sizes[side], device=device)
    check_shape("logits", logits, (edges.sizes[EDGE], *logits.shape[1:]))
    return softmax_over(edges, snapshot(logits))


def softmax_csr(src: Tensor, ptr: Tensor, dim: int = 0) -> Tensor:
    """The softmax of `src` over each run `ptr[s]:ptr[s + 1]` of the axis `dim`.

    A run that is all -inf gives zeros. `ptr` is as `offsets` in `segment_reduce`.

    >>> softmax_csr(torch.zeros(1, 3), torch.tensor([0, 2, 3]), dim=1).tolist()
    [[0.5, 0.5, 1.0]]
    """
    axes = as_rows("src", src).dim()
    if not isinstance(dim, int) or not -axes <= dim < axes:
        raise ValueError(f"dim must be an integer in [{-axes}, {axes}), got {dim!r}")
    edges = segments("ptr", ptr, src.shape[dim], src.device)
    return softmax_over(edges, snapshot(src).movedim(dim, 0)).movedim(0, dim).contiguous()
