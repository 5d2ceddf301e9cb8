"""Lets a whole import line move from PyG's package to ours."""

from types import ModuleType
from typing import Any


def forwarding(own: dict[str, Any], stock: ModuleType) -> tuple[Any, Any]:
    """`__getattr__` and `__dir__` for a package that has the public names of PyG's too."""

    def get(name: str) -> Any:
        if name.startswith("_") or not hasattr(stock, name):
            raise AttributeError(f"module {own['__name__']!r} has no attribute {name!r}")
        return getattr(stock, name)

    return get, lambda: sorted({*own, *(name for name in dir(stock) if not name.startswith("_"))})
