"""Compiles CUDA source with the NVRTC that torch brings, keeps it on disk, and launches it."""

import array
import contextlib
import ctypes
import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from gnnlayers._backend import core, modes

_PACKAGE = Path(__file__).parents[1]
# A wheel has the headers inside the package, a checkout beside it.
INCLUDE = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
_HEADERS = (
    "common/base.h",
    "common/csr.h",
    "cuda/warp.cuh",
    "cuda/formulas.cuh",
    "cuda/row_loop.cuh",
    "cuda/edge_program.cuh",
)
# Without contraction, every kernel finds the very same message, and so an extreme's ties.
_FLAGS = "-std=c++17", "-default-device", "--fmad=false", "--prec-div=false"
_DIGEST_BYTES = hashlib.sha256().digest_size


class CompileError(RuntimeError):
    pass


@functools.cache
def _nvrtc() -> Any:
    major = (torch.version.cuda or "").partition(".")[0]
    if sys.platform == "win32":  # where torch has loaded its own copy
        return ctypes.CDLL(f"nvrtc64_{major}0_0.dll")
    for package in (f"nvidia-cuda-nvrtc-cu{major}", "nvidia-cuda-nvrtc"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            paths = {
                file.name.split(".so")[0]: file.locate() for file in metadata.files(package) or ()
            }
            ctypes.CDLL(str(paths["libnvrtc-builtins"]))  # which the other opens by its bare name
            return ctypes.CDLL(str(paths["libnvrtc"]))
    return ctypes.CDLL(f"libnvrtc.so.{major}")  # of a torch that was built on a toolkit


@functools.cache
def _headers() -> dict[str, bytes]:
    return {name: (INCLUDE / name).read_bytes() for name in _HEADERS}


def _strings(values: Sequence[str | bytes]) -> Any:
    return (ctypes.c_char_p * len(values))(
        *[v.encode() if isinstance(v, str) else v for v in values]
    )


def _compile(source: str, flags: list[str], kind: str) -> bytes:
    nvrtc, program, headers = _nvrtc(), ctypes.c_void_p(), _headers()
    given = len(headers), _strings([*headers.values()]), _strings([*headers])
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"generated.cu", *given)

    def result(part: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return buffer.raw

    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), _strings(flags)):
            raise CompileError(result("ProgramLog").decode(errors="replace"))
        return result(kind)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _folder() -> Path:
    if chosen := os.environ.get("GNNLAYERS_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gnnlayers").expanduser()


def _architectures() -> list[int]:
    count = ctypes.c_int()
    _nvrtc().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    _nvrtc().nvrtcGetSupportedArchs(known := (ctypes.c_int * count.value)())
    return [*known]


def target_of(capability: int, at_most: int) -> tuple[int, bool]:
    """What to compile for, and whether as PTX, as for a GPU that is newer than NVRTC."""
    architecture = max((known for known in _architectures() if known <= at_most), default=at_most)
    return architecture, architecture != capability


def binary(source: str, architecture: int, as_ptx: bool = False) -> bytes:
    """An entry begins with its digest and appears by a rename, so processes need no lock, and a
    damaged one is made again. Without a folder to write in, each process compiles for itself."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    flags = [*_FLAGS, f"-arch={'compute' if as_ptx else 'sm'}_{architecture}"]
    name = hashlib.sha256(repr((source, flags, _headers(), major.value, minor.value)).encode())
    with contextlib.suppress(OSError, RuntimeError):  # the latter if there is no home
        entry = (_folder() / name.hexdigest()).read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    code = _compile(source, flags, "PTX" if as_ptx else "CUBIN")
    with contextlib.suppress(OSError, RuntimeError):
        _folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=_folder(), suffix=".part", delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, _folder() / name.hexdigest())
    return code


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int, error: type[Exception] = RuntimeError) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise error(f"gnnlayers: CUDA error: {(text.value or b'').decode()}")


def _bind_context(device: int) -> None:
    """A new thread, as autograd's, has none until torch launches something."""
    driver, context = _driver(), ctypes.c_void_p()
    _check(driver.cuCtxGetCurrent(ctypes.byref(context)))
    if not context:
        _check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
        _check(driver.cuCtxSetCurrent(context))


@functools.cache
def _loaded(source: str, device: int) -> Any:
    """The module, or why there is none, so that a failure too takes its time only once."""
    major, minor = torch.cuda.get_device_capability(device)
    try:
        module, target = ctypes.c_void_p(), target_of(10 * major + minor, core.capability(device))
        _check(
            _driver().cuModuleLoadData(ctypes.byref(module), binary(source, *target)), CompileError
        )
    except (CompileError, OSError, KeyError) as error:
        return str(error)
    return module


@functools.cache
def _function(source: str, name: str, device: int) -> Any:
    if isinstance(module := _loaded(source, device), str):
        raise CompileError(module)
    function = ctypes.c_void_p()
    _check(_driver().cuModuleGetFunction(ctypes.byref(function), module, name.encode()))
    return function


def launch(
    source: str, name: str, device: int, grid: tuple[int, int], threads: int, words: list[int]
) -> None:
    """On the current stream. The kernel's one argument is a struct of these 64-bit words."""
    if device != modes.current_device():
        with torch.cuda.device(device):
            return launch(source, name, device, grid, threads, words)
    _bind_context(device)
    function, packed = _function(source, name, device), array.array("q", words)
    arguments = ctypes.byref(ctypes.c_void_p(packed.buffer_info()[0]))
    stream = ctypes.c_void_p(modes.current_stream(device))
    _check(_driver().cuLaunchKernel(function, *grid, 1, threads, 1, 1, 0, stream, arguments, None))
