"""Several relations side by side, as one graph.

Its *nodes* are the node types' rows, end to end. Each relation also has its own copy of the nodes
at each of its ends, and these copies are the *slots*. The *outputs* are the targets of each key.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers.graph import CSR, Block, Segments, cached, joined_csr, on_device, segments_of
from gnnlayers.nn._hetero.usage import Usage


class Relation(NamedTuple):
    """A layer, with its arguments."""

    conv: Any
    source: Tensor
    target: Tensor
    edge_index: Any
    edge_values: Tensor | None  # weights or features
    edges: int
    name: str  # of its edge_index
    key: Any  # the results of equal keys are added up
    number: int  # among all calls


class Runs(NamedTuple):
    """Of rows, among so many."""

    counts: tuple[int, ...]
    starts: tuple[int, ...]
    total: int

    @staticmethod
    def in_turn(counts: tuple[int, ...]) -> "Runs":
        *starts, total = accumulate(counts, initial=0)
        return Runs(counts, tuple(starts), total)

    def picked(self, places: Sequence[int]) -> "Runs":
        counts, starts = (tuple(map(each.__getitem__, places)) for each in self[:2])
        return Runs(counts, starts, self.total)


def _places(keys: Sequence[Hashable]) -> tuple[int, ...]:
    """Each one's number among the distinct keys."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return tuple(map(numbers.__getitem__, keys))


def _owners(places: Sequence[int], relations: int) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in range(max(places) + 1)]
    for number, place in enumerate(places):
        found[place].append(number % relations)
    return found


class Nodes:
    """The distinct tensors among the relations' features at one end, or at both."""

    def __init__(self, features: Sequence[Tensor], usage: Usage, relations: int) -> None:
        self._tensors = dict(zip(map(id, features), features, strict=True))
        self._features, self._usage, self._relations = features, usage, relations
        counts, widths = zip(*[x.shape for x in self._tensors.values()], strict=True)
        self._runs, self.has_one_width = Runs.in_turn(counts), len({*widths}) == 1

    @cached_property
    def x(self) -> Tensor:
        owners = _owners(_places([*map(id, self._features)]), self._relations)
        return self._usage.join([*self._tensors.values()], owners)

    def end(self, features: Sequence[Tensor]) -> "End":
        places = _places([*self._tensors, *map(id, features)])[len(self._tensors) :]
        return End(features, self._runs.picked(places), self)


class End(NamedTuple):
    """The sources or the targets of each relation, or the targets of each key."""

    features: Sequence[Tensor]
    runs: Runs  # among the nodes
    nodes: Nodes


class Layout:
    def __init__(self, relations: Sequence[Relation]) -> None:
        given: Any = Relation(*zip(*relations, strict=True))
        self.given, self.usage = given, Usage()  # each field of the former is of all relations
        self.device, count = given.source[0].device, len(relations)
        # Both ends share one tensor if they can, which spares adding up two gradients of each.
        nodes = [Nodes(given.target + given.source, self.usage, count)] * 2
        if not nodes[0].has_one_width:
            nodes = [Nodes(end, self.usage, count) for end in (given.source, given.target)]
        self.sources, self.targets = nodes[0].end(given.source), nodes[1].end(given.target)

        self._places = _places(given.key)
        self.owners = _owners(self._places, count)  # each key's relations
        self.keys = nodes[1].end([given.target[first] for first, *_ in self.owners])
        self.outputs = Runs.in_turn(self.keys.runs.counts).picked(self._places)

    def edges(self, sources: Runs, targets: Runs) -> CSR:
        starts = zip(sources.starts, targets.starts, strict=True)
        counts = zip(sources.counts, targets.counts, strict=True)
        blocks = [*map(Block, self.given.name, range(len(self._places)), starts, counts)]
        size = sources.total, targets.total
        return joined_csr(self.given.edge_index, blocks, size, len(blocks), self.device)

    @cached_property
    def adj(self) -> CSR:
        """From slots to slots."""
        return self.edges(*[Runs.in_turn(end.runs.counts) for end in (self.sources, self.targets)])

    @cached_property
    def from_nodes(self) -> CSR:
        """From nodes to slots."""
        return self.edges(self.sources.runs, Runs.in_turn(self.targets.runs.counts))

    def _for_batch(self, build: Callable[..., Any], *arguments: Any) -> Any:
        """What the model's other layers will ask for too."""
        owners = self.given.edge_index[:1]
        return cached(build, [], *arguments, self.device, device=self.device, owners=owners)

    def ptr(self, counts: Sequence[int]) -> Tensor:
        return self._for_batch(on_device, tuple(accumulate(counts, initial=0)))

    def slots(self, runs: Runs) -> Segments:
        """As edges from their relations to the rows that they copy."""
        return self._for_batch(segments_of, *runs)

    def by_key(self) -> CSR:
        """The relations, as edges to their keys."""
        return cached(_by_key, [], self._places, self.device, device=self.device)


def _by_key(places: tuple[int, ...], device: torch.device) -> CSR:
    return CSR.of_index(on_device(places, device), max(places) + 1)
