"""A table with a row for each node."""

import re
from typing import Any

import numpy as np
import pandas as pd
import torch

from gnnlayers.train._report import warn
from gnnlayers.train.data._features import Feature, fit_features
from gnnlayers.train.readers._roles import ID, Role, Roles, stem
from gnnlayers.train.readers._source import Source
from gnnlayers.train.readers._tables import Table

_SAVED_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__")  # as pandas calls them
_TOTALS = "total", "totals", "sum", "grand total", "average"


def read_nodes(source: Source, node_type: str, roles: Roles) -> Table:
    """With each node once. Its ids may also be in a column that is named like its type."""
    id_role = Role((stem(node_type), *ID.tiers))
    table = Table(source, {"id": id_role, **roles}, unnamed=[])
    if not len(table):
        raise ValueError(f"{source.path} has no nodes")
    table.require("id")
    if (repeated := table["id"].to_pandas().duplicated().to_numpy()).any():
        named = [name for name in table.columns if not _is_index(table, name)]
        copies = pd.DataFrame(
            {name: table.columns[name].to_pandas() for name in named}
        ).duplicated()
        table.check(repeated & ~copies.to_numpy(), "the node {cell} is repeated", table["id"])
        table.note_dropped(repeated, "repeated row")
        table.keep(~repeated)
    last = table["id"][-1].as_py()
    if last.lower().rstrip(":") in _TOTALS or not any(map(str.isalnum, last)):
        cure = "remove a row of totals, or a line that only ends the table"
        warn(f"{source.place(table.lines[-1])}: {last!r} is read as a node; {cure}")
    return table


def _is_index(table: Table, column: str) -> bool:
    saved = _SAVED_INDEX.fullmatch(column) and not table.source.verbatim
    return column in table.nameless or bool(saved)


def feature_columns(table: Table) -> list[str]:
    options = table.options
    if options.features is None:
        columns = [name for name in table.columns if not _is_index(table, name)]
    else:
        columns = [table.find(name, "features") for name in options.features]
    ignored = {table.find(name, "ignore") for name in options.ignore}
    taken = {name for names in table.roles.values() for name in names}
    return [name for name in columns if name not in ignored | taken]


def fit_node_features(table: Table, rows: np.ndarray, scale: bool) -> list[Feature]:
    columns = feature_columns(table)
    if table.source.verbatim:
        return [Feature(column, "number") for column in columns]
    features = fit_features(table, columns, rows, scale)
    for feature in features if len(table) >= 20 else ():
        if (
            feature.kind == "number"
            and (np.diff(feature.quantities(table, feature.column)) == 1).all()
        ):
            _suggest_ignoring(table, feature.column, "counts the rows")
    return features


def report_giveaways(table: Table, features: list[Feature], x: Any, y: torch.Tensor) -> None:
    """Warns of a feature that is the label in other words. `x` and `y` are the training rows'."""
    start, y = 0, y.double().reshape(len(y), -1)[:, 0].nan_to_num()
    labels = y.unique(return_inverse=True)[1]
    for feature in features if len(y) >= 30 and labels.any() else ():
        own = x[:, start : (start := start + feature.width)].double()
        own = own @ torch.arange(1.0, 1 + feature.width, dtype=torch.float64)
        values = own.unique(return_inverse=True)[1]
        kinds = int(labels.max()) + 1
        paired = int(values.max()) + 1 == kinds == len((values * kinds + labels).unique())
        # Numbers that all differ pair up with any others that do.
        if paired and (2 * kinds < len(y) or torch.stack([own, y]).corrcoef()[0, 1].abs() > 0.9999):
            _suggest_ignoring(table, feature.column, "gives the label away")


def _suggest_ignoring(table: Table, column: str, cause: str) -> None:
    cure = f"leave it out with {table.source.flag('ignore', repr(f'[{column}]'))}"
    warn(f"{table.source.path}: the feature {column!r} {cause}; {cure}")
