"""The segment matmul and its weight gradient, which are each other's derivatives.

Position i of segment t computes `x[gather[i]] @ weight[t] + bias[t]` and adds it to
`out[scatter[i]]`. A weight is [k, n] (without `ptr`), [types, k, n], or [types, heads, k, n], where
each head maps its own slice of the columns.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import (
    ByName,
    Needs,
    Primitive,
    core,
    modes,
    outruns_torchs_product,
    primitive,
    runs_direct,
)
from gnnlayers._primitives.matmul_reference import Tiles, add_rows, take_rows
from gnnlayers._primitives.message import Epilogue, Message, Operand
from gnnlayers._primitives.spmm import SpMM
from gnnlayers.graph import CSR, EDGE, TARGET

MANY_ROWS = 1 << 14
_WIDTHS = {True: (16, 256), False: (0, 512)}  # the least and the most, by whether it is on a CPU
# Of the wider side's rows. On fewer a GPU waits for the host, where torch's call is the shorter.
_LEAST_ELEMENTS = {True: 0, False: 1 << 23}


class Rows(NamedTuple):
    """Which of `size` rows each position names: by default its own, and without `csr` each once."""

    rows: Tensor | None = None
    size: int = 0
    csr: CSR | None = None

    @staticmethod
    def of(csr: CSR) -> "Rows":
        return Rows(csr.index(TARGET), csr.size(TARGET), csr)


_OWN = Rows()


class Factors(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None = None


class Product(NamedTuple):
    """As the kernels take it. One writes `y`, and the other the weight and the bias."""

    x: Tensor
    gather: Tensor | None
    y: Tensor
    scatter: Tensor | None
    weight: Any
    bias: Tensor | None = None


def multiply(products: list[Product], ptr: Tensor | None) -> None:
    like = products[0].y
    core.on(like).segment_matmul(modes.allows_tf32(like), products, ptr, None)


def differentiate(
    product: Product, ptr: Tensor | None, weight: Tensor, d_x: Any, rows: Tensor | None = None
) -> None:
    """Writes whichever is there of the product's weight and bias, and of `d_x`, the gradient under
    `weight`, in the `rows` named. A GPU reads y once for both."""
    y, joins = product.y, product.weight is not None and weight.numel() > 0
    back = None if d_x is None else Product(y, product.scatter, d_x, rows, weight.mT)
    if product.weight is not None:
        core.on(y).weight_gradient(modes.allows_tf32(y), [product], ptr, back if joins else None)
    if back is not None and not joins:
        multiply([back], ptr)


def sum_terms(terms: Tensor, csr: CSR, out: Tensor, addend: Tensor | None = None) -> None:
    """Where several positions meet in a row, they are summed in a fixed order."""
    message = Message("copy", Operand(terms, EDGE))
    SpMM(csr, message, terms.shape[1:], "sum", Epilogue(addend=addend)).kernel([out])


def _positions(x: Tensor, named: Rows) -> int:
    return (x if named.rows is None else named.rows).shape[0]


@primitive("segment_matmul")
class SegmentMatmul(Primitive):
    """One output for each of the `factors`. Several have no `ptr`, and no rows are named."""

    factors: list[Factors]
    ptr: Tensor | None = None
    gather: Rows = _OWN
    scatter: Rows = _OWN

    def allocate(self) -> list[Tensor]:
        outs = []
        for x, weight, _ in self.factors:
            rows = _positions(x, self.gather) if self.scatter.rows is None else self.scatter.size
            heads = weight.shape[1] if weight.dim() == 4 else 1
            outs.append(core.empty(x, rows, heads * weight.shape[-1]))
        return outs

    def kernel(self) -> list[Tensor]:
        outs, gather, (scatter, _, csr) = self.allocate(), self.gather.rows, self.scatter
        if csr is None:
            products = []
            for (x, weight, bias), out in zip(self.factors, outs, strict=True):
                products.append(Product(x, gather, out, scatter, weight, bias))
            multiply(products, self.ptr)
        else:
            ((x, weight, bias),) = self.factors
            terms = core.empty(x, csr.num_edges, outs[0].shape[1])
            multiply([Product(x, gather, terms, None, weight, bias)], self.ptr)
            sum_terms(terms, csr, outs[0])
        return outs

    def reference(self) -> list[Tensor]:
        outs = []
        for x, weight, bias in self.factors:
            x = take_rows(x, self.gather.rows)
            if self.ptr is None:
                out = x @ weight if bias is None else torch.addmm(bias, x, weight)
            else:
                out = Tiles(self.ptr, x.shape[0]).product(x, weight, bias)
            outs.append(add_rows(out, self.scatter.rows, self.scatter.size))
        return outs

    def flops(self) -> int:
        sizes = [(x, weight.shape[self.ptr is not None :]) for x, weight, _ in self.factors]
        return sum(2 * _positions(x, self.gather) * math.prod(shape) for x, shape in sizes)

    def keep(self, saved: ByName, needs: Needs, outputs: list[Tensor]) -> Sequence[Any]:
        for i in range(len(outputs)):
            saved[i, "bias"] = None
            if (i, "weight") not in needs:
                saved[i, "x"] = None
            if (i, "x") not in needs:
                saved[i, "weight"] = None
        return ()

    def backward(self, grads: Sequence[Any], needs: Needs, outputs: Sequence[Any]) -> ByName:
        grads = [g if g is None or g.stride(-1) == 1 else g.contiguous() for g in grads]
        first, found = self.factors[0], dict.fromkeys(needs)
        both = len(grads) == 1 and first.x is not None and first.weight is not None
        if both and not torch.is_grad_enabled() and runs_direct([*grads, *first, self.ptr]):
            return self._both_gradients(grads[0], (0, "bias") in needs)

        for_x, for_weight, lead = {}, {}, torch.Size()
        for i, ((x, weight, _), grad) in enumerate(zip(self.factors, grads, strict=True)):
            if grad is not None and (i, "x") in needs:
                for_x[i, "x"] = Factors(grad, weight.mT)
            if grad is not None and (i, "weight") in needs:
                for_weight[i], lead = _Pair(x, grad), needs[i, "weight"][:-2]
            elif grad is not None and (i, "bias") in needs:  # for which x needs no columns
                rows = self.gather.size or _positions(grad, self.scatter)
                for_weight[i], lead = _Pair(grad.new_empty(rows, 0), grad), needs[i, "bias"][:-1]
        if for_x:
            outs = SegmentMatmul([*for_x.values()], self.ptr, self.scatter, self.gather).run()
            found.update(zip(for_x, outs, strict=True))
        if for_weight:
            kinds = ["weight", "bias"] if any(kind == "bias" for _, kind in needs) else ["weight"]
            options = self.ptr, self.gather, self.scatter, lead, len(kinds) > 1
            outs = WeightGradient([*for_weight.values()], *options).run()
            found.update(zip([(i, kind) for kind in kinds for i in for_weight], outs, strict=True))
        return found

    def _both_gradients(self, grad: Tensor, biased: bool) -> ByName:
        """In one call, which has no derivative."""
        ((x, weight, _),), (gather, _, csr) = self.factors, self.gather
        d_x, d_weight = core.empty_like(x), core.empty(x, *weight.shape)
        d_bias = x.new_empty(*weight.shape[:-2], weight.shape[-1]) if biased else None
        product = Product(x, gather, grad, self.scatter.rows, d_weight, d_bias)
        if csr is None:
            differentiate(product, self.ptr, weight, d_x, gather)
        else:
            terms = core.empty(x, csr.num_edges, x.shape[1])
            differentiate(product, self.ptr, weight, terms)
            sum_terms(terms, csr, d_x)
        return {(0, "x"): d_x, (0, "weight"): d_weight, (0, "bias"): d_bias}


class _Pair(NamedTuple):
    x: Tensor
    y: Tensor


@primitive("segment_matmul_weight_gradient")
class WeightGradient(Primitive):
    """Each pair's `x.T @ y` for each segment; and then, with `bias`, each pair's sums of y."""

    pairs: list[_Pair]
    ptr: Tensor | None
    gather: Rows
    scatter: Rows
    lead: Sequence[int]  # the weights' shape before [k, n]
    bias: bool

    def allocate(self) -> list[Tensor]:
        heads, weights, biases = math.prod(self.lead[1:]), [], []
        for x, y in self.pairs:
            weights.append(core.empty(x, *self.lead, x.shape[1] // heads, y.shape[1] // heads))
            if self.bias:
                biases.append(x.new_empty(*self.lead, y.shape[1] // heads))
        return weights + biases

    def kernel(self) -> list[Tensor]:
        outs, count = self.allocate(), len(self.pairs)
        products = [
            Product(x, self.gather.rows, y, self.scatter.rows, *outs[i::count])
            for i, (x, y) in enumerate(self.pairs)
        ]
        core.on(outs[0]).weight_gradient(modes.allows_tf32(outs[0]), products, self.ptr, None)
        return outs

    def reference(self) -> list[Tensor]:
        found = []
        for x, y in self.pairs:
            x, y = take_rows(x, self.gather.rows), take_rows(y, self.scatter.rows)
            tiles = None if self.ptr is None else Tiles(self.ptr, x.shape[0])
            found.append((x.mT @ y, y.sum(0)) if tiles is None else tiles.gradient(x, y, self.lead))
        return [pair[k] for k in range(1 + self.bias) for pair in found]

    def flops(self) -> int:
        terms = sum(_positions(x, self.gather) * x.shape[1] * y.shape[1] for x, y in self.pairs)
        return 2 * terms // max(math.prod(self.lead[1:]), 1)

    def backward(self, grads: Sequence[Any], needs: Needs, outputs: Sequence[Any]) -> ByName:
        heads, ptr, found = math.prod(self.lead[1:]), self.ptr, {}
        for i, (x, y) in enumerate(self.pairs):
            weight, *bias = grads[i :: len(self.pairs)]
            if weight is None:
                weight = x.new_zeros(*self.lead, x.shape[1] // heads, y.shape[1] // heads)
            if (i, "x") in needs:
                factors = Factors(y, weight.mT)
                found[i, "x"] = segment_matmul(factors, ptr, self.scatter, self.gather)
            if (i, "y") in needs:
                factors = Factors(x, weight, *bias)
                found[i, "y"] = segment_matmul(factors, ptr, self.gather, self.scatter)
        return found


def segment_matmul(
    factors: Factors, ptr: Tensor | None, gather: Rows = _OWN, scatter: Rows = _OWN
) -> Tensor:
    return SegmentMatmul([factors], ptr, gather, scatter).run()[0]


def unsorted_matmul(factors: Factors, types: CSR) -> Tensor:
    """Of rows in any order, which they keep. `types` has an edge from each to its type."""
    rows = Rows(types.perm, factors.x.shape[0])
    return segment_matmul(factors, types.rowptr, rows, rows)


def grouped_matmul(factors: list[Factors]) -> Sequence[Tensor]:
    """Each one's `x @ weight + bias`."""
    return SegmentMatmul(factors).run() if factors else []


def transposed_matmul(x: Tensor, y: Tensor, ptr: Tensor) -> Tensor:
    """Each segment's `x.T @ y`. A row of no segment enters none of them."""
    return WeightGradient([_Pair(x, y)], ptr, _OWN, _OWN, [ptr.shape[0] - 1], False).run()[0]


def weight_gradient(x: Tensor, y: Tensor) -> Sequence[Tensor]:
    """`x.T @ y`, and the sum of y's rows."""
    return WeightGradient([_Pair(x, y)], None, _OWN, _OWN, [], True).run()


def suits_segment_matmul(x: Tensor, *weights: Tensor) -> bool:
    """Of many narrow float32 rows, torch's product loses time to page faults on the CPU, and on a
    GPU to its bias gradient and to leaving the tensor cores idle."""
    # A dynamic size counts as many, so that no guard recompiles.
    if x.dim() != 2 or (x.shape[0] < MANY_ROWS) is True or not outruns_torchs_product(x.device):
        return False
    least, most = _WIDTHS[x.is_cpu]
    widths = [max(weight.shape) for weight in weights]
    if not modes.may_reach(x.shape[0] * max(widths), _LEAST_ELEMENTS[x.is_cpu]):
        return False
    is_single = all(x.dtype == weight.dtype == torch.float32 for weight in weights)
    return is_single and not modes.any_autocast() and least <= min(widths) <= max(widths) <= most
