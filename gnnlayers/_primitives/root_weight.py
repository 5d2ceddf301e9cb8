"""R-GCN's usual call: an SpMM and two matmuls as one primitive, so that the root weight's term and
its gradient are the sums' addends, and take no pass and on a GPU no memory of their own.

    out[i] = x[i] @ root + bias + sum over r of (share[i, r] * sum of x[j]) @ weight[r]
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import ByName, FusedPrimitive, Needs, core, primitive, shape_only
from gnnlayers._primitives import matmul
from gnnlayers._primitives.matmul import Factors, Product, Rows
from gnnlayers._primitives.message import ABSENT, Epilogue, Message, Operand
from gnnlayers._primitives.spmm import SpMM
from gnnlayers.graph import CSR, SOURCE, TARGET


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
        terms, own = core.empty(out, sums.shape[0], out.shape[1]), _addend_for(out)
        matmul.multiply([Product(sums, None, terms, None, self.weight)], self.ptr)
        matmul.multiply([Product(self.x, None, own, None, self.root, self.bias)], None)
        matmul.sum_terms(terms, self.nodes, out, own)
        return [out, sums]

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
        return [outputs[1] if "weight" in needs else None]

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
