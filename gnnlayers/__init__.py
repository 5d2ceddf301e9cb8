"""Fast drop-in graph layers for PyTorch Geometric."""

import importlib
from typing import TYPE_CHECKING, Any

from gnnlayers import _primitives  # whose ops an exported program needs before it loads
from gnnlayers._backend import FallbackError, FallbackWarning, strict
from gnnlayers.graph import Graph, clear_cache, set_cache_enabled

if TYPE_CHECKING:
    from gnnlayers._capture import capture
    from gnnlayers.nn._accelerate import accelerate, restore
    from gnnlayers.nn._report import report

__version__ = "0.1.0"

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "Graph",
    "__version__",
    "accelerate",
    "capture",
    "clear_cache",
    "report",
    "restore",
    "set_cache_enabled",
    "strict",
]

_HOMES = {
    "accelerate": "nn._accelerate",
    "restore": "nn._accelerate",
    "report": "nn._report",
    "capture": "_capture",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that users of the ops alone never import PyG.
    if name in ("ops", "nn", "loader", "models", "compat"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
