"""A table as columns of text with their roles. What cannot be known for sure is an error."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnlayers.train._report import count, warn
from gnnlayers.train.readers import _formats
from gnnlayers.train.readers._layout import DELIMITERS, Unnamed, find_layout, in_words, spelled_out
from gnnlayers.train.readers._roles import Roles, assign, candidates, listing, named, tidy
from gnnlayers.train.readers._source import Source
from gnnlayers.train.readers._text import parse, read_text

_SUFFIXES = "", ".txt", ".tsv", ".csv", ".xlsx", ".parquet", ".mtx", *_formats.RDF
_TEXT_SUFFIXES = _SUFFIXES[:4]


def find_table(folder: Path, stems: Sequence[str] | None, flag: str) -> Path | None:
    """The folder's one table of any of these names, or of any name, perhaps gzipped."""
    found = {}
    for path in sorted(folder.iterdir()):
        name = Path(path.name.lower().removesuffix(".gz"))
        hidden = name.stem.startswith((".", "~$", "readme", "licen"))
        if (name.stem in stems if stems else not hidden) and name.suffix in _SUFFIXES:
            found[path] = name.suffix
    paths = [path for path in found if path.is_file()]
    paths = [path for path in paths if path.suffix != ".gz" or path.with_suffix("") not in paths]
    # A text beside a workbook is its export.
    paths = [path for path in paths if found[path] in _TEXT_SUFFIXES] or paths
    if len(paths) > 1:
        names = ", ".join(path.name for path in paths)
        raise ValueError(f"{folder} has several files that could be meant: {names}; set {flag}")
    return paths[0] if paths else None


def no_table(folder: Path, name: str, flag: str) -> FileNotFoundError:
    files = listing(sorted(path.name for path in folder.iterdir() if path.is_file()))
    cure = f"; set {flag} to one of {files}" if files else ""
    return FileNotFoundError(f"{folder / name} is missing{cure}")


def as_mask(condition: pa.Array) -> np.ndarray:
    return condition.to_numpy(zero_copy_only=False)


class Table:
    """A file's rows, none of them blank.

    Args:
        source: The file.
        roles: The columns to look for.
        unnamed: The columns that a file without a header may have; by default the required ones.
            With none, rows may be of any width, so that only a header can explain them.

    Attributes:
        columns: The cells under each name in the header.
        roles: The names of each role's columns, for the roles that have any.
        uses: What has been made of each column, and `dropped` of each row, for the user to read.
        delimiter: None for a file that stores numbers as such.
        matrix_shape: Of a file that holds a matrix.
    """

    def __init__(self, source: Source, roles: Roles, unnamed: Unnamed | None = None) -> None:
        if unnamed is None:
            unnamed = [[option for option, role in roles.items() if role.required]]
        self.source, self.options = source, source.options
        self.delimiter: str | None = None
        self.matrix_shape: tuple[int, int] | None = None
        self.has_header = True
        self.dropped: list[str] = []
        header, cells, line = self._read(roles, unnamed)
        places = assign(header, roles, source, line)
        self._names = _distinct(header)
        self.roles = {role: [self._names[i] for i in found] for role, found in places.items()}
        self.uses = {name: role for role, names in self.roles.items() for name in names}

        tidied = [pc.utf8_trim_whitespace(c) if source.verbatim else _tidied(c) for c in cells]
        self.columns = dict(zip(self._names, tidied, strict=False))
        self._drop_other_lines(header, tidied)
        # A column without a name is the index that pandas writes.
        self.nameless = [self._names[i] for i, name in enumerate(header) if not name]

    def _read(self, roles: Roles, unnamed: Unnamed) -> tuple[list[str], list[pa.Array], int | None]:
        """The header, the columns, and the header's line."""
        source = self.source
        suffix = Path(source.path.name.lower().removesuffix(".gz")).suffix
        if suffix == ".parquet":
            header, cells = _formats.parquet_columns(source)
            header = spelled_out(self.options.header or header, len(cells))
            if len(header) != len(cells):
                raise source.error(None, f"{source.flag('header')} must name {len(cells)} columns")
        elif suffix == ".mtx":
            cells, self.matrix_shape = _formats.matrix_columns(source)
            header = ["source", "target", "weight"][: len(cells)]
        elif suffix in _formats.RDF:
            cells, literals = _formats.rdf_columns(source, _formats.RDF[suffix])
            header = ["subject", "predicate", "object"]
            if literals:
                self.dropped.append(f"{count(literals, 'statement')} with a literal value")
        elif suffix == ".xlsx":
            options = replace(self.options, delimiter="\t", quotes=True)
            text = _formats.workbook_text(source)
            found = self._parse(text, replace(source, options=options), roles, unnamed)
            self.delimiter = None
            return found
        else:
            return self._parse(read_text(source), source, roles, unnamed)
        self.lines = np.arange(1, len(cells[0]) + 1 if cells else 0)
        return header, cells, None

    def _parse(
        self, text: str, source: Source, roles: Roles, unnamed: Unnamed
    ) -> tuple[list[str], list[pa.Array], int | None]:
        layout = find_layout(text, roles, source, unnamed)
        assign(layout.header, roles, source, layout.header_line)  # before the long part
        self.delimiter, self.has_header = layout.delimiter, layout.header_line is not None
        text = text.split("\n", layout.skipped)[-1] or "\n"
        width = len(layout.header)
        cells, self.lines = parse(text, layout.delimiter, width, layout.skipped + 1, source)
        return layout.header, cells, layout.header_line

    def _drop_other_lines(self, header: list[str], cells: list[pa.Array]) -> None:
        """Blank lines, comments and repeats of the header. Cells beyond the header are an error."""
        filled = [pc.binary_length(column).to_numpy() > 0 for column in cells]
        alone = ~reduce(np.logical_or, filled[1:], np.zeros_like(filled[0]))
        other = alone & ~filled[0]
        if not self.source.verbatim:
            if self.delimiter == " ":
                comments = as_mask(pc.equal(cells[0], "#"))
            else:
                comments = alone & as_mask(pc.starts_with(cells[0], "# "))
            self.note_dropped(comments, "comment")
            other |= comments
        if self.has_header:
            repeats = as_mask(pc.equal(cells[0], tidy(header[0])))
            for name, column in zip(header, cells, strict=False) if repeats.any() else ():
                repeats = repeats & as_mask(pc.equal(column, tidy(name)))
            self.note_dropped(repeats, "repeated header")
            other |= repeats
        for beyond in filled[len(header) :]:
            cause = f"more than the {len(header)} cells of {in_words(self._names)[:200]}"
            self.check(beyond & ~other, f"this row has {cause}; quote a cell that has a delimiter")
        self.keep(~other)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, role: str) -> pa.Array:
        return self.columns[self.roles[role][0]]

    def find(self, name: str, option: str) -> str:
        """The column that an option names."""
        if len(found := named(name, self._names)) != 1:
            cause = f"{self.source.flag(option)} names {name!r}, but the columns are"
            raise self.source.error(None, f"{cause} {listing(self._names)}")
        return self._names[found[0]]

    def has(self, name: str) -> bool:
        return len(named(name, self._names)) == 1

    def keep(self, rows: np.ndarray) -> None:
        """Keeps the rows of a mask, or those of a list in its order."""
        if rows.dtype == bool and rows.all():
            return
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        self.columns = {name: cells.take(rows) for name, cells in self.columns.items()}
        self.lines = self.lines[rows]

    def note_dropped(self, rows: np.ndarray, noun: str, why: str = "") -> None:
        if rows.any():
            lines = self.lines[rows].tolist()
            where = f"line{'s' * (len(lines) > 1)} {listing(lines, 5)}"
            self.dropped.append(f"{count(len(lines), noun)}{why and ' '}{why} ({where})")

    def check(self, wrong: np.ndarray, cause: str, cells: pa.Array | None = None) -> None:
        """Raises for the first row of the mask. Its cell goes in place of {cell} in the cause."""
        if wrong.any():
            row = int(wrong.argmax())
            cell = "" if cells is None else repr(cells[row].as_py()[:100])
            raise self.source.error(int(self.lines[row]), cause.replace("{cell}", cell))

    def require(self, *roles: str) -> None:
        """Raises if a row lacks one of these."""
        for role in roles:
            if (empty := pc.binary_length(self[role]).to_numpy() == 0).any():
                row = [cells[int(empty.argmax())].as_py() for cells in self.columns.values()]
                cause = f"the {role} is missing, got {listing(row)}"
                if self.delimiter and sum(map(bool, row)) == 1:
                    marks = DELIMITERS.get(self.delimiter, repr(self.delimiter))
                    cause += f"; the other rows have {marks} between their cells"
                self.check(empty, cause)

    def doubt_first_row(self, roles: Roles, beside: "Table | None" = None) -> None:
        """Of a table of names without a header: its first row may be an unknown one. It is not if
        one of its names is in a later row, of this table or of the one `beside` it."""
        if self.has_header or self.options.header or self.source.verbatim or not len(self):
            return
        first = [cells[0].as_py() for cells in self.columns.values()]
        known = len(candidates(first, roles, self.source))
        columns = [*self.columns.values(), *(beside.columns.values() if beside else ())]
        recurs = (pc.index(cells[1:], x).as_py() >= 0 for x in first for cells in columns)
        if known < 2 and (len(self) == 1 or any(recurs)):
            return
        line, names = int(self.lines[0]), ",".join(self.columns)
        cure = f"name its columns with {self.source.flag(next(iter(roles)))} and the like"
        cure += f"; if it is a row, set {self.source.flag('header', f'[{names}]')}"
        if first[0].startswith("#") and not known:
            cure = f"put a space after the #; if it is a row, set {self.source.flag('header')}"
            raise self.source.error(line, f"if this is a comment, {cure}")
        if known:
            raise self.source.error(line, f"if this is a header, {cure}")
        if len(self) > 20 and 2 * pc.count_distinct(self[[*self.roles][1]]).as_py() < len(self):
            cause = "no name in this row is in any other; if it is a header"
            warn(f"{self.source.place(line)}: {cause}, {cure}")

    def describe(self) -> list[str]:
        by_use: dict[str, list[str]] = {}
        for name in self.columns:
            by_use.setdefault(self.uses.get(name, "not used"), []).append(name)
        return [
            f"{self.source.path}: {count(len(self), 'row')}",
            *(f"  {listing(names, 8)}: {use}" for use, names in by_use.items()),
            *(f"  dropped {what}" for what in self.dropped),
        ]


def _distinct(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for place, given in enumerate(header, start=1):
        name = tidy(given) or f"column {place}"
        names[f"{name} (column {place})" if name in names else name] = None
    return list(names)


def _tidied(cells: pa.Array) -> pa.Array:
    if pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        return pc.ascii_trim_whitespace(cells)
    coded = cells.dictionary_encode()
    names = pa.array(map(tidy, coded.dictionary.to_pylist()), cells.type)
    return names.take(coded.indices)
