"""Knowledge graphs as batches of `(source, relation, ?)` queries."""

from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnlayers import Graph
from gnnlayers.train.data._base import Batches, GraphData, graph_arguments, rows_on
from gnnlayers.train.data._splits import seeded_split
from gnnlayers.train.readers._downloads import find_folder
from gnnlayers.train.readers._tables import find_table
from gnnlayers.train.readers.triples import read_triples
from gnnlayers.train.tasks.ranking import TripleSet

__all__ = ["KnowledgeGraphData", "QueryBatch"]

_Splits = dict[str, list[tuple[str, str, str]]]
_STEMS = {
    "train": ["train", "training"],
    "val": ["valid", "val", "validation", "dev"],
    "test": ["test", "testing"],
}


class QueryBatch(NamedTuple):
    """`B` queries, the graph to answer them from, and a `[B, N]` mask of all true answers."""

    graph: Graph
    source: Tensor
    relation: Tensor
    target: Tensor
    known: Tensor
    weight: float = 1.0  # see `Task`


class _Folder:
    """One folder's triples as ids, and the graph of its training triples."""

    def __init__(self, named: _Splits, relations: list[str], split_seed: int | None) -> None:
        """With a seed, a lone "train" is split."""
        everything = chain.from_iterable(named.values())
        self.entities = sorted({end for head, _, tail in everything for end in (head, tail)})
        self._named_relations = len(relations)
        ids = [{name: i for i, name in enumerate(names)} for names in (self.entities, relations)]
        self.triples = {split: _as_ids(rows, *ids) for split, rows in named.items()}
        if split_seed is not None and list(named) == ["train"]:
            # Sorted, so that the split does not depend on the order of the lines.
            triples = self.triples["train"][np.lexsort(self.triples["train"].numpy().T)]
            self.triples = seeded_split(triples, split_seed, "name has", "triples")
        source, relation, target = self.with_inverses(self.triples["train"]).unbind(1)
        self.graph = Graph(
            torch.stack([source, target]), len(self.entities), relation, 2 * len(relations)
        )

    def move(self, device: torch.device) -> None:
        self.graph = self.graph.to(device).prepare()
        self.triples = {split: triples.to(device) for split, triples in self.triples.items()}

    def inverses(self, triples: Tensor) -> Tensor:
        inverses = triples.flip(1)
        inverses[:, 1] += self._named_relations
        return inverses

    def with_inverses(self, triples: Tensor) -> Tensor:
        return torch.cat([triples, self.inverses(triples)])

    def known(self, splits: list[str]) -> TripleSet:
        triples = self.with_inverses(torch.cat([self.triples[split] for split in splits]))
        return TripleSet(triples, len(self.entities), 2 * self._named_relations)


class KnowledgeGraphData(GraphData):
    """A folder with the tables `train`, `test` and perhaps `valid`; or one table, which is split.

    A table is a .txt, .tsv or .csv, perhaps gzipped, that `read_triples` reads.

    Names are numbered in sorted order. With `R` named relations, `r + R` is the inverse of `r`, and
    every triple gives an edge and a query in each direction. The graph holds the training triples.

    Args:
        name: A folder or file in `root`, or its path. "UMLS" is bundled; "FB15k-237", "WN18RR" and
            their inductive splits, such as "fb237_v1" and "WN18RR_v1_ind", are downloaded.
        root: The folder of data sets.
        batch_size: Triples in a batch, over all devices.
        hide_batch: Drop a training batch's own edges from its graph, so that the model cannot read
            the answers off them.
        hide_parallel: With `hide_batch`, drop every edge between a triple's two entities.
        both_directions: Whether training asks for each triple's tail and head. If not, half of a
            batch's triples are asked for their tails, and the others for their heads.
        test_name: For an inductive test, another folder with the same relations. Its `test.txt`
            is answered over the graph of its `train.txt`.
        split_seed: Draws the split of a lone table: a tenth each for validation and the test.
    """

    def __init__(
        self,
        name: str,
        root: str = "data",
        batch_size: int = 512,
        hide_batch: bool = True,
        hide_parallel: bool = False,
        both_directions: bool = True,
        test_name: str | None = None,
        split_seed: int = 0,
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        self.batch_size = batch_size
        self.hide_batch, self.hide_parallel = hide_batch, hide_parallel
        self.both_directions = both_directions

        named = _read_splits(find_folder("name", name, root))
        if test_name is None and list(named) == ["train", "val"]:
            raise FileNotFoundError(
                f"name {name!r} has a validation table, but test.txt is missing"
            )
        self.relations = sorted(_relations_of(named))
        self._own = self._tested = _Folder(named, self.relations, split_seed)
        if test_name is not None:
            named = _read_splits(find_folder("test_name", test_name, root))
            if "test" not in named:
                raise FileNotFoundError(f"test_name {test_name!r} needs train.txt and test.txt")
            if unknown := sorted(_relations_of(named).difference(self.relations)):
                raise ValueError(
                    f"test_name {test_name!r} has relations that {name!r} lacks: {unknown[:5]}"
                )
            self._tested = _Folder(named, self.relations, None)
        self.entities = self._own.entities
        self.num_entities = len(self.entities)
        self.num_relations = 2 * len(self.relations)
        self._names = {"entities": self.entities, "relations": self.relations}

    @property
    def graph(self) -> Graph:
        """The training triples and their inverses."""
        return self._own.graph

    @property
    def has_validation(self) -> bool:
        return "val" in self._own.triples

    def _move(self, device: torch.device) -> None:
        for folder in {self._own, self._tested}:
            folder.move(device)

    def _inputs(self) -> dict[str, Any]:
        return {"graph": graph_arguments(self.graph)}

    def _loader(self, split: str) -> Batches:
        folder = self._tested if split == "test" else self._own
        if split == "train":
            # Held-out triples filter the ranks, but training must not learn of them.
            make = partial(self._training_batch, folder.known(["train"]), self._hidden_with())
        else:
            make = partial(self._scored_batch, folder, split, folder.known(list(folder.triples)))
        count = len(folder.triples[split])
        return Batches(count, self.batch_size, make, split == "train", self._generator)

    def _hidden_with(self) -> Tensor:
        """A number for each training triple, which those that are hidden together share."""
        triples = self._own.triples["train"]
        if not self.hide_parallel:
            return torch.arange(len(triples), device=triples.device)
        low, high = triples[:, ::2].aminmax(dim=1)
        return (low * self.num_entities + high).unique(return_inverse=True)[1]

    def _training_batch(self, known: TripleSet, hidden_with: Tensor, rows: list[int]) -> QueryBatch:
        folder, graph = self._own, self.graph
        index = rows_on(rows, graph.device)
        if self.hide_batch:
            keep = torch.ones_like(hidden_with, dtype=torch.bool)
            keep.index_fill_(0, hidden_with[index], False)
            graph = graph.masked(keep[hidden_with].repeat(2))
        triples = folder.triples["train"][index]
        if self.both_directions:
            return self._queries(graph, folder.with_inverses(triples), known)
        # An odd triple goes either way by lot, or a batch of one would never ask for a tail.
        half = (len(rows) + int(torch.randint(2, (), generator=self._generator))) // 2
        asked = torch.cat([triples[:half], folder.inverses(triples[half:])])
        return self._queries(graph, asked, known)

    def _scored_batch(
        self, folder: _Folder, split: str, known: TripleSet, rows: list[int]
    ) -> QueryBatch:
        triples = folder.triples[split][rows_on(rows, folder.graph.device)]
        return self._queries(folder.graph, folder.with_inverses(triples), known)

    def _queries(self, graph: Graph, triples: Tensor, known: TripleSet) -> QueryBatch:
        own, weight = self._own_part(triples)
        source, relation, target = own.unbind(1)
        return QueryBatch(graph, source, relation, target, known.answers(source, relation), weight)


def _as_ids(
    rows: list[tuple[str, str, str]], entity: dict[str, int], relation: dict[str, int]
) -> Tensor:
    ids = chain.from_iterable((entity[h], relation[r], entity[t]) for h, r, t in rows)
    return torch.from_numpy(np.fromiter(ids, np.int64, 3 * len(rows))).view(-1, 3)


def _relations_of(splits: _Splits) -> set[str]:
    return {relation for triples in splits.values() for _, relation, _ in triples}


def _read_splits(place: Path) -> _Splits:
    paths: dict[str, Path | None] = {"train": place}
    if place.is_dir():
        paths = {split: find_table(place, stems) for split, stems in _STEMS.items()}
        if not any(paths.values()):
            paths = {"train": find_table(place)}
    if paths["train"] is None:
        raise FileNotFoundError(f"{place / 'train.txt'} is missing")
    splits = {}
    for split, path in paths.items():
        if path is not None:
            # A repeated triple would count twice, and its twin edge would survive `hide_batch`.
            splits[split] = list(dict.fromkeys(read_triples(path)))
            if not splits[split]:
                raise ValueError(f"{path} has no triples")
    return splits
