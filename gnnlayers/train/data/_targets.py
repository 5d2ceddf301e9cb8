"""A table's label columns as classes, numbers or binary labels."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from gnnlayers.train._report import count, warn
from gnnlayers.train.data._features import given_kinds
from gnnlayers.train.readers import _cells
from gnnlayers.train.readers._roles import listing
from gnnlayers.train.readers._tables import Table

Objective = Literal["classes", "numbers", "labels"]

_MOST_REAL_CLASSES = 20  # such as ratings in half stars


@dataclass
class Target:
    """What a network's outputs stand for, as far as the data says."""

    columns: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    center: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)

    def fit_scale(self, y: Tensor) -> None:
        """To the training rows' numbers."""
        known = [column[~column.isnan()] for column in y.T]
        self.center = [float(column.mean().nan_to_num()) for column in known]
        # Rounding can leave equal numbers a tiny deviation, which would blow up any other.
        self.scale = [
            float(np.std(column.numpy())) if len(column.unique()) > 1 else 1.0 for column in known
        ]

    def scaled(self, y: Tensor) -> Tensor:
        if self.scale:
            y = (y - y.new_tensor(self.center)) / y.new_tensor(self.scale)
        return y.float() if y.is_floating_point() else y

    def restored(self, y: Tensor) -> Tensor:
        """Numbers in the table's own units."""
        if not self.scale:
            return y
        y = y.double()
        return y * y.new_tensor(self.scale) + y.new_tensor(self.center)


def labeled(y: Tensor) -> np.ndarray:
    return (y >= 0 if y.dim() == 1 else ~y.isnan().all(1)).numpy()


def strata(y: Tensor, objective: Objective) -> np.ndarray:
    """What a drawn split balances."""
    if objective == "classes":
        return y.numpy()
    return (y[:, 0] == 1).long().numpy() * (objective == "labels")


def read_target(
    table: Table, objective: Objective, trained: Target | None, assigned: np.ndarray
) -> tuple[Target, Tensor]:
    """Classes `[rows]` with -1 for none, or else float64 `[rows, columns]` with NaN.

    `assigned` marks the rows that a column puts into a split.
    """
    columns = table.roles["label"]
    if objective == "classes":
        if len(columns) > 1:
            cause = f"{table.source.flag('label')} has several columns, but a row has one class"
            raise ValueError(f"{cause}: choose a task for numbers or for several labels")
        classes, y = _read_classes(table, trained.classes if trained else None, assigned)
        table.uses[columns[0]] = f"label, with the classes {listing(classes, 8)}"
        return Target(columns, classes), y

    if trained and len(columns) != len(trained.columns):
        cause = f"ckpt_path predicts the columns {listing(trained.columns)}"
        raise ValueError(f"{cause}, but {table.source.flag('label')} has {listing(columns)}")
    if trained and len(columns) > 1:
        columns = [table.find(name, "label") for name in trained.columns]
    values = []
    for column in columns:
        if objective == "labels":
            values.append(_cells.flags(table, column))
        else:
            values.append(_cells.numbers(table, column, _cells.decimal_mark(table, column)))
        table.uses[column] = f"label, {'yes or no' if objective == 'labels' else 'a number'}"
    return trained or Target(columns), torch.from_numpy(np.stack(values, 1))


def _read_classes(
    table: Table, known: list[str] | None, assigned: np.ndarray
) -> tuple[list[str], Tensor]:
    column, cells = table.roles["label"][0], table["label"]
    literal = table.source.verbatim or given_kinds(table).get(column) == "category"
    empty = _cells.among(cells, ("",)) if table.source.verbatim else _gaps(table, known, assigned)
    coded = pc.if_else(empty, "", cells).dictionary_encode()
    spellings, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
    times = Counter(dict(zip(spellings, np.bincount(codes).tolist(), strict=True)))
    del times[""]

    everything = [*times, *(known or [])]
    meaning = dict(zip(everything, everything if literal else _meanings(everything), strict=True))
    # A class goes by its most frequent spelling.
    usual = sorted(times, key=lambda spelling: (times[spelling], spelling))
    name_of = {meaning[spelling]: spelling for spelling in [*usual, *(known or [])]}
    classes = known or sorted(name_of.values())
    merged = [spelling for spelling in times if name_of[meaning[spelling]] != spelling]
    if merged and set(name_of) != {"yes", "no"}:
        pairs = ", ".join(f"{s!r} as {name_of[meaning[s]]!r}" for s in merged[:5])
        warn(f"{table.source.path}: {column} spells a class in several ways; read {pairs}")
    if known is None and not literal:
        _check_classes(table, classes, times.total())

    number = {name: i for i, name in enumerate(classes)}
    numbers = [number.get(name_of[meaning[s]], -2) if s else -1 for s in spellings]
    y = np.array(numbers, np.int64)[codes]
    cause = f"{column} has the class {{cell}}, but ckpt_path knows only {listing(classes)}"
    table.check(y == -2, cause, cells)
    return classes, torch.from_numpy(y)


def _meanings(spellings: list[str]) -> list[str]:
    """Equal for 1 and 1.0, for Buyer and buyer, and for Y and yes; but not for Co and CO."""
    lower = [spelling.lower() for spelling in spellings]
    answers = {"yes": ("yes", "y", "true"), "no": ("no", "n", "false")}
    if set(lower) <= {*answers["yes"], *answers["no"]}:
        return ["yes" if word in answers["yes"] else "no" for word in lower]
    whole = [re.sub(r"^(-?\d+)[.,]00?$", r"\1", spelling) for spelling in spellings]
    return [" ".join(name.casefold().split()) if len(name) > 2 else name for name in whole]


def _gaps(table: Table, known: list[str] | None, assigned: np.ndarray) -> np.ndarray:
    """Rows without a class. NA may also be North America, and -1 a bad review."""
    column, cells = table.roles["label"][0], table["label"]
    empty = _cells.gaps(table, column)
    if table.options.missing is not None:
        return empty
    others = cells.filter(~empty)
    minus_one, codes = r"^-1([.,]0+)?$", r"^[A-Z]{2,4}$"
    doubtful = np.zeros(len(table), bool)
    if _cells.matches(others, rf"{minus_one}|^\d+([.,]0+)?$").all():
        doubtful = _cells.matches(cells, minus_one) & _cells.matches(others, r"^0([.,]0+)?$").any()
    elif _cells.matches(others, codes).all() and not _cells.among(others, ("yes", "true")).any():
        doubtful = _cells.matches(cells, "^NA$")
    if not doubtful.any():
        return empty
    word = cells[int(doubtful.argmax())].as_py()
    if (
        word in known
        if known
        else assigned[doubtful].all() and not assigned[empty & ~doubtful].any()
    ):
        return empty & ~doubtful
    if not known:
        cure = f"set {table.source.flag('missing')} to [{word}] for no label, or to [] for a class"
        table.check(
            doubtful, f"{column} has {{cell}}, which could be a class or none; {cure}", cells
        )
    return empty | doubtful


def _check_classes(table: Table, classes: list[str], rows: int) -> None:
    column = table.roles["label"][0]
    real = sum(bool(re.fullmatch(r"-?\d*[.,]\d+(e.*)?", name)) for name in classes)
    if real > _MOST_REAL_CLASSES or (rows >= 10 and 2 * len(classes) > rows):
        kinds = table.source.flag("kinds", f"'{{{column}: category}}'")
        raise table.source.error(
            None,
            f"the label {column!r} has {len(classes):,} values in {count(rows, 'row')}, such as "
            f"{listing(classes[:3])}, which are hardly classes. Predict numbers with a regression "
            f"task, name another column with {table.source.flag('label')}, or insist with {kinds}",
        )


def report_classes(target: Target, y: Tensor, train: Tensor) -> None:
    """Warns of classes that cannot be learned."""
    if len(target.classes) == 1:
        warn(f"{target.columns[0]} has the one class {target.classes[0]!r}")
    trained = torch.bincount(y[train], minlength=len(target.classes)).tolist()
    if rare := [name for name, rows in zip(target.classes, trained, strict=True) if rows < 2]:
        warn(f"these classes have at most one row to train on: {listing(rare)}")


def describe_outputs(objective: str, width: int) -> str:
    return count(width, {"classes": "class", "labels": "label"}.get(objective, "number"))
