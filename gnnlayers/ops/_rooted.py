"""R-GCN's usual call as one op, which adds the root term and its gradient inside the sums:

    out[i] = x[i] @ root + bias + sum over r of (share[i, r] * sum of x[j]) @ weight[r]

Arguments are already checked.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import kernels
from gnnlayers._backend.edits import shape_only
from gnnlayers._backend.fused import FusedOp
from gnnlayers._backend.kernels import Grouping
from gnnlayers._backend.op import Tensors
from gnnlayers.graph._groupings import Edges
from gnnlayers.ops._row_sum import row_sum, write_row_sum
from gnnlayers.ops._typed import Rows, sum_terms, typed_matmul

_PAIR, _SOURCE = 1, 2


class _Options(NamedTuple):
    sizes: list[int]


def _start_of(out: Tensor) -> Tensor:
    """Room for the rows that a sum into `out` starts from. A GPU can add to them in place."""
    return out if out.is_cuda else kernels.empty(out, *out.shape)


def _differentiate(product: Any, ptr: Tensor | None, weight: Tensor, by_x: Tensor | None) -> None:
    """Writes whichever is there of the product's weight and of `by_x`."""
    wanted = product[4] is not None
    if by_x is not None and wanted and weight.numel() > 0:
        return kernels.both_gradients(product, ptr, weight, by_x, None)
    if wanted:
        kernels.weight_gradient([product], ptr)
    if by_x is not None:
        kernels.typed_matmul([(product[2], product[3], by_x, None, weight.mT, None)], ptr)


class _Rooted(FusedOp[_Options]):
    """values: x, weight, root and bias. indices: the pairs' shares, `ptr`, nodes and grouping by
    node, then the edges'. Outputs: the result, and the pairs' sums."""

    def allocate(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        x, (nodes, width) = values[0], values[0].shape
        return [
            kernels.empty(x, nodes, values[2].shape[1]),
            kernels.empty(x, options.sizes[_PAIR], width),
        ]

    def kernel(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        x, weight, root, bias = values
        out, sums = self.allocate(values, indices, options)
        write_row_sum(Edges(options.sizes, indices[6:]), _PAIR, x, None, indices[0], None, [sums])
        terms, own = kernels.empty(x, sums.shape[0], out.shape[1]), _start_of(out)
        kernels.typed_matmul([(sums, None, terms, None, weight, None)], indices[1])
        kernels.typed_matmul([(x, None, own, None, root, bias)], None)
        sum_terms(terms, indices[3:6], out, own)
        return [out, sums]

    def reference(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        x, weight, root, bias = values
        sums = row_sum(Edges(options.sizes, indices[6:]), x, after=indices[0])
        scatter = Rows(indices[2], x.shape[0], Grouping(*indices[3:6]))
        own = x @ root if bias is None else torch.addmm(bias, x, root)
        return [own + typed_matmul(sums, indices[1], weight, scatter=scatter)]

    def flops(self, values: Tensors, indices: Tensors, options: _Options) -> int:
        return self.gradient_flops(values, [True, False, False], options)  # the same products

    def gradient_flops(self, values: Tensors, needs: Sequence[bool], options: _Options) -> int:
        x, weight, root = values[:3]
        typed, own = options.sizes[_PAIR] * weight.shape[1:].numel(), x.shape[0] * root.numel()
        return 2 * (typed * (needs[0] + needs[1]) + own * (needs[0] + needs[2]))

    def keep(
        self, values: Tensors, outputs: Tensors, needs: Sequence[bool], options: _Options
    ) -> Tensors:
        x, weight, root, bias = values
        if not needs[0]:
            weight, root = shape_only(weight), shape_only(root)
        return [x, weight, root, shape_only(bias), outputs[1] if needs[1] else None]

    def gradients(
        self, values: Tensors, grad: Tensor, indices: Tensors, options: _Options, outs: Tensors
    ) -> None:
        (x, weight, root, _, sums), (shares, ptr, node) = values, indices[:3]
        width = x.shape[1]
        by_sums = own = by_root = None
        if outs[0] is not None:
            by_sums, own = kernels.empty(x, node.shape[0], width), _start_of(outs[0])
        if outs[2] is not None or outs[3] is not None:
            by_root = kernels.empty(root, *root.shape) if outs[2] is None else outs[2]
        _differentiate((sums, None, grad, node, outs[1], None), ptr, weight, by_sums)
        _differentiate((x, None, grad, None, by_root, outs[3]), None, root, own)
        if by_sums is not None:
            edges = Edges(options.sizes, indices[6:])
            write_row_sum(edges, _SOURCE, by_sums, shares, None, own, [outs[0]])


_rooted = _Rooted("rooted_relations", _Options)


def rooted_relations(
    values: Tensors, edges: Edges, shares: Tensor | None, ptr: Tensor, nodes: Rows
) -> Tensor:
    """`values` are x, weight, root and bias. `edges` have the (target, relation) pairs as side 1
    and the sources as side 2, and `nodes` are those pairs' targets."""
    assert nodes.grouping is not None
    indices = [shares, ptr, nodes.rows, *nodes.grouping, *edges.tensors]
    return _rooted(values, indices, _Options(edges.sizes))[0]
