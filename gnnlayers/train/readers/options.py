"""The keys by which a config names a table's file and columns, and says how they are written."""

from dataclasses import dataclass, field

__all__ = ["EdgeTable", "MoleculeTable", "NodeTable", "TripleTable"]


@dataclass(kw_only=True)
class FileOptions:
    """How a file is laid out. What is left out is found from the file.

    Args:
        header: Names the columns of a file that has no header. One "..." stands for any number.
        delimiter: The character between cells.
        encoding: Such as cp1252, for a file that is not in UTF-8 or UTF-16.
        quotes: Whether double quotes enclose cells, or are characters like any other.
        sheet: The sheet of a workbook that has several.
    """

    header: list[str] | None = None
    delimiter: str | None = None
    encoding: str | None = None
    quotes: bool | None = None
    sheet: str | None = None


@dataclass(kw_only=True)
class CellOptions(FileOptions):
    """How values are written. What is left out is found from the cells.

    Args:
        decimal: The decimal mark, a point or a comma.
        day_first: Whether 01/02/2024 is in February.
        missing: What stands for no value, besides an empty cell. By default, NA, null and the like.
        kinds: For a column's name, one of number, flag, date, category and words.
    """

    decimal: str | None = None
    day_first: bool | None = None
    missing: list[int | float | str] | None = None
    kinds: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class TripleTable(FileOptions):
    """The files and columns of a knowledge graph.

    Args:
        train: The file of training triples, in the data's folder.
        valid: The file of validation triples.
        test: The file of test triples.
        head: The column of heads.
        relation: The column of relations.
        tail: The column of tails.
    """

    train: str | None = None
    valid: str | None = None
    test: str | None = None
    head: str | None = None
    relation: str | None = None
    tail: str | None = None


@dataclass(kw_only=True)
class NodeTable(CellOptions):
    """The file and columns of a table with a row for each node.

    Args:
        file: In the data's folder.
        id: The column that names the nodes.
        label: The column to predict, or several.
        split: The column that says train, val or test.
        features: The columns that the network reads. By default, all the others.
        ignore: Columns that are no features.
    """

    file: str | None = None
    id: str | None = None
    label: list[str] | str | None = None
    split: str | None = None
    features: list[str] | None = None
    ignore: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class EdgeTable(CellOptions):
    """The file and columns of a table with a row for each edge.

    Args:
        file: In the data's folder.
        source: The column of the nodes where edges start.
        target: The column of the nodes where they end.
        source_type: The sources' node type, where there are several.
        target_type: The targets' node type.
        relation: The column of the edges' relations.
        weight: The column of their weights.
        features: The columns that are their features. By default, none.
        drop_unknown: Drops an edge to a node that its table lacks, which is otherwise an error.
        split: For predicting edges, the column that says train, val or test.
        time: For predicting edges, a column of dates or numbers. The latest edges are held out.
    """

    file: str | None = None
    source: str | None = None
    target: str | None = None
    source_type: str | None = None
    target_type: str | None = None
    relation: str | None = None
    weight: str | None = None
    features: list[str] = field(default_factory=list)
    drop_unknown: bool = False
    split: str | None = None
    time: str | None = None


@dataclass(kw_only=True)
class MoleculeTable(CellOptions):
    """The columns of a table with a row for each molecule.

    Args:
        smiles: The column of SMILES.
        label: The column to predict, or several.
        id: A column that names the molecules.
        split: The column that says train, val or test.
    """

    smiles: str | None = None
    label: list[str] | str | None = None
    id: str | None = None
    split: str | None = None
