"""Loads the two extension modules, and knows which devices they serve."""

import functools
import importlib
from types import ModuleType

# Before any extension module, so that the CPU one shares torch's OpenMP runtime.
import torch

_CURES = {
    "cpu": "reinstall gnnlayers with a C++ compiler",
    "cuda": "reinstall gnnlayers with nvcc on the PATH",
}

# The devices that `why_unserved` has passed, for callers that cannot spare a call.
SERVED: set[torch.device] = set()


@functools.cache
def _load(kind: str) -> ModuleType | str:
    """The module for a device type, or why there is none."""
    if kind not in _CURES:
        return f"there are no kernels for {kind} devices; use the CPU or CUDA"
    name = f"{__package__}._{kind}"
    try:
        return importlib.import_module(name)
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == name
        problem = "was not built" if missing else f"does not load ({error})"
        return f"the {kind.upper()} module {problem}; {_CURES[kind]}"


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
        return "there are no kernels for ROCm"
    with torch.cuda.device(device):
        return module.why_unserved(torch.cuda.current_device()) or None


@torch.compiler.assume_constant_result
def why_unserved(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, with the cure; None if they can."""
    reason = _probe(device)
    if reason is None:
        SERVED.add(device)
    return reason


def describe_builds() -> dict[str, str]:
    cpu, cuda = _load("cpu"), _load("cuda")
    if not isinstance(cpu, str):
        threads = f"{torch.get_num_threads()} threads" if cpu.threaded() else "without OpenMP"
        cpu = f"{cpu.instruction_set()}, {threads}"
    return {
        "CPU instruction set": cpu,
        "CUDA build": cuda if isinstance(cuda, str) else cuda.build(),
    }
