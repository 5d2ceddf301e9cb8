"""Finding the configs that a command line names, and making what they describe."""

from pathlib import Path
from typing import Any

import jsonargparse

from gnnlayers.train._checkpoints import read_checkpoint

__all__ = ["config_names", "find_config", "instantiate", "resolve_configs"]

_PACKAGE = Path(__file__).parents[1]
# A wheel has the folder inside the package, a checkout beside it.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_FLAGS = ("--config", "-c")


def config_names() -> list[str]:
    """Lists the bundled configs."""
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def find_config(file_or_name: str) -> Path:
    """Returns the given file, or else the bundled config of that name."""
    if Path(file_or_name).is_file():
        if Path(file_or_name).suffix == ".ckpt":
            read_checkpoint(file_or_name)
            raise ValueError(f"--config {file_or_name!r} is a checkpoint: pass it as --ckpt_path")
        return Path(file_or_name)
    if file_or_name in config_names():
        return _FOLDER / f"{file_or_name}.yaml"
    raise FileNotFoundError(
        f"--config {file_or_name!r} is neither a file nor one of {', '.join(config_names())}"
    )


def instantiate(base: type, config: dict[str, Any]) -> Any:
    """Makes the subclass of `base` that a `class_path` and its `init_args` describe."""
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=base)
    make = getattr(parser, "instantiate", None) or parser.instantiate_classes
    try:
        parsed = parser.parse_object({"value": config})
    except jsonargparse.ArgumentError as error:
        raise ValueError(str(error).splitlines()[-1].strip(" -")) from None
    return make(parsed).value


def resolve_configs(args: list[str]) -> tuple[list[str], list[Path]]:
    """Returns `args` with every config given as a file, and those files.

    A config and `--ckpt_path` are parted from their flags.
    """
    resolved: list[str] = []
    for arg in args:
        flag, equals, value = arg.partition("=")
        resolved += [flag, value] if equals and flag in (*_FLAGS, "--ckpt_path") else [arg]
    files = []
    for i in range(1, len(resolved)):
        if resolved[i - 1] in _FLAGS:
            files.append(find_config(resolved[i]))
            resolved[i] = str(files[-1])
    return resolved, files
