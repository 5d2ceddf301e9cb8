"""Which items train, validate and test: as a column says, as drawn, or as a checkpoint had it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gnnlayers.train._report import count, warn
from gnnlayers.train.readers._cells import among, gaps
from gnnlayers.train.readers._tables import Table

SPLITS = "train", "val", "test"
TRAIN, VAL, TEST, NONE = 0, 1, 2, -1
SPELLINGS = {
    "train": ("train", "training"),
    "val": ("valid", "val", "validation", "dev"),
    "test": ("test", "testing"),
}


@dataclass(frozen=True)
class Split:
    """Each item's part, and a key by which it is known in another file."""

    parts: np.ndarray
    keys: np.ndarray  # int64
    seed: int | None  # None if it was not drawn
    noun: str
    origin: str = "as given"  # if it was not drawn

    def rows(self, split: str) -> Tensor:
        return torch.from_numpy(np.flatnonzero(self.parts == SPLITS.index(split)))

    def following(self, before: dict[str, Any] | None) -> "Split":
        """If a checkpoint's split was drawn with this seed, the items that it knows keep theirs."""
        split = self
        if before and "keys" in before and self.seed is not None and self.seed == before["seed"]:
            was = self._parts_in(before)
            parts = np.where((was != NONE) & (self.parts != NONE), was, self.parts)
            split = replace(self, parts=parts)
        split.report_leaks(before)
        return split

    def _parts_in(self, before: dict[str, Any]) -> np.ndarray:
        keys, parts = before["keys"].numpy(), before["parts"].numpy()
        # An item that was in two parts counts in the earlier one.
        known = pd.Series(parts, keys).sort_values(kind="stable")
        known = known[~known.index.duplicated()]
        return known.reindex(self.keys, fill_value=NONE).to_numpy()

    def report_leaks(self, before: dict[str, Any] | None) -> None:
        if not before:
            return
        if "keys" not in before:
            if None not in (self.seed, before["seed"]) and self.seed != before["seed"]:
                warn(f"ckpt_path was trained on the split of split_seed {before['seed']}")
            return
        was = self._parts_in(before)
        for part in VAL, TEST:
            seen = (was != NONE) & (was < part)
            report_leak(SPLITS[part], seen[self.parts == part], self.noun)

    def record(self) -> dict[str, Any]:
        used = self.parts != NONE
        keys, parts = torch.tensor(self.keys[used]), torch.tensor(self.parts[used].astype(np.int8))
        return {"seed": self.seed, "keys": keys, "parts": parts}

    def as_bytes(self) -> bytes:
        return self.keys.tobytes() + self.parts.tobytes()

    def describe(self) -> str:
        sizes = {split: len(self.rows(split)) for split in SPLITS}
        return describe_split(sizes, self.noun, self.seed, self.origin)


def describe_split(
    sizes: dict[str, int], noun: str, seed: int | None, origin: str = "as given"
) -> str:
    how = origin if seed is None else f"drawn with split_seed {seed}"
    listed = ", ".join(f"{size:,} {split}" for split, size in sizes.items())
    return f"Split of {count(sum(sizes.values()), noun)}, {how}: {listed}"


def report_leak(split: str, seen: np.ndarray, noun: str) -> None:
    if seen.any():
        warn(
            f"this is another split than ckpt_path's, which was trained or validated on "
            f"{seen.sum():,} of the {count(len(seen), f'{split} {noun}')}: its scores are too good"
        )


def name_keys(names: Sequence[str]) -> np.ndarray:
    digests = b"".join(blake2b(name.encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(digests, "<i8").copy()


def scrambled(keys: np.ndarray, seed: int) -> np.ndarray:
    """A random number for each key, whatever its place: SplitMix64's one-to-one mixing."""
    bits = keys.view(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits.view(np.int64)


def given_parts(table: Table) -> np.ndarray:
    """From the table's column of splits."""
    parts = np.full(len(table), NONE)
    for part, split in enumerate(SPLITS):
        parts[among(table["split"], SPELLINGS[split])] = part
    other = (parts == NONE) & ~gaps(table, table.roles["split"][0])
    table.check(other, "split must be train, val or test, got {cell}", table["split"])
    return parts


def _held(items: int, subject: str, noun: str) -> int:
    if items < 3:
        raise ValueError(f"{subject} {items} {noun}, and a split needs at least 3")
    return max(items // 10, 1)


def seeded_split(items: Tensor, seed: int, subject: str, noun: str) -> dict[str, Tensor]:
    """A tenth each of the rows for "val" and "test", and the rest for "train"."""
    held = _held(len(items), subject, noun)
    order = torch.randperm(len(items), generator=torch.Generator().manual_seed(seed))
    parts = order.split([len(items) - 2 * held, held, held])
    return {key: items[part] for key, part in zip(SPLITS, parts, strict=True)}


def parts_of(rows: dict[str, Any], items: int) -> np.ndarray:
    parts = np.full(items, NONE)
    for split in reversed(rows):
        parts[np.asarray(rows[split], dtype=np.int64)] = SPLITS.index(split)
    return parts


def stratified_parts(
    keys: np.ndarray, strata: np.ndarray, seed: int, subject: str, noun: str
) -> np.ndarray:
    """80:10:10 in each stratum, with equal keys together. Each stratum has an item to train on."""
    keys, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    held, strata = _held(len(keys), subject, noun), strata[first]
    order = np.lexsort((scrambled(keys, seed), strata))
    free = order[1:][strata[order[1:]] == strata[order[:-1]]]
    free = free if len(free) >= 2 * held else order
    parts = np.full(len(keys), TRAIN)
    chosen = free[(2 * np.arange(2 * held) + 1) * len(free) // (4 * held)]
    parts[chosen[::2]], parts[chosen[1::2]] = VAL, TEST
    return parts[inverse]


def covering_parts(
    source: np.ndarray, target: np.ndarray, relation: np.ndarray | None, seed: int, subject: str
) -> np.ndarray:
    """80:10:10 of edges, with all those between two nodes together, in either direction.

    Each node and each relation keeps an edge to train on, since a model knows nothing else of it.
    """
    held = _held(len(source), subject, "edges" if relation is None else "triples")
    low, high = np.minimum(source, target), np.maximum(source, target)
    rank = scrambled(low * (high.max() + 1) + high, seed)

    def earliest(size: int, *columns: np.ndarray) -> np.ndarray:
        least = np.full(size, np.iinfo(np.int64).max)
        for ids in columns:
            np.minimum.at(least, ids, rank)
        return least

    first = earliest(high.max() + 1, low, high)
    free = (rank != first[low]) & (rank != first[high])
    if relation is not None:
        free &= ~pd.Series(rank).isin(earliest(relation.max() + 1, relation)).to_numpy()
    if not free.any() or rank[free].min() == rank[free].max():
        warn(f"{subject} too few edges at each node, so some held-out nodes have no training edge")
        free = rank != rank.min()
    elif free.sum() < 2 * held:
        held = int(free.sum()) // 2
    return latest_parts(rank, held, free, subject)


def latest_parts(rank: np.ndarray, held: int, free: np.ndarray, subject: str) -> np.ndarray:
    """Of the `free` items, the last `held` test, and as many before them validate. Ties stay."""
    parts, free = np.full(len(rank), TRAIN, np.int8), free & (rank > rank.min())
    if not free.any():
        raise ValueError(f"{subject} nothing that can be held out for a test")
    for part in TEST, VAL:
        if len(ranks := rank[free]):
            cut = max(len(ranks) - held, 0)
            taken = free & (rank >= np.partition(ranks, cut)[cut])
            parts[taken], free = part, free & ~taken
    return parts
