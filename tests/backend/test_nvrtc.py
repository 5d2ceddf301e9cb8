"""The CUDA row loop takes a functor that is generated at run time, with no toolkit and no GPU."""

import ctypes
from importlib import metadata
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"
SOURCE = """
#include "cuda/spmm.cuh"
using namespace gnnlayers;
using namespace gnnlayers::cuda;
struct Generated {
  GNN_FORMULA of(W lhs, W rhs) { return lhs * lhs + rhs; }
  GNN_FORMULA d_lhs(W grad, W lhs, W) { return 2 * lhs * grad; }
  GNN_FORMULA d_rhs(W grad, W, W) { return grad; }
};
"""
KERNEL = b"spmm_chunks<EdgeReader<float, Packed<4>, Generated, Masking::kNone>, Sum>"


def compiled(source):
    """NVRTC's log, and the PTX."""
    try:
        files = metadata.files("nvidia-cuda-nvrtc")
    except metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvrtc")
    paths = {file.name.split(".so")[0]: file.locate() for file in files}
    ctypes.CDLL(paths["libnvrtc-builtins"])
    nvrtc, program = ctypes.CDLL(paths["libnvrtc"]), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"generated.cu", 0, None, None)
    nvrtc.nvrtcAddNameExpression(program, KERNEL)
    flags = [b"-std=c++17", b"-default-device", b"-arch=compute_80", f"-I{CSRC}".encode()]
    nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))

    def text(kind):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.value.decode()

    found = text("ProgramLog"), text("PTX")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return found


def test_a_generated_functor_compiles_into_spmm():
    log, ptx = compiled(SOURCE)
    assert "error" not in log
    assert ".entry" in ptx
    assert "Generated" in ptx


def test_the_hosts_standard_library_would_be_seen():
    log, ptx = compiled("#include <cstdint>\n" + SOURCE)
    assert "cstdint" in log
    assert not ptx
