"""Knowledge graphs as batches of `(source, relation, ?)` queries."""

from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers import Graph
from gnnlayers.train._report import count
from gnnlayers.train.data._base import Batches, GraphData, check_batch_size, rows_on
from gnnlayers.train.data._splits import describe_split
from gnnlayers.train.data._triple_folder import TripleFolder, read_tables
from gnnlayers.train.readers._downloads import find_folder
from gnnlayers.train.readers.options import TripleTable
from gnnlayers.train.tasks.ranking import TripleSet

__all__ = ["KnowledgeGraphData", "QueryBatch"]


class QueryBatch(NamedTuple):
    """`B` queries, the graph to answer them from, and a `[B, N]` mask of all true answers."""

    graph: Graph
    source: Tensor
    relation: Tensor
    target: Tensor
    known: Tensor
    weight: float = 1.0  # see `Task`


class KnowledgeGraphData(GraphData):
    """A folder with the tables `train`, `test` and perhaps `valid`; or one table, which is split.

    A table is any file that `read_triples` reads.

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
        triples: Names the files and their columns, where they are called otherwise.
    """

    _subject = "triples"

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
        triples: TripleTable | None = None,
    ) -> None:
        super().__init__()
        check_batch_size(batch_size)
        self.batch_size = batch_size
        self.hide_batch, self.hide_parallel = hide_batch, hide_parallel
        self.both_directions = both_directions
        self._name, self._test_name, self._root = name, test_name, root
        self._seed, self._options = split_seed, triples or TripleTable()
        self._read_again()

    def _read_again(self) -> None:
        name, test_name = self._name, self._test_name
        tables = read_tables(find_folder("name", name, self._root), self._options, self._verbatim)
        if test_name is None and list(tables) == ["train", "val"]:
            raise FileNotFoundError(
                f"name {name!r} has a validation table, but test.txt is missing"
            )
        self._own = self._tested = TripleFolder(tables, None, self._seed)
        self.entities, self.relations = self._own.entities, self._own.relations
        self._about_files = self._own.about_files
        if test_name is not None:
            place = find_folder("test_name", test_name, self._root)
            tables = read_tables(place, self._options, self._verbatim)
            if "test" not in tables:
                raise FileNotFoundError(f"test_name {test_name!r} needs train.txt and test.txt")
            found = {
                own for table in tables.values() for own in table["relation"].unique().tolist()
            }
            if unknown := sorted(found.difference(self.relations)):
                raise ValueError(
                    f"test_name {test_name!r} has relations that {name!r} lacks: {unknown[:5]}"
                )
            self._tested = TripleFolder(tables, self.relations, None)
            self._about_files += self._tested.about_files
        self.num_entities = len(self.entities)
        self.num_relations = 2 * len(self.relations)
        self._names = {"entities": self.entities, "relations": self.relations}

        for kind, names in self._names.items() if self._trained else ():
            if self._trained["names"][kind] != names:
                raise ValueError(f"ckpt_path was trained on other {kind} than this data has")
        if self._trained:
            self._own.report_leaks(self._trained["inputs"]["graph"])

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

    def _record(self) -> dict[str, Any]:
        tables = {"triples": {"key": "data.triples", "options": asdict(self._options)}}
        inputs = {"graph": self._own.graph_arguments()}
        return {"inputs": inputs, "tables": tables, "split": {"seed": self._own.seed}}

    def _counts(self) -> list[str]:
        sizes = {split: len(triples) for split, triples in self._own.triples.items()}
        sizes["test"] = len(self._tested.triples["test"])
        graph = f"{count(self.num_entities, 'entity')}, {count(len(self.relations), 'relation')}"
        return [f"Graph: {graph}", describe_split(sizes, "triple", self._own.seed)]

    def _loader(self, split: str) -> Batches:
        folder = self._tested if split == "test" else self._own
        if split == "train":
            # Held-out triples filter the ranks, but training must not learn of them.
            make = partial(self._training_batch, folder.known(["train"]), self._hidden_with())
        else:
            make = partial(self._scored_batch, folder, split, folder.known(list(folder.triples)))
        size = len(folder.triples[split])
        return Batches(size, self.batch_size, make, split == "train", self._generator)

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
        self, folder: TripleFolder, split: str, known: TripleSet, rows: list[int]
    ) -> QueryBatch:
        triples = folder.triples[split][rows_on(rows, folder.graph.device)]
        return self._queries(folder.graph, folder.with_inverses(triples), known)

    def _queries(self, graph: Graph, triples: Tensor, known: TripleSet) -> QueryBatch:
        own, weight = self._own_part(triples)
        source, relation, target = own.unbind(1)
        return QueryBatch(graph, source, relation, target, known.answers(source, relation), weight)
