"""A step's time and memory."""

import ctypes
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

MIB = 2**20


def rounded(value: float | None) -> str:
    """To three digits, or whole."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def once(step: Callable[[], object], device: torch.device) -> float:
    """Milliseconds of wall clock, until the device is done."""
    wait = torch.accelerator.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    step()
    wait()
    return 1000 * (time.perf_counter() - start)


def times(
    step: Callable[[], object], device: torch.device, seconds: float, parts: int = 1
) -> dict[str, float]:
    """The median and the quartiles of at least three runs, for each of a run's `parts`."""
    samples: list[float] = []
    while len(samples) < 3 or (sum(samples) < 1000 * seconds and len(samples) < 1000):
        samples.append(once(step, device))
    low, median, high = (
        ms / parts for ms in statistics.quantiles(samples, n=4, method="inclusive")
    )
    return {"ms": median, "ms_lower_quartile": low, "ms_upper_quartile": high, "runs": len(samples)}


def in_turn(steps: list[Callable[[], object]], device: torch.device, seconds: float) -> list[float]:
    """Each one's median. They take turns, so that a machine whose speed drifts favors none."""
    rounds: list[list[float]] = []
    # A clock, since a walk over the rounds would leave the first step colder caches.
    end = time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < end:
        rounds.append([once(step, device) for step in steps])
    return [*map(statistics.median, zip(*rounds, strict=True))]


def _resident_peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def peak_mib(step: Callable[[], object], device: torch.device) -> float | None:
    """The most memory that one step adds to what is allocated before it."""
    if device.type == "cuda":
        time.sleep(0.01)  # autograd's thread may still hold the last step's gradients
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return (torch.cuda.max_memory_allocated(device) - before) / MIB
    # torch keeps no count on the CPU, so this is the growth of the resident set.
    if platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident_peak()
    step()
    return (_resident_peak() - before) / MIB
