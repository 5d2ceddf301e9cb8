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
from gnnlayers._backend.kernels import Grouping
from gnnlayers._backend.op import Op, Saved, Tensors, runs_bare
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


def sum_terms(terms: Tensor, grouping: Tensors, out: Tensor, start: Tensor | None = None) -> None:
    """Writes the sum of each group's rows, and of its row of `start`."""
    order, offsets, work = grouping
    message: kernels.Terms = [(terms, order), None, None, None], "copy", "", None, terms.shape[1:]
    first = None if start is None else (start, None)
    kernels.reduce(message, "sum", (terms.shape[0], offsets, work, None), [out], 0, None, first)


def _both_gradients(
    grad: Tensor, values: Tensors, indices: Tensors, biased: bool
) -> list[Tensor | None]:
    """Of a single product's x, weight and bias, in one call that has no derivative."""
    x, weight, _, ptr = values
    shape, gather, order = weight.shape, indices[0], indices[1]
    by_x, by_weight = kernels.empty(x, *x.shape), kernels.empty(x, *shape)
    by_bias = x.new_empty(*shape[:-2], shape[-1]) if biased else None
    product = x, gather, grad, indices[4], by_weight, by_bias
    if order is None:
        kernels.both_gradients(product, ptr, weight, by_x, gather)
    else:
        terms = kernels.empty(x, order.shape[0], x.shape[1])
        kernels.both_gradients(product, ptr, weight, terms, None)
        sum_terms(terms, indices[1:4], by_x)
    return [by_x, by_weight, by_bias, None]


class _ProductOptions(NamedTuple):
    rows: int  # of the output, if it is scattered


class _Products(Op[_ProductOptions]):
    """values: x, weight and bias of each product, then `ptr`. indices: see `_flatten`."""

    def allocate(self, values: Tensors, indices: Tensors, options: _ProductOptions) -> list[Tensor]:
        outs = []
        for at in range(0, len(values) - 1, 3):
            x, shape = values[at], values[at + 1].shape
            rows = _positions(x, indices) if indices[4] is None else options.rows
            outs.append(kernels.empty(x, rows, shape[-1] * (shape[1] if len(shape) == 4 else 1)))
        return outs

    def kernel(self, values: Tensors, indices: Tensors, options: _ProductOptions) -> list[Tensor]:
        outs = self.allocate(values, indices, options)
        gather, scatter, order = indices[0], indices[4], indices[5]
        if order is None:
            products = []
            for i, out in enumerate(outs):
                x, weight, bias = values[3 * i : 3 * i + 3]
                products.append((x, gather, out, scatter, weight, bias))
            kernels.typed_matmul(products, values[-1])
            return outs
        # Several positions meet in a row, and are summed in a fixed order.
        x, weight, bias, ptr = values
        terms = kernels.empty(x, order.shape[0], outs[0].shape[1])
        kernels.typed_matmul([(x, gather, terms, None, weight, bias)], ptr)
        sum_terms(terms, indices[5:8], outs[0])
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

    def flops(self, values: Tensors, indices: Tensors, options: _ProductOptions) -> int:
        factors, first = zip(values[0:-1:3], values[1::3], strict=True), values[-1] is not None
        return sum(2 * _positions(x, indices) * math.prod(w.shape[first:]) for x, w in factors)

    def keep(
        self, values: Tensors, outputs: Tensors, needs: Sequence[bool], options: _ProductOptions
    ) -> Tensors:
        kept = []
        for at in range(0, len(values) - 1, 3):
            kept += [
                values[at] if needs[at + 1] else None,
                values[at + 1] if needs[at] else None,
                None,
            ]
        return [*kept, values[-1]]

    def backward(
        self, grads: Tensors, saved: Saved, options: _ProductOptions
    ) -> list[Tensor | None]:
        values, _, indices, shapes, needs = saved
        if (
            len(needs) == 4
            and needs[0]
            and needs[1]
            and grads[0] is not None
            and not torch.is_grad_enabled()
            and runs_bare([*grads, *values])
            and values[1].numel() > 0
        ):
            return _both_gradients(kernels.with_dense_rows(grads[0]), values, indices, needs[2])

        for_x, x_factors, for_weight, weight_factors, bias = [], [], [], [], False
        for i, grad in enumerate(grads):
            if grad is None:
                continue
            at, grad = 3 * i, kernels.with_dense_rows(grad)
            if needs[at]:
                for_x.append(at)
                x_factors += [grad, values[at + 1].mT, None]
            if needs[at + 1] or needs[at + 2]:
                for_weight.append(at)
                # For the bias alone, x has no columns.
                x = values[at] if needs[at + 1] else grad.new_empty(shapes[at][0], 0)
                weight_factors += [x, grad]
                bias = bias or needs[at + 2]

        result: list[Tensor | None] = [None] * len(needs)
        if for_x:
            outs = _products(
                [*x_factors, values[-1]], _swapped(indices), _ProductOptions(shapes[0][0])
            )
            for i, at in enumerate(for_x):
                result[at] = outs[i]
        if for_weight:
            shape = _GradientOptions(list(shapes[1])[:-2], bias)
            outs = _gradients([*weight_factors, values[-1]], indices, shape)
            for i, at in enumerate(for_weight):
                result[at + 1] = outs[i] if needs[at + 1] else None
                result[at + 2] = outs[len(for_weight) + i] if needs[at + 2] else None
        return result


class _GradientOptions(NamedTuple):
    lead: list[int]  # the weights' shape before [k, n]
    bias: bool


class _Gradients(Op[_GradientOptions]):
    """values: x and y of each product, then `ptr`. Outputs: all weights, then all biases."""

    def allocate(
        self, values: Tensors, indices: Tensors, options: _GradientOptions
    ) -> list[Tensor]:
        heads, weights, biases = math.prod(options.lead[1:]), [], []
        for at in range(0, len(values) - 1, 2):
            x, n = values[at], values[at + 1].shape[1] // heads
            weights.append(kernels.empty(x, *options.lead, x.shape[1] // heads, n))
            if options.bias:
                biases.append(x.new_empty(*options.lead, n))
        return weights + biases

    def kernel(self, values: Tensors, indices: Tensors, options: _GradientOptions) -> list[Tensor]:
        outs, count = self.allocate(values, indices, options), len(values) // 2
        biases: Tensors = outs[count:] or [None] * count
        products = [
            (values[2 * i], indices[0], values[2 * i + 1], indices[4], outs[i], biases[i])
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

    def flops(self, values: Tensors, indices: Tensors, options: _GradientOptions) -> int:
        factors = zip(values[0:-1:2], values[1::2], strict=True)
        terms = sum(_positions(x, indices) * x.shape[1] * y.shape[1] for x, y in factors)
        return 2 * terms // max(math.prod(options.lead[1:]), 1)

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
_IN_ORDER = _flatten(_OWN, _OWN), _ProductOptions(0)


def typed_matmul(
    x: Tensor,
    ptr: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gather: Rows = _OWN,
    scatter: Rows = _OWN,
) -> Tensor:
    if gather.rows is None and scatter.rows is None:
        return _products([x, weight, bias, ptr], *_IN_ORDER)[0]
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
    return list(_products([*values, None], *_IN_ORDER))
