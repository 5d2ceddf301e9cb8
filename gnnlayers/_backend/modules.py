"""Loads the two extension modules, and knows which devices they serve."""

import ctypes
import functools
import importlib
from types import ModuleType

import torch

_CURES = {
    "cpu": "install GCC or Clang, and reinstall gnnlayers with GNNLAYERS_CPU=ON",
    "cuda": "put nvcc 12.0 or later on the PATH, and reinstall gnnlayers with GNNLAYERS_CUDA=ON",
}

# The devices that `why_unserved` has passed, for callers that cannot spare a call.
SERVED: set[torch.device] = set()


def _torchs_openmp() -> int | None:
    """The address of its function that starts a team of threads. On Windows it has none."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(start, ctypes.c_void_p).value if start else None


@functools.cache
def _load(kind: str) -> ModuleType | str:
    """The module for a device type, or why there is none."""
    if kind not in _CURES:
        return f"there are no kernels for {kind} devices; use the CPU or CUDA"
    name = f"{__package__}._{kind}"
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == name
        problem = "was not built" if missing else f"does not load ({error})"
        return f"the {kind.upper()} module {problem}; {_CURES[kind]}"
    if kind == "cpu" and (address := _torchs_openmp()):
        module.use_team(address)
    return module


@functools.cache
def module_for(kind: str) -> ModuleType:
    module = _load(kind)
    if isinstance(module, str):
        raise RuntimeError(f"gnnlayers: {module}")
    return module


@functools.cache
def _probe(device: torch.device) -> str | None:
    module = _load(device.type)
    if isinstance(module, str):
        return module
    if device.type == "cpu":
        return None
    if torch.version.hip:
        return "there are no kernels for ROCm; use the CPU or CUDA"
    with torch.cuda.device(device):
        return module.why_unserved(torch.cuda.current_device()) or None


@torch.compiler.assume_constant_result
def why_unserved(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, with the cure; None if they can."""
    reason = _probe(device)
    if reason is None:
        SERVED.add(device)
    return reason


@torch.compiler.assume_constant_result
def outruns_torchs_product(device: torch.device) -> bool:
    """Whether our float32 matmul of many narrow rows does. On a GPU that takes fast TF32."""
    if why_unserved(device) is not None:
        return False
    return device.type == "cpu" or module_for("cuda").splits_float32(device.index)


def describe_builds() -> dict[str, str]:
    cpu, cuda = _load("cpu"), _load("cuda")
    if not isinstance(cpu, str):
        whose = "torch's" if _torchs_openmp() else "its own"
        cpu = f"{cpu.instruction_set()}, on {torch.get_num_threads()} of {whose} threads"
    return {
        "CPU instruction set": cpu,
        "CUDA build": cuda if isinstance(cuda, str) else cuda.build(),
    }
