"""Fast drop-in graph layers for PyTorch Geometric."""

import importlib
from types import ModuleType

from gnnlayers._backend.fallback import FallbackError, FallbackWarning, strict
from gnnlayers.graph import Graph, clear_cache, set_cache_enabled

__version__ = "0.1.0"

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "Graph",
    "__version__",
    "clear_cache",
    "set_cache_enabled",
    "strict",
]


def __getattr__(name: str) -> ModuleType:
    # Loaded on first use, so that users of the ops alone never import PyG.
    if name in ("ops", "nn", "models", "compat"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
