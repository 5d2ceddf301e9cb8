"""The kernels that make a CSR: `build_csr`, which checks, copies and sorts edges, and a radix sort.

An index of -1 marks a dropped edge. It sorts behind every row and belongs to none.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import Primitive, core, modes, primitive, runs_direct
from gnnlayers.graph._ranges import check_ranges, check_size


def count_below(rising: Tensor, count: int, *, or_equal: bool = False) -> Tensor:
    """For each number below `count`, how many of the sorted values are less, in int32."""
    if modes.why_only_torch() is None:
        numbers = torch.arange(count, dtype=rising.dtype, device=rising.device)
        return torch.searchsorted(rising.contiguous(), numbers, right=or_equal, out_int32=True)
    # ONNX has no binary search.
    first = (rising.long() + (0 if or_equal else 1)).clamp(0, count)
    steps = first.new_zeros(count + 1).scatter_add(0, first, torch.ones_like(first))
    return steps.cumsum(0)[:-1].int()


@primitive("radix_sort")
class RadixSort(Primitive):
    keys: Tensor
    bound: int  # keys lie in [-1, bound); 0 for any keys, in signed order

    def allocate(self) -> list[Tensor]:
        keys = self.keys
        return [core.empty(keys, *keys.shape, dtype=kind) for kind in (keys.dtype, torch.int32)]

    def kernel(self) -> list[Tensor]:
        sorted_keys, perm = outs = self.allocate()
        # In these low bits -1 is all ones, which no key below the bound is.
        bits = self.bound.bit_length() or 8 * self.keys.element_size()
        core.on(perm).sort(self.keys, bits, sorted_keys, perm)
        return outs

    def reference(self) -> list[Tensor]:
        keys = self.keys
        ranks = keys if self.bound == 0 else torch.where(keys < 0, self.bound, keys)
        if modes.why_only_torch() is not None and keys.dtype == torch.int32:
            count = keys.shape[0]  # ONNX has no stable sort, so the keys are made distinct
            perm = (ranks.long() * count + torch.arange(count, device=keys.device)).argsort()
        else:
            perm = ranks.argsort(stable=True)
        return [keys[perm], perm.int()]


def sort(keys: Tensor, bound: int = 0) -> Sequence[Tensor]:
    """Int32 or int64 keys in a stable order, and that. A `bound` on them saves passes."""
    return RadixSort(keys, bound).run()


UNSPLIT = -1  # the ticket of arrays that are known to have no split row


class Arrays(NamedTuple):
    """Edges sorted by row, as a kernel reads them."""

    rowptr: Tensor
    work: Tensor  # a GPU's work list
    ticket: int  # by which a GPU tells if it has split a row; 0 if it cannot
    indices: tuple[Any, ...]  # at each position: the edge (None if it came sorted), its row, ...


class Built(NamedTuple):
    """What `build_csr` writes. The first five have an item for each sort."""

    work: list[Tensor]
    rowptr: list[Tensor]
    row: list[Tensor]
    col: list[Tensor]
    perm: list[Tensor]
    checked: list[Tensor]  # a copy of each index
    looped: list[Tensor]  # the first two without their loops, and then with the new ones


@primitive("build_csr")
class BuildCSR(Primitive):
    """An edge that is out of range becomes -1 in every index. As an op, it also raises on a CPU."""

    indices: list[Tensor]  # up to three; int32, or int64 if they are checked
    sizes: Sequence[int]
    names: Sequence[str] = ()  # of their arguments, if they are to be checked and copied
    sorts: int = 0  # by the first index, or by the first and by the second
    loops: int | None = None  # how many nodes get one
    is_sorted: bool = False
    fine: bool = False  # whether the work lists are; see csrc/common/csr.h

    def _counts(self) -> list[int]:
        """Of the items in each field of `Built`."""
        sorts, given = self.sorts, len(self.indices)
        moved = 0 if self.is_sorted else sorts
        copies = given if self.names else 0, 0 if self.loops is None else 2
        return [sorts, sorts, moved, moved if given > 1 else 0, moved, *copies]

    def _lengths(self, counts: list[int]) -> list[int]:
        edges, on_gpu = self.indices[0].shape[0], self.indices[0].is_cuda
        positions = edges if self.loops is None else edges + self.loops
        work, rowptr = [], []
        for rows in self.sizes[: self.sorts]:
            work.append(core.work_length(rows, positions, self.fine) if on_gpu else 0)
            rowptr.append(rows + 1)
        *_, row, col, perm, checked, looped = counts
        rest = [positions] * (row + col + perm) + [edges] * checked + [positions] * looped
        return work + rowptr + rest

    def allocate(self) -> list[Tensor]:
        lengths = self._lengths(self._counts())
        return [core.empty(self.indices[0], length, dtype=torch.int32) for length in lengths]

    def _check_sizes(self) -> None:
        if self.names and max(self.sizes) > core.MOST_ROWS:
            for name, size in sorted(zip(self.names, self.sizes, strict=True)):
                check_size(name, size)

    def kernel(self) -> list[Tensor]:
        self._check_sizes()
        outs, first = self.allocate(), self.indices[0]
        built = _named(outs, self._counts())
        ticket = core.on(first).build_csr(self.indices, [*self.sizes], built, None)
        if self.names and first.is_cpu:
            self.check(ticket)
        return outs

    def reference(self) -> list[Tensor]:
        indices, built = self.indices, Built([], [], [], [], [], [], [])
        if self.names:
            if not modes.is_traced() and all(modes.can_read(modes.all_samples(i)) for i in indices):
                check_ranges(self.names, [*map(modes.all_samples, indices)], self.sizes)
            pairs = zip(indices, self.sizes, strict=True)
            good = torch.stack([(index >= 0) & (index < size) for index, size in pairs]).all(0)
            indices = [torch.where(good, index, -1).int() for index in indices]
            built.checked.extend(indices)
        if self.loops is not None:
            loop = indices[0] == indices[1]
            nodes = torch.arange(self.loops, dtype=torch.int32, device=loop.device)
            indices = [torch.cat([index.masked_fill(loop, -1), nodes]) for index in indices[:2]]
            built.looped.extend(indices)
        for k, rows in enumerate(self.sizes[: self.sorts]):
            row = indices[k]
            if not self.is_sorted:
                row, perm = RadixSort(row, max(rows, 1)).reference()
                built.row.append(row)
                built.perm.append(perm)
                built.col.extend([indices[1 - k][perm]] if len(indices) > 1 else [])
            built.rowptr.append(count_below(torch.where(row < 0, rows, row), rows + 1))
            built.work.append(row.new_empty(0))
        return [tensor for field in built for tensor in field]

    def build(self) -> tuple[Built, int]:
        """The outputs, and a ticket for `check`, or 0."""
        first, counts = self.indices[0], self._counts()
        if not runs_direct(self.indices):
            return _named([*self.run()], counts), 0
        self._check_sizes()
        # A new `edge_index` gets one buffer. A `Graph` does not: `torch.compile` would guard on the
        # offsets of its pieces.
        if self.names and self.sorts:
            buffer = core.empty(first, sum(lengths := self._lengths(counts)), dtype=torch.int32)
            built = _named([*buffer.unsafe_split_with_sizes(lengths)], counts)
        else:
            built = _named(self.allocate(), counts)
        reports = core.reports() if first.is_cuda and not modes.stream_is_capturing() else None
        return built, core.on(first).build_csr(self.indices, [*self.sizes], built, reports)

    def check(self, ticket: int) -> None:
        """Raises if an edge was out of range. It waits for the copy, but not for later kernels."""
        if ticket and not core.is_in_range(ticket, self.indices[0]):
            check_ranges(self.names, self.indices, self.sizes)


def _named(tensors: list[Tensor], counts: list[int]) -> Built:
    fields, start = [], 0
    for count in counts:
        fields.append(tensors[start : start + count])
        start += count
    return Built(*fields)


def checked_index(index: Tensor, name: str, size: int) -> Tensor:
    """An int32 copy of a vector whose values must lie in [0, size)."""
    call = BuildCSR([index if index.dtype == torch.int64 else index.int()], [size], [name])
    built, ticket = call.build()
    call.check(ticket)
    return built.checked[0]
