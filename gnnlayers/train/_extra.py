"""Importing this fails, with the cure, unless the `train` extra is installed."""

from importlib.util import find_spec

CURE = 'install the train extra, as in pip install "gnnlayers[train]"'
_NEEDED = "lightning", "jsonargparse", "pandas", "pyarrow", "pooch"

if _missing := [name for name in _NEEDED if find_spec(name) is None]:
    raise ModuleNotFoundError(f"training needs {' and '.join(_missing)}: {CURE}", name=_missing[0])
