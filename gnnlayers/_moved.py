"""Keeps a moved module's old name, which pickles, configs and programs hold."""

import sys


def alias_modules(package: str, *folders: str) -> None:
    """Gives each loaded module in these folders of the package its name without the folder too."""
    for name, module in list(sys.modules.items()):
        parent, _, own = name.rpartition(".")
        if parent in [f"{package}.{folder}" for folder in folders] and not own.startswith("_"):
            sys.modules[f"{package}.{own}"] = module
            setattr(sys.modules[package], own, module)
