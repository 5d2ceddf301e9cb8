"""Leaving the compiled path: one warning for each reason, or an error under `strict()`."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch


class FallbackError(RuntimeError):
    """A call under `strict()` would have left the compiled path."""


class FallbackWarning(UserWarning):
    """A call left the compiled path, and so is slower."""


class _Mode(threading.local):
    def __init__(self) -> None:
        self.strict = self.unasked = False


mode = _Mode()
_reported: set[str] = set()


@contextlib.contextmanager
def strict(enabled: bool = True) -> Iterator[None]:
    """In this context and thread, leaving the compiled path raises a `FallbackError` that says why.

    >>> with strict():
    ...     pass
    """
    before, mode.strict = mode.strict, enabled
    try:
        yield
    finally:
        mode.strict = before


class unasked:
    """For kernels that stand in for torch's ops in a user's own code. Such code runs under
    `strict()` by itself, so their backward passes may leave the compiled path there."""

    def __enter__(self) -> None:
        self._before, mode.unasked = mode.unasked, True

    def __exit__(self, *_: object) -> None:
        mode.unasked = self._before


# Marked constant so that torch.compile runs it while tracing, instead of breaking the graph.
@torch.compiler.assume_constant_result
def _warn_once(who: str, reason: str) -> bool:
    if reason not in _reported:
        _reported.add(reason)
        warnings.warn(f"{who} leaves the compiled path: {reason}", FallbackWarning, stacklevel=4)
    return True


def fall_back(who: str, reason: str) -> None:
    """Call before running anything but the kernels."""
    if mode.strict:
        raise FallbackError(f"{who} would leave the compiled path: {reason}")
    _warn_once(who, reason)
