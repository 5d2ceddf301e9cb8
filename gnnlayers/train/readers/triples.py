"""Reading files of triples."""

from pathlib import Path

from gnnlayers.train.readers._roles import HEAD, RELATION, TAIL
from gnnlayers.train.readers._source import Source
from gnnlayers.train.readers._tables import Table
from gnnlayers.train.readers.options import TripleTable

__all__ = ["read_triples"]

KEY = "data.triples"
ROLES = {"head": HEAD, "relation": RELATION, "tail": TAIL}


def checked_triples(source: Source, beside: Table | None = None) -> Table:
    table = Table(source, ROLES)
    table.require(*ROLES)
    table.doubt_first_row(ROLES, beside)
    return table


def read_triples(
    path: str | Path, options: TripleTable | None = None
) -> list[tuple[str, str, str]]:
    """Reads a file's (head, relation, tail) names, as text and in their order.

    The file is delimited text, an Excel workbook, Parquet or RDF, perhaps gzipped. A header may
    give the columns another order, and have a title above it. What is broken or ambiguous raises
    a `ValueError` with the file, the line and the cause.
    """
    table = checked_triples(Source(Path(path), options or TripleTable(), KEY))
    columns = []
    for role in ROLES:
        coded = table[role].dictionary_encode()  # one string for a name, however often it comes
        columns.append(coded.dictionary.to_numpy(zero_copy_only=False)[coded.indices.to_numpy()])
    return list(zip(*columns, strict=True))
