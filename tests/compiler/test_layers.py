"""Users' layers keep their habits, their files and PyTorch's features."""

import copy
import gc
import io
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch_geometric import nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import scatter

import gnnlayers
from gnnlayers._compiler import Route, noting

from support import peak_bytes
from tracing import (
    NODES,
    WIDTH,
    Difference,
    Layer,
    arguments,
    assert_follows_pyg,
    edges_with_a_hub,
    leaf,
    results,
)


def gated(s, i, j, e, _):
    return (i + j + e).sigmoid() * s.lin(j)


def column(*values, device):
    return torch.tensor(values, dtype=torch.float64, device=device)[:, None]


def test_a_pair_of_features_keeps_its_order(device):
    a, b = column(1, 2, device=device), column(10, 20, 40, device=device)
    layer = gnnlayers.accelerate(Difference())
    out = layer((a, b), torch.tensor([[0, 0, 1], [0, 2, 1]], device=device))
    assert out.flatten().tolist() == [-9, -18, -39]
    edge_index = torch.tensor([[0, 0], [0, 1]], device=device)
    assert assert_follows_pyg(Difference(flow="target_to_source"), ((a, b[:2]), edge_index)).names


class Pairs(pyg.MessagePassing):
    dropout = 0.0

    def forward(self, x, edge_index):
        self.w = self.edge_updater(edge_index, x=x)
        return self.propagate(edge_index, x=x, w=self.w)

    def edge_update(self, x_i, x_j):
        return x_j - x_i

    def message(self, x_j, w):
        self.kept = [w * x_j]
        return F.dropout(x_j, self.dropout, self.training), self.kept[0]

    def aggregate(self, inputs, index, dim_size):
        return [
            scatter(m, index, 0, dim_size, how)
            for m, how in zip(inputs, ("mean", "max"), strict=True)
        ]


def test_tuples_edge_updates_and_kept_values(device):
    layer, x = gnnlayers.accelerate(Pairs()), column(1, 2, 4, device=device).requires_grad_()
    mean, most = layer(x, torch.tensor([[1, 2, 0], [2, 0, 2]], device=device))
    assert (mean.flatten().tolist(), most.flatten().tolist()) == ([4, 0, 1.5], [12, 0, -3])
    assert type(layer.w) is type(layer.kept[0]) is torch.Tensor
    assert layer.w.flatten().tolist() == [-2, 3, -3]
    assert torch.autograd.grad(layer.kept[0].sum(), x)[0].flatten().tolist() == [-6, 0, 4]


def test_each_edge_has_its_own_draw(device):
    layer, x = gnnlayers.accelerate(Pairs()), column(1, 0, device=device).requires_grad_()
    layer.dropout, edge_index = 0.5, torch.tensor([[0], [1]], device=device).repeat(1, 1000)
    total = layer(x, edge_index)[0].sum() * 1000
    assert 850 < total < 1150
    assert torch.autograd.grad(total, x)[0][0].item() == pytest.approx(total.item())
    assert layer.eval()(x, edge_index)[0].sum().item() == 1


def test_a_node_without_edges_puts_no_nan_into_a_gradient(device):
    x, edge_index, e = arguments(device)
    with torch.no_grad():
        x[-1], x[-2] = torch.nan, 0
    layer = Layer(lambda s, i, j, e, _: s.lin(j.abs().sqrt()) + s.wide(torch.cat([i, j, e], 1)))
    assert "rewrite" in assert_follows_pyg(layer.to(device), (x, edge_index, e)).rungs


def test_inputs_and_results_may_be_edited_afterwards(device):
    class Residual(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = torch.nn.ModuleList(Layer(gated, aggr) for aggr in ("sum", "max"))

        def forward(self, x, edge_index, e):
            x, e = x * 1, e * 1
            x += self.convs[0](x, edge_index, e).mul_(2)
            e += 1
            return x + self.convs[1](x, edge_index, e)

    assert_follows_pyg(Residual().to(device), arguments(device))


def test_an_axis_before_the_nodes(device):
    x = leaf(3, NODES, WIDTH, device=device)
    layer = pyg.GraphConv(WIDTH, WIDTH, "max").double().to(device)
    assert assert_follows_pyg(layer, (x, edges_with_a_hub(device))).rungs >= {"store"}


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_types_are_as_near_as_pygs(device, half, autocast):
    layer = Layer(lambda s, i, j, e, _: s.lin(F.silu(s.lin(i) + j * e)), "mean").to(device)
    given, dtype = arguments(device), torch.float32 if autocast else half
    exact = results(layer, given)
    given = [t.detach().to(dtype).requires_grad_() if t.is_floating_point() else t for t in given]
    with torch.autocast(device, half, enabled=autocast):
        plain = results(layer.to(dtype), given)
        ours = results(gnnlayers.accelerate(layer), given)
    for own, theirs, right in zip(ours, plain, exact, strict=True):
        assert own.dtype == theirs.dtype
        assert (own - right).norm() <= 2 * (theirs - right).norm() + 1e-2 * right.norm()


def test_results_repeat_bit_for_bit(device):
    layer = gnnlayers.accelerate(Layer(gated).float().to(device))
    given = arguments(device, dtype=torch.float32)
    assert all(map(torch.equal, results(layer, given), results(layer, given)))


def test_no_message_is_saved(device):
    layer, (x, edge_index, e), sizes = Layer(gated).to(device), arguments(device), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()), lambda _: None
    ):
        gnnlayers.accelerate(layer)(x, edge_index, e)
    assert [size for size in sizes if size > NODES * WIDTH] == [e.numel()]


def test_a_bad_edge_is_named(device):
    x, edge_index, e = arguments(device)
    edge_index[0, 5] = NODES
    with pytest.raises(IndexError, match=r"edge_index.*must lie in \[0, 40\)"):
        gnnlayers.accelerate(Layer(lambda s, i, j, e, _: (i + j).sin()).to(device))(
            x, edge_index, e
        )


def rungs_of(layer, *given):
    with noting(route := Route()):
        layer(*given)
    return route.rungs


def test_copies_pickles_and_restore(tmp_path):
    stock, given = pyg.ResGatedGraphConv(WIDTH, WIDTH).double(), arguments("cpu")[:2]
    layer = gnnlayers.accelerate(copy.deepcopy(stock))
    assert (repr(layer), [*layer.state_dict()]) == (repr(stock), [*stock.state_dict()])
    assert isinstance(layer, pyg.ResGatedGraphConv)
    assert rungs_of(type(layer)(WIDTH, WIDTH).double(), *given) == {"generate"}
    for other in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        gnnlayers.accelerate(layer),
    ):
        assert type(other) is type(layer)
        assert rungs_of(other, *given) == {"generate"}

    torch.save((layer, given, stock(*given)), tmp_path / "layer.pt")
    code = "import sys, torch; f, x, y = torch.load(sys.argv[1], weights_only=False)"
    code += "; assert torch.allclose(f(*x), y)"
    subprocess.run([sys.executable, "-c", code, "layer.pt"], cwd=tmp_path, check=True)
    assert type(gnnlayers.restore(layer)) is pyg.ResGatedGraphConv
    assert b"gnnlayers" not in pickle.dumps(layer)


def test_hooks_see_real_messages(device):
    layer, seen = Layer(gated).to(device), []
    layer.lin.register_full_backward_hook(lambda module, given, grads: (given[0] * 2,))
    assert_follows_pyg(layer, arguments(device))
    layer.register_message_forward_hook(lambda module, given, out: seen.append(type(out)))
    assert not assert_follows_pyg(layer, arguments(device)).rungs
    assert seen == [torch.Tensor] * 2


class Forces(Difference):
    def message(self, x_i, x_j):
        offset = x_j - x_i
        return torch.autograd.grad(offset.tanh().sum(), offset, create_graph=True)[0]


def test_a_gradient_by_a_message_is_never_lost(device):
    def hooked_late(s, i, j, e, _):
        out = (product := i * j) * e
        product.register_hook(lambda grad: grad * 0)
        return out

    given = arguments(device)
    assert "takes or hooks a gradient" in assert_follows_pyg(Forces(), given[:2]).stop
    with pytest.raises(RuntimeError, match="register_hook is given a message that has been fused"):
        gnnlayers.accelerate(Layer(hooked_late).to(device))(*given)


def test_a_statistic_is_read_before_a_norm_updates_it(device):
    layer = Layer(lambda s, i, j, e, _: i * j - s.norm.running_mean + s.norm(e + 1))
    layer.norm = torch.nn.BatchNorm1d(WIDTH).double()
    assert_follows_pyg(layer.to(device), arguments(device))


def test_an_explanation_is_pygs_and_leaves_the_layer_fast():
    stock, (x, edge_index, _) = pyg.GraphConv(WIDTH, 1), arguments("cpu", dtype=torch.float32)
    ours, masks = gnnlayers.accelerate(copy.deepcopy(stock)), []
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    for layer in stock, ours:
        torch.manual_seed(0)
        explainer = Explainer(layer, GNNExplainer(3), "model", config, edge_mask_type="object")
        masks.append(explainer(x.detach(), edge_index).edge_mask)
    torch.testing.assert_close(masks[1], masks[0])
    assert rungs_of(ours, x, edge_index) == {"match"}


TRANSFORMS = {
    "compile": lambda layer, given: torch.compile(layer, backend="aot_eager", fullgraph=True),
    "export": lambda layer, given: torch.export.export(layer, given).module(),
    "script": lambda layer, given: torch.jit.script(layer),
    "func": lambda layer, given: lambda x, e: torch.func.vjp(lambda x: layer(x, e), x)[0],
    "inference": lambda layer, given: torch.inference_mode()(layer),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_other_tracers_run_under_strict(device, name, fresh_compiler):
    stock, given = pyg.ResGatedGraphConv(WIDTH, WIDTH).double().to(device), arguments(device)[:2]
    changed = TRANSFORMS[name](gnnlayers.accelerate(copy.deepcopy(stock)), given)
    torch.testing.assert_close(changed(*given), stock(*given))
    if name == "script":
        torch.jit.save(changed, io.BytesIO())


@pytest.mark.filterwarnings("ignore::gnnlayers.FallbackWarning")
def test_batched_gradients_run_under_strict():
    stock, (x, edge_index, e) = Layer(gated), arguments("cpu")
    upstream = torch.randn(2, NODES, WIDTH, dtype=torch.float64)
    found, expected = (
        torch.autograd.grad(layer(x, edge_index, e), x, upstream, is_grads_batched=True)
        for layer in (gnnlayers.accelerate(copy.deepcopy(stock)), stock)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
def test_real_messages_skip_the_aggregations_module_unless_it_can_tell(device, monkeypatch, aggr):
    monkeypatch.setattr("gnnlayers.nn._propagate.LEAST_ELEMENTS", {False: 1 << 20, True: 1 << 20})
    stock, given, seen = Layer(gated, aggr).to(device), arguments(device), []
    assert not assert_follows_pyg(stock, given).rungs
    layer = gnnlayers.accelerate(stock)
    with mock.patch.object(pyg.aggr.Aggregation, "__call__") as call:
        layer(*given)
    assert not call.called
    with pytest.raises(ValueError, match="invalid 'dim_size'"):
        layer.aggregate(given[2].cpu(), given[1][1].cpu(), dim_size=2)
    layer.aggr_module.register_forward_hook(lambda *arguments: seen.append(arguments[2]))
    assert layer(*given) is seen[0]


def test_a_cpu_counts_the_narrowest_rows_a_quarter(monkeypatch):
    monkeypatch.setattr("gnnlayers.nn._propagate.LEAST_ELEMENTS", {False: 300})
    layer, x = gnnlayers.accelerate(Difference()), torch.randn(NODES, 4)
    for width, edges, is_fused in (4, 75, True), (3, 399, False), (3, 400, True):
        assert bool(rungs_of(layer, x[:, :width], torch.randint(NODES, (2, edges)))) == is_fused


def test_a_small_graph_is_left_to_pyg(monkeypatch):
    monkeypatch.undo()
    assert not rungs_of(gnnlayers.accelerate(Layer(gated)), *arguments("cpu"))


@pytest.mark.parametrize(
    ("width", "kind", "fused_on"),
    [
        (3, "float32", ()),
        (4, "float32", ("cuda",)),
        (33, "bfloat16", ("cuda",)),
        (33, "float32", ("cpu", "cuda")),
    ],
)
def test_a_rows_cost_decides_whether_it_is_fused(monkeypatch, device, width, kind, fused_on):
    monkeypatch.setattr("gnnlayers.nn._propagate.LEAST_ELEMENTS", {False: 3000, True: 3000})
    x = leaf(NODES, width, device=device, dtype=getattr(torch, kind))
    edge_index = torch.randint(NODES, (2, 100), device=device)
    rungs = rungs_of(gnnlayers.accelerate(Difference()), x, edge_index)
    assert bool(rungs) == (device in fused_on)


def test_a_report_names_routes_and_leaves_the_model(device, capsys):
    layers = [
        pyg.GCNConv(WIDTH, WIDTH),
        pyg.EdgeConv(
            torch.nn.Sequential(torch.nn.Linear(2 * WIDTH, WIDTH), torch.nn.BatchNorm1d(WIDTH))
        ),
    ]
    model = pyg.Sequential("x, edge_index", [(layer, "x, edge_index -> x") for layer in layers]).to(
        device
    )
    given, before = arguments(device, dtype=torch.float32)[:2], copy.deepcopy(model.state_dict())
    generator = torch.get_rng_state()
    first, second = gnnlayers.report(model, *given)
    fused = "match, generate" if device == "cuda" else "match"
    assert (first.route, second.route) == ("kernel", f"rewrite, {fused}, store")
    assert second.stop.startswith("batch_norm at edge_conv.py:")
    assert 0 <= first.difference < 1e-4
    assert second.stop in capsys.readouterr().out
    assert first.ours.mib < first.pyg.mib or device == "cpu"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [type(layer) for layer in layers] == [pyg.GCNConv, pyg.EdgeConv]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(generator, torch.get_rng_state())


def test_a_call_leaves_no_tensor_to_the_garbage_collector():
    layer, given = gnnlayers.accelerate(Layer(gated)), arguments("cpu")
    results(layer, given)
    gc.collect()
    gc.freeze()  # what other tests have left
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        results(layer, given)
        gc.collect()
        assert not [each for each in gc.garbage if isinstance(each, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.unfreeze()
        gc.garbage.clear()


class Normalized(Layer):
    """Two sums and a kept value, all of the same rows."""

    def message(self, x_i, x_j, e):
        self.kept = x_i + x_j + e
        return self.kept.sigmoid()

    def aggregate(self, gate, index, x_j, dim_size):
        total = scatter(gate * x_j * self.gain, index, 0, dim_size)
        return total / (scatter(gate, index, 0, dim_size) + 0.1), vars(self).pop("kept")


def gradients_peak(layer, given, device):
    """In tensors of a row for each edge."""

    def step():
        outs = tree_leaves(layer(*given))
        torch.autograd.grad(outs, [given[2], layer.lin.weight], outs, allow_unused=True)

    return peak_bytes(step, device) / given[2].nbytes


def test_results_of_the_same_rows_share_a_backward(device):
    layer, given = Normalized(None).to(device), arguments(device)
    assert_follows_pyg(layer, given, order=2)
    ours = gnnlayers.accelerate(copy.deepcopy(layer))
    for part in (0, 1):
        outs = ours(*given)[part], layer(*given)[part]
        for _ in range(2):
            found, expected = (
                torch.autograd.grad(out.sin().sum(), given[::2], retain_graph=True) for out in outs
            )
            torch.testing.assert_close(found, expected)
    given = given[0], given[1].repeat(1, 20), given[2].detach().repeat(20, 1).requires_grad_()
    assert gradients_peak(ours, given, device) < 2.9  # the kept value, and one gradient


@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_a_maps_input_is_computed_again(device, aggr):
    layer = Layer(lambda s, i, j, e, _: s.lin((i + j).relu()).tanh(), aggr).to(device)
    (x, edge_index, e), sizes = arguments(device), []
    assert_follows_pyg(layer, (x, edge_index, e), order=2)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()), lambda _: None
    ):
        gnnlayers.accelerate(layer)(x, edge_index, e)
    assert sizes.count(e.numel()) == 1  # the map's result
