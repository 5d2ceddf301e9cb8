"""Which rungs a layer's messages took, for `report`."""

import contextlib
import contextvars
import os
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

RUNGS = "rewrite", "match", "generate", "split", "store"

_INSIDE = f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}"


@dataclass
class Route:
    rungs: set[str] = field(default_factory=set)
    stop: str = ""  # the first op that made a message real, and its line
    is_traced: bool = False

    @property
    def names(self) -> list[str]:
        """A narrow message, which is stored by choice, counts only if there is no other."""
        return [rung for rung in RUNGS if rung in self.rungs] or ["store"] * self.is_traced


_route: contextvars.ContextVar[Route | None] = contextvars.ContextVar("route", default=None)


@contextlib.contextmanager
def noting(route: Route) -> Iterator[None]:
    token = _route.set(route)
    try:
        yield
    finally:
        _route.reset(token)


def note(rung: str, op: str = "") -> None:
    if (route := _route.get()) is not None:
        route.rungs.add(rung)
        if op and not route.stop:
            frames = [f for f in traceback.extract_stack() if not f.filename.startswith(_INSIDE)]
            # PyG writes each layer's `propagate` into a temporary file, under a long name.
            frame = next(
                f
                for f in reversed(frames)
                if f.name not in ("propagate", "edge_updater")
                and "torch_geometric/utils" not in f.filename
            )
            route.stop = f"{op} at {Path(frame.filename).name}:{frame.lineno}"


def note_untraced(reason: str) -> None:
    if (route := _route.get()) is not None:
        route.stop = route.stop or reason


def note_scatter() -> None:
    if (route := _route.get()) is not None:
        route.is_traced = True
