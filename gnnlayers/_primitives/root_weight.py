"""R-GCN's usual call: an SpMM and two matmuls as one primitive, so that the root weight's term and
its gradient are the sums' addends, and take no pass and on a GPU no memory of their own.

    out[i] = x[i] @ root + bias + sum over r of (share[i, r] * sum of x[j]) @ weight[r]
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import ByName, FusedPrimitive, Needs, core, modes, primitive, shape_only
from gnnlayers._primitives import matmul
from gnnlayers._primitives.matmul import Factors, Product, Rows
from gnnlayers._primitives.message import ABSENT, Epilogue, Message, Operand
from gnnlayers._primitives.spmm import SpMM
from gnnlayers.graph import CSR, SOURCE, TARGET

# Of a tensor with a row for each pair. Above this, memory counts for more than a pass over the
# nodes, and no two such tensors are held at once.
MOST_BYTES = 5 << 29
# The memory of those sums that nothing holds but autograd.
_unshared: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def _addend_for(out: Tensor) -> Tensor:
    """Room for the rows that a sum into `out` adds. A GPU can add to them in place."""
    return out if out.is_cuda else core.empty_like(out)


@primitive("rgcn_with_root_weight")
class WithRootWeight(FusedPrimitive):
    """Gives the pairs' sums too."""

    adj: CSR  # from the sources to the (target, relation) pairs
    nodes: CSR  # from those to their targets
    ptr: Tensor  # of the pairs' relations
    shares: Tensor | None
    x: Tensor
    weight: Tensor
    root: Tensor
    bias: Tensor | None

    def _sums(self) -> SpMM:
        message = Message("copy", Operand(self.x, SOURCE))
        return SpMM(self.adj, message, self.x.shape[1:], "sum", Epilogue(self.shares))

    def allocate(self) -> list[Tensor]:
        x, pairs = self.x, self.adj.size(TARGET)
        return [core.empty(x, x.shape[0], self.root.shape[1]), core.empty(x, pairs, x.shape[1])]

    def kernel(self) -> list[Tensor]:
        out, sums = self.allocate()
        self._sums().kernel([sums])
        own, pairs = _addend_for(out), sums.shape[0]
        matmul.multiply([Product(self.x, None, own, None, self.root, self.bias)], None)
        if (parts := math.ceil(pairs * out.shape[1] * out.itemsize / MOST_BYTES)) <= 1:
            matmul.sum_terms(self._terms(sums, self.ptr), self.nodes, out, own)
            return [out, sums]
        for first in range(0, pairs, step := math.ceil(pairs / parts)):
            self._add_part(sums[first : first + step], first, out, own.copy_(out) if first else own)
        return [out, sums]

    def _terms(self, sums: Tensor, ptr: Tensor) -> Tensor:
        terms = core.empty(sums, sums.shape[0], self.root.shape[1])
        matmul.multiply([Product(sums, None, terms, None, self.weight)], ptr)
        return terms

    def _add_part(self, sums: Tensor, first: int, out: Tensor, addend: Tensor) -> None:
        """Of the pairs from `first` on. The others name no row of the terms, and so add nothing."""
        terms, nodes = self._terms(sums, (self.ptr - first).clamp_(0, len(sums))), self.nodes
        rows = torch.arange(-first, nodes.num_edges - first, dtype=torch.int32, device=out.device)
        indices = {"target": nodes.index(TARGET), "source": rows}
        adj = CSR(indices, {"target": len(out), "source": len(sums)})
        adj.parts["target",] = nodes.arrays
        message = Message("copy", Operand(terms, SOURCE))
        SpMM(adj, message, out.shape[1:], "sum", Epilogue(addend=addend)).kernel([out])

    def reference(self) -> list[Tensor]:
        x, factors = self.x, Factors(self._sums().run()[0], self.weight)
        own = x @ self.root if self.bias is None else torch.addmm(self.bias, x, self.root)
        return [own + matmul.segment_matmul(factors, self.ptr, scatter=Rows.of(self.nodes))]

    def flops(self) -> int:
        return self.gradient_flops(["x"])  # the same products

    def gradient_flops(self, needs: Sequence[str]) -> int:
        typed = self.adj.size(TARGET) * self.weight.shape[1:].numel()
        own = self.x.shape[0] * self.root.numel()
        return 2 * sum({"x": typed + own, "weight": typed, "root": own}.get(n, 0) for n in needs)

    def keep(self, saved: ByName, needs: Needs, outputs: list[Tensor]) -> Sequence[Any]:
        for name in ["bias"] if "x" in needs else ["bias", "weight", "root"]:
            saved[name] = shape_only(saved[name])
        if "weight" not in needs:
            return [None]
        sums, is_plain = outputs[1], modes.is_eager() and modes.saved_tensors_hooks() is None
        if is_plain and "x" in needs and sums.nbytes > MOST_BYTES:
            _unshared.add(sums.untyped_storage())
        return [sums]

    def backward(self, grads: Sequence[Any], needs: Needs, outputs: Sequence[Any]) -> ByName:
        """Large sums go as soon as the weight's gradient is found, and before theirs is made."""
        may_free = _unshared and outputs[0] is not None and modes.is_last_backward()
        if not (may_free and (memory := outputs[0].untyped_storage()) in _unshared):
            return super().backward(grads, needs, outputs)
        found = super().backward(grads, {"weight": needs["weight"]}, outputs)
        memory.resize_(0)
        others = {name: shape for name, shape in needs.items() if name != "weight"}
        return found | super().backward(grads, others, [None])

    def gradients(self, grad: Tensor, needs: Sequence[str], outputs: list[Tensor]) -> ByName:
        names = [*needs, "root"] if "bias" in needs and "root" not in needs else needs
        found = {name: core.empty_like(getattr(self, name)) for name in names}
        d_sums = own = None
        if "x" in needs:
            d_sums = core.empty(grad, self.nodes.num_edges, self.x.shape[1])
            own = _addend_for(found["x"])
        typed = Product(outputs[0], None, grad, self.nodes.index(TARGET), found.get("weight"))
        matmul.differentiate(typed, self.ptr, self.weight, d_sums)
        of_root = Product(self.x, None, grad, None, found.get("root"), found.get("bias"))
        matmul.differentiate(of_root, None, self.root, own)
        if d_sums is not None:
            shares = ABSENT if self.shares is None else Operand(self.shares, SOURCE)
            message = Message("copy", Operand(d_sums, SOURCE), weight=shares)
            backward = SpMM(self.adj.T, message, d_sums.shape[1:], "sum", Epilogue(addend=own))
            backward.kernel([found["x"]])
        return found
