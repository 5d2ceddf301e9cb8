"""What the text in a column stands for: gaps, numbers, yes and no, or dates."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gnnlayers.train.readers._tables import Table, as_mask

GAPS = "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?", "-", "--", "\u2013"
YES, NO = ("yes", "y", "true", "t", "1", "1.0"), ("no", "n", "false", "f", "0", "0.0")

_UNITS = r"[$€£¥₹%\s]"
_NUMBER = r"^[+-]?((\d+|[1-9]\d?\d?({group}\d\d\d)+)({point}\d*)?|{point}\d+)([eE][+-]?\d+)?$"
_NUMBERS = {
    ".": _NUMBER.format(point=r"\.", group="[,_' ]"),
    ",": _NUMBER.format(point=",", group="[._' ]"),
}
_YEAR_FIRST = r"^\d{4}[-/.]\d\d?[-/.]\d\d?($|[T ])"
_YEAR_LAST = r"^(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)[-/.](?:\d\d){1,2}(?:$|,? )"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NAMED_MONTH = rf"(?i)^(\d\d?\W+{_MONTH}|{_MONTH}\W+\d\d?(st|nd|rd|th)?)\W+(\d\d){{1,2}}($|,? )"


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return as_mask(pc.match_substring_regex(cells, pattern))


def among(cells: pa.Array, words: tuple[str, ...]) -> np.ndarray:
    """In any letter case."""
    return as_mask(pc.is_in(pc.utf8_lower(cells), pa.array(words, cells.type)))


def gaps(table: Table, column: str) -> np.ndarray:
    given = table.options.missing
    words = GAPS if given is None else tuple(str(word).lower() for word in given)
    return among(table.columns[column], ("", *words))


def _bare(cells: pa.Array) -> pa.Array:
    """Numbers without currency and percent signs, and with a plain minus."""
    if not matches(cells, r"[^0-9.,eE+-]").any():
        return cells
    for pattern, plain in [
        ("\u2212", "-"),
        ("\u2019", "'"),
        (r"^\((.*\d.*)\)$", r"-\1"),
        (rf"^([+-]?){_UNITS}+", r"\1"),
        (f"{_UNITS}+$", ""),
    ]:
        cells = pc.replace_substring_regex(cells, pattern, plain)
    return cells


def like_numbers(cells: pa.Array) -> np.ndarray:
    return matches(_bare(cells), "|".join(_NUMBERS.values()))


def like_dates(cells: pa.Array) -> np.ndarray:
    return matches(cells, _YEAR_FIRST) | matches(cells, _YEAR_LAST) | matches(cells, _NAMED_MONTH)


def _evident_marks(cells: pa.Array) -> set[str]:
    """The decimal marks of those numbers that can be read in only one way."""
    point, comma = (matches(_bare(cells), _NUMBERS[mark]) for mark in ".,")
    return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}


def decimal_mark(table: Table, column: str, usual: str | None = None) -> str | None:
    """None if no cell has a mark. `usual` settles a column with only the likes of 1.200."""
    given, cells = table.options.decimal, table.columns[column]
    if given not in (None, ".", ","):
        raise ValueError(f"{table.source.flag('decimal')} must be . or , got {given!r}")
    marked = matches(cells, "[.,]") & like_numbers(cells)
    if not marked.any():
        return None
    if table.source.verbatim:
        return "," if matches(cells, ",").any() else "."
    if table.delimiter is None and not matches(cells, ",").any():
        return "."  # as the library wrote it
    if given:
        return given
    if marks := _evident_marks(cells):
        return max(sorted(marks), key=lambda mark: matches(_bare(cells), _NUMBERS[mark]).sum())
    if usual:
        return usual
    # Semicolons are the delimiter of the places that write a decimal comma.
    local, foreign = (",", ".") if table.delimiter == ";" else (".", ",")
    others = (cells for name, cells in table.columns.items() if name != column)
    evident = next(filter(None, map(_evident_marks, others)), set())
    if len(evident) == 1:
        return evident.pop()
    cause = f"{column} has {{cell}}, whose mark could be a decimal one or for thousands"
    cure = f"set {table.source.flag('decimal')} to . or ,"
    table.check(marked & as_mask(pc.match_substring(cells, foreign)), f"{cause}; {cure}", cells)
    return local


def _otherwise(table: Table, column: str) -> str:
    """The ways out, for a cell that does not fit its column."""
    missing, kinds = table.source.flag("missing"), table.source.flag("kinds")
    return f"correct it, list it in {missing}, or set {kinds} '{{{column}: category}}'"


def numbers(table: Table, column: str, decimal: str | None) -> np.ndarray:
    """With NaN in the gaps."""
    cells, empty, decimal = table.columns[column], gaps(table, column), decimal or "."
    bare = _bare(cells)
    cause = f"{column} must be a number with {decimal!r} as its decimal mark, got {{cell}}"
    cause += f"; {_otherwise(table, column)}"
    table.check(~empty & ~matches(bare, _NUMBERS[decimal]), cause, cells)
    bare = pc.replace_substring_regex(bare, rf"^\+|[^0-9eE+{decimal}-]", "")
    bare = pc.if_else(empty, "nan", pc.replace_substring(bare, ",", "."))
    values = bare.cast(pa.float64()).to_numpy()
    table.check(np.abs(values) > 3e38, f"{column} is too large for float32, got {{cell}}", cells)
    return values


def flags(table: Table, column: str) -> np.ndarray:
    """1 for yes and 0 for no, with NaN in the gaps."""
    cells, empty = table.columns[column], gaps(table, column)
    yes, no = among(cells, (*YES, "1,0")), among(cells, (*NO, "0,0"))
    cause = f"{column} must be yes or no, or 1 or 0, got {{cell}}; {_otherwise(table, column)}"
    table.check(~(empty | yes | no), cause, cells)
    return np.where(empty, np.nan, yes)


def is_day_first(table: Table, column: str, usual: bool | None = None) -> bool | None:
    """None if no date has its year last. `usual` settles a column of only the likes of 1/2/24."""
    cells = table.columns[column]
    if not (year_last := matches(cells, _YEAR_LAST)).any():
        return None
    parts = pc.extract_regex(cells.filter(year_last), _YEAR_LAST)
    first, second = (parts.field(name).cast(pa.int64()).to_numpy() for name in ("first", "second"))
    day_first = table.options.day_first
    if day_first is None and max(first.max(), second.max()) > 12:
        day_first = bool((first > 12).sum() >= (second > 12).sum())
    if day_first is None:
        day_first = usual
    if day_first is None and pc.all(pc.equal(parts.field("mark"), ".")).as_py():
        day_first = True  # as in all places that write dots

    wrong = np.zeros(len(cells), bool)
    if day_first is None:
        wrong[year_last], cause = first != second, "whose day could be first or second"
    else:
        wrong[year_last] = (second if day_first else first) > 12
        cause = f"but the day is {'first' if day_first else 'second'} in its other dates"
    cure = f"write them as 2024-12-31, or set {table.source.flag('day_first')} to true or false"
    table.check(wrong, f"{column} has the date {{cell}}, {cause}; {cure}", cells)
    return day_first


def dates(table: Table, column: str, day_first: bool | None) -> np.ndarray:
    """Days since 1970, with NaN in the gaps."""
    cells, empty = table.columns[column], gaps(table, column)
    days, year_first = np.full(len(cells), np.nan), matches(cells, _YEAR_FIRST)
    # pandas would apply `dayfirst` to 2024-01-02 too.
    for rows, swap in (year_first, False), (like_dates(cells) & ~year_first, bool(day_first)):
        texts = cells.filter(rows).to_pandas()
        times = pd.to_datetime(texts, format="mixed", dayfirst=swap, utc=True, errors="coerce")
        days[rows] = (times - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
    cause = f"{column} must be a date, got {{cell}}; {_otherwise(table, column)}"
    table.check(~empty & np.isnan(days), cause, cells)
    return np.where(empty, np.nan, days)
