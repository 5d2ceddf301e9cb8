"""One folder's triples as ids, and the graph of its training triples."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gnnlayers import Graph
from gnnlayers.train._report import count, warn
from gnnlayers.train.data._splits import (
    SPELLINGS,
    SPLITS,
    covering_parts,
    report_leak,
    seeded_split,
)
from gnnlayers.train.readers._source import Source
from gnnlayers.train.readers._tables import Table, find_table, no_table
from gnnlayers.train.readers.options import TripleTable
from gnnlayers.train.readers.triples import KEY, ROLES, checked_triples
from gnnlayers.train.tasks.ranking import TripleSet

_FILE_OPTIONS = {"train": "train", "val": "valid", "test": "test"}


def read_tables(place: Path, options: TripleTable, verbatim: bool) -> dict[str, Table]:
    paths: dict[str, Path | None] = {"train": place}
    if place.is_dir():
        if (place / "train2id.txt").exists() and not options.train:
            raise ValueError(
                f"{place} is in OpenKE's layout: remove the count from the top of each file, name "
                "them with --data.triples.train, valid and test, and set --data.triples.header "
                "[head,tail,relation]"
            )
        for split, option in _FILE_OPTIONS.items():
            given, flag = getattr(options, option), f"--data.triples.{option}"
            paths[split] = place / given if given else find_table(place, SPELLINGS[split], flag)
        if not any(paths.values()):
            paths = {"train": find_table(place, None, "--data.triples.train")}
    if paths["train"] is None:
        raise no_table(place, "train.txt", "--data.triples.train")
    sources = {split: Source(path, options, KEY, verbatim) for split, path in paths.items() if path}
    tables: dict[str, Table] = {}
    for split, source in sources.items():
        tables[split] = checked_triples(source, tables.get("train"))
    for table in tables.values():
        if not len(table):
            raise ValueError(f"{table.source.path} has no triples")
    return tables


class TripleFolder:
    """Names are numbered in sorted order.

    Args:
        relations: Their names, if they are not to be the tables' own.
        seed: With one, a lone "train" is split.
    """

    def __init__(
        self, tables: dict[str, Table], relations: list[str] | None, seed: int | None
    ) -> None:
        ends = [table[end] for table in tables.values() for end in ("head", "tail")]
        self.entities, ends = _numbered(ends, None)
        self.relations, kinds = _numbered([t["relation"] for t in tables.values()], relations)
        if len(self.entities) ** 2 * 2 * len(self.relations) >= 2**63:
            raise ValueError("entities ** 2 * relations must be below 2 ** 62")
        _doubt_order(tables["train"], ends[0], kinds[0], ends[1])
        columns = zip(ends[::2], kinds, ends[1::2], strict=True)
        keys = {split: self._keys(*own) for split, own in zip(tables, columns, strict=True)}
        del ends, kinds, columns

        # A repeated triple would count twice, and its twin edge would survive `hide_batch`.
        self.seed = seed if list(tables) == ["train"] else None
        for split, table in tables.items():
            # Sorted for a split, which then does not depend on the order of the lines.
            keys[split] = pd.unique(keys[split]) if self.seed is None else _sorted_set(keys[split])
            if repeats := len(table) - len(keys[split]):
                table.dropped.append(count(repeats, "repeated triple"))
        self.about_files = [line for table in tables.values() for line in table.describe()]
        self.triples = {split: self._triples(own) for split, own in keys.items()}
        if self.seed is None:
            self._report_held_out(keys)
        else:
            self.triples = _drawn(self.triples["train"], self.seed, tables["train"])

        head, relation, tail = self.triples["train"].int().unbind(1)
        edge_index = torch.stack([torch.cat([head, tail]), torch.cat([tail, head])])
        edge_type = torch.cat([relation, relation + len(self.relations)])
        self.graph = Graph(edge_index, len(self.entities), edge_type, 2 * len(self.relations))

    def _keys(self, head: Any, relation: Any, tail: Any) -> np.ndarray:
        return (tail.astype(np.int64) * len(self.relations) + relation) * len(self.entities) + head

    def _triples(self, keys: np.ndarray) -> Tensor:
        triples = np.empty((len(keys), 3), np.int64)
        rest, triples[:, 0] = np.divmod(keys, len(self.entities))
        triples[:, 2], triples[:, 1] = np.divmod(rest, len(self.relations))
        return torch.from_numpy(triples)

    def _report_held_out(self, keys: dict[str, np.ndarray]) -> None:
        trained = np.zeros(len(self.entities), bool)
        trained[self.triples["train"][:, ::2].numpy()] = True
        for split in [name for name in keys if name != "train"]:
            subject = f"of the {count(len(keys[split]), f'{split} triple')}"
            if shared := pd.Series(keys[split]).isin(keys["train"]).sum():
                warn(f"{shared:,} {subject} are training triples too, so the scores are too good")
            if new := (~trained[self.triples[split][:, ::2].numpy()]).any(1).sum():
                warn(f"{new:,} {subject} have an entity that no training triple has")

    def report_leaks(self, graph: dict[str, Any]) -> None:
        """Warns if a checkpoint's graph has held-out triples that this one's lacks."""
        source, target = graph["edge_index"].cpu().numpy()
        relation = graph["edge_type"].cpu().numpy()
        plain = relation < len(self.relations)
        before = self._keys(source[plain], relation[plain], target[plain])
        keys = {
            split: pd.Series(self._keys(*own.cpu().numpy().T))
            for split, own in self.triples.items()
        }
        for split in [name for name in keys if name != "train"]:
            seen = keys[split].isin(before) & ~keys[split].isin(keys["train"])
            report_leak(split, seen.to_numpy(), "triple")

    def graph_arguments(self) -> dict[str, Any]:
        """The arguments that make the graph again."""
        graph: Any = self.graph
        return {
            "edge_index": graph.edge_index.int().cpu(),
            "size": graph.size[0],
            "edge_type": graph.edge_type.int().cpu(),
            "num_relations": graph.num_relations,
        }

    def move(self, device: torch.device) -> None:
        self.graph = self.graph.to(device).prepare()
        self.triples = {split: triples.to(device) for split, triples in self.triples.items()}

    def inverses(self, triples: Tensor) -> Tensor:
        inverses = triples.flip(1)
        inverses[:, 1] += len(self.relations)
        return inverses

    def with_inverses(self, triples: Tensor) -> Tensor:
        return torch.cat([triples, self.inverses(triples)])

    def known(self, splits: list[str]) -> TripleSet:
        triples = self.with_inverses(torch.cat([self.triples[split] for split in splits]))
        return TripleSet(triples, len(self.entities), 2 * len(self.relations))


def _numbered(columns: list[pa.Array], names: list[str] | None) -> tuple[list[str], list[Any]]:
    """The sorted names in all of the columns, unless they are given; and each column's ids."""
    coded = pa.chunked_array(columns).dictionary_encode()
    found = coded.chunks[0].dictionary
    if names is None:
        order = pc.sort_indices(found).to_numpy()
        names, ids = found.take(order).to_pylist(), np.empty(len(order), np.int32)
        ids[order] = np.arange(len(order))
    else:
        ids = pc.index_in(found, pa.array(names, found.type)).to_numpy()
    return names, [ids[chunk.indices.to_numpy()] for chunk in coded.chunks]


def _sorted_set(keys: np.ndarray) -> np.ndarray:
    keys = np.sort(keys)  # far faster than np.unique's hashing
    return keys[np.concatenate([[True], keys[1:] != keys[:-1]])]


def _drawn(triples: Tensor, seed: int, table: Table) -> dict[str, Tensor]:
    if table.source.verbatim:
        return seeded_split(triples, seed, "name has", "triples")
    head, relation, tail = triples.numpy().T
    parts = covering_parts(head, tail, relation, seed, f"{table.source.path} has")
    rows = {split: np.flatnonzero(parts == part) for part, split in enumerate(SPLITS)}
    return {s: torch.from_numpy(triples.numpy().take(r, 0)) for s, r in rows.items() if len(r)}


def _doubt_order(table: Table, head: Any, relation: Any, tail: Any) -> None:
    """Without a header, a column with few names beside two with many could be the relations."""
    if table.has_header or table.options.header or table.source.verbatim:
        return
    first, middle, last = (np.count_nonzero(np.bincount(ids)) for ids in (head, relation, tail))
    for few, many, other, order in (
        (last, first, "head", "head,tail,relation"),
        (first, last, "tail", "relation,head,tail"),
    ):
        if few >= middle or 2 * few >= many:
            continue
        flag, usual = table.source.flag("header"), ",".join(ROLES)
        cause = (
            f"the middle column has {middle:,} names and an outer one only {few:,}, so the columns "
            f"may be in another order; set {flag} to [{order}] or to [{usual}], or add a header"
        )
        entities = pc.is_in(table["relation"].unique(), table[other].unique())
        if 2 * pc.sum(entities).as_py() > middle:
            raise table.source.error(None, cause)
        warn(f"{table.source.path}: {cause}")
