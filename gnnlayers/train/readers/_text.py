"""Delimited text as columns. pyarrow parses it, once its quotes are known to be sound."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gnnlayers.train.readers._source import Source

_TEXT = pa.large_string()
_EMPTY = pa.scalar("", _TEXT)
_LONGEST_ROW = 2**24  # bytes
_QUOTED = r'"[^"{breaks}]*(?:""[^"{breaks}]*)*"(?= *[{delimiter}\n])'


def read_bytes(source: Source) -> bytes:
    """All at once, since a pipe can be read only once."""
    data = source.path.read_bytes()
    try:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise source.error(None, f"this gzip file is damaged: {error}") from None


def read_text(source: Source) -> str:
    """With a line feed at the end of each line."""
    data = read_bytes(source)
    try:
        text = data.decode(source.options.encoding or json.detect_encoding(data))
    except LookupError as error:
        raise ValueError(f"{source.flag('encoding')}: {error}") from None
    except UnicodeDecodeError as error:
        cure = f"save it as UTF-8, or name its encoding, as in {source.flag('encoding', 'cp1252')}"
        line = data.count(b"\n", 0, error.start) + 1
        raise source.error(line, f"this is not text in {error.encoding.upper()}; {cure}") from None
    if "\0" in text:
        raise source.error(text.count("\n", 0, text.index("\0")) + 1, "this is not text")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined have a byte order mark each.
    text = text.replace("\ufeff", "", 0 if source.verbatim else -1)
    return text if text.endswith("\n") else text + "\n"


def lines_of(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(".*\n", text))


def split_rows(lines: Iterator[str], delimiter: str, source: Source) -> Iterator[list[str]]:
    quoting: Any = csv.QUOTE_NONE if source.options.quotes is False else csv.QUOTE_MINIMAL
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting)


def parse(
    text: str, delimiter: str, width: int, first_line: int, source: Source
) -> tuple[list[pa.Array], np.ndarray]:
    """At least `width` columns, with "" where a row ends early; and the line of each row."""
    quoted = source.options.quotes is not False and '"' in text
    if quoted:
        text = _with_sound_quotes(text, delimiter, width, first_line, source)
    try:
        columns = _columns(text, delimiter, width, quoted, source)
    except (csv.Error, pa.ArrowInvalid) as error:
        raise source.error(None, f"a cell or a row is too long: {error}") from None
    lines = np.arange(first_line, first_line + len(columns[0]))
    if quoted:
        breaks = sum(pc.count_substring(column, "\n").to_numpy() for column in columns)
        lines += np.cumsum(breaks) - breaks
    return columns, lines


def _columns(text: str, delimiter: str, width: int, quoted: bool, source: Source) -> list[pa.Array]:
    """pyarrow takes neither padding nor rows of another width, which the csv module then reads."""
    rows = split_rows(lines_of(text), delimiter, source)
    if _is_padded(text, delimiter, quoted):
        return _transposed(list(rows), width)

    odd: dict[int, list[str]] = {}

    def set_aside(row: Any) -> str:
        odd[row.number - 1] = next(split_rows(lines_of(row.text + "\n"), delimiter, source))
        return "skip"

    names = [str(place) for place in range(max(width, len(next(rows))))]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(text.encode()),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_LONGEST_ROW),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char='"' if quoted else False,
            newlines_in_values=quoted,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, _TEXT), check_utf8=False),
    )
    if not odd:
        return [column.combine_chunks() for column in table.columns]
    is_odd = np.zeros(len(table) + len(odd), bool)
    is_odd[list(odd)] = True
    order = is_odd.argsort(kind="stable").argsort(kind="stable")
    regular = [*(column.chunks for column in table.columns), [pa.repeat(_EMPTY, len(table))]]
    pairs = zip(regular, _transposed(list(odd.values()), len(names)), strict=True)
    return [pa.concat_arrays([*chunks, rest]).take(order) for chunks, rest in pairs]


def _is_padded(text: str, delimiter: str, quoted: bool) -> bool:
    """Whether spaces at the start of a cell change how it is read."""
    if delimiter == " ":
        return text[0] == " " or "\n " in text or "  " in text
    return quoted and ' "' in text and bool(re.search(rf'(?m)(^|{re.escape(delimiter)}) +"', text))


def _transposed(rows: list[list[str]], width: int) -> list[pa.Array]:
    """One more column holds whatever a row has beyond the width."""
    columns = [[row[i] if i < len(row) else "" for row in rows] for i in range(width)]
    columns.append(["".join(row[width:]) for row in rows])
    return [pa.array(column, _TEXT) for column in columns]


def _with_sound_quotes(
    text: str, delimiter: str, width: int, first_line: int, source: Source
) -> str:
    """Parsers take a stray quote for the start of a cell, which then swallows the lines below."""
    mark = re.escape(delimiter)
    on_one_line = _QUOTED.format(breaks=r"\n", delimiter=mark)
    sound_cell = rf'(?: *{on_one_line}|(?! *"))[^{mark}\n]*[{mark}\n]'
    # Some at a time, since the matcher keeps a record of each.
    sound = re.compile(rf'(?:[^"\n]*\n|{sound_cell}){{1,1000}}')
    on_lines = re.compile(rf" *{_QUOTED.format(breaks='', delimiter=mark)} *?[{mark}\n]")
    plain = re.compile(rf"[^{mark}\n]*")

    parts, copied, at = [], 0, 0
    while at < len(text):
        if (end := _end(sound, text, at)) > at:
            at = end
            continue
        cell = text[at : _end(plain, text, at)]
        if (end := _end(on_lines, text, at)) > at:
            if source.options.quotes or not _spans_rows(text, at, end, delimiter, width):
                at = end
                continue
            cause = "a quote joins lines that look like rows; if it should, set "
            cause += f"{source.flag('quotes', 'true')}, and if not,"
        elif delimiter == "\t" and cell.count('"') % 2 == 0:
            # Between tabs, a name such as "Weird_Al"_Yankovic is written as it is.
            parts += [text[copied:at], '"', cell.replace('"', '""'), '"']
            copied = at + len(cell)
            at = copied + 1
            continue
        else:
            cause = "a quote is not closed at the end of a cell;"
        cure = f"remove it, or take quotes as text with {source.flag('quotes', 'false')}"
        raise source.error(first_line + text.count("\n", 0, at), f"{cause} {cure}")
    return "".join([*parts, text[copied:]])


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    return match.end() if (match := pattern.match(text, start)) else start


def _spans_rows(text: str, start: int, end: int, delimiter: str, width: int) -> bool:
    """Whether the first and the last line of a cell each have as many cells as a row."""
    lines = text[text.rfind("\n", 0, start) + 1 : text.index("\n", end - 1)].split("\n")
    return lines[0].count(delimiter) == lines[-1].count(delimiter) == width - 1
