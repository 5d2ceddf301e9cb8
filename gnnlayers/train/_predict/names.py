"""Looks up the names in queries."""

from typing import Any

from gnnlayers.train.data._edge_tables import nearest
from gnnlayers.train.readers._roles import tidy


class Names:
    def __init__(self, noun: str, names: list[Any]) -> None:
        self.noun, self.names = noun, names
        self._ids = {str(name): i for i, name in enumerate(names)}

    def id_of(self, name: str) -> int:
        for spelling in name, tidy(name):
            if spelling in self._ids:
                return self._ids[spelling]
        raise ValueError(f"the {self.noun} {name!r} is unknown; {nearest(name, list(self._ids))}")
