"""A graph's edges seen from each of their sides, built on first use.

A side is an index with one entry for each edge: "source", "target", "relation", or "source_pair"
and "target_pair", which number the distinct (relation, node) pairs at that end.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gnnlayers._backend import kernels, modes
from gnnlayers._backend.kernels import Grouping
from gnnlayers.graph._group import Pairs, find_pairs, group

Part = TypeVar("Part")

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

    @property
    def mask(self) -> Tensor | None:
        return self.tensors[0]

    def _start(self, side: int) -> int:
        return 1 + (side - 1) * (3 + len(self.sizes))

    def index_of(self, side: int) -> Tensor | None:
        return self.tensors[self._start(side)] if side else None

    def grouped_by(self, side: int) -> tuple[Grouping, list[Any]]:
        """The side's grouping, and each side's index in that order."""
        _, *parts = self.tensors[self._start(side) : self._start(side + 1)]
        if parts[0] is not None:
            return Grouping(*parts[:3]), [parts[0], *parts[3:]]
        # An exported program may be differentiated with respect to more than it was traced for.
        indices = [self.tensors[self._start(other)] for other in range(1, len(self.sizes))]
        _, grouping = group(indices[side - 1], self.sizes[side])
        return grouping, [grouping.order, *(i.index_select(0, grouping.order) for i in indices)]


class Groupings:
    """Owns the sides' indices and everything built from them. Masked graphs share one."""

    def __init__(self, indices: dict[str, Tensor], sizes: dict[str, int]) -> None:
        self.indices = indices
        self.sizes = sizes
        self.parts: dict[str, Any] = {}
        self._layouts: dict[str, tuple[list[int], list[Any]]] = {}
        self._lasting = True

    def for_call(self) -> "Groupings":
        """Itself; or under tracing or capture a copy, so that what is built dies with the call."""
        if modes.can_keep(self.indices["source"]):
            return self
        copy = Groupings(self.indices, self.sizes)
        copy.parts, copy._lasting = dict(self.parts), False
        return copy

    def _part(self, name: str, build: Callable[[], Part]) -> Part:
        if name not in self.parts:
            if self._lasting and torch.is_inference_mode_enabled():
                # What is built while validating has to serve training too.
                with torch.inference_mode(False):
                    self.parts[name] = build()
            else:
                self.parts[name] = build()
        return self.parts[name]

    def _found_pairs(self, end: str) -> tuple[Pairs, Tensor, Grouping]:
        return self.parts.get(f"{end}_pair") or self._part(
            f"{end}_pair",
            lambda: find_pairs(
                self.indices[end], self.sizes[end], self.indices["relation"], self.sizes["relation"]
            ),
        )

    def _grouped(self, side: str) -> tuple[Tensor, Grouping]:
        if side in self.indices:
            return self._part(side, lambda: group(self.indices[side], self.sizes[side]))
        return self._found_pairs(side.removesuffix("_pair"))[1:]

    def _index(self, side: str) -> Tensor:
        if side in self.indices:
            return self.indices[side]
        return self.pairs(side.removesuffix("_pair")).of_edge

    def _size(self, side: str) -> int:
        return self.sizes[side] if side in self.indices else self._grouped(side)[1][1].shape[0] - 1

    def _sorted_index(self, side: str, by: str) -> Tensor:
        keys, grouping = self._grouped(by)
        if side == by:
            return keys
        index = self._index(side)
        return self._part(f"{side} by {by}", lambda: index.index_select(0, grouping.order))

    def pairs(self, end: str) -> Pairs:
        return self._found_pairs(end)[0]

    def pairs_by_node(self, end: str) -> tuple[Tensor, Grouping]:
        pairs = self.pairs(end)
        return self._part(f"{end} of pair", lambda: group(pairs.node, self.sizes[end]))

    def pairs_as_edges(self, end: str) -> Edges:
        return Edges.of_index(self.pairs(end).node, *self.pairs_by_node(end))

    def pair_shares(self, end: str, dtype: torch.dtype) -> Tensor:
        """One over each pair's number of edges, whatever the mask, as `dtype`'s accumulator."""
        offsets, dtype = self._found_pairs(end)[2].offsets, kernels.accumulator(dtype)
        name = f"{end} shares " + ("64" if dtype == torch.float64 else "32")
        return self._part(name, lambda: offsets.diff().clamp(min=1).to(dtype).reciprocal())

    def edges(self, sides: dict[str, bool], mask: Tensor | None) -> Edges:
        """The named sides, numbered from 1; those marked True come with their grouping."""
        name = " ".join([side + "!" * grouped for side, grouped in sides.items()])
        sizes, tensors = self._layouts.get(name) or self._layout(sides)
        self._layouts[name] = sizes, tensors
        return Edges(sizes, [mask, *tensors])

    def _layout(self, sides: dict[str, bool]) -> tuple[list[int], list[Any]]:
        tensors: list[Any] = []
        for side, grouped in sides.items():
            tensors.append(self._index(side))
            if grouped:
                tensors.extend(self._grouped(side)[1])
                tensors.extend([self._sorted_index(other, side) for other in sides])
            else:
                tensors.extend([None] * (3 + len(sides)))
        return [self.indices["source"].shape[0], *[self._size(s) for s in sides]], tensors

    def prepare(self, sides: Sequence[str]) -> None:
        for side in sides:
            self._grouped(side)
            for other in _READ_WITH[side]:
                if other in sides or other in self.indices:
                    self._sorted_index(other, side)
            if side not in self.indices:
                self.pairs_by_node(side.removesuffix("_pair"))
                self.pair_shares(side.removesuffix("_pair"), torch.float32)

    def prepared(self) -> list[str]:
        return [side for side in _READ_WITH if side in self.parts]

    def tensors(self) -> Iterator[Tensor]:
        pending: list[Any] = [*self.indices.values(), *self.parts.values()]
        while pending:
            if isinstance(item := pending.pop(), Tensor):
                yield item
            else:
                pending.extend(item)
