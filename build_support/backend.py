"""scikit-build-core, which also asks for NVIDIA's compiler where a driver lacks a toolkit, and
leaves out a module that fails to build."""

import ctypes
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403  (the hooks that stay as they are)

# The first release whose packages hold nvcc itself. Any driver for CUDA 13 or later runs its code.
_CUDA = 13, 0
# From this glibc on, math.h declares functions that clash with those of any earlier nvcc.
_NEW_GLIBC, _CUDA_FOR_NEW_GLIBC = (2, 42), (13, 2)
_PACKAGES = "cuda-nvcc", "cuda-runtime", "cuda-cccl", "cuda-crt", "nvvm"
_LOSSES = {
    "GNNLAYERS_CUDA": "a GPU will run PyG's own code. It needs nvcc 12.0 or later.",
    "GNNLAYERS_CPU": "all will work, but at PyG's speed. "
    "It needs GCC or Clang, and Python's headers.",
}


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


def _has_new_glibc() -> bool:
    name, version = platform.libc_ver()
    return name == "glibc" and tuple(map(int, version.split(".")[:2])) >= _NEW_GLIBC


def _setting(name: str) -> str:
    """ON, OFF or AUTO."""
    value = os.environ.get(name, "").upper() or "AUTO"
    return "OFF" if value in ("OFF", "0", "FALSE", "NO") else value if value == "AUTO" else "ON"


def _say(text: str) -> None:
    print(f"gnnlayers: {text}", file=sys.stderr, flush=True)


def compiler_requirements() -> list[str]:
    wanted = _setting("GNNLAYERS_CUDA")
    if "OFF" in (wanted, _setting("GNNLAYERS_CPU")) or sys.platform != "linux" or _has_toolkit():
        return []
    driver = _driver_version()
    if driver is None and wanted == "AUTO":
        return []
    if driver is not None and driver < _CUDA:
        _say(
            f"the driver supports CUDA {driver[0]}.{driver[1]}, for which PyPI has no "
            "nvcc. For the GPU kernels, update the driver or put that CUDA's nvcc on the PATH."
        )
        return []
    major, minor = _CUDA_FOR_NEW_GLIBC if _has_new_glibc() else _CUDA
    return [f"nvidia-{name}=={major}.{minor}.*" for name in _PACKAGES]


def _as_much_as_builds(hook: Callable[..., str]) -> Callable[..., str]:
    """Tries again without CUDA, and then without any module, unless that one was asked for."""

    def run(
        wheel_directory: str, config_settings: Any = None, metadata_directory: Any = None
    ) -> str:
        _say("compiling the kernels, which takes a few minutes")
        with tempfile.TemporaryDirectory() as folder:  # in which the attempts share their work
            # CMake would take an empty variable for OFF.
            chosen = {f"cmake.define.{name}": _setting(name) for name in _LOSSES}
            settings = {"build-dir": folder, **chosen, **(config_settings or {})}
            for name, loss in _LOSSES.items():
                kind = name.removeprefix("GNNLAYERS_")
                if _setting(name) == "ON":
                    break
                if _setting(name) == "AUTO":
                    try:
                        return hook(wheel_directory, settings, metadata_directory)
                    except SystemExit:  # as which it reports a failure
                        _say(f"that failed. Going on without the {kind} module: {loss}")
                        settings[f"cmake.define.{name}"] = "OFF"
            return hook(wheel_directory, settings, metadata_directory)

    return run


build_wheel = _as_much_as_builds(build.build_wheel)
build_editable = _as_much_as_builds(build.build_editable)


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [*build.get_requires_for_build_wheel(config_settings), *compiler_requirements()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [*build.get_requires_for_build_editable(config_settings), *compiler_requirements()]
