"""Importing, instruction sets, threads and forks."""

import subprocess
import sys
import threading
from importlib import metadata
from pathlib import Path

import pytest
import torch

import gnnlayers
from gnnlayers import _info, nn
from gnnlayers._backend import fallback, modules

from support import assert_near, awkward_graph, num_threads, run_python, tracked


def test_importing_the_ops_loads_no_pyg_lightning_or_cuda(tmp_path):
    code = """
        import sys, torch, gnnlayers.ops
        loaded = {"torch_geometric", "lightning", "gnnlayers._backend._cuda"} & set(sys.modules)
        print(loaded or None, torch.cuda.is_initialized())
    """
    assert run_python(code, tmp_path) == "None False"


def test_the_core_links_no_torch():
    contents = Path(modules.module_for("cpu").__file__).read_bytes()
    assert b"libtorch" not in contents
    assert b"libc10" not in contents


def test_the_core_brings_no_openmp_runtime_and_runs_on_torchs():
    contents = Path(modules.module_for("cpu").__file__).read_bytes()
    assert not any(name in contents for name in (b"libgomp", b"libomp", b"libiomp"))
    assert ("torch's threads" in _info.report()) == (sys.platform != "win32")


def test_without_an_openmp_runtime_the_core_starts_threads_of_its_own(tmp_path):
    code = """
        import torch, gnnlayers.ops
        from gnnlayers._backend import modules

        modules._torchs_openmp = lambda: None
        torch.set_num_threads(3)
        keys = torch.randint(1000, (400_000,))
        with gnnlayers.strict():
            print(torch.equal(gnnlayers.ops.index_sort(keys)[1], keys.argsort(stable=True)))
    """
    assert run_python(code, tmp_path) == "True"


def test_info_names_versions_and_devices():
    report = _info.report()
    assert metadata.version("gnnlayers") == gnnlayers.__version__
    for expected in (torch.__version__, modules.module_for("cpu").instruction_set(), "CUDA build"):
        assert expected in report
    assert report.count("compiled kernels") == 1 + torch.cuda.device_count()


@pytest.mark.parametrize(
    ("cuda", "visible", "cure"),
    [(None, "0", "install a build"), ("12.8", "", "unset it"), ("12.8", "0", "for CUDA 12.8")],
)
def test_info_names_the_cure_for_a_missing_gpu(cuda, visible, cure, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: None)
    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert cure in _info.report()


@pytest.mark.parametrize("limit", ["baseline", "avx2"])
def test_the_narrower_instruction_sets_pass_the_kernel_tests(limit, monkeypatch, tmp_path):
    monkeypatch.setenv("GNNLAYERS_CPU_ISA", limit)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = f"""
        from importlib import util

        spec = util.spec_from_file_location("_cpu", {modules.module_for("cpu").__file__!r})
        spec.loader.exec_module(module := util.module_from_spec(spec))
        print(module.instruction_set())
    """
    assert run_python(code, tmp_path) in ("baseline", limit)  # the processor may lack AVX2
    chosen = "formula or half or extremes or any_ or heads"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-k",
        chosen,
        *(Path(__file__).parents[1] / folder for folder in ("primitives", "ops")),
    ]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stdout


def test_strict_holds_for_its_own_thread_and_context():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(fallback.mode.strict))
    thread.start()
    thread.join()
    with gnnlayers.strict(False):
        seen.append(fallback.mode.strict)
    assert seen == [False, False]
    with pytest.raises(gnnlayers.FallbackError, match="this would leave the compiled path: why"):
        fallback.fall_back("this", "why")


def test_the_number_of_threads_changes_nothing_but_rounding():
    conv, x, edges = (
        nn.RGCNConv(64, 64, 5),
        torch.randn(3000, 64),
        awkward_graph("cpu", 3000, 3000, hub=40_000),
    )

    def step():
        out = conv(x, *edges)
        return out, torch.autograd.grad(out.square().sum(), conv.weight)[0]

    expected = tracked(step)
    for threads in (1, 7):
        gnnlayers.clear_cache()
        with num_threads(threads):
            for actual, right in zip(step(), expected, strict=True):
                assert_near(actual, right)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_op_finishes_in_a_forked_worker_after_the_parent_ran_one():
    keys = torch.randint(1000, (200_000,))

    def sort(_):
        return gnnlayers.ops.index_sort(keys)[1]

    expected = sort(None)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    (result,) = torch.utils.data.DataLoader([0], collate_fn=sort, **options)
    assert torch.equal(result, expected)
