"""Knowledge graphs as batches of `(source, relation, ?)` queries."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from gnnlayers import Graph
from gnnlayers.train._base import GraphData
from gnnlayers.train.ranking import TripleSet
from gnnlayers.train.triples import read_triples

__all__ = ["KnowledgeGraphData", "QueryBatch"]

_BUNDLED = Path(__file__).parent / "datasets"
_FILES = {"train": "train.txt", "val": "valid.txt", "test": "test.txt"}


class QueryBatch(NamedTuple):
    """`B` queries, the graph to answer them from, and a `[B, N]` mask of all true answers."""

    graph: Graph
    source: Tensor
    relation: Tensor
    target: Tensor
    known: Tensor


class KnowledgeGraphData(GraphData):
    """A folder with `train.txt`, `test.txt` and, optionally, `valid.txt`.

    Names are numbered in sorted order. With `R` named relations, `r + R` is the inverse of `r`, and
    every triple gives an edge and a query in each direction. The graph holds the training triples.

    Args:
        name: A folder in `root`, or "UMLS", which is bundled.
        root: The folder of data sets.
        batch_size: Triples in a batch, which has twice as many queries.
        hide_batch: Drop a training batch's own edges from its graph, so that the model cannot read
            the answers off them.
    """

    def __init__(
        self, name: str, root: str = "data", batch_size: int = 512, hide_batch: bool = True
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        self.batch_size = batch_size
        self.hide_batch = hide_batch

        named = _read_splits(_find_folder(name, root))
        everything = [triple for triples in named.values() for triple in triples]
        self.entities = sorted({end for head, _, tail in everything for end in (head, tail)})
        self.relations = sorted({relation for _, relation, _ in everything})
        self.num_entities = len(self.entities)
        self.num_relations = 2 * len(self.relations)

        entity_id = {entity: i for i, entity in enumerate(self.entities)}
        relation_id = {relation: i for i, relation in enumerate(self.relations)}
        self._triples = {
            split: torch.tensor([(entity_id[h], relation_id[r], entity_id[t]) for h, r, t in rows])
            for split, rows in named.items()
        }
        source, relation, target = self._with_inverses(self._triples["train"]).unbind(1)
        self.graph = Graph(
            torch.stack([source, target]), self.num_entities, relation, self.num_relations
        )

    @property
    def has_validation(self) -> bool:
        return "val" in self._triples

    def _move(self, device: torch.device) -> None:
        self.graph = self.graph.to(device).prepare()
        self._triples = {split: triples.to(device) for split, triples in self._triples.items()}

    def _loader(self, split: str) -> DataLoader[Any]:
        # Held-out triples filter the ranks, but training must not learn of them.
        visible = ["train"] if split == "train" else list(self._triples)
        triples = self._with_inverses(torch.cat([self._triples[name] for name in visible]))
        known = TripleSet(triples, self.num_entities, self.num_relations)
        rows: Any = range(len(self._triples[split]))
        collate = partial(self._batch, split, known)
        return DataLoader(rows, self.batch_size, shuffle=split == "train", collate_fn=collate)

    def _batch(self, split: str, known: TripleSet, rows: list[int]) -> QueryBatch:
        triples, graph = self._triples[split], self.graph
        index = torch.tensor(rows, device=triples.device)
        if split == "train" and self.hide_batch:
            keep = torch.ones(len(triples), dtype=torch.bool, device=triples.device)
            graph = graph.masked(keep.index_fill_(0, index, False).repeat(2))
        source, relation, target = self._with_inverses(triples[index]).unbind(1)
        return QueryBatch(graph, source, relation, target, known.answers(source, relation))

    def _with_inverses(self, triples: Tensor) -> Tensor:
        inverses = triples.flip(1)
        inverses[:, 1] += len(self.relations)
        return torch.cat([triples, inverses])


def _find_folder(name: str, root: str) -> Path:
    for folder in (Path(root, name), _BUNDLED / name):
        if folder.is_dir():
            return folder
    bundled = ", ".join(sorted(folder.name for folder in _BUNDLED.iterdir() if folder.is_dir()))
    raise FileNotFoundError(
        f"name {name!r} is neither a folder in root {root!r} nor a bundled data set ({bundled})"
    )


def _read_splits(folder: Path) -> dict[str, list[tuple[str, str, str]]]:
    splits = {}
    for split, file in _FILES.items():
        path = folder / file
        if split == "val" and not path.exists():
            continue
        # A repeated triple would count twice, and its twin edge would survive `hide_batch`.
        splits[split] = list(dict.fromkeys(read_triples(path)))
        if not splits[split]:
            raise ValueError(f"{path} has no triples")
    return splits
