"""Keeps the command line's errors short, and Lightning's noise out of its output."""

import logging
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from gnnlayers.train._extra import CURE

_PACKAGE = Path(__file__).parents[1]
_EXTRAS = {"openpyxl": "train", "rdflib": "train", "scipy": "train", "rdkit": "molecules"}

# The lines that jsonargparse puts around a cause.
_WRAPPING = re.compile(
    r"[ -]*(Does not validate|Problem with given class|Subtypes:|Errors:|Given value"
    r"|Expected a <class 'NoneType'>)"
)

_NOISE = (
    r"LightningCLI's args parameter",  # We pass the command line on, with names resolved.
    r".* does not have many workers",  # Batches are made on the device, where workers cannot help.
    r"Checkpoint directory .* exists and is not empty",  # A resumed run carries on in it.
    r"Total length of `list` across ranks is zero",  # No validation split.
    r"(?s).*(JsonargparseDeprecationWarning|deprecated in v4|From v5\.0\.0)",  # Lightning's calls.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # Between Lightning and torch.
)


def fail(message: object) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)


@contextmanager
def as_short_errors() -> Iterator[None]:
    """For the steps before training, whose errors are about what the user gave."""
    try:
        yield
    except (ValueError, OSError, ImportError, MisconfigurationException) as error:
        # The parser buries a constructor's complaint in a dump of the whole config.
        cause: BaseException = error
        while _WRAPPING.match(str(cause)) and cause.__cause__:
            cause = cause.__cause__
        missing = (
            cause.name.partition(".")[0] if isinstance(cause, ImportError) and cause.name else ""
        )
        if missing in _EXTRAS:
            fail(f"this data needs {missing}: {CURE.replace('train', _EXTRAS[missing])}")
        fail(cause)


@contextmanager
def own_errors_short() -> Iterator[None]:
    """For a run, in which an error from the user's own code needs its traceback."""
    try:
        yield
    except (OSError, MisconfigurationException) as error:
        fail(error)
    except ValueError as error:
        if not Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(
            _PACKAGE
        ):
            raise
        fail(error)


class TerseParser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        # Its usage would fill the screen above the one line that matters.
        lines = [line.strip(" -") for line in message.splitlines() if not _WRAPPING.match(line)]
        fail(f"{' '.join(lines)}\n`gnnlayers fit --config NAME --print_config` shows every key")


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hides Lightning's tips, and the warnings that a user can do nothing about."""

    def is_no_tip(record: logging.LogRecord) -> bool:
        return "Tip:" not in record.getMessage()

    log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    log.addFilter(is_no_tip)
    try:
        with warnings.catch_warnings():
            for message in _NOISE:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        log.removeFilter(is_no_tip)
