"""Files that are no delimited text, each read by its own library."""

import io
from typing import Any
from xml.sax import SAXException
from zipfile import BadZipFile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from gnnlayers.train.readers._roles import listing
from gnnlayers.train.readers._source import Source
from gnnlayers.train.readers._text import read_bytes

RDF = {".nt": "nt", ".ttl": "turtle", ".n3": "n3", ".rdf": "xml", ".owl": "xml"}


def workbook_text(source: Source) -> str:
    """A sheet as lines with tabs, since it may have titles and blank rows as any text may."""
    options = {"header": None, "dtype": str, "na_filter": False, "engine": "openpyxl"}
    try:
        sheets = pd.read_excel(io.BytesIO(read_bytes(source)), sheet_name=None, **options)
    except (BadZipFile, KeyError, SyntaxError) as error:
        raise source.error(None, f"this is damaged or no Excel workbook: {error}") from None
    filled = [name for name, sheet in sheets.items() if sheet.size] or [*sheets]
    name = source.options.sheet or (filled[0] if len(filled) == 1 else None)
    if name not in sheets:
        raise source.error(None, f"set {source.flag('sheet')} to one of {listing(filled)}")
    # A line break in a cell would put the line numbers out of step with the sheet's rows.
    sheet = sheets[name].replace(r"[\r\n]+", " ", regex=True)
    return sheet.to_csv(sep="\t", header=False, index=False, lineterminator="\n")


def parquet_columns(source: Source) -> tuple[list[str], list[pa.Array]]:
    """Its names and its cells as text, but for nested columns, which have no one value."""
    try:
        table = pq.read_table(pa.BufferReader(read_bytes(source)))
        flat = [i for i, field in enumerate(table.schema) if not pa.types.is_nested(field.type)]
        columns = [table[i].cast(pa.large_string()).fill_null("").combine_chunks() for i in flat]
    except (pa.ArrowException, OSError) as error:
        raise source.error(None, f"this cannot be read as Parquet: {error}") from None
    return [table.column_names[i] for i in flat], columns


def rdf_columns(source: Source, syntax: str) -> tuple[list[pa.Array], int]:
    """The statements that link two resources, in their order; and how many others there are."""
    import rdflib
    from rdflib.exceptions import ParserError
    from rdflib.store import Store

    statements: list[Any] = []

    class Listing(Store):
        context_aware = formula_aware = graph_aware = True

        def add(self, triple: Any, context: Any, quoted: bool = False) -> None:
            statements.append(triple)

    try:
        # The base keeps the file's own place out of relative names.
        rdflib.Graph(Listing()).parse(data=read_bytes(source), format=syntax, publicID="urn:base/")
    except (ParserError, SAXException, SyntaxError, UnicodeError, IndexError) as error:
        cause = " ".join(str(error).split())[:300]
        raise source.error(None, f"this cannot be read as RDF ({syntax}): {cause}") from None

    blanks: dict[Any, str] = {}  # rdflib names them anew each time

    def name(term: Any) -> str:
        is_blank = isinstance(term, rdflib.BNode)
        return blanks.setdefault(term, f"_:b{len(blanks)}") if is_blank else str(term)

    links = [[*map(name, row)] for row in statements if not isinstance(row[2], rdflib.Literal)]
    columns = [pa.array([link[i] for link in links], pa.large_string()) for i in range(3)]
    return columns, len(statements) - len(links)


def matrix_columns(source: Source) -> tuple[list[pa.Array], tuple[int, int]]:
    """Its entries' rows and columns, from 1, and perhaps their values; and its shape."""
    import scipy.io
    import scipy.sparse

    try:
        matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(read_bytes(source))))
    except (ValueError, OverflowError) as error:
        raise source.error(None, f"this cannot be read as Matrix Market: {error}") from None
    if matrix.dtype.kind == "c":
        raise source.error(None, "complex values cannot be the weights of edges")
    columns = [matrix.row + 1, matrix.col + 1, *([matrix.data] if (matrix.data != 1).any() else [])]
    return [pa.array(column).cast(pa.large_string()) for column in columns], matrix.shape
