"""Reading files of triples."""

import gzip
from pathlib import Path

__all__ = ["read_triples"]


def read_triples(path: str | Path) -> list[tuple[str, str, str]]:
    """Reads the (head, relation, tail) names of a UTF-8 file with one tab-separated triple a line.

    A `.gz` file is unpacked, and blank lines are skipped. Any other line that is not a triple
    raises a `ValueError`.
    """
    triples = []
    opener = gzip.open if Path(path).suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, start=1):
            match [name.strip() for name in line.split("\t")]:
                case [head, relation, tail] if head and relation and tail:
                    triples.append((head, relation, tail))
                case names if any(names):
                    raise ValueError(
                        f"{path}, line {number}: expected head, relation and tail "
                        f"separated by tabs, got {line.rstrip()!r}"
                    )
    return triples
