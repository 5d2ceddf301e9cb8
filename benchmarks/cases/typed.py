"""The segment matmul."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from benchmarks import inputs
from benchmarks.harness import OURS, Case, Contest, forward_step, training_step
from benchmarks.machine import work_of
from gnnlayers.ops import segment_matmul


def _segment_matmul(name: str, width: int, dtype: torch.dtype, device: torch.device) -> Contest:
    _, ptr = inputs.row_types(name)
    sizes = ptr.diff().tolist()
    x = inputs.leaf(sum(sizes), width, device=device, dtype=dtype)
    weight = inputs.leaf(len(sizes), width, width, device=device, dtype=dtype)
    forwards: dict[str, Callable[[], Tensor]] = {
        OURS: lambda: segment_matmul(x, ptr, weight),
        "torch.mm loop": lambda: torch.cat(list(map(torch.mm, x.split(sizes), weight.unbind()))),
    }
    if find_spec("pyg_lib"):
        import pyg_lib.ops

        forwards["pyg-lib"] = lambda: pyg_lib.ops.segment_matmul(x, ptr, weight)
    ends = ptr[1:].to(device, torch.int32)
    if hasattr(torch.nn.functional, "grouped_mm"):
        forwards["torch grouped_mm"] = lambda: torch.nn.functional.grouped_mm(x, weight, offs=ends)

    products = x.numel() * width
    if dtype == torch.bfloat16:
        x.requires_grad = weight.requires_grad = False
        steps = {n: forward_step(f) for n, f in forwards.items()}
        return Contest(steps, work_of(x, weight, products=products), 1e-2)
    upstream = torch.randn_like(x)
    steps = {n: training_step(f, [x, weight], upstream) for n, f in forwards.items()}
    work = work_of(x, weight, upstream, products=3 * products)
    return Contest(steps, work, 2e-3 if torch.backends.cuda.matmul.allow_tf32 else 1e-4)


def _matmul_case(name: str, width: int, precision: str = "float32", on_cpu: bool = False) -> Case:
    dtype = torch.bfloat16 if precision.startswith("bfloat16") else torch.float32
    build = partial(_segment_matmul, name, width, dtype)
    return Case(f"segment_matmul {name} {width} {precision}", build, on_cpu, precision == "TF32")


CASES = [
    _matmul_case("small", 32, on_cpu=True),
    _matmul_case("few", 128),
    _matmul_case("few", 128, "TF32"),
    _matmul_case("skewed", 32),
    _matmul_case("skewed", 128),
    _matmul_case("skewed", 128, "TF32"),
    _matmul_case("many", 64, on_cpu=True),
    _matmul_case("skewed", 128, "bfloat16 forward"),
    _matmul_case("skewed", 32, "bfloat16 forward"),
]
