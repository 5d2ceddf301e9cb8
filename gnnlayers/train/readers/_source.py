"""A file to read, and the messages that point into it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Source:
    """A file with its options.

    Args:
        path: The file.
        options: One of the classes in `options`.
        key: Where a config has those options, such as "data.nodes".
        verbatim: Reads it as for a checkpoint of format 1, which neither tidied nor doubted cells.
    """

    path: Path
    options: Any
    key: str
    verbatim: bool = False

    def error(self, line: int | None, cause: str) -> ValueError:
        return ValueError(f"{self.place(line)}: {cause}")

    def place(self, line: int | None) -> str:
        return f"{self.path}" if line is None else f"{self.path}, line {line}"

    def flag(self, option: str, value: str = "") -> str:
        """An option, as one would type it."""
        return f"--{self.key}.{option} {value}".strip()
