"""Runs a case's contenders: agreement first, then time and memory."""

import ctypes
import gc
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import gnnlayers

Step = Callable[[], Sequence[Tensor]]

OURS = "gnnlayers"
_MIB = 2**20


@dataclass
class Contest:
    """Ways to compute the same tensors. The first is ours."""

    steps: dict[str, Step]
    tolerance: float = 1e-4  # of the error's norm, relative to the result's
    facts: dict[str, float] = field(default_factory=dict)
    compared: Callable[..., Sequence[Tensor]] = lambda *results: results  # of a step's results


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[torch.device], Contest]
    on_cpu: bool = False  # whether it is small enough to run there by default
    tf32: bool = False


def forward_step(forward: Callable[[], Tensor]) -> Step:
    """Forward alone. Its inputs need no gradient."""
    return lambda: [forward()]


def training_step(
    forward: Callable[[], Tensor], inputs: Sequence[Tensor], upstream: Tensor
) -> Step:
    """Forward and backward, giving the output and all gradients."""

    def step() -> Sequence[Tensor]:
        out = forward()
        return out.detach(), *torch.autograd.grad(out, inputs, upstream)

    return step


def _times(step: Step, device: torch.device, seconds: float) -> dict[str, float]:
    samples: list[float] = []
    wait = torch.accelerator.synchronize if device.type == "cuda" else torch.cpu.synchronize
    while len(samples) < 3 or (sum(samples) < 1000 * seconds and len(samples) < 1000):
        wait()
        start = time.perf_counter()
        step()
        wait()
        samples.append(1000 * (time.perf_counter() - start))
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return {"ms": median, "ms_lower_quartile": low, "ms_upper_quartile": high, "runs": len(samples)}


def _resident_peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _peak_bytes(step: Step, device: torch.device) -> int | None:
    """The most memory that one step adds to what is allocated before it."""
    if device.type == "cuda":
        time.sleep(0.01)  # autograd's thread may still hold the last step's gradients
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    # torch keeps no count on the CPU, so this is the growth of the resident set.
    if platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident_peak()
    step()
    return _resident_peak() - before


def _error(results: Sequence[Tensor], ours: Sequence[Tensor]) -> float:
    errors = [
        (theirs.float() - mine.float()).norm() / theirs.float().norm().clamp(min=1e-30)
        if theirs.is_floating_point()
        else (theirs != mine).any().float()
        for theirs, mine in zip(results, ours, strict=True)
    ]
    return torch.stack(errors).max().item()


def run(case: Case, device: torch.device, peers: re.Pattern[str], seconds: float) -> dict[str, Any]:
    """Measures ours, and the peers whose names match."""
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high" if case.tf32 else "highest")
    torch.compiler.reset()
    contest, rows = case.build(device), {}
    ours: Sequence[Tensor] = ()
    for name, step in contest.steps.items():
        if name != OURS and not peers.search(name):
            continue
        row: dict[str, Any] = {}
        try:
            with gnnlayers.strict():
                if name == OURS:
                    ours = contest.compared(*step())
                else:
                    row["error"] = _error(contest.compared(*step()), ours)
                    row["agrees"] = row["error"] <= contest.tolerance
                row |= _times(step, device, seconds)
                peak = _peak_bytes(step, device)
                row["peak_mib"] = None if peak is None else peak / _MIB
        except RuntimeError as error:  # a peer may run out of memory, or not support the case
            if name == OURS:
                raise
            row["failed"] = str(error).strip().splitlines()[0]
        rows[name] = row
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()
    return {"case": case.name, **contest.facts, "results": rows}
