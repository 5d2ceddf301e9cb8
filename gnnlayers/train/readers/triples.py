"""Reading files of triples."""

from pathlib import Path

from gnnlayers.train.readers._tables import Table

__all__ = ["read_triples"]

COLUMNS = {
    "head": ("subject", "subj", "source", "src", "from", "entity1"),
    "relation": ("rel", "predicate", "property", "relationship", "type", "edgetype"),
    "tail": ("object", "obj", "target", "dst", "destination", "to", "entity2"),
}


def read_triples(path: str | Path) -> list[tuple[str, str, str]]:
    """Reads a file's (head, relation, tail) names, as text and in their order.

    The file has a triple a line, separated by tabs, commas, semicolons or spaces, in UTF-8 or
    UTF-16 and perhaps gzipped. A header may give the columns another order, and have a title above
    it. What is broken or ambiguous raises a `ValueError` with the file, the line and the cause.
    """
    table, names = Table(path, COLUMNS), dict[str, str]()
    head, relation, tail = (table.places[column] for column in COLUMNS)
    once = names.setdefault  # one string for each name, however often it comes
    return [
        (once(row[head], row[head]), once(row[relation], row[relation]), once(row[tail], row[tail]))
        for _, row in table.rows()
    ]
