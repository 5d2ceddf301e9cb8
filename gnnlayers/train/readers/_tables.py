"""Reads tables of text as people save them. What it cannot be sure of is an error."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

Row = tuple[int, list[str]]  # a line's number, and its fields
Columns = Mapping[str, Sequence[str]]  # a column's name, and its other names in a header

_DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", " ": "spaces"}
_INITIALS = "hrt", "spo"  # only whole: single letters are also the names in small examples
_SUFFIXES = "", ".txt", ".tsv", ".csv"
_SAMPLED_LINES, _TITLE_LINES = 1000, 20
_UNREADABLE = re.compile("[\0\udc80-\udcff]")


def find_table(folder: Path, stems: Sequence[str] | None = None) -> Path | None:
    """The folder's one table of any of these names, or of any name, perhaps gzipped."""
    found = []
    for path in sorted(folder.iterdir()):
        name = Path(path.name.lower().removesuffix(".gz"))
        named = name.stem in stems if stems else not name.stem.startswith((".", "readme", "licen"))
        if named and name.suffix in _SUFFIXES and path.is_file():
            found.append(path)
    found = [path for path in found if path.suffix != ".gz" or path.with_suffix("") not in found]
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise ValueError(f"{folder} has several files that could be meant: {names}")
    return found[0] if found else None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    with path.open("rb") as file:
        data: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        try:
            encoding = json.detect_encoding(data.peek(4)[:4])
            with io.TextIOWrapper(data, encoding, "surrogateescape") as text:
                for number, line in enumerate(text, start=1):
                    if _UNREADABLE.search(line):
                        raise UnicodeError("this is not text in UTF-8 or UTF-16; save it as such")
                    yield number, line
        except (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            late = isinstance(error, UnicodeDecodeError) or not isinstance(error, UnicodeError)
            raise ValueError(f"{path}, line {number + late}: {error}") from None


def _split(line: str, delimiter: str, more: Iterator[str] | tuple[()] = ()) -> list[str]:
    """The fields, without empty ones at the end. A quoted one may go on in `more` lines."""
    if '"' not in line:
        fields = line.split(delimiter)
    else:
        options: Any = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}
        try:
            fields = next(csv.reader(chain([line], more), **options))
        except csv.Error as error:
            # Between tabs, a name such as "Weird_Al"_Yankovic is written as it is.
            fields = line.split(delimiter)
            if delimiter != "\t" or any(field.count('"') % 2 for field in fields):
                raise csv.Error(f"a quote is not closed at the end of a name ({error})") from None
    fields = [field.strip() for field in fields if field or delimiter != " "]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _tried(line: str, delimiter: str) -> list[str]:
    try:
        return _split(line, delimiter)
    except csv.Error:
        return []


def _as_key(field: str) -> str:
    """`Head ID` and `# head_name` are both `head`."""
    return re.sub("(?<=.)(id|name|entity|node)$", "", re.sub(r"[\W_]", "", field.lower()))


class Table:
    """A file of rows, whose delimiter and header are found from its first lines.

    Args:
        required: The columns in the order that they have without a header.
        optional: Columns that only a header can add.
        needs_header: Whether rows may be of any width, so that only a header can explain them.
    """

    def __init__(
        self,
        path: str | Path,
        required: Columns,
        optional: Columns | None = None,
        needs_header: bool = False,
    ) -> None:
        self.path, self._required = Path(path), list(required)
        columns = {**required, **(optional or {})}
        self._known = {key: name for name, keys in columns.items() for key in (name, *keys)}
        self.header: list[str] = []
        self.places = {name: i for i, name in enumerate(required)}
        self.delimiter, self._start = "\t", 0

        written = (line for line in _lines(self.path) if line[1].strip(" \t\n,;"))
        sample = list(islice(written, _SAMPLED_LINES))
        if not sample or self._find_header(sample[:_TITLE_LINES]):
            return
        if needs_header:
            raise self.error(sample[0][0], f"expected a header that names {self._wanted()}")
        while sample and sample[0][1].startswith("# "):
            self._start = sample.pop(0)[0]
        if sample:
            self._find_delimiter(sample)

    def error(self, number: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {number}: {cause}")

    def _wanted(self) -> str:
        return ", ".join(self._required[:-1]) + f" and {self._required[-1]}"

    def _named(self, fields: list[str]) -> list[str | None]:
        keys = [_as_key(field) for field in fields]
        for initials in _INITIALS:
            if sorted(keys) == sorted(initials):
                keys = [("head", "relation", "tail")[initials.index(key)] for key in keys]
        return [self._known.get(key) for key in keys]

    def _find_header(self, sample: list[tuple[int, str]]) -> bool:
        # Spaces come last, since between them a title that names the columns would pass too.
        for delimiter, (above, (number, line)) in product(_DELIMITERS, enumerate(sample)):
            fields = _tried(line.removeprefix("# "), delimiter)
            named = self._named(fields)
            in_prose = delimiter == " " and any(mark in line for mark in "\t,;")
            if in_prose or not set(self._required) <= set(named):
                continue
            self.header, self.delimiter, self._start = fields, delimiter, number
            self.places = {name: i for i, name in enumerate(named) if name}
            for name in self.places:
                if named.count(name) > 1:
                    raise self.error(number, f"several columns could be the {name}")
            self._check_title(sample[:above])
            return True
        return False

    def _check_title(self, lines: list[tuple[int, str]]) -> None:
        """Lines above the header are dropped, so they must not be rows."""
        like_rows = []
        for number, line in lines:
            fields = _tried(line, self.delimiter)
            if len(fields) == len(self.header) and all(fields) and not line.startswith("# "):
                like_rows.append(number)
        # One may be a title of so many words, or one that a blank line sets apart.
        excused = bool(lines) and (self.delimiter == " " or lines[-1][0] < self._start - 1)
        if len(like_rows) > excused:
            cause = f"this could be a row or a title, since line {self._start} is the header"
            raise self.error(like_rows[0], f"{cause}; move it below the header, or remove it")

    def _find_delimiter(self, sample: list[tuple[int, str]]) -> None:
        (number, first), width = sample[0], len(self._required)
        fits = {d: sum(len(_tried(line, d)) == width for _, line in sample) for d in _DELIMITERS}
        if "\t" in first:
            fits[" "] = 0  # names hold spaces far more often than tabs
        self.delimiter = max(fits, key=fits.__getitem__)
        if self.delimiter == "," and fits[","] == fits[";"]:
            raise self.error(number, "both commas and semicolons fit; add a header, or use tabs")
        named = self._named(_tried(first, self.delimiter))
        if len(set(named) - {None}) > 1:
            cause = f"this could be a row or a header; a header must name {self._wanted()}"
            raise self.error(number, cause)

    def rows(self, filled: Sequence[str] | None = None) -> Iterator[Row]:
        """The rows, all as wide as the header. The `filled` columns, by default the required ones,
        are never empty."""
        width, delimiter = len(self.header or self._required), self.delimiter
        places = [self.places[name] for name in (self._required if filled is None else filled)]
        lines = islice(_lines(self.path), self._start, None)
        more = (line for _, line in lines)
        for number, line in lines:
            try:
                fields = _split(line, delimiter, more)
            except csv.Error as error:
                raise self.error(number, str(error)) from None
            if not fields:
                continue
            if fields == self.header:
                raise self.error(number, "the header is repeated")
            if len(fields) != width or "" in fields:
                fields += [""] * (width - len(fields))
                if len(fields) > width or not all(fields[place] for place in places):
                    expected = f"{width} fields" if width > len(self._required) else self._wanted()
                    cause = f"expected {expected}, separated by {_DELIMITERS[delimiter]}"
                    raise self.error(number, f"{cause}, got {line.strip()[:200]!r}")
            yield number, fields
