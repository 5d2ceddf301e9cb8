"""Writes rows so that names stay text, also in a spreadsheet."""

import csv
import io
import sys
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from gnnlayers.train._files import replacing
from gnnlayers.train._predict.trained import Rows

_FORMULA_STARTS = tuple("=+-@\t\r")
_SHEET_ROWS = 2**20


def write(rows: Rows, path: Path | None) -> None:
    if path is None:
        return _write_text(rows, sys.stdout)
    if (encode := {".xlsx": _workbook, ".parquet": _parquet}.get(path.suffix.lower())) is not None:
        content = encode(rows)
        with replacing(path, "wb") as file:
            file.write(content)
    else:
        # Excel takes a file for UTF-8 only if it has the byte order mark.
        with replacing(path, "w", encoding="utf-8-sig", newline="") as file:
            _write_text(rows, file, "\t" if path.suffix.lower() == ".tsv" else ",")


def _text(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"  # or a spreadsheet would run it
    return f"{value:.7g}" if isinstance(value, float) else value


def _write_text(rows: Rows, file: IO[str], delimiter: str = ",") -> None:
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    # A spreadsheet that splits at another mark must not find a formula inside a name.
    quoting = csv.writer(file, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL)
    others = {",", ";", "\t"} - {delimiter}
    for row in rows:
        risky = any(isinstance(value, str) and others.intersection(value) for value in row)
        (quoting if risky else writer).writerow(map(_text, row))


def _workbook(rows: Rows) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    book = Workbook()
    for number, row in enumerate(rows, start=1):
        if number > _SHEET_ROWS:
            raise ValueError(f"a sheet holds {_SHEET_ROWS:,} rows: write a .csv or a .parquet")
        for place, value in enumerate(row, start=1):
            if isinstance(value, str) and ILLEGAL_CHARACTERS_RE.search(value):
                raise ValueError(f"a sheet cannot hold {value!r}: write a .csv or a .parquet")
            cell = book.active.cell(number, place, value)
            if isinstance(value, str):
                cell.data_type = "s"  # and no formula
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def _parquet(rows: Rows) -> bytes:
    header, *body = rows
    columns = [pa.array([row[place] for row in body]) for place in range(len(header))]
    pq.write_table(pa.table(columns, names=list(header)), buffer := io.BytesIO())
    return buffer.getvalue()
