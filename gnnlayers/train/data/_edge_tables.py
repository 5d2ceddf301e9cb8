"""A table with a row for each edge."""

import difflib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gnnlayers.train._report import count, warn
from gnnlayers.train.data._features import Feature, encode, fit_features
from gnnlayers.train.data._typed_graph import PLAIN_EDGES, Edges, EdgeType
from gnnlayers.train.readers import _cells
from gnnlayers.train.readers._roles import RELATION, SOURCE, TARGET, Role, Roles, listing, stem
from gnnlayers.train.readers._source import Source
from gnnlayers.train.readers._tables import Table

ENDS = "source", "target"
_MOST_COMPARED = 20_000  # names, in the search for a near one


def read_edges(source: Source, edge_type: EdgeType, roles: Roles) -> Table:
    """Its ends may also be in columns that are named like their types."""
    ends = {"source": SOURCE, "target": TARGET}
    if edge_type[0] != edge_type[2]:
        for end, node_type in zip(ENDS, edge_type[::2], strict=True):
            ends[end] = Role((stem(node_type), *ends[end].tiers))
    if edge_type == PLAIN_EDGES:
        ends["relation"] = RELATION.optional()
    elif source.options.relation:
        raise ValueError(f"{source.flag('relation')}: with types, give each relation its own table")
    if not source.verbatim:
        ends["weight"] = Role(("weight",), required=False)
    table = Table(source, {**ends, **roles})
    if not len(table):
        raise ValueError(f"{source.path} has no edges")
    table.require(*(role for role in (*ENDS, "relation") if role in table.roles))
    table.doubt_first_row({end: ends[end] for end in ENDS})
    if "weight" in table.roles and not source.options.weight:
        filled = ~_cells.gaps(table, table.roles["weight"][0])
        if not _cells.like_numbers(table["weight"].filter(filled)).any():
            table.uses[table.roles.pop("weight")[0]] = "not used, since it has no numbers"
    return table


def nearest(name: str, names: Sequence[str]) -> str:
    """The end of a message about an unknown name."""
    folded = {known.casefold(): known for known in names}
    wanted = name.casefold()
    pool = [wanted] if wanted in folded else list(folded)[:_MOST_COMPARED]
    close = difflib.get_close_matches(wanted, pool, 3)
    close = close or difflib.get_close_matches(wanted, pool, 3, cutoff=0)
    return f"the nearest are {listing([folded[match] for match in close])}"


def places(cells: pa.Array, names: Sequence[str]) -> np.ndarray:
    """Of each cell among the names, or -1."""
    found = pc.index_in(cells, pa.array(names, cells.type))
    return found.fill_null(-1).to_numpy().astype(np.int64)


def name_matrix_rows(table: Table, names: dict[str, list[str] | None]) -> None:
    """A matrix's rows and columns are those of the node tables, unless their ids are 1, 2, ..."""
    for end, size in zip(ENDS, table.matrix_shape or (), strict=False):
        if (own := names[end]) is None or set(own) == {str(i + 1) for i in range(size)}:
            continue
        if len(own) != size:
            cause = (
                f"the matrix has {count(size, end)}, but their table has {count(len(own), 'row')}"
            )
            raise table.source.error(None, cause)
        rows = table[end].cast(pa.int64()).to_numpy() - 1
        table.columns[table.roles[end][0]] = pa.array(own, table[end].type).take(rows)


def edge_index(table: Table, sources: list[str], targets: list[str]) -> Tensor:
    """The rows with an unknown end are an error, or are dropped from the table."""
    names = {"source": sources, "target": targets}
    index = np.stack([places(table[end], names[end]) for end in ENDS])
    unknown = (index[0] < 0) | (index[1] < 0)
    if unknown.any() and not table.options.drop_unknown:
        row = int(unknown.argmax())
        end = ENDS[int(index[0, row] >= 0)]
        name = table[end][row].as_py()
        cure = f"drop {count(int(unknown.sum()), 'such edge')} with "
        cure += table.source.flag("drop_unknown", "true")
        if row == 0 and not table.has_header:
            cure = f"if this is a header, set {table.source.flag('source')} and target to its names"
        table.check(
            unknown, f"the table of nodes lacks {name!r}; {nearest(name, names[end])}; {cure}"
        )
    table.note_dropped(unknown, "edge", "to an unknown node")
    table.keep(~unknown)
    if not len(table):
        raise ValueError(f"{table.source.path} has no edges between known nodes")
    return torch.from_numpy(index[:, ~unknown])


@dataclass
class EdgeEncoding:
    """What becomes of an edge table's other columns, which a checkpoint keeps."""

    relations: list[str] = field(default_factory=list)
    features: list[Feature] = field(default_factory=list)
    weight: Feature | None = None

    @staticmethod
    def fit(table: Table, rows: np.ndarray, scale: bool) -> "EdgeEncoding":
        columns = [table.find(name, "features") for name in table.options.features]
        encoding = EdgeEncoding(features=fit_features(table, columns, rows, scale))
        if "relation" in table.roles:
            encoding.relations = sorted(table["relation"].unique().to_pylist())
        for column in table.roles.get("weight", ()):
            weight = Feature(column, "number", decimal=_cells.decimal_mark(table, column))
            values = weight.quantities(table, column)
            if (values < 0).any():
                warn(f"{table.source.path}: {column} has negative weights, which GCN cannot take")
            if scale and (sizes := np.abs(values[rows])[~np.isnan(values[rows])]).any():
                weight.scale = float(sizes.mean())
            encoding.weight = weight
        return encoding

    @staticmethod
    def from_record(record: dict[str, Any]) -> "EdgeEncoding":
        weight = record["weight"] and Feature(**record["weight"])
        return EdgeEncoding(record["relations"], [Feature(**f) for f in record["features"]], weight)

    def record(self) -> dict[str, Any]:
        return asdict(self)

    def encode(self, table: Table, index: Tensor) -> Edges:
        """An edge for each row."""
        edges = Edges(index, edge_attr=encode(table, self.features))
        for role, trained in ("relation", self.relations), ("weight", self.weight):
            if trained and role not in table.roles:
                cause = f"ckpt_path was trained with a {role} column, and there is none"
                raise table.source.error(None, cause)
            if not trained and role in table.roles:
                table.uses[table.roles[role][0]] = "not used, since ckpt_path was trained without"
        if self.relations:
            relation = places(table["relation"], self.relations)
            cause = f"ckpt_path knows the relations {listing(self.relations)}, but not {{cell}}"
            table.check(relation < 0, cause, table["relation"])
            edges.relation = torch.from_numpy(relation)
        if self.weight:
            weights = self.weight.quantities(table, table.roles["weight"][0]) / self.weight.scale
            edges.edge_weight = torch.from_numpy(weights).float().nan_to_num(1)
        return edges


def message_edges(
    edges: Edges, edge_type: EdgeType, relations: int, undirected: bool
) -> dict[EdgeType, Edges]:
    """With the reverse edges: as a type or as relations of their own, or else among the others."""
    source, name, target = edge_type
    if not undirected:
        return {edge_type: edges}
    back = edges.flipped()
    if source != target:
        return {edge_type: edges, (target, f"rev_{name}", source): back}
    if edges.relation is not None:
        back = replace(back, relation=edges.relation + relations)
    return {edge_type: (edges + back).distinct()}
