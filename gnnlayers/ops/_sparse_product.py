"""The sparse product's kernels as ops. Arguments are already checked.

The sum of `a[i, k] * b[k, j] * c[i, j]` is linear in each matrix. Its derivative by c is the
product, and those by a and b are the product's gradients, so one op serves to any order.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import kernels
from gnnlayers._backend.kernels import Grouping, accumulator
from gnnlayers._backend.op import Op, Saved, Tensors
from gnnlayers.graph._group import group
from gnnlayers.graph._groupings import Groupings

_A, _B, _C = range(3)


class Pattern(NamedTuple):
    """Entries sorted by row and then by column, none twice."""

    offsets: Tensor
    rows: Tensor
    columns: Tensor


def _partial_products(a: Pattern, b: Pattern, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """For the references: each product's entry in a, its entry in b, and its place in c."""
    counts = b.offsets.diff().long()[a.columns]
    in_a = torch.repeat_interleave(counts)
    ahead = b.offsets[a.columns] - (counts.cumsum(0) - counts)
    in_b = torch.arange(len(in_a), device=in_a.device) + ahead[in_a]
    return in_a, in_b, a.rows[in_a].long() * width + b.columns[in_b]


class _Width(NamedTuple):
    width: int


class _FindPattern(Op[_Width]):
    """The patterns of a and b -> that of their product. It reads its size back."""

    differentiable = False

    def allocate(self, values: Tensors, indices: Tensors, options: _Width) -> list[Tensor]:
        offsets, entries = values[0], torch.library.get_ctx().new_dynamic_size()
        return [offsets.new_empty(size) for size in (offsets.shape[0], entries, entries)]

    def kernel(self, values: Tensors, indices: Tensors, options: _Width) -> list[Tensor]:
        a: Any = *values[:3], None
        b: Any = *values[3:], None
        lengths = torch.zeros_like(a[0])
        kernels.product_pattern(a, b, (lengths, None, None, None), options.width)
        offsets = lengths.cumsum(0)
        if (entries := int(offsets[-1])) > kernels.MOST_ROWS:
            raise ValueError(f"a @ b may have at most {kernels.MOST_ROWS} entries, got {entries}")
        c = offsets.int(), kernels.empty(lengths, entries), kernels.empty(lengths, entries)
        if entries:
            kernels.product_pattern(a, b, (*c, None), options.width)
        return list(c)

    def reference(self, values: Tensors, indices: Tensors, options: _Width) -> list[Tensor]:
        a, b, width = Pattern(*values[:3]), Pattern(*values[3:]), max(options.width, 1)
        keys = _partial_products(a, b, width)[2].unique()
        rows, bounds = keys // width, torch.arange(len(a.offsets), device=keys.device)
        return [torch.searchsorted(rows, bounds).int(), rows.int(), (keys % width).int()]


class _Options(NamedTuple):
    width: int
    unknown: int


class _Derivative(Op[_Options]):
    """The values of the two known matrices -> the other's. indices: 3 patterns, c's work list."""

    def allocate(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        return [kernels.empty(values[0], indices[3 * options.unknown + 1].shape[0])]

    def kernel(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        outs, unknown = self.allocate(values, indices, options), options.unknown
        three = [*values[:unknown], *outs, *values[unknown:]]
        matrices = [(*indices[3 * m : 3 * m + 3], three[m]) for m in range(3)]
        grouping, positions = Grouping(None, indices[6], indices[9]), len(three[_C])
        if unknown == _B and not outs[0].is_cpu:
            grouping, positions = group(indices[2], len(indices[3]) - 1)[1], len(three[_A])
        kernels.sparse_product(matrices, options.width, unknown, grouping, positions)
        return outs

    def reference(self, values: Tensors, indices: Tensors, options: _Options) -> list[Tensor]:
        a, b, c = (Pattern(*indices[at : at + 3]) for at in (0, 3, 6))
        in_a, in_b, keys = _partial_products(a, b, options.width)
        places = [in_a, in_b, torch.searchsorted(c.rows.long() * options.width + c.columns, keys)]
        wanted, wide = places.pop(options.unknown), accumulator(values[0].dtype)
        terms = values[0].to(wide)[places[0]] * values[1].to(wide)[places[1]]
        zeros = terms.new_zeros(len((a, b, c)[options.unknown].rows))
        return [zeros.index_add(0, wanted, terms).to(values[0].dtype)]

    def backward(self, grads: Tensors, saved: Saved, options: _Options) -> list[Tensor | None]:
        three = [*saved.values[: options.unknown], grads[0], *saved.values[options.unknown :]]
        result: list[Tensor | None] = []
        for known, need in zip(
            [m for m in range(3) if m != options.unknown], saved.needs, strict=True
        ):
            others, by = three[:known] + three[known + 1 :], _Options(options.width, known)
            result.append(_derivative(others, saved.indices, by)[0] if need else None)
        return result


_find_pattern = _FindPattern("product_pattern", _Width)
_derivative = _Derivative("sparse_product", _Options)


def matrix_groupings(pattern: Pattern, width: int) -> Groupings:
    sizes = {"source": len(pattern.offsets) - 1, "target": width}
    return Groupings(
        {"source": pattern.rows, "target": pattern.columns}, sizes, ("source", "target")
    )


def sparse_product(
    a: Pattern, a_values: Tensor, b: Pattern, b_values: Tensor, width: int
) -> tuple[Groupings, Tensor]:
    """`a @ b`, which has `width` columns, as edges from rows to columns and their values."""
    c = Pattern(*_find_pattern([*a, *b], [], _Width(width)))
    product = matrix_groupings(c, width)
    indices = [*a, *b, *c, product.grouped("source")[1].work]
    return product, _derivative([a_values, b_values], indices, _Options(width, _C))[0]
