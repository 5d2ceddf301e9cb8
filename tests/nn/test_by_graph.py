"""Pooling, and the norms by graph."""

import contextlib
import copy
import pickle
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from gnnlayers import FallbackError, accelerate, nn, restore
from gnnlayers.graph import CSR, Groups, note_groups

from support import (
    DEVICES,
    TOLERANCE,
    assert_differentiable_twice,
    assert_matches_formula,
    leaf,
    native_calls,
    needs_cuda,
    no_syncs,
    on_grid,
    opcheck_calls,
    poison,
    reduce_groups,
)

POOLS = {"sum": "global_add_pool", "mean": "global_mean_pool", "max": "global_max_pool"}
EPS = 1e-5


def standardized(d, axes):
    return d / (d.square().mean(axes, keepdim=True) + EPS).sqrt()


def affine(layer, x):
    return x if layer.weight is None else x * layer.weight + layer.bias


def pair_norm(layer, x):
    d = x - x.mean(0)
    lengths = d.square().sum(1, keepdim=True)
    if layer.scale_individually:
        return 2 * d / (EPS + d.norm(dim=1, keepdim=True))
    return 2 * d / (EPS + lengths.mean()).sqrt()


# Each one's formula for the rows of one graph.
FORMULAS = {
    "GraphNorm": lambda layer, x: affine(layer, standardized(x - layer.mean_scale * x.mean(0), 0)),
    "InstanceNorm": lambda layer, x: affine(layer, standardized(x - x.mean(0), 0)),
    "LayerNorm": lambda layer, x: affine(layer, standardized(x - x.mean(), (0, 1))),
    "PairNorm": pair_norm,
    "GraphSizeNorm": lambda layer, x: x / max(len(x), 1) ** 0.5,
    "MeanSubtractionNorm": lambda layer, x: x - x.mean(0),
}
NORMS = {
    "graph": lambda family, width: family.GraphNorm(width),
    "instance": lambda family, width: family.InstanceNorm(width),
    "tracked": lambda family, width: family.InstanceNorm(width, EPS, 0.3, True, True),
    "layer": lambda family, width: family.LayerNorm(width),
    "bare layer": lambda family, width: family.LayerNorm(width, affine=False),
    "pair": lambda family, width: family.PairNorm(2),
    "each pair": lambda family, width: family.PairNorm(2, scale_individually=True),
    "size": lambda family, width: family.GraphSizeNorm(),
    "mean": lambda family, width: family.MeanSubtractionNorm(),
}

each_norm = pytest.mark.parametrize("name", NORMS)
each_pool = pytest.mark.parametrize("reduce", POOLS)


def norm(name, width, device, family=nn, dtype=torch.float64):
    layer, generator = NORMS[name](family, width), torch.Generator().manual_seed(1)
    for parameter in layer.parameters():
        parameter.data.uniform_(0.5, 1.5, generator=generator)
    return layer.to(device, dtype)


def batch_of(sizes, device, shuffled=True):
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return (batch[torch.randperm(len(batch))] if shuffled else batch).to(device)


def by_formula(layer, x, batch):
    out = x * 0
    for graph in batch.unique():
        rows = (batch == graph).nonzero()[:, 0]
        out = out.index_copy(0, rows, FORMULAS[type(layer).__name__](layer, x[rows]))
    return out


def results(call, layer, x, upstream):
    x = x.detach().requires_grad_()
    poison(x.device)
    out = call(x)
    poison(x.device)
    grads = torch.autograd.grad(out, [x, *layer.parameters()], upstream, materialize_grads=True)
    return [out, *grads, *(buffer.detach().clone() for buffer in layer.buffers())]


@each_norm
@pytest.mark.parametrize("longest", [40, 900])
def test_a_norm_follows_its_formula(device, dtype, route, name, longest, request):
    batch, layer = batch_of([5, 0, longest, 9, 23, 0], device), norm(name, 70, device, dtype=dtype)
    x, upstream = (leaf(len(batch), 70, device=device, dtype=dtype) for _ in range(2))
    with native_calls("graph_norm") as calls:
        found = results(lambda x: layer(x, batch, 6), layer, x, upstream)
    assert len(calls) == 2 * (name != "size" and request.node.callspec.params["route"] == "kernel")
    exact = copy.deepcopy(layer).double()
    expected = results(
        partial(by_formula, exact, batch=batch), exact, x.double(), upstream.double()
    )
    for ours, right in list(zip(found, expected, strict=True))[: 2 + len([*layer.parameters()])]:
        assert ours.dtype == dtype
        assert (ours - right).abs().max() <= TOLERANCE[dtype] * right.abs().max()


@settings(max_examples=60)
@given(
    name=st.sampled_from(list(NORMS)),
    sizes=st.lists(st.integers(0, 20), min_size=1, max_size=5),
    width=st.sampled_from([1, 3, 32, 33, 300]),
    device=st.sampled_from(DEVICES),
    shuffled=st.booleans(),
)
def test_a_norm_is_pygs(name, sizes, width, device, shuffled):
    batch, found = batch_of([*sizes, 2], device, shuffled), []
    x, upstream = (torch.randn(width, len(batch)).to(device).double().T for _ in range(2))
    for family in nn, pyg:
        layer = norm(name, width, device, family)
        for training in True, True, False:
            call = partial(layer.train(training), batch=batch)
            found.append(results(call, layer, x, upstream))
            layer._buffers.update({key: value.detach() for key, value in layer.named_buffers()})
    torch.testing.assert_close(found[:3], found[3:])


@each_norm
def test_a_large_mean_and_long_graphs(device, name):
    batch, layer = batch_of([9000, 7000], device), norm(name, 4, device, dtype=torch.float32)
    x, exact = torch.randn(len(batch), 4, device=device) + 100, copy.deepcopy(layer).double()
    expected = by_formula(exact, x.double(), batch)
    torch.testing.assert_close(layer(x, batch).double(), expected, rtol=0, atol=0.02)


@each_norm
def test_a_norm_has_a_second_derivative(device, name):
    batch, layer = batch_of([3, 0, 4], device), norm(name, 3, device)
    names = [key for key, _ in layer.named_parameters()]

    def call(x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), (x, batch))

    x = leaf(7, 3, device=device, dtype=torch.float64)
    assert_differentiable_twice(call, x, *layer.parameters())


class Passive(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "it reads a value"
        return op(*args, **(kwargs or {}))


class Pool(torch.nn.Module):
    def __init__(self, reduce):
        super().__init__()
        self.forward = getattr(nn, POOLS[reduce])


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("name", [*NORMS, "running", *(f"{reduce} pool" for reduce in POOLS)])
def test_dropped_rows_reach_nothing(device, name, again, monkeypatch):
    def make():
        if name.endswith("pool"):
            return Pool(name.split()[0])
        return norm("tracked", 5, device).eval() if name == "running" else norm(name, 5, device)

    def step(layer, x, batch, upstream):
        poison(device)
        out = layer(x := x.detach().requires_grad_(), batch)
        inputs = [x, *layer.parameters()]
        grads = torch.autograd.grad(out, inputs, upstream[: len(out)], create_graph=again)
        return [out, *grads, *layer.buffers()]

    batch = batch_of([4, 0, 6, 0], device, shuffled=False)
    x, upstream = (torch.randn(10, 5, device=device).double() for _ in range(2))
    note_groups(batch, Groups(4, 2))
    expected = step(make(), x, batch, upstream)

    def dropping(name, index, shape, rows, device):
        return CSR.of_index(index.int(), rows)

    def padded(tensor, value):
        return torch.cat([tensor, tensor.new_full((40, *tensor.shape[1:]), value)])

    monkeypatch.setattr("gnnlayers.nn._by_graph.index_csr", dropping)
    note_groups(batch := padded(batch, -1), Groups(4, 2))
    layer, x, upstream = make(), padded(x, torch.nan), padded(upstream, torch.nan)
    with Passive():
        found = step(layer, x, batch, upstream)
    expected = [padded(t, 0) if t.shape == (10, 5) else t for t in expected]
    torch.testing.assert_close(found, expected)


@each_norm
def test_accelerate_converts_a_norm(device, name):
    stock, batch = norm(name, 4, device, pyg).eval(), batch_of([3, 5], device)
    layer, x = accelerate(copy.deepcopy(stock)), torch.randn(8, 4, device=device).double()
    assert type(layer) is getattr(nn, type(stock).__name__)
    assert (repr(layer), layer.state_dict().keys()) == (repr(stock), stock.state_dict().keys())
    for version in layer, pickle.loads(pickle.dumps(layer)), torch.jit.script(layer):
        torch.testing.assert_close(version(x, batch), stock(x, batch))
        torch.testing.assert_close(version(x), stock(x))
    assert type(restore(layer)) is type(stock)


@each_norm
def test_a_norms_tensors_may_be_edited(device, name):
    batch, x, found = batch_of([3, 5], device), leaf(8, 4, device=device, dtype=torch.float64), []
    for family, edits in (nn, True), (pyg, False):
        out = norm(name, 4, device, family)(h := x * 2, batch)
        out = out.mul_(2) + h.add_(1) if edits else out * 2 + h + 1
        found.append(torch.autograd.grad(out.square().sum(), x))
    torch.testing.assert_close(*found)


def test_odd_settings_and_inputs(device, lenient):
    batch, x = batch_of([3, 5], device), torch.randn(8, 4, device=device)
    learned = torch.nn.Parameter(torch.tensor(3.0))
    for make in (
        lambda family: family.LayerNorm(4, mode="node"),
        lambda family: family.LayerNorm(1),
        lambda family: family.PairNorm(copy.deepcopy(learned)),
        lambda family: family.GraphNorm(4).double(),
    ):
        torch.testing.assert_close(make(nn).to(device)(x, batch), make(pyg).to(device)(x, batch))
    with torch.autocast(device, torch.bfloat16):
        assert nn.GraphNorm(4).to(device)(x.bfloat16(), batch).dtype == torch.float32
    with pytest.warns(UserWarning, match="two axes"):
        out = nn.MeanSubtractionNorm()(x[:, 0], batch)
    torch.testing.assert_close(out, pyg.MeanSubtractionNorm()(x[:, 0], batch))


@each_norm
@pytest.mark.parametrize("size", [None, 2])
def test_a_batch_without_nodes(device, name, size):
    layer, x = norm(name, 4, device), torch.zeros(0, 4, device=device).double()
    out, *others = results(lambda x: layer(x, batch_of([0], device), size), layer, x, x)
    assert out.shape == (0, 4)
    assert all(tensor.isfinite().all() for tensor in others)
    assert not any(grad.any() for grad in others[: 1 + len([*layer.parameters()])])


@each_pool
def test_a_pool_follows_its_formula(device, dtype, reduce):
    batch, pool = batch_of([5, 0, 300, 1, 0], device), getattr(nn, POOLS[reduce])
    x = on_grid(len(batch), 6, device=device, dtype=dtype)
    with native_calls("spmm") as calls:
        formula = partial(reduce_groups, index=batch, groups=5, reducer=reduce)
        assert_matches_formula(lambda x: pool(x, batch, 5), formula, x)
    assert calls


@each_pool
@pytest.mark.filterwarnings("ignore:The usage of")
@pytest.mark.parametrize("shape", [(8,), (8, 3), (2, 8, 3), (2, 1, 8, 3)])
def test_a_pool_is_pygs(device, reduce, shape):
    x, batch = leaf(*shape, device=device), batch_of([3, 0, 5], device)
    for arguments in (batch,), (batch.int(), 4), (None,):
        outs = [getattr(nn, POOLS[reduce])(x, *arguments)]
        index = None if arguments[0] is None else batch
        outs.append(getattr(pyg, POOLS[reduce])(x, index, *arguments[1:]))
        torch.testing.assert_close(*[(o, torch.autograd.grad(o.square().sum(), x)) for o in outs])


class Readout(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GraphNorm(4)

    def forward(self, x, batch):
        return nn.global_max_pool(self.norm(x, batch, 2), batch, 2)


def test_torchs_tracers(device, fresh_compiler):
    model, x, batch = Readout().to(device), leaf(8, 4, device=device), batch_of([3, 5], device)
    expected = model(x, batch)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for version in (
        compiled,
        torch.jit.script(model),
        torch.export.export(model, (x, batch)).module(),
    ):
        out = version(x, batch)
        grads = [torch.autograd.grad(o.sum(), x, retain_graph=True) for o in (out, expected)]
        torch.testing.assert_close((out, grads[0]), (expected, grads[1]))


def test_the_ops_pass_opcheck(device):
    layer, x, batch = norm("graph", 4, device), leaf(8, 4, device=device), batch_of([3, 5], device)
    checked = opcheck_calls(lambda: layer(x, batch, 2).sum().backward())
    assert {"graph_norm", "graph_norm_backward"} <= checked


@needs_cuda
@each_norm
def test_a_known_batch_vector_costs_no_sync(name):
    layer, x = norm(name, 4, "cuda"), leaf(8, 4, device="cuda", dtype=torch.float64)
    note_groups(batch := batch_of([3, 5, 0], "cuda"), Groups(3, 1))
    for waits in contextlib.nullcontext(), no_syncs():
        with waits:
            (out := nn.global_add_pool(layer(x, batch), batch)).sum().backward()
    assert len(out) == 3


def test_bad_arguments_are_named(device):
    x, batch = torch.randn(8, 4, device=device), batch_of([3, 5], device)
    layer = nn.GraphNorm(4).to(device)
    for call in layer, nn.global_add_pool:
        with pytest.raises(ValueError, match=r"batch must have shape \[8\]"):
            call(x, batch[1:])
        with pytest.raises(ValueError, match="batch must hold integers"):
            call(x, batch.float())
        with pytest.raises(IndexError, match=r"batch must lie in \[0, 1\), got 1"):
            call(x, batch, 1)
        with pytest.raises(IndexError, match=r"batch must lie in \[0, 1\), got -1"):
            call(x, batch - 1)
        with pytest.raises(TypeError, match="size must be an integer"):
            call(x, batch, 2.5)
        with pytest.raises(TypeError, match="x must be a tensor"):
            call([1.0], batch)
        with pytest.raises(FallbackError, match="not floating-point"):
            call(x.long(), batch)
    with pytest.raises(ValueError, match=r"x must have shape \[\*, 4\]"):
        layer(x[:, :3], batch)
