"""SpGEMM: the product of two sparse matrices, and its pattern.

The sum of `a[i, k] * b[k, j] * c[i, j]` is linear in each matrix. Its derivative by c is the
product, and those by a and b are the product's gradients, so one primitive serves to any order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import ByName, Needs, OptTensor, Primitive, accumulator, core, primitive
from gnnlayers.graph import CSR, Arrays


class Matrix(NamedTuple):
    """Entries sorted by row and then by column, none twice."""

    rowptr: Tensor
    row: OptTensor = None
    col: OptTensor = None
    values: OptTensor = None


def _partial_products(a: Matrix, b: Matrix, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """For the references: each product's entry in a, its entry in b, and its place in c."""
    counts = b.rowptr.diff().long()[a.col]
    in_a = torch.repeat_interleave(counts)
    ahead = b.rowptr[a.col] - (counts.cumsum(0) - counts)
    in_b = torch.arange(len(in_a), device=in_a.device) + ahead[in_a]
    return in_a, in_b, a.row[in_a].long() * width + b.col[in_b]


@primitive("spgemm_pattern")
class SpGEMMPattern(Primitive):
    """The product's rowptr, row and col. It reads their size back."""

    a: Matrix
    b: Matrix
    width: int

    def allocate(self) -> list[Tensor]:
        rowptr, entries = self.a.rowptr, torch.library.get_ctx().new_dynamic_size()
        return [rowptr.new_empty(size) for size in (rowptr.shape[0], entries, entries)]

    def kernel(self) -> list[Tensor]:
        # Without c's columns, the kernel writes its rows' lengths to `rowptr[1:]`.
        lengths = torch.zeros_like(self.a.rowptr)
        core.on(lengths).spgemm_pattern(self.a, self.b, Matrix(lengths), self.width)
        rowptr = lengths.cumsum(0)
        if (entries := int(rowptr[-1])) > core.MOST_ROWS:
            raise ValueError(f"a @ b may have at most {core.MOST_ROWS} entries, got {entries}")
        outs = [rowptr.int(), core.empty(lengths, entries), core.empty(lengths, entries)]
        if entries:
            core.on(lengths).spgemm_pattern(self.a, self.b, Matrix(*outs), self.width)
        return outs

    def reference(self) -> list[Tensor]:
        width = max(self.width, 1)
        keys = _partial_products(self.a, self.b, width)[2].unique()
        rows, bounds = keys // width, torch.arange(len(self.a.rowptr), device=keys.device)
        return [torch.searchsorted(rows, bounds).int(), rows.int(), (keys % width).int()]


@primitive("spgemm")
class SpGEMM(Primitive):
    """The values of the `unknown` matrix, from those of the other two."""

    a: Matrix
    b: Matrix
    c: Matrix
    work: Tensor  # c's work list
    width: int
    unknown: str

    def _matrices(self, values: dict[str, Any]) -> list[Matrix]:
        given = zip("abc", (self.a, self.b, self.c), strict=True)
        return [Matrix(*matrix[:3], values.get(name, matrix.values)) for name, matrix in given]

    def allocate(self) -> list[Tensor]:
        like = (self.b if self.unknown == "a" else self.a).values
        return [core.empty(like, getattr(self, self.unknown).row.shape[0])]

    def kernel(self) -> list[Tensor]:
        (out,), arrays = self.allocate(), Arrays(self.c.rowptr, self.work, 0, (None, self.c.row))
        if self.unknown == "b" and not out.is_cpu:
            arrays = CSR.of_index(self.a.col, len(self.b.rowptr) - 1).arrays
        a, b, c = self._matrices({self.unknown: out})
        core.on(out).spgemm(a, b, c, self.width, self.unknown, arrays)
        return [out]

    def reference(self) -> list[Tensor]:
        in_a, in_b, keys = _partial_products(self.a, self.b, self.width)
        in_c = torch.searchsorted(self.c.row.long() * self.width + self.c.col, keys)
        places = {"a": in_a, "b": in_b, "c": in_c}
        wanted = places.pop(self.unknown)
        left, right = (getattr(self, name).values for name in places)
        wide, (in_left, in_right) = accumulator(left.dtype), places.values()
        terms = left.to(wide)[in_left] * right.to(wide)[in_right]
        zeros = terms.new_zeros(len(getattr(self, self.unknown).row))
        return [zeros.index_add(0, wanted, terms).to(left.dtype)]

    def backward(self, grads: Sequence[Any], needs: Needs, outputs: Sequence[Any]) -> ByName:
        found = {}
        for name in needs:
            a, b, c = self._matrices({self.unknown: grads[0], name[0]: None})
            found[name] = SpGEMM(a, b, c, self.work, self.width, name[0]).run()[0]
        return found


def csr_of(matrix: Matrix, width: int) -> CSR:
    """As edges from the rows to the columns."""
    sizes = {"source": len(matrix.rowptr) - 1, "target": width}
    return CSR({"source": matrix.row, "target": matrix.col}, sizes, ordered=("source", "target"))


def spgemm(a: Matrix, b: Matrix, width: int) -> tuple[CSR, Tensor]:
    """`a @ b`, which has `width` columns, as `csr_of` gives it, and its values."""
    c = Matrix(*SpGEMMPattern(Matrix(*a[:3]), Matrix(*b[:3]), width).run())
    product = csr_of(c, width)
    work = product.view(("source",), None).arrays.work
    return product, SpGEMM(a, b, c, work, width, "c").run()[0]
