"""Importing, instruction sets, missing modules, threads and forks."""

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

from support import assert_near, awkward_graph, run_python, tracked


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


def test_info_names_versions_and_devices():
    report = _info.report()
    assert metadata.version("gnnlayers") == gnnlayers.__version__
    for expected in (torch.__version__, modules.module_for("cpu").instruction_set(), "CUDA build"):
        assert expected in report
    assert report.count("compiled kernels") == 1 + torch.cuda.device_count()


@pytest.mark.parametrize("limit", ["baseline", "avx2"])
def test_the_narrower_instruction_sets_pass_the_kernel_tests(limit, monkeypatch):
    monkeypatch.setenv("GNNLAYERS_CPU_ISA", limit)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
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
    done = subprocess.run([command[0], "-P", *command[1:]], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_without_the_module_the_reference_runs_and_warns_once(tmp_path):
    code = """
        import sys, warnings, torch
        sys.modules["gnnlayers._backend._cpu"] = None
        from gnnlayers.ops import gather_mm

        def run():
            return gather_mm(torch.ones(2, 3), torch.ones(2, 3, 1), idx_b=torch.tensor([1, 0]))

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outs = [run().tolist(), torch.compile(run, fullgraph=True, backend="eager")().tolist()]
        messages = [str(warning.message) for warning in caught]
        print(outs, [message.split("; ")[1] for message in messages if "gnnlayers" in message])
    """
    expected = "[[[3.0], [3.0]], [[3.0], [3.0]]] ['reinstall gnnlayers with a C++ compiler']"
    assert run_python(code, tmp_path) == expected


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

    before, expected = torch.get_num_threads(), tracked(step)
    try:
        for threads in (1, 7):
            torch.set_num_threads(threads)
            gnnlayers.clear_cache()
            for actual, right in zip(step(), expected, strict=True):
                assert_near(actual, right)
    finally:
        torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_op_finishes_in_a_forked_worker_after_the_parent_ran_one():
    keys = torch.randint(1000, (200_000,))

    def sort(_):
        return gnnlayers.ops.index_sort(keys)[1]

    expected = sort(None)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    (result,) = torch.utils.data.DataLoader([0], collate_fn=sort, **options)
    assert torch.equal(result, expected)
