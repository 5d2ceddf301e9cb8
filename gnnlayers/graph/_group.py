"""The group kernel as ops: a stable sort, groups of an index, and (relation, node) pairs.

An index of -1 marks a dropped position. It sorts behind every group and belongs to none.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import kernels, modes
from gnnlayers._backend.kernels import Grouping
from gnnlayers._backend.op import Op, Tensors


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
        order = ranks.argsort(stable=True)
        return [keys[order], order.int()]


class _Groups(NamedTuple):
    groups: int


class _Segment(Op[_Groups]):
    """Sorted int32 keys -> offsets, work list."""

    differentiable = False

    def allocate(self, values: Tensors, indices: Tensors, options: _Groups) -> list[Tensor]:
        (keys,) = values
        items = kernels.work_items(keys.device, options.groups, keys.shape[0])
        return [keys.new_empty(options.groups + 1), keys.new_empty(items, 4)]

    def kernel(self, values: Tensors, indices: Tensors, options: _Groups) -> list[Tensor]:
        (keys,) = values
        out = self.allocate(values, indices, options)
        kernels.segment(keys, *out)
        return out

    def reference(self, values: Tensors, indices: Tensors, options: _Groups) -> list[Tensor]:
        (keys,) = values
        groups = torch.arange(options.groups + 1, dtype=torch.int32, device=keys.device)
        ranks = torch.where(keys < 0, options.groups, keys)
        return [torch.searchsorted(ranks, groups, out_int32=True), keys.new_empty(0, 4)]


_sort = _Sort("sort", _Bound)
_segment = _Segment("segment", _Groups)


def sort(keys: Tensor, bound: int = 0) -> tuple[Tensor, Tensor]:
    """Sorts int32 or int64 keys stably. Knowing that they lie in [-1, bound) saves passes."""
    sorted_keys, order = _sort([keys], [], _Bound(bound))
    return sorted_keys, order


def group(index: Tensor, groups: int) -> tuple[Tensor, Grouping]:
    """The sorted copy and the grouping of an int32 index."""
    sorted_index, order = sort(index, groups)
    return sorted_index, Grouping(order, *_segment([sorted_index], [], _Groups(groups)))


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


def find_pairs(
    node: Tensor, nodes: int, relation: Tensor, relations: int, *, exact: bool = False
) -> tuple[Pairs, Tensor, Grouping]:
    """The pairs, and what `group(pairs.of_edge)` would give. Syncs once if it may or `exact`."""
    readable, edges = exact or modes.can_read(node), node.shape[0]
    wide = not readable or nodes * relations > kernels.MOST_ROWS
    keys = (relation.long() if wide else relation) * nodes + node
    keys, order = sort(torch.where((node | relation) < 0, -1, keys), nodes * relations)

    begins = torch.cat([keys[:1] >= 0, (keys[1:] != keys[:-1]) & (keys[1:] >= 0)])
    numbers = begins.cumsum(0, dtype=torch.int32)
    count = int(numbers[-1]) if readable and edges else edges
    sorted_pair = torch.where(keys < 0, -1, numbers - 1)
    offsets, work = _segment([sorted_pair], [], _Groups(count))

    pair_keys = torch.cat([keys, keys.new_full((1,), -1)]).index_select(0, offsets[:-1])
    padding, divisor = pair_keys < 0, max(nodes, 1)
    pair_relation = torch.where(padding, relations, pair_keys // divisor).int()
    bounds = torch.arange(relations + 1, dtype=torch.int32, device=node.device)
    pairs = Pairs(
        node=torch.where(padding, -1, pair_keys % divisor).int(),
        relation=pair_relation.masked_fill(padding, 0),
        ptr=torch.searchsorted(pair_relation, bounds, out_int32=True),
        of_edge=torch.empty_like(sorted_pair).scatter(0, order.long(), sorted_pair),
    )
    return pairs, sorted_pair, Grouping(order, offsets, work)
