"""The typed matmul and its weight gradient, as ops that are each other's derivatives.

Position i of segment t computes `x[gather[i]] @ weight[t] + bias[t]` and adds it to
`out[scatter[i]]`. A weight is [k, n] (without `ptr`), [types, k, n], or [types, heads, k, n], where
each head maps its own slice of the columns. Arguments are already checked.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import kernels
from gnnlayers._backend.kernels import Grouping, Product, Read, Terms
from gnnlayers._backend.op import Op, Saved, Tensors
from gnnlayers.ops._typed_reference import Tiles, add_rows, take_rows


class Rows(NamedTuple):
    """Which of `size` rows each position names.

    Without an index, its own. Without a grouping, the index is a permutation.
    """

    rows: Tensor | None = None
    size: int = 0
    grouping: Grouping | None = None


_OWN = Rows()


def _flatten(gather: Rows, scatter: Rows) -> list[Any]:
    absent = None, None, None
    return [gather.rows, *(gather.grouping or absent), scatter.rows, *(scatter.grouping or absent)]


def _swapped(indices: Tensors) -> Tensors:
    return [*indices[4:], *indices[:4]]


def _positions(x: Tensor, indices: Tensors) -> int:
    return (x if indices[0] is None else indices[0]).shape[0]


class _ProductOptions(NamedTuple):
    rows: int  # of the output, if it is scattered


class _Products(Op[_ProductOptions]):
    """values: x, weight and bias of each product, then `ptr`. indices: see `_flatten`."""

    def allocate(self, values: Tensors, indices: Tensors, options: _ProductOptions) -> list[Tensor]:
        outs = []
        for x, weight in zip(values[0:-1:3], values[1::3], strict=True):
            rows = _positions(x, indices) if indices[4] is None else options.rows
            heads = weight.shape[1] if weight.dim() == 4 else 1
            outs.append(kernels.empty(x, rows, heads * weight.shape[-1]))
        return outs

    def kernel(self, values: Tensors, indices: Tensors, options: _ProductOptions) -> list[Tensor]:
        outs = self.allocate(values, indices, options)
        gather, scatter, order = indices[0], indices[4], indices[5]
        if order is None:
            products = [
                Product(
                    Read(values[3 * i], gather), Read(out, scatter), *values[3 * i + 1 : 3 * i + 3]
                )
                for i, out in enumerate(outs)
            ]
            kernels.typed_matmul(products, values[-1])
            return outs
        # Several positions meet in a row, and are summed in a fixed order.
        (x, weight, bias, ptr), (out,) = values, outs
        terms = kernels.empty(x, order.shape[0], 1, out.shape[1])
        kernels.typed_matmul([Product(Read(x, gather), Read(terms[:, 0]), weight, bias)], ptr)
        kernels.reduce(Terms("copy", Read(terms, order)), "sum", Grouping(*indices[5:]), outs)
        return outs

    def reference(
        self, values: Tensors, indices: Tensors, options: _ProductOptions
    ) -> list[Tensor]:
        outs = []
        for x, weight, bias in zip(values[0:-1:3], values[1::3], values[2::3], strict=True):
            x = take_rows(x, indices[0])
            if values[-1] is None:
                out = x @ weight if bias is None else torch.addmm(bias, x, weight)
            else:
                out = Tiles(values[-1], x.shape[0]).product(x, weight, bias)
            outs.append(add_rows(out, indices[4], options.rows))
        return outs

    def keeps(self, needs: Sequence[bool], options: _ProductOptions) -> Sequence[bool]:
        keeps = []
        for need_x, need_weight in zip(needs[0:-1:3], needs[1::3], strict=True):
            keeps += [need_weight, need_x, False]
        return [*keeps, True]

    def backward(
        self, grads: Tensors, saved: Saved, options: _ProductOptions
    ) -> list[Tensor | None]:
        values, needs, ptr = saved.values, saved.needs, saved.values[-1]
        result: list[Tensor | None] = [None] * len(needs)
        # Both kernels would copy a gradient whose columns are not adjacent.
        used = {3 * i: _unit_columns(grad) for i, grad in enumerate(grads) if grad is not None}

        if wanted := [at for at in used if needs[at]]:
            factors = [t for at in wanted for t in (used[at], values[at + 1].mT, None)]
            rows = _ProductOptions(saved.shapes[0][0])
            outs = _products([*factors, ptr], _swapped(saved.indices), rows)
            for at, out in zip(wanted, outs, strict=True):
                result[at] = out

        if wanted := [at for at in used if needs[at + 1] or needs[at + 2]]:
            factors = []
            for at in wanted:
                # For the bias alone, x has no columns.
                x = values[at] if needs[at + 1] else used[at].new_empty(saved.shapes[at][0], 0)
                factors += [x, used[at]]
            bias = any(needs[at + 2] for at in wanted)
            shape = _GradientOptions(list(saved.shapes[1][:-2]), bias)
            outs = _gradients([*factors, ptr], saved.indices, shape)
            for i, at in enumerate(wanted):
                result[at + 1] = outs[i] if needs[at + 1] else None
                result[at + 2] = outs[len(wanted) + i] if needs[at + 2] else None
        return result


def _unit_columns(grad: Tensor) -> Tensor:
    return grad if grad.stride(1) == 1 else grad.contiguous()


class _GradientOptions(NamedTuple):
    lead: list[int]  # the weights' shape before [k, n]
    bias: bool


class _Gradients(Op[_GradientOptions]):
    """values: x and y of each product, then `ptr`. Outputs: all weights, then all biases."""

    def allocate(
        self, values: Tensors, indices: Tensors, options: _GradientOptions
    ) -> list[Tensor]:
        heads = math.prod(options.lead[1:])
        shapes = [
            (x.shape[1] // heads, y.shape[1] // heads)
            for x, y in zip(values[0:-1:2], values[1::2], strict=True)
        ]
        outs = [kernels.empty(values[0], *options.lead, k, n) for k, n in shapes]
        if options.bias:
            outs += [values[0].new_empty(*options.lead, n) for _, n in shapes]
        return outs

    def kernel(self, values: Tensors, indices: Tensors, options: _GradientOptions) -> list[Tensor]:
        outs, count = self.allocate(values, indices, options), len(values) // 2
        products = [
            Product(
                Read(values[2 * i], indices[0]),
                Read(values[2 * i + 1], indices[4]),
                outs[i],
                outs[count + i] if options.bias else None,
            )
            for i in range(count)
        ]
        kernels.weight_gradient(products, values[-1])
        return outs

    def reference(
        self, values: Tensors, indices: Tensors, options: _GradientOptions
    ) -> list[Tensor]:
        weights, biases = [], []
        for x, y in zip(values[0:-1:2], values[1::2], strict=True):
            x, y = take_rows(x, indices[0]), take_rows(y, indices[4])
            if values[-1] is None:
                weight, bias = x.mT @ y, y.sum(0)
            else:
                weight, bias = Tiles(values[-1], x.shape[0]).gradient(x, y, options.lead)
            weights.append(weight)
            biases.append(bias)
        return weights + biases if options.bias else weights

    def backward(
        self, grads: Tensors, saved: Saved, options: _GradientOptions
    ) -> list[Tensor | None]:
        values, needs, ptr = saved.values, saved.needs, saved.values[-1]
        count, heads = len(values) // 2, math.prod(options.lead[1:])
        result: list[Tensor | None] = [None] * len(needs)
        for i in range(count):
            x, y = values[2 * i : 2 * i + 2]
            weight, bias = grads[i], grads[count + i] if options.bias else None
            if weight is None:
                weight = x.new_zeros(*options.lead, x.shape[1] // heads, y.shape[1] // heads)
            if needs[2 * i]:
                rows, indices = _ProductOptions(x.shape[0]), _swapped(saved.indices)
                result[2 * i] = _products([y, weight.mT, None, ptr], indices, rows)[0]
            if needs[2 * i + 1]:
                rows = _ProductOptions(y.shape[0])
                result[2 * i + 1] = _products([x, weight, bias, ptr], saved.indices, rows)[0]
        return result


_products = _Products("typed_matmul", _ProductOptions)
_gradients = _Gradients("weight_gradient", _GradientOptions)


def typed_matmul(
    x: Tensor,
    ptr: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gather: Rows = _OWN,
    scatter: Rows = _OWN,
) -> Tensor:
    options = _ProductOptions(scatter.size)
    return _products([x, weight, bias, ptr], _flatten(gather, scatter), options)[0]


def unsorted_matmul(x: Tensor, by_type: Grouping, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The typed matmul of rows in any order, which they keep."""
    rows = Rows(by_type.order, x.shape[0])
    return typed_matmul(x, by_type.offsets, weight, bias, gather=rows, scatter=rows)


def multiply_each(factors: Sequence[tuple[Tensor, Tensor, Tensor | None]]) -> list[Tensor]:
    """`x @ weight + bias` for each (x, weight, bias)."""
    if not factors:
        return []
    values = [tensor for factor in factors for tensor in factor]
    return list(_products([*values, None], _flatten(_OWN, _OWN), _ProductOptions(0)))
