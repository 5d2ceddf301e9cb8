"""The group kernel as ops: a stable sort, groups of an index, loops, and (relation, node) pairs.

An index of -1 marks a dropped position. It sorts behind every group and belongs to none.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import kernels, modes
from gnnlayers._backend.kernels import Grouping
from gnnlayers._backend.op import Op, Tensors


def count_below(rising: Tensor, count: int, *, or_equal: bool = False) -> Tensor:
    """For each number below `count`, how many of the sorted values are less, in int32."""
    if modes.why_only_torch() is None:
        numbers = torch.arange(count, dtype=rising.dtype, device=rising.device)
        return torch.searchsorted(rising.contiguous(), numbers, right=or_equal, out_int32=True)
    # ONNX has no binary search.
    first = (rising.long() + (0 if or_equal else 1)).clamp(0, count)
    steps = first.new_zeros(count + 1).scatter_add(0, first, torch.ones_like(first))
    return steps.cumsum(0)[:-1].int()


class _Bound(NamedTuple):
    bound: int  # keys lie in [-1, bound); 0 for any keys, in signed order


class _Sort(Op[_Bound]):
    """keys -> sorted keys, order."""

    differentiable = False

    def allocate(self, values: Tensors, indices: Tensors, options: _Bound) -> list[Tensor]:
        (keys,) = values
        return [kernels.empty(keys, *keys.shape, dtype=kind) for kind in (keys.dtype, torch.int32)]

    def kernel(self, values: Tensors, indices: Tensors, options: _Bound) -> list[Tensor]:
        (keys,) = values
        out = self.allocate(values, indices, options)
        # In these low bits -1 is all ones, which no key below the bound is.
        kernels.sort(keys, options.bound.bit_length() or 8 * keys.element_size(), *out)
        return out

    def reference(self, values: Tensors, indices: Tensors, options: _Bound) -> list[Tensor]:
        (keys,) = values
        ranks = keys if options.bound == 0 else torch.where(keys < 0, options.bound, keys)
        if modes.why_only_torch() is not None and keys.dtype == torch.int32:
            count = keys.shape[0]  # ONNX has no stable sort, so the keys are made distinct
            order = (ranks.long() * count + torch.arange(count, device=keys.device)).argsort()
        else:
            order = ranks.argsort(stable=True)
        return [keys[order], order.int()]


class _Groups(NamedTuple):
    groups: int


def _offsets_and_work(index: Tensor, groups: int) -> list[Tensor]:
    return [index.new_empty(groups + 1), index.new_empty(kernels.work_items(index, groups), 4)]


class _Segment(Op[_Groups]):
    """Sorted int32 keys -> offsets, work list."""

    differentiable = False

    def allocate(self, values: Tensors, indices: Tensors, options: _Groups) -> list[Tensor]:
        (keys,) = values
        return _offsets_and_work(keys, options.groups)

    def kernel(self, values: Tensors, indices: Tensors, options: _Groups) -> list[Tensor]:
        (keys,) = values
        out = self.allocate(values, indices, options)
        kernels.group([(keys, None, None, None, None, *out)])
        return out

    def reference(self, values: Tensors, indices: Tensors, options: _Groups) -> list[Tensor]:
        (keys,) = values
        ranks = torch.where(keys < 0, options.groups, keys)
        return [count_below(ranks, options.groups + 1), keys.new_empty(0, 4)]


class _Sides(NamedTuple):
    groups: list[int]  # of the first index, and perhaps of the second


class _Group(Op[_Sides]):
    """One or two int32 indices -> for each that is grouped: its sorted keys, order, offsets and
    work list, and the other index in that order."""

    differentiable = False

    def allocate(self, values: Tensors, indices: Tensors, options: _Sides) -> list[Tensor]:
        index, outs = values[0], []
        count = index.shape[0]
        for groups in options.groups:
            keys, order, *other = [kernels.empty(index, count) for _ in range(1 + len(values))]
            outs += [keys, order, *_offsets_and_work(index, groups), *other]
        return outs

    def kernel(self, values: Tensors, indices: Tensors, options: _Sides) -> list[Tensor]:
        outs, sides = self.allocate(values, indices, options), []
        for i in range(len(options.groups)):
            keys, order, offsets, work, *other = outs[5 * i : 5 * i + 5]
            carried = (values[1 - i], other[0]) if other else (None, None)
            sides.append((values[i], keys, order, *carried, offsets, work))
        kernels.group(sides)
        return outs

    def reference(self, values: Tensors, indices: Tensors, options: _Sides) -> list[Tensor]:
        outs = []
        for i, groups in enumerate(options.groups):
            keys, order = _sort.reference([values[i]], [], _Bound(max(groups, 1)))
            outs += [keys, order, *_segment.reference([keys], [], _Groups(groups))]
            outs += [values[1 - i][order]] if len(values) == 2 else []
        return outs


class _Loops(NamedTuple):
    nodes: int


class _AddLoops(Op[_Loops]):
    """Sources and targets -> those with their loops dropped, and then a loop at each node."""

    differentiable = False

    def allocate(self, values: Tensors, indices: Tensors, options: _Loops) -> list[Tensor]:
        return [kernels.empty(end, end.shape[0] + options.nodes) for end in values]

    def kernel(self, values: Tensors, indices: Tensors, options: _Loops) -> list[Tensor]:
        outs = self.allocate(values, indices, options)
        kernels.add_loops(*values, *outs)
        return outs

    def reference(self, values: Tensors, indices: Tensors, options: _Loops) -> list[Tensor]:
        loop = values[0] == values[1]
        nodes = torch.arange(options.nodes, dtype=torch.int32, device=loop.device)
        return [torch.cat([end.masked_fill(loop, -1), nodes]) for end in values]


_sort = _Sort("sort", _Bound)
_group = _Group("group", _Sides)
_add_loops = _AddLoops("add_loops", _Loops)
_segment = _Segment("segment", _Groups)


def sort(keys: Tensor, bound: int = 0) -> tuple[Tensor, Tensor]:
    """Sorts int32 or int64 keys stably. Knowing that they lie in [-1, bound) saves passes."""
    sorted_keys, order = _sort([keys], [], _Bound(bound))
    return sorted_keys, order


def group(index: Tensor, groups: int) -> tuple[Tensor, Grouping]:
    """The sorted copy and the grouping of an int32 index."""
    keys, *grouping = _group([index], [], _Sides([groups]))
    return keys, Grouping(*grouping)


def group_ends(
    ends: list[Tensor], groups: list[int]
) -> list[tuple[tuple[Tensor, Grouping], Tensor]]:
    """For the first of two indices or for both: what `group` gives, and the other in that order."""
    outs = _group(ends, [], _Sides(groups))
    return [
        ((outs[i], Grouping(*outs[i + 1 : i + 4])), outs[i + 4]) for i in range(0, len(outs), 5)
    ]


def add_loops(source: Tensor, target: Tensor, nodes: int) -> Sequence[Tensor]:
    return _add_loops([source, target], [], _Loops(nodes))


def group_sorted(index: Tensor, groups: int) -> tuple[Tensor, Grouping]:
    """As `group`, of an index that is sorted already."""
    return index, Grouping(None, *_segment([index], [], _Groups(groups)))


class Pairs(NamedTuple):
    """The distinct (relation, node) pairs of some edges, sorted by relation and then by node.

    Where the host could not read their count, pairs of node -1 pad them to the number of edges.
    """

    node: Tensor
    relation: Tensor
    ptr: Tensor  # relation r has pairs [ptr[r], ptr[r + 1])
    of_edge: Tensor


def pair_keys(major: Tensor, minor: Tensor, minors: int) -> Tensor:
    """The places of pairs in a table with `minors` columns; -1 where either index is."""
    return (major * minors + minor).masked_fill(major.minimum(minor) < 0, -1)


def find_pairs(
    node: Tensor, nodes: int, relation: Tensor, relations: int, *, exact: bool = False
) -> tuple[Pairs, Tensor, Grouping]:
    """The pairs, and what `group(pairs.of_edge)` would give. Syncs once if it may or `exact`."""
    readable, edges = exact or (modes.can_read(node) and modes.can_read(relation)), node.shape[0]
    wide = not readable or nodes * relations > kernels.MOST_ROWS
    keys = pair_keys(relation.long() if wide else relation, node, nodes)
    keys, order = sort(keys, nodes * relations)

    before_all = keys.new_full((1,), -1)
    numbers = (keys.diff(prepend=before_all) > 0).cumsum(0, dtype=torch.int32)
    count: Any = numbers[-1].item() if readable and edges else edges
    sorted_pair = (numbers - 1).masked_fill(keys < 0, -1)
    offsets, work = _segment([sorted_pair], [], _Groups(count))

    firsts = (keys if readable else torch.cat([keys, before_all])).index_select(0, offsets[:-1])
    pair_relation, pair_node = (firsts // max(nodes, 1)).int(), (firsts % max(nodes, 1)).int()
    ranks = pair_relation
    if not readable:
        padding = firsts < 0
        ranks, pair_node = ranks.masked_fill(padding, relations), pair_node.masked_fill(padding, -1)
        pair_relation = pair_relation.masked_fill(padding, 0)
    ptr = count_below(ranks, relations + 1)
    of_edge = torch.empty_like(sorted_pair).scatter(0, order.long(), sorted_pair)
    return (
        Pairs(pair_node, pair_relation, ptr, of_edge),
        sorted_pair,
        Grouping(order, offsets, work),
    )
