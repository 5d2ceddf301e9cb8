"""One graph's edges as batches for predicting more of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Dataset

from gnnlayers.train._report import count
from gnnlayers.train.data._base import Batches
from gnnlayers.train.data._one_graph import OneGraphData, only_graph
from gnnlayers.train.data._pairs import Pairs
from gnnlayers.train.data._samples import EdgeSamples
from gnnlayers.train.data._splits import NONE, SPLITS, TRAIN, Split
from gnnlayers.train.data._typed_graph import TypedGraph
from gnnlayers.train.readers._roles import listing
from gnnlayers.train.tasks.ranking import EdgeSet

__all__ = ["EdgeBatch", "EdgeData", "HeldOutEdges"]

_MOST_HIDDEN = 0.3  # of the training edges, in one step
_MOST_RANKED = 10_000  # sources, each of which is scored against all targets


class EdgeBatch(NamedTuple):
    """A graph without `B` of its edges. The nodes are numbered through all types."""

    x: Any
    graph: Any
    source: Tensor  # [B]
    targets: Tensor  # [B, 1 + negatives], the true one first
    weight: float = 1.0  # see `Task`


class HeldOutEdges(NamedTuple):
    """The training graph, and a split's edges. The nodes are numbered within their types."""

    x: Any
    graph: Any
    source_rows: slice  # of the source type among all nodes
    target_rows: slice
    edges: Tensor  # [2, E]
    non_edges: Tensor  # [2, about E]
    ranked: Tensor  # the sources to rank all targets for
    answers: EdgeSet
    known: EdgeSet  # the edges of all splits


class EdgeData(OneGraphData):
    """A PyG data set of one graph, whose edges of one type are split 80:10:10.

    The network gets the graph without the held-out edges and their reverses. Between nodes of one
    type, an edge has no direction.

    Args:
        dataset: Makes the data set from `root`.
        root: The folder of data sets.
        folder: A folder in `root`, for a data set that makes none of its own.
        edge_type: The (source type, name, target type) to predict, if there are several.
        split_seed: Draws the split.
        batch_size: The edges in a step, over all devices; at most 30% of the training edges.
        num_negatives: The random targets that each edge is set against.
        num_neighbors: If given, a training step has only the sampled neighborhood of its edges,
            with so many edges of each type for a node at each hop.
        join_types: Whether the network takes all types as one graph, or maps dictionaries by type
            to a dictionary of vectors.
        id_channels: The width of a learned vector for each node.
    """

    _subject = "edges"

    def __init__(
        self,
        dataset: Callable[[str], Dataset],
        root: str = "data",
        folder: str = "",
        edge_type: tuple[str, str, str] | None = None,
        split_seed: int = 0,
        batch_size: int = 4096,
        num_negatives: int = 5,
        num_neighbors: list[int] | None = None,
        join_types: bool = True,
        id_channels: int = 32,
    ) -> None:
        self._configure(num_neighbors, batch_size, num_negatives)
        whole = TypedGraph.from_pyg(only_graph(dataset, str(Path(root, folder))), join_types)
        whole.give_ids(list(whole.nodes), id_channels)
        types = list(whole.edges)
        key: Any = types[0] if edge_type is None and len(types) == 1 else tuple(edge_type or ())
        if key not in types:
            raise ValueError(f"edge_type must be one of {listing(types)}, got {edge_type}")
        pairs = Pairs(whole.edges[key].index, key, {k: n.count for k, n in whole.nodes.items()})
        split = Split(
            pairs.drawn(split_seed, "dataset has"), pairs.keys.numpy(), split_seed, "edge"
        )
        self._take(whole, pairs, split.following(self._trained.get("split")))

    def _configure(
        self, num_neighbors: list[int] | None, batch_size: int, num_negatives: int
    ) -> None:
        super().__init__(num_neighbors, batch_size)
        if num_negatives < 1:
            raise ValueError(f"num_negatives must be at least 1, got {num_negatives}")
        self.num_negatives = num_negatives

    def _take(self, whole: TypedGraph, pairs: Pairs, split: Split) -> None:
        for name in "train", "test":
            if not len(split.rows(name)):
                raise ValueError(f"the data has no edges in its {name} split")
        self._pairs, self._split = pairs, split
        self._rows = {name: rows for name in SPLITS if len(rows := split.rows(name))}
        # For the edge types that carry the pairs, the pair that each of their edges stands for.
        self._pair_of = pairs.carriers(whole)
        trains = torch.from_numpy(np.isin(split.parts, (TRAIN, NONE)))
        self._take_graph(self._keeping(whole, trains))
        self._pair_of = {key: pair[trains[pair]] for key, pair in self._pair_of.items()}

    def _keeping(self, graph: TypedGraph, kept: Tensor) -> TypedGraph:
        """With only the edges of the pairs in a mask."""
        edges = {key: graph.edges[key].select(kept[pair]) for key, pair in self._pair_of.items()}
        return replace(graph, edges=graph.edges | edges)

    @property
    def has_validation(self) -> bool:
        return "val" in self._rows

    def _move(self, device: torch.device) -> None:
        super()._move(device)
        self._pair_of = {key: pair.to(device) for key, pair in self._pair_of.items()}

    def _record(self) -> dict[str, Any]:
        rows = torch.cat([rows for name, rows in self._rows.items() if name != "train"])
        held_out = self._pairs.index[:, rows].int()
        return super()._record() | {"edge_type": self._pairs.edge_type, "held_out": held_out}

    def _counts(self) -> list[str]:
        source, _, target = self._pairs.edge_type
        candidates = count(self._whole.nodes[target].count, "candidate")
        goal = f"To predict: each {source}'s edges to a {target}, among {candidates}"
        return [*self._whole.describe(), goal, *([self._split.describe()] if self._split else [])]

    def _loader(self, split: str) -> Any:
        if split != "train":
            batch = self._held_out(self._rows[split])
            return Batches(1, 1, lambda _: batch)
        pairs = self._rows["train"]
        edges = self._pairs.both_ways(self._pairs.index[:, pairs])
        if self.num_neighbors is None:
            make = partial(self._whole_batch, pairs, edges)
        else:
            options = self.num_neighbors, self.num_negatives
            samples = EdgeSamples(self._whole, self._pairs.edge_type, edges, *options)
            make = partial(self._sampled_batch, samples)
        size = min(self.batch_size, max(int(_MOST_HIDDEN * len(pairs)), 1))
        return Batches(len(pairs), size, make, True, self._generator)

    def _either_way(self, rows: list[int]) -> Tensor:
        """Places among the training edges, which have the mirrors of undirected pairs last."""
        mirrored = torch.randint(
            1 + self._pairs.undirected, (len(rows),), generator=self._generator
        )
        return torch.tensor(rows) + mirrored * len(self._rows["train"])

    def _whole_batch(self, pairs: Tensor, edges: Tensor, rows: list[int]) -> EdgeBatch:
        kept, device = torch.ones(len(self._pairs), dtype=torch.bool), self._whole.device
        part = self._keeping(self._whole, kept.index_fill_(0, pairs[rows], False).to(device))
        shape = len(rows), self.num_negatives
        drawn = torch.randint(self._pairs.size[1], shape, generator=self._generator)
        own, weight = self._own_part(torch.cat([edges.T[self._either_way(rows)], drawn], 1))
        return self._batch(part, own[:, 0].to(device), own[:, 1:].to(device), weight)

    def _sampled_batch(self, samples: EdgeSamples, rows: list[int]) -> EdgeBatch:
        own, weight = self._own_part(self._either_way(rows))
        return self._batch(*samples.around(own), weight)

    def _batch(self, part: TypedGraph, source: Tensor, targets: Tensor, weight: float) -> EdgeBatch:
        starts, (source_type, _, target_type) = part.starts(), self._pairs.edge_type
        ends = source + starts[source_type], targets + starts[target_type]
        return EdgeBatch(*self._inputs_of(part), *ends, weight)

    def _held_out(self, rows: Tensor) -> HeldOutEdges:
        """The same in every epoch and run, so that scores can be compared."""
        pairs, device, generator = self._pairs, self._whole.device, torch.Generator().manual_seed(0)
        edges = pairs.index[:, rows]
        non_edges = pairs.non_edges(edges[0], generator)
        answers = pairs.both_ways(edges)
        ranked = answers[0].unique()
        ranked = ranked[torch.randperm(len(ranked), generator=generator)[:_MOST_RANKED]]
        source_type, _, target_type = pairs.edge_type
        return HeldOutEdges(
            *self._inputs_of(self._whole, self.graph),
            self._whole.rows_of(source_type),
            self._whole.rows_of(target_type),
            edges.to(device),
            non_edges.to(device),
            ranked.to(device),
            EdgeSet(answers.to(device), pairs.size),
            EdgeSet(pairs.both_ways(pairs.index).to(device), pairs.size, loops=pairs.undirected),
        )
