"""Why a step cannot be replayed, and which line of the user's is the cause."""

import functools
import os
import sys
import sysconfig
import traceback
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = tuple(
    f"{folder}{os.sep}"
    for folder in (_PACKAGE, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
)


class Refusal(Exception):
    """Its text completes "the step ..."."""


class Mismatch(Refusal):
    """One that may be due to this batch alone, or to something that a step does only once."""


@functools.cache
def is_users(filename: str) -> bool:
    return not filename.startswith((*_LIBRARIES, "<frozen")) and "site-packages" not in filename


def users_line(thread: int) -> str:
    """Where the step is that this thread runs. Its backward may be running in another."""
    frames = []
    for frame, line in traceback.walk_stack(sys._current_frames()[thread]):
        name = frame.f_code.co_filename
        if frame.f_code.co_name == "_call_step":
            break
        if Path(__file__).parent not in Path(name).parents:
            frames.append(traceback.FrameSummary(name, line, frame.f_code.co_name))
    found = next((frame for frame in frames if is_users(frame.filename)), None)
    if found is None and not frames:
        return ""
    found = found or frames[-1]
    return f" at {found.filename}:{found.lineno}" + (f" (`{found.line}`)" if found.line else "")
