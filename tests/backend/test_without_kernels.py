"""An install of pure Python, or a device that no module serves."""

import warnings
from collections import Counter

import pytest
import torch
import torch_geometric.nn
from torch.profiler import ProfilerActivity, profile

import gnnlayers
from gnnlayers._backend import SERVED, modules

from layers import each_drop_in, inputs, ours, pygs
from support import leaf, run_python


@pytest.fixture(autouse=True)
def _unserved(monkeypatch, lenient):
    monkeypatch.setattr(modules, "_probe", lambda _: "a test says so")
    SERVED.clear()


def _work(module, arguments):
    """The result, and the ops of both directions that read a tensor of some size."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as found:
        (out := module(*arguments)).sum().backward()
    events = [e for e in found.events() if e.name.startswith("aten::") and any(e.input_shapes)]
    return out, Counter(e.name for e in events if e.name not in ("aten::to", "aten::resolve_neg"))


def _assert_same_work(module, stock, make_arguments):
    with pytest.warns(gnnlayers.FallbackWarning, match="a test says so"):
        out, work = _work(module, make_arguments())
    expected, pygs_work = _work(stock, make_arguments())
    torch.testing.assert_close(out, expected)
    assert work == pygs_work


@each_drop_in
def test_a_layer_does_pygs_work_and_no_more(name, device):
    given = inputs(device)

    def arguments():
        given.x.grad = given.edge_attr.grad = None
        return given

    _assert_same_work(ours(name, device), pygs(name, device), arguments)


@pytest.mark.parametrize("name", ["GraphNorm", "InstanceNorm", "LayerNorm", "global_max_pool"])
def test_so_do_the_norms_and_the_pooling(name, device):
    x, batch = leaf(30, 4, device=device), torch.arange(30, device=device) // 8
    found = [getattr(family, name) for family in (gnnlayers.nn, torch_geometric.nn)]
    found = [each(4).to(device, x.dtype) if isinstance(each, type) else each for each in found]
    _assert_same_work(*found, lambda: (x.detach().requires_grad_(), batch))


def test_a_captured_step_just_runs(device):
    model, x = torch.nn.BatchNorm1d(4).to(device), torch.randn(9, 4, device=device)
    step = gnnlayers.capture(model, pad=True)(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outs = [step(x[:rows]) for rows in (9, 8, 7, 8)]
    assert ["needs the kernels" in str(each.message) for each in caught] == [True]
    torch.testing.assert_close(outs[-1], model(x[:8]))


def test_without_the_module_an_op_runs_its_reference_and_warns_once(tmp_path):
    code = """
        import sys, warnings, torch
        sys.modules["gnnlayers._backend._cpu"] = None
        from gnnlayers.ops import gather_mm

        def run():
            return gather_mm(torch.ones(2, 3), torch.ones(2, 3, 1), idx_b=torch.tensor([1, 0]))

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outs = [run().tolist(), torch.compile(run, fullgraph=True, backend="eager")().tolist()]
        messages = [str(each.message) for each in caught if "gnnlayers" in str(each.message)]
        print(outs, ["install GCC or Clang" in message for message in messages])
    """
    assert run_python(code, tmp_path) == "[[[3.0], [3.0]], [[3.0], [3.0]]] [True]"


def test_without_the_module_the_loaders_work(tmp_path):
    code = """
        import sys, torch
        sys.modules["gnnlayers._backend._cpu"] = sys.modules["gnnlayers._backend._cuda"] = None
        from torch_geometric.data import Data
        from gnnlayers.loader import DataLoader, LinkNeighborLoader, NeighborLoader

        ring = Data(torch.eye(6), torch.stack([torch.arange(6), torch.arange(6).roll(1)]))
        loaders = DataLoader([ring] * 2, 2), NeighborLoader(ring, [1, 1])
        print([next(iter(each)).num_edges for each in (*loaders, LinkNeighborLoader(ring, [1]))])
    """
    assert run_python(code, tmp_path) == "[12, 2, 2]"
