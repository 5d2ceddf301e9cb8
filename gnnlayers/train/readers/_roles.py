"""Which column of a header plays which role."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gnnlayers.train.readers._source import Source


class Role(NamedTuple):
    """A role's usual names, in tiers. A column with a name of an earlier tier wins."""

    tiers: tuple[str, ...] = ()  # each is names with spaces between them
    required: bool = True

    def optional(self) -> "Role":
        return self._replace(required=False)


# By the option that names the column. The required ones are in their order without a header.
Roles = Mapping[str, Role]

_FROM, _TO = "subject subj src from entity1", "object obj dst destination to entity2"
HEAD, TAIL = Role(("head", _FROM, "source")), Role(("tail", _TO, "target"))
RELATION = Role(("relation", "rel predicate relationship edgetype", "property type"))
SOURCE = Role(("source", f"head node1 id1 {_FROM}"))
TARGET = Role(("target", f"tail node2 id2 {_TO}"))
ID = Role(("node", "id", "name"))
LABEL = Role(("label", "class", "category y"))
SPLIT = Role(("split",), required=False)

_INITIALS = "hrt", "spo"  # only whole: single letters are also the names in small examples
_INVISIBLE = {0xFEFF: None, 0x200B: None} | dict.fromkeys((0xA0, 0x2007, 0x202F), " ")


def tidy(name: str) -> str:
    """One spelling for names that look alike."""
    return unicodedata.normalize("NFC", name.translate(_INVISIBLE)).strip()


def folded(name: str) -> str:
    """`Head ID` and `head_id` are both `headid`."""
    return re.sub(r"[\W_]", "", tidy(name).casefold()) or name


def stem(name: str) -> str:
    """`Head ID` and `# head_name` are both `head`."""
    return re.sub("(?<=.)(id|name|entity|node)$", "", folded(name))


def named(name: str, header: Sequence[str]) -> list[int]:
    """The columns that the user means by a name."""
    exact = [i for i, column in enumerate(header) if column == name]
    return exact or [i for i, column in enumerate(header) if folded(column) == folded(name)]


def given_names(source: Source, option: str) -> list[str]:
    given = getattr(source.options, option, None) or []
    return [given] if isinstance(given, str) else given


def candidates(header: Sequence[str], roles: Roles, source: Source) -> dict[str, list[int]]:
    """The columns that the options name or else that have a usual name, for each role with any."""
    stems = [stem(column) for column in header]
    for initials in _INITIALS:
        if sorted(stems) == sorted(initials):
            stems = [("head", "relation", "tail")[initials.index(letter)] for letter in stems]
    found = {}
    for option in roles:
        columns = [named(name, header) for name in given_names(source, option)]
        if columns and all(columns):
            found[option] = [i for places in columns for i in places]
    listed = [i for name in given_names(source, "features") for i in named(name, header)]
    taken = {*listed, *(i for places in found.values() for i in places)}
    for option, role in roles.items():
        for tier in () if given_names(source, option) else role.tiers:
            names = tier.split()
            if places := [i for i, name in enumerate(stems) if name in names and i not in taken]:
                found[option] = places
                break
    return found


def assign(
    header: Sequence[str], roles: Roles, source: Source, line: int | None
) -> dict[str, list[int]]:
    """As `candidates`, but it is an error if a role lacks its column or could have another."""
    found, owners = candidates(header, roles, source), dict[int, str]()
    for option, role in roles.items():
        given, places = given_names(source, option), found.get(option, [])
        cure = f"set {source.flag(option)} to one of {listing(header)}"
        if absent := [name for name in given if not named(name, header)]:
            raise source.error(line, f"the header has no column {absent[0]!r}; {cure}")
        if role.required and not places:
            raise source.error(line, f"no column of the header is known as the {option}; {cure}")
        if len(places) > max(len(given), 1):
            cure = f"set {source.flag(option)} to one of {listing([header[i] for i in places])}"
            raise source.error(line, f"several columns could be the {option}; {cure}")
        for place in places:
            if owners.setdefault(place, option) != option:
                cause = f"the column {header[place]!r} is both the {owners[place]} and the {option}"
                raise source.error(line, cause)
    return found


def listing(values: Sequence[object], most: int = 12) -> str:
    values = [value for value in values if value != ""]
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(repr(value)[:60] for value in values[:most]) + more
