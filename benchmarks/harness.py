"""Runs a case's contenders: agreement first, then time and memory."""

import gc
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import gnnlayers
from benchmarks.machine import Work, floor_ms
from benchmarks.timing import peak_mib, times

Step = Callable[[], Sequence[Tensor]]

OURS = "gnnlayers"


@dataclass
class Contest:
    """Ways to compute the same tensors. The first is ours."""

    steps: dict[str, Step]
    work: Work
    tolerance: float = 1e-4  # of the error's norm, relative to the result's
    facts: dict[str, float] = field(default_factory=dict)
    compared: Callable[..., Sequence[Tensor]] = lambda *results: results  # of a step's results
    steps_in_call: int = 1  # as in an epoch; times are of one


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
        grads = torch.autograd.grad(out, inputs, upstream, allow_unused=True)
        return out.detach(), *[grad for grad in grads if grad is not None]

    return step


def error_of(results: Sequence[Tensor], ours: Sequence[Tensor]) -> float:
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
                    ours = step()
                    floor = floor_ms(contest.work, list(ours), device, case.tf32)
                    ours = contest.compared(*ours)
                else:
                    row["error"] = error_of(contest.compared(*step()), ours)
                    row["agrees"] = row["error"] <= contest.tolerance
                row |= times(step, device, seconds, contest.steps_in_call)
                row["peak_mib"] = peak_mib(step, device)
        except RuntimeError as error:  # a peer may run out of memory, or not support the case
            if name == OURS:
                raise
            row["failed"] = str(error).strip().splitlines()[0]
        rows[name] = row
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()
    facts = {"floor_ms": floor, "gathered_bytes": contest.work.gathered, **contest.facts}
    return {"case": case.name, **facts, "results": rows}
