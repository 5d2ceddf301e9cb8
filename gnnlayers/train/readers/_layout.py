"""Finds a text's delimiter and header from its first lines."""

import csv
from collections.abc import Sequence
from itertools import islice, product
from typing import NamedTuple

from gnnlayers.train.readers._roles import Roles, candidates, given_names
from gnnlayers.train.readers._source import Source
from gnnlayers.train.readers._text import lines_of, split_rows

DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", " ": "spaces", "|": "bars"}
_SAMPLED_LINES, _TITLE_LINES = 1000, 20


Unnamed = Sequence[list[str]]  # the orders of columns that need no header


class Layout(NamedTuple):
    delimiter: str
    header: list[str]
    header_line: int | None  # None if the names are not from the file
    skipped: int  # the lines above the first row


class _Line(NamedTuple):
    number: int
    text: str


def find_layout(text: str, roles: Roles, source: Source, unnamed: Unnamed) -> Layout:
    lines = (_Line(*line) for line in enumerate(lines_of(text), start=1))
    sample = list(islice((line for line in lines if line.text.strip(" \t\n,;")), _SAMPLED_LINES))
    finder = _Finder(roles, source, unnamed)
    if not sample:
        return Layout("\t", source.options.header or finder.required, None, 0)
    if source.options.header is None and (layout := finder.by_names(sample[:_TITLE_LINES])):
        return layout
    if source.options.header:
        unnamed = [source.options.header]
    elif any(given_names(source, option) for option in [*roles, "features"]):
        unnamed = []
    return finder.by_shape(sample, unnamed)


def spelled_out(header: list[str], width: int) -> list[str]:
    """The user's names for the columns, with as many as it takes in place of "..."."""
    if "..." not in header:
        return header
    at = header.index("...")
    unnamed = [f"column {at + i + 1}" for i in range(width - len(header) + 1)]
    return [*header[:at], *unnamed, *header[at + 1 :]]


def in_words(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


class _Finder:
    def __init__(self, roles: Roles, source: Source, unnamed: Unnamed) -> None:
        self.roles, self.source = roles, source
        # One usual word among a row's names does not make it a header.
        self.least_known = min(len(unnamed[0]), 2) if unnamed else 1
        self.required = [option for option, role in roles.items() if role.required]
        given = {"\\t": "\t", "tab": "\t"}.get(source.options.delimiter, source.options.delimiter)
        if given is not None and (len(given.encode()) != 1 or given in '"\n\r'):
            raise ValueError(f"{source.flag('delimiter')} must be one character, got {given!r}")
        self.delimiters = [given] if given else list(DELIMITERS)

    def cells(self, line: str, delimiter: str) -> list[str]:
        """Without empty ones at the end."""
        try:
            row = next(split_rows(iter([line]), delimiter, self.source))
        except csv.Error:  # a cell beyond its size limit
            row = line.split(delimiter)
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        return cells

    def by_names(self, sample: list[_Line]) -> Layout | None:
        # Spaces come late, since between them a title that names the columns would pass too.
        for delimiter, (above, line) in product(self.delimiters, enumerate(sample)):
            if delimiter == " " and any(mark in line.text for mark in "\t,;|"):
                continue
            header = self.cells(line.text.removeprefix("# "), delimiter)
            rivals = (self.cells(line.text, other) for other in self.delimiters if other != " ")
            if len(header) == 1 and any(len(cells) > 1 for cells in rivals):
                continue
            found = candidates(header, self.roles, self.source)
            if set(self.required) <= found.keys() and len(found) >= self.least_known:
                layout = Layout(delimiter, header, line.number, line.number)
                self._check_title(sample[:above], layout)
                return layout
        return None

    def _check_title(self, lines: list[_Line], layout: Layout) -> None:
        """Lines above the header are dropped, so they must not be rows."""
        like_rows = []
        for line in lines:
            cells = self.cells(line.text, layout.delimiter)
            if len(cells) == len(layout.header) and all(cells) and not line.text.startswith("# "):
                like_rows.append(line.number)
        # One may be a title of so many words, or one that a blank line sets apart.
        excused = bool(lines) and (layout.delimiter == " " or lines[-1].number < layout.skipped - 1)
        if len(like_rows) > excused:
            cause = f"this could be a row or a title, since line {layout.skipped} is the header"
            raise self.source.error(like_rows[0], f"{cause}; move it below that, or remove it")

    def by_shape(self, sample: list[_Line], unnamed: Unnamed) -> Layout:
        """For a text in which no line names all required columns."""
        skipped, given = 0, self.source.options.header
        while len(sample) > 1 and sample[0].text.startswith("# "):
            skipped = sample.pop(0).number
        fixed = [names for names in unnamed if "..." not in names]
        delimiter, width = self._delimiter(sample, len(fixed[0]) if fixed else None)
        names = next((own for own in fixed if len(own) == width), fixed[0] if fixed else [])
        widths = [len(self.cells(line.text, delimiter)) for line in sample]
        while len(sample) > 1 and sample[0].text.startswith("#") and widths[0] != width:
            skipped, _ = sample.pop(0).number, widths.pop(0)

        if given:
            return Layout(delimiter, spelled_out(given, max(widths)), None, skipped)
        if width > 1 and sample[0].text.strip().isdigit():
            cause = "this is a count, as in OpenKE's files, and no row; remove it, and name the "
            cure = self.source.flag("header", "[head,tail,relation]")
            raise self.source.error(sample[0].number, f"{cause}columns in order, as in {cure}")
        if width > len(names):
            # Whoever assigns the roles to this line's cells says which one is missing.
            top = widths[:_TITLE_LINES]
            line = sample[top.index(max(top))]
            return Layout(delimiter, self.cells(line.text, delimiter), line.number, line.number)
        if width < len(names):
            cause = f"a column is missing: expected {in_words(names)}, but most rows have {width}"
            raise self.source.error(sample[0].number, cause)
        return Layout(delimiter, names, None, skipped)

    def _delimiter(self, sample: list[_Line], wanted: int | None) -> tuple[str, int]:
        """The one that gives most lines the wanted width, or else one width; and that width."""
        # Names hold spaces far more often than tabs.
        marks = [mark for mark in self.delimiters if mark != " " or "\t" not in sample[0].text]
        widths = {
            mark: [len(self.cells(line.text, mark)) for line in sample] for mark in marks or " "
        }
        fits = {mark: found.count(wanted or -1) for mark, found in widths.items()}
        if wanted and max(fits.values()) > 0:
            best = max(fits, key=fits.__getitem__)
            if wanted > 1 and best == "," and fits[","] == fits.get(";"):
                cure = f"add a header, or set {self.source.flag('delimiter')}"
                raise self.source.error(sample[0].number, f"commas and semicolons both fit; {cure}")
            # Tabs or semicolons in every line part the cells, and a comma is then a decimal one.
            steady = (widths.get(mark, [0]) for mark in "\t;" if mark != best)
            wider = any(min(found) == max(found) > wanted for found in steady)
            if not wider and 2 * fits[best] >= sum(width > wanted for width in widths[best]):
                return best, wanted
        usual = {mark: max(set(found), key=found.count) for mark, found in widths.items()}
        splitting = [mark for mark in widths if usual[mark] > 1] or [*widths]
        best = max(splitting, key=lambda mark: (mark != " ", widths[mark].count(usual[mark])))
        return best, usual[best]
