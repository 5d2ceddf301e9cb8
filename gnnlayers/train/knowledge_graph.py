"""Knowledge graphs as batches of `(source, relation, ?)` queries."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from gnnlayers import Graph
from gnnlayers.train._base import GraphData
from gnnlayers.train._downloads import FILES, find_folder
from gnnlayers.train.ranking import TripleSet
from gnnlayers.train.triples import read_triples

__all__ = ["KnowledgeGraphData", "QueryBatch"]

_Splits = dict[str, list[tuple[str, str, str]]]


class QueryBatch(NamedTuple):
    """`B` queries, the graph to answer them from, and a `[B, N]` mask of all true answers."""

    graph: Graph
    source: Tensor
    relation: Tensor
    target: Tensor
    known: Tensor


class _Folder:
    """One folder's triples as ids, and the graph of its training triples."""

    def __init__(self, named: _Splits, relations: list[str]) -> None:
        everything = [triple for triples in named.values() for triple in triples]
        self.entities = sorted({end for head, _, tail in everything for end in (head, tail)})
        self._named_relations = len(relations)
        entity_id = {entity: i for i, entity in enumerate(self.entities)}
        relation_id = {relation: i for i, relation in enumerate(relations)}
        self.triples = {
            split: torch.tensor([(entity_id[h], relation_id[r], entity_id[t]) for h, r, t in rows])
            for split, rows in named.items()
        }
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
    """A folder with `train.txt`, `test.txt` and, optionally, `valid.txt`, each perhaps gzipped.

    Names are numbered in sorted order. With `R` named relations, `r + R` is the inverse of `r`, and
    every triple gives an edge and a query in each direction. The graph holds the training triples.

    Args:
        name: A folder in `root`. "UMLS" is bundled; "FB15k-237", "WN18RR" and their inductive
            splits, such as "fb237_v1" and "WN18RR_v1_ind", are downloaded if they are not there.
        root: The folder of data sets.
        batch_size: Triples in a batch.
        hide_batch: Drop a training batch's own edges from its graph, so that the model cannot read
            the answers off them.
        hide_parallel: With `hide_batch`, drop every edge between a triple's two entities.
        both_directions: Whether training asks for each triple's tail and head. If not, half of a
            batch's triples are asked for their tails, and the others for their heads.
        test_name: For an inductive test, another folder with the same relations. Its `test.txt`
            is answered over the graph of its `train.txt`.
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
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        self.batch_size = batch_size
        self.hide_batch, self.hide_parallel = hide_batch, hide_parallel
        self.both_directions = both_directions

        optional = ["val"] if test_name is None else ["val", "test"]
        named = _read_splits(find_folder("name", name, root), optional)
        self.relations = sorted(_relations_of(named))
        self._own = self._tested = _Folder(named, self.relations)
        if test_name is not None:
            named = _read_splits(find_folder("test_name", test_name, root), ["val"])
            if unknown := sorted(_relations_of(named).difference(self.relations)):
                raise ValueError(
                    f"test_name {test_name!r} has relations that {name!r} lacks: {unknown[:5]}"
                )
            self._tested = _Folder(named, self.relations)
        self.entities = self._own.entities
        self.num_entities = len(self.entities)
        self.num_relations = 2 * len(self.relations)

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

    def _loader(self, split: str) -> DataLoader[Any]:
        folder = self._tested if split == "test" else self._own
        rows: Any = range(len(folder.triples[split]))
        if split == "train":
            # Held-out triples filter the ranks, but training must not learn of them.
            collate = partial(self._training_batch, folder.known(["train"]), self._hidden_with())
        else:
            collate = partial(_scored_batch, folder, split, folder.known(list(folder.triples)))
        return DataLoader(rows, self.batch_size, shuffle=split == "train", collate_fn=collate)

    def _hidden_with(self) -> Tensor:
        """A number for each training triple, which those that are hidden together share."""
        triples = self._own.triples["train"]
        if not self.hide_parallel:
            return torch.arange(len(triples), device=triples.device)
        low, high = triples[:, ::2].aminmax(dim=1)
        return (low * self.num_entities + high).unique(return_inverse=True)[1]

    def _training_batch(self, known: TripleSet, hidden_with: Tensor, rows: list[int]) -> QueryBatch:
        folder, graph = self._own, self.graph
        index = _as_index(rows, graph.device)
        if self.hide_batch:
            keep = torch.ones_like(hidden_with, dtype=torch.bool)
            keep.index_fill_(0, hidden_with[index], False)
            graph = graph.masked(keep[hidden_with].repeat(2))
        triples = folder.triples["train"][index]
        if self.both_directions:
            return _queries(graph, folder.with_inverses(triples), known)
        # An odd triple goes either way by lot, or a batch of one would never ask for a tail.
        half = (len(rows) + int(torch.randint(2, ()))) // 2
        return _queries(graph, torch.cat([triples[:half], folder.inverses(triples[half:])]), known)


def _as_index(rows: list[int], device: torch.device) -> Tensor:
    # A blocking copy would wait for the step before.
    return torch.tensor(rows).to(device, non_blocking=True)


def _scored_batch(folder: _Folder, split: str, known: TripleSet, rows: list[int]) -> QueryBatch:
    triples = folder.triples[split][_as_index(rows, folder.graph.device)]
    return _queries(folder.graph, folder.with_inverses(triples), known)


def _queries(graph: Graph, triples: Tensor, known: TripleSet) -> QueryBatch:
    source, relation, target = triples.unbind(1)
    return QueryBatch(graph, source, relation, target, known.answers(source, relation))


def _relations_of(splits: _Splits) -> set[str]:
    return {relation for triples in splits.values() for _, relation, _ in triples}


def _read_splits(folder: Path, optional: list[str]) -> _Splits:
    splits = {}
    for split, file in FILES.items():
        found = [path for path in (folder / file, folder / f"{file}.gz") if path.exists()]
        if not found and split in optional:
            continue
        if not found:
            raise FileNotFoundError(f"{folder / file} is missing")
        # A repeated triple would count twice, and its twin edge would survive `hide_batch`.
        splits[split] = list(dict.fromkeys(read_triples(found[0])))
        if not splits[split]:
            raise ValueError(f"{found[0]} has no triples")
    return splits
