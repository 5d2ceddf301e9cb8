"""scikit-build-core, which also asks for NVIDIA's compiler where a driver lacks a toolkit."""

import ctypes
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403  (the hooks that stay as they are)

# The first release whose packages hold nvcc itself. Any driver for CUDA 13 or later runs its code.
_CUDA = 13, 0
_PACKAGES = "cuda-nvcc", "cuda-runtime", "cuda-cccl", "cuda-crt", "nvvm"


def _driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports; None without a driver."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def _has_toolkit() -> bool:
    folder = os.environ.get("CUDA_PATH")
    beside = folder is not None and Path(folder, "bin", "nvcc").exists()
    return bool(os.environ.get("CUDACXX") or shutil.which("nvcc") or beside)


def compiler_requirements() -> list[str]:
    wanted = os.environ.get("GNNLAYERS_CUDA", "AUTO").upper()
    if wanted in ("OFF", "0", "FALSE", "NO") or sys.platform != "linux" or _has_toolkit():
        return []
    driver = _driver_version()
    if driver is None and wanted == "AUTO":
        return []
    if driver is not None and driver < _CUDA:
        print(
            f"gnnlayers: the driver supports CUDA {driver[0]}.{driver[1]}, for which PyPI has no "
            "nvcc. For the GPU kernels, update the driver or put that CUDA's nvcc on the PATH.",
            file=sys.stderr,
        )
        return []
    return [f"nvidia-{name}=={_CUDA[0]}.{_CUDA[1]}.*" for name in _PACKAGES]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [*build.get_requires_for_build_wheel(config_settings), *compiler_requirements()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [*build.get_requires_for_build_editable(config_settings), *compiler_requirements()]
