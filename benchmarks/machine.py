"""The machine: its names, its ceilings, and the floor that they put under a step."""

import functools
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.timing import times
from gnnlayers._backend.modules import describe_builds
from gnnlayers._info import versions
from gnnlayers.ops import grouped_matmul


def describe(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        cpuinfo = Path("/proc/cpuinfo")
        text = cpuinfo.read_text() if cpuinfo.exists() else ""
        name = (
            model[1] if (model := re.search(r"model name\s*: (.*)", text)) else platform.machine()
        )
    return {"device": name, **versions(), **describe_builds()}


@dataclass(frozen=True)
class Work:
    """What no way to compute a step can avoid, beside writing its results."""

    read: int  # bytes of its inputs
    operations: float = 0  # floating-point ones
    gathered: int = 0  # bytes that its edges fetch, which a cache may hold; no part of the floor


def work_of(
    *inputs: Tensor, edges: int = 0, gathers: int = 0, row: int = 0, products: float = 0
) -> Work:
    """Of a step whose edges each fetch `gathers` rows of `row` elements, and that does so many
    multiply-adds in matrix `products`."""
    elements, read = edges * gathers * row, sum(tensor.nbytes for tensor in inputs) + 4 * edges
    return Work(read, 2 * products + elements, elements * inputs[0].element_size())


@functools.cache
def ceilings(device: torch.device) -> dict[str, float]:
    """A large copy's bytes a second, read and written; a large product's operations a second."""
    on_gpu = device.type == "cuda"
    source = torch.randn(1 << (28 if on_gpu else 26), device=device)
    copy = torch.zeros_like(source)
    found = {
        "bandwidth": 2e3 * source.nbytes / times(lambda: copy.copy_(source), device, 0.2)["ms"]
    }

    def rate(dtype: torch.dtype, precision: str = "highest") -> float:
        torch.set_float32_matmul_precision(precision)
        size = 8192 if on_gpu else 2048
        a, out = torch.randn(2, size, size, device=device, dtype=dtype)
        return 2e3 * size**3 / times(lambda: torch.mm(a, a.T, out=out), device, 0.1)["ms"]

    before = torch.get_float32_matmul_precision()
    found["float32"] = rate(torch.float32)
    if on_gpu:
        found |= {"TF32": rate(torch.float32, "high"), "half": rate(torch.bfloat16)}
    else:  # where torch's library may not use the widest instructions
        x, weight = torch.randn(8192, 128), torch.randn(128, 128)
        ms = times(lambda: grouped_matmul([x], [weight]), device, 0.1)["ms"]
        found["float32"] = max(found["float32"], 2e3 * x.numel() * 128 / ms)
    torch.set_float32_matmul_precision(before)
    return found


def floor_ms(work: Work, results: list[Tensor], device: torch.device, tf32: bool) -> float:
    """The longer of moving the step's bytes once, and of its arithmetic."""
    limits = ceilings(device)
    rate = limits["float32"]
    if device.type == "cuda":
        # Three TF32 products give float32's accuracy sooner than its own instructions do.
        rate = limits["TF32"] if tf32 else max(rate, limits["TF32"] / 3)
        rate = limits["half"] if results[0].element_size() == 2 else rate
    moved = work.read + sum(tensor.nbytes for tensor in results)
    return 1000 * max(moved / limits["bandwidth"], work.operations / rate)
