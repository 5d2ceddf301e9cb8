"""A table's columns as numbers for a network. What is fitted sees the training rows alone."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gnnlayers.train._report import count, warn
from gnnlayers.train.readers import _cells
from gnnlayers.train.readers._roles import listing
from gnnlayers.train.readers._tables import Table

KINDS = "number", "flag", "date", "category", "words"
_MOST_VALUES = 256  # of a column of categories or words, so that the rows stay narrow
_FAR = 100  # standard deviations


@dataclass
class Feature:
    """One column's encoding, which a checkpoint keeps."""

    column: str
    kind: str
    center: float = 0.0
    scale: float = 1.0
    marks_gaps: bool = False  # in a second number
    values: list[str] = field(default_factory=list)  # the categories or words
    decimal: str | None = None
    day_first: bool | None = None

    @property
    def width(self) -> int:
        return len(self.values) or 1 + self.marks_gaps

    def quantities(self, table: Table, column: str) -> np.ndarray:
        """Of a number, a flag or a date, with NaN in the gaps."""
        if self.kind == "flag":
            return _cells.flags(table, column)
        if self.kind == "date":
            return _cells.dates(table, column, _cells.is_day_first(table, column, self.day_first))
        return _cells.numbers(table, column, _cells.decimal_mark(table, column, self.decimal))

    def encode(self, table: Table, column: str) -> np.ndarray:
        if self.values:
            return self._indicators(table, column)
        values = (self.quantities(table, column) - self.center) / self.scale
        gaps = np.isnan(values)
        table.uses[column] = f"{self.kind} feature{', with gaps' * bool(gaps.any())}"
        if (self.center, self.scale) != (0, 1) and (far := np.abs(values) > _FAR).any():
            row = int(far.argmax())
            cause = (
                f"{column} is {table.columns[column][row]}, far outside the training rows' range"
            )
            warn(f"{table.source.place(table.lines[row])}: {cause}")
        return np.stack([np.where(gaps, 0, values), gaps][: self.width], 1)

    def _indicators(self, table: Table, column: str) -> np.ndarray:
        tokens, codes = _tokens(table, column, self.kind)
        places = {value: place for place, value in enumerate(self.values)}
        rows = np.zeros((len(tokens), self.width), np.float32)
        for row, own in zip(rows, tokens, strict=True):
            row[[places[token] for token in own if token in places]] = 1
        noun = "category" if self.kind == "category" else "word"
        table.uses[column] = f"text feature of {count(self.width, noun)}"
        others = [own[0] for own, row in zip(tokens, rows, strict=True) if own and not row.any()]
        if others and self.kind == "category":
            table.uses[column] += f"; too rare or new, and so like a gap: {listing(others, 3)}"
        return rows[codes]


def _tokens(table: Table, column: str, kind: str) -> tuple[list[list[str]], np.ndarray]:
    """Each distinct cell's category or words, in lower case; and which cell each row has."""
    cells = pc.if_else(_cells.gaps(table, column), "", table.columns[column])
    coded = cells.dictionary_encode()
    texts = [text.casefold() for text in coded.dictionary.to_pylist()]
    if kind == "words":
        tokens = [sorted(set(re.findall(r"\w+", text))) for text in texts]
    else:
        tokens = [[" ".join(text.split())] if text else [] for text in texts]
    return tokens, coded.indices.to_numpy()


def _frequencies(table: Table, column: str, kind: str, rows: np.ndarray) -> Counter[str]:
    tokens, codes = _tokens(table, column, kind)
    found = Counter[str]()
    for own, times in zip(tokens, np.bincount(codes[rows]).tolist(), strict=False):
        found.update(dict.fromkeys(own if times else (), times))
    return found


def given_kinds(table: Table) -> dict[str, str]:
    for name, kind in table.options.kinds.items():
        if kind not in KINDS:
            wanted = f"one of {listing(KINDS)} for {name!r}"
            raise ValueError(f"{table.source.flag('kinds')} must have {wanted}, got {kind!r}")
    return {table.find(name, "kinds"): kind for name, kind in table.options.kinds.items()}


def kind_of(table: Table, column: str, rows: np.ndarray) -> str | None:
    """None for text that hardly repeats, such as names."""
    cells: pa.Array = table.columns[column].filter(~_cells.gaps(table, column))
    # A few cells that do not fit are mistakes, which the reading then points out.
    if _cells.like_numbers(cells).all():
        return "number"
    if _cells.among(cells, (*_cells.YES, *_cells.NO)).all():
        return "flag"
    for kind, like in ("date", _cells.like_dates), ("number", _cells.like_numbers):
        if like(cells).mean() > 2 / 3:
            return kind
    times = list(_frequencies(table, column, "category", rows).values())
    if 2 * times.count(1) <= sum(times):
        return "category"
    return "words" if _cells.matches(cells, r"[\s,;|].*[\s,;|]").mean() > 0.5 else None


def _fit(table: Table, column: str, kind: str, rows: np.ndarray, scale: bool) -> Feature | None:
    """None if the rows give nothing to tell them apart."""
    feature = Feature(column, kind)
    if kind in ("category", "words"):
        times = _frequencies(table, column, kind, rows)
        common = sorted(times, key=lambda token: (-times[token], token))[:_MOST_VALUES]
        feature.values = sorted(t for t in common if kind == "category" or times[t] > 1)
        return feature if feature.values else None
    if kind == "number":
        feature.decimal = _cells.decimal_mark(table, column)
    if kind == "date":
        feature.day_first = _cells.is_day_first(table, column)
    values = feature.quantities(table, column)[rows]
    known = values[~np.isnan(values)]
    if not len(known):
        return None
    feature.marks_gaps = len(known) < len(values)
    # Zeros and ones stay, so that a bag of words stays sparse.
    if kind == "date" or (scale and not np.isin(known, (0, 1)).all()):
        feature.center = float(known.mean())
        feature.scale = float(known.std()) if np.ptp(known) else max(abs(feature.center), 1.0)
    return feature


def fit_features(
    table: Table, columns: Sequence[str], rows: np.ndarray, scale: bool = True
) -> list[Feature]:
    """The encodings of those columns that can be learned from."""
    given, features = given_kinds(table), []
    for column in columns:
        if (kind := given.get(column) or kind_of(table, column, rows)) is None:
            table.uses[column] = (
                f"not used, since its text hardly repeats; see {table.source.flag('kinds')}"
            )
        elif (feature := _fit(table, column, kind, rows, scale)) is None:
            table.uses[column] = "not used, since the training rows have nothing in it"
        else:
            features.append(feature)
    return features


def encode(table: Table, features: Sequence[Feature]) -> Tensor | None:
    """Float32 `[rows, width]`. The columns are found by name."""
    if absent := [f.column for f in features if not table.has(f.column)]:
        cause = f"ckpt_path was trained on the feature columns {listing(absent)}"
        raise table.source.error(None, f"{cause}, but there are {listing([*table.columns])}")
    out, start = np.empty((len(table), sum(f.width for f in features)), np.float32), 0
    for feature in features:
        column = table.find(feature.column, "features")
        out[:, start : (start := start + feature.width)] = feature.encode(table, column)
    return torch.from_numpy(out) if features else None
