"""A graph's edges seen from each of their sides, built on first use.

A side is an index with one entry for each edge: "source", "target", "relation", or "source_pair"
and "target_pair", which number the distinct (relation, node) pairs at that end.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gnnlayers._backend import kernels, modes
from gnnlayers._backend.kernels import Grouping
from gnnlayers.graph._group import (
    Pairs,
    add_loops,
    find_pairs,
    group,
    group_ends,
    group_sorted,
    pair_keys,
)

Part = TypeVar("Part")

_OTHER_END = {"source": "target", "target": "source"}
# The sides that the layers read in each grouping's order.
_READ_WITH = {
    "target": ("source", "source_pair", "target_pair"),
    "source": ("target", "target_pair"),
    "relation": (),
    "target_pair": ("source",),
    "source_pair": ("target",),
}


class Edges(NamedTuple):
    """Some sides of a set of edges, flat, as an op takes them.

    Side 0 is the edges themselves and has no tensors. `tensors` holds the mask, and then for each
    further side its index, its grouping, and every further side's index in that grouping's order.
    A side that nothing is to be reduced onto has None for all but its index.
    """

    sizes: list[int]
    tensors: Sequence[Any]

    @staticmethod
    def of_index(index: Tensor, keys: Tensor, grouping: Grouping) -> "Edges":
        """Edges with one further side: an index, and what `group` gave for it."""
        sizes = [index.shape[0], grouping.offsets.shape[0] - 1]
        return Edges(sizes, [None, index, *grouping, keys])

    @staticmethod
    def ungrouped(index: Tensor, rows: int) -> "Edges":
        """Edges with one further side, which is sorted anew if something is reduced onto it."""
        return Edges([index.shape[0], rows], [None, index, None, None, None, None])

    @property
    def mask(self) -> Tensor | None:
        return self.tensors[0]

    def _start(self, side: int) -> int:
        return 1 + (side - 1) * (3 + len(self.sizes))

    def index_of(self, side: int) -> Tensor | None:
        return self.tensors[self._start(side)] if side else None

    def indices(self) -> list[Any]:
        """Each side's index."""
        return [None, *self.tensors[1 :: 3 + len(self.sizes)]]

    def grouped_by(self, side: int) -> tuple[kernels.Groups, list[Any]]:
        """The side's grouping as the reduce kernel takes it, and each side's index in its order."""
        start = self._start(side)
        order, offsets, work, *indices = self.tensors[start + 1 : start + 3 + len(self.sizes)]
        if offsets is None:
            # An exported program may be differentiated with respect to more than it was traced for.
            order, offsets, work = group(self.tensors[start], self.sizes[side])[1]
            indices = [index.index_select(0, order) for index in self.indices()[1:]]
        return (self.sizes[0], offsets, work, indices[side - 1]), [order, *indices]


class Groupings:
    """Owns the sides' indices and everything built from them. Masked graphs share one.

    `ordered` names the sides by which the edges are known to be sorted, the major one first.
    """

    def __init__(
        self, indices: dict[str, Tensor], sizes: dict[str, int], ordered: tuple[str, ...] = ()
    ) -> None:
        self.indices = indices
        self.sizes = sizes
        self.ordered = ordered
        self.parts: dict[str, Any] = {}
        self._layouts: dict[Any, tuple[list[int], list[Any]]] = {}
        self._lasting = True

    def for_call(self) -> "Groupings":
        """Itself; or under tracing or capture a copy, so that what is built dies with the call."""
        if not self._lasting or modes.can_keep(self.indices["source"]):
            return self
        copy = Groupings(self.indices, self.sizes, self.ordered)
        copy.parts, copy._lasting = dict(self.parts), False
        return copy

    def resized(self, sources: int, targets: int) -> "Groupings":
        """The same edges among more nodes. Only the latest sizes are remembered."""
        sizes = {**self.sizes, "source": sources, "target": targets}
        if "resized" not in self.parts or self.parts["resized"].sizes != sizes:
            self.parts["resized"] = Groupings(self.indices, sizes, self.ordered)
        return self.parts["resized"].for_call()

    def with_loops(self) -> "Groupings":
        """These edges with their loops dropped, and then a loop at each node of both ends."""

        def build() -> Groupings:
            sizes = {end: self.sizes[end] for end in _OTHER_END}
            nodes = min(sizes["source"], sizes["target"])
            source, target = add_loops(self.indices["source"], self.indices["target"], nodes)
            return Groupings({"source": source, "target": target}, sizes)

        return self.part("loops", build).for_call()

    def with_all_pairs(self) -> "Groupings":
        """These edges, with a pair for every node and relation, in that order. None is searched
        for, which saves a sync and most of the launches."""

        def build() -> Groupings:
            indices, sizes, relations = dict(self.indices), dict(self.sizes), self.sizes["relation"]
            for end in _OTHER_END:
                indices[f"{end}_pair"] = pair_keys(indices[end], indices["relation"], relations)
                sizes[f"{end}_pair"] = sizes[end] * relations
            return Groupings(indices, sizes, self.ordered)

        return self.part("all pairs", build).for_call()

    def part(self, name: str, build: Callable[[], Part]) -> Part:
        """What `build` makes of these edges, kept for as long as they are."""
        if name not in self.parts:
            self.parts[name] = self._built(build)
        return self.parts[name]

    def _built(self, build: Callable[[], Part]) -> Part:
        return modes.outside_inference(build) if self._lasting else build()

    def _found_pairs(self, end: str) -> tuple[Pairs, Tensor, Grouping]:
        return self.parts.get(f"{end}_pair") or self.part(
            f"{end}_pair",
            lambda: find_pairs(
                self.indices[end], self.sizes[end], self.indices["relation"], self.sizes["relation"]
            ),
        )

    def grouped(self, side: str) -> tuple[Tensor, Grouping]:
        if side == "relation":
            return self.part(side, self._by_relation)
        if side in self.indices:
            build = group_sorted if side in self.ordered[:1] else group
            return self.part(side, lambda: build(self.indices[side], self.sizes[side]))
        return self._found_pairs(side.removesuffix("_pair"))[1:]

    def _group_ends(self, sides: Sequence[str]) -> None:
        """Groups by the ends among `sides` in one launch, which also sorts each one's other end."""
        ends = [
            s
            for s in sides
            if s in _OTHER_END and s not in self.parts and s not in self.ordered[:1]
        ]
        if not ends or "target" not in self.indices:
            return
        indices = [self.indices[ends[0]], self.indices[_OTHER_END[ends[0]]]]
        found = self._built(lambda: group_ends(indices, [self.sizes[end] for end in ends]))
        for end, (grouped, other) in zip(ends, found, strict=True):
            self.parts[end], self.parts[f"{_OTHER_END[end]} by {end}"] = grouped, other

    def _by_relation(self) -> tuple[Tensor, Grouping]:
        """A relation's edges are in their targets' order, so that a target's rows stay cached."""
        relation, first = self.indices["relation"], self.grouped("target")[1].order
        if first is None:
            return group(relation, self.sizes["relation"])
        keys, (order, *rest) = group(relation.index_select(0, first), self.sizes["relation"])
        return keys, Grouping(first.index_select(0, order), *rest)

    def _index(self, side: str) -> Tensor:
        if side in self.indices:
            return self.indices[side]
        return self.pairs(side.removesuffix("_pair")).of_edge

    def _size(self, side: str) -> int:
        return self.sizes[side] if side in self.indices else self.grouped(side)[1][1].shape[0] - 1

    def _sorted_index(self, side: str, by: str) -> Tensor:
        keys, grouping = self.grouped(by)
        if side == by:
            return keys
        index = self._index(side)
        if grouping.order is None:
            return index
        return self.part(f"{side} by {by}", lambda: index.index_select(0, grouping.order))

    def without_edges(self, end: str) -> Tensor:
        """Whether each node is at that end of no edge."""

        def build() -> Tensor:
            index = self.indices[end]
            nodes = index.new_ones(self.sizes[end] + 1, dtype=torch.bool)  # -1 names the last
            return nodes.index_fill_(0, index.long(), False)[:-1]

        return self.part(f"{end} without edges", build)

    def pairs(self, end: str) -> Pairs:
        return self._found_pairs(end)[0]

    def pairs_by_node(self, end: str) -> tuple[Tensor, Grouping]:
        pairs = self.pairs(end)
        return self.part(f"{end} of pair", lambda: group(pairs.node, self.sizes[end]))

    def pairs_as_edges(self, end: str) -> Edges:
        return Edges.of_index(self.pairs(end).node, *self.pairs_by_node(end))

    def pair_shares(self, end: str, dtype: torch.dtype) -> Tensor:
        """One over each pair's number of edges, whatever the mask, as `dtype`'s accumulator."""
        offsets, dtype = self._found_pairs(end)[2].offsets, kernels.accumulator(dtype)
        name = f"{end} shares " + ("64" if dtype == torch.float64 else "32")
        return self.part(name, lambda: offsets.diff().clamp(min=1).to(dtype).reciprocal())

    def edges(self, sides: dict[str, bool], mask: Tensor | None) -> Edges:
        """The named sides, numbered from 1; those marked True come with their grouping."""
        name = tuple(sides.items())
        sizes, tensors = self._layouts.get(name) or self._layout(sides)
        self._layouts[name] = sizes, tensors
        return Edges(sizes, [mask, *tensors])

    def _layout(self, sides: dict[str, bool]) -> tuple[list[int], list[Any]]:
        if "source" in sides and "target" in sides:
            self._group_ends([side for side, grouped in sides.items() if grouped])
        tensors: list[Any] = []
        for side, grouped in sides.items():
            tensors.append(self._index(side))
            if grouped:
                tensors.extend(self.grouped(side)[1])
                tensors.extend([self._sorted_index(other, side) for other in sides])
            else:
                tensors.extend([None] * (3 + len(sides)))
        return [self.indices["source"].shape[0], *[self._size(s) for s in sides]], tensors

    def prepare(self, sides: Sequence[str]) -> None:
        if "loops" in sides:
            self.with_loops().prepare(["target", "source"])
            sides = [side for side in sides if side != "loops"]
        self._group_ends(list(dict.fromkeys(sides)))
        for side in sides:
            self.grouped(side)
            for other in _READ_WITH[side]:
                if other in sides or other in self.indices:
                    self._sorted_index(other, side)
            if side not in self.indices:
                self.pairs_by_node(side.removesuffix("_pair"))
                self.pair_shares(side.removesuffix("_pair"), torch.float32)

    def prepared(self) -> list[str]:
        return [side for side in [*_READ_WITH, "loops"] if side in self.parts]

    @property
    def nbytes(self) -> int:
        sizes, pending = {}, list[Any]([self])
        while pending:
            if isinstance(item := pending.pop(), tuple | list):
                pending += item
            elif isinstance(item, Groupings):
                pending += [*item.indices.values(), *item.parts.values()]
            elif isinstance(item, Tensor):
                sizes[id(item)] = item.nbytes  # a tensor may be in several parts
        return sum(sizes.values())
