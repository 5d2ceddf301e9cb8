"""What a user's code may rely on, beyond what tests/differential draws."""

import copy
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.explain import AttentionExplainer, CaptumExplainer, Explainer, GNNExplainer

import gnnlayers
from gnnlayers import nn

from layers import DROP_INS, each_layer, inputs, ours, pygs
from stock import assert_same, results
from support import run_python

pytestmark = pytest.mark.filterwarnings("ignore::gnnlayers.FallbackWarning")


def test_every_name_of_pygs_is_there():
    names = [name for name in dir(pyg) if not name.startswith("_")]
    own = {*DROP_INS, *nn.norm.__all__, *nn.pool.__all__, "conv", "dense", "norm", "pool"}
    own.add("HeteroConv")
    assert {name for name in names if getattr(nn, name) is not getattr(pyg, name)} == own
    assert {*names} < {*dir(nn)}
    assert (nn.conv.MessagePassing, nn.dense.Linear) == (pyg.MessagePassing, pyg.Linear)
    with pytest.raises(ImportError, match=r"cannot import name 'GCNconv' from 'gnnlayers\.nn'"):
        from gnnlayers.nn import GCNconv  # noqa: F401


class SAGEConv(nn.SAGEConv):
    def forward(self, x, edge_index, scale):
        return self.propagate(edge_index, x=x, scale=scale)

    def message(self, x_j, scale):
        return x_j * scale


class GATConv(nn.GATConv):
    def message(self, x_j, alpha):
        return -x_j * alpha[..., None]


@pytest.mark.usefixtures("lenient")
def test_a_subclass_may_keep_its_parents_name():
    x, edges = torch.tensor([[1.0], [4], [0]]), torch.tensor([[0, 1], [2, 2]])
    assert SAGEConv(1, 1)(x, edges, torch.tensor([[2.0], [3]])).tolist() == [[0], [0], [7]]
    negating, parent = GATConv(1, 3), nn.GATConv(1, 3)
    parent.load_state_dict(negating.state_dict())
    assert_close(negating(x, edges), -parent(x, edges))


class Doubling(nn.SAGEConv):
    def message(self, x_j: torch.Tensor) -> torch.Tensor:
        return 2 * x_j


@pytest.mark.usefixtures("lenient")
def test_a_subclass_is_scripted_with_its_changes():
    layer, (x, edges, *_) = Doubling(8, 4).double(), inputs("cpu")
    assert_close(torch.jit.script(copy.deepcopy(layer))(x, edges), layer(x, edges))


class Renamed(nn.GCNConv):
    pass


def test_a_subclass_that_changes_nothing_is_scripted():
    layer, (x, edges, *_) = Renamed(8, 4).double(), inputs("cpu")
    assert_close(torch.jit.script(copy.deepcopy(layer))(x, edges), layer(x, edges))


@pytest.mark.usefixtures("fresh_compiler")
def test_edits_in_place_inside_a_compiled_function(device):
    model, (x, edges, *_) = ours("GINConv", device, aggr="max"), inputs(device)
    graph = gnnlayers.Graph(edges)

    def step(x):
        h = x * 2
        h += model.layer(h, edges)
        return gnnlayers.ops.edge_softmax(graph, h[edges[0]]).mul_(3).square().sum()

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    assert_close(*(torch.autograd.grad(function(x), x) for function in (compiled, step)))


@pytest.mark.usefixtures("lenient")
def test_a_patch_of_pygs_class_acts(monkeypatch):
    model, stock, given = ours("GINConv", "cpu"), pygs("GINConv", "cpu"), inputs("cpu")
    monkeypatch.setattr(pyg.GINConv, "message", lambda self, x_j: x_j.sin())
    assert_same(results(model, *given), results(stock, *given))


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_that_cannot_run_is_reported(everywhere, lenient):
    conv, (x, edges, *_) = nn.SAGEConv(8, 4).double(), inputs("cpu")
    weight = torch.rand(edges.shape[1])
    expected = conv(x, edges, edge_weight=weight)
    register = (
        register_module_forward_hook if everywhere else conv.aggr_module.register_forward_hook
    )
    with register(lambda *_: None):
        with pytest.warns(gnnlayers.FallbackWarning, match="hooks of aggr_module do not run"):
            assert_close(conv(x, edges, edge_weight=weight), expected)
        with gnnlayers.strict(), pytest.raises(gnnlayers.FallbackError, match="has a hook"):
            conv(x, edges)


@pytest.mark.usefixtures("lenient")
def test_a_trace_takes_what_pygs_code_does_not(device):
    class Weighted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.sage, self.rgcn, self.gat = (
                nn.SAGEConv(8, 8),
                nn.RGCNConv(8, 8, 5),
                nn.GATConv(8, 8),
            )

        def forward(self, x, edges, edge_type, edge_attr):
            x = self.sage(x, edges, edge_weight=edge_attr[:, 0])
            x = self.rgcn(x, edges, edge_type, edge_weight=edge_attr[:, 1])
            return self.gat(torch.stack([x, -x]), edges)

    model, other = Weighted().to(device, torch.float64), inputs(device, 50, 4)[:4]
    with pytest.warns(torch.jit.TracerWarning):
        traced = torch.jit.trace(model, inputs(device)[:4], check_trace=False)
    assert_close(traced(*other), model(*other))


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("converted", [False, True])
def test_explainers_one_after_another(converted, monkeypatch):
    captum = pytest.importorskip("captum") and CaptumExplainer("Saliency")
    model, (x, edges, *_) = pyg.GAT(8, 4, 2, 1).double(), inputs("cpu")
    x, plain = x.detach(), model(x, edges)

    def explain(algorithm):
        task = {"mode": "regression", "task_level": "node", "return_type": "raw"}
        explainer = Explainer(model, algorithm, "model", task, edge_mask_type="object")
        return explainer(x, edges, index=1).edge_mask

    monkeypatch.setattr(pyg.GATConv, "_orig_propagate", pyg.MessagePassing.propagate)
    expected = explain(captum)
    assert expected.any()
    for algorithm in (GNNExplainer(epochs=2), AttentionExplainer()):
        gnnlayers.accelerate(model) if converted else gnnlayers.restore(model)
        explain(algorithm)
        gnnlayers.accelerate(model)
        assert_close(explain(captum), expected)
    with gnnlayers.strict():
        assert_close(model(x, edges), plain)


def test_a_gin_takes_sparse_features_for_its_targets(device):
    conv, (x, edges, *_) = ours("GINConv", device).layer, inputs(device)
    assert_close(conv((x, x.to_sparse()), edges), conv(x, edges))


def test_a_layer_with_a_shared_child_exports_on_the_kernels(device):
    model, given = ours("GATv2Conv", device, share_weights=True), inputs(device)
    assert_close(torch.export.export(model, tuple(given)).module()(*given), model(*given))


def test_selective_checkpointing_may_keep_a_sages_products(device):
    model, given = ours("SAGEConv", device), inputs(device)
    kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = partial(create_selective_checkpoint_contexts, kept)
    out = checkpoint(lambda: model(*given).sin(), use_reentrant=False, context_fn=contexts)
    assert_close(*(torch.autograd.grad(t.sum(), given.x) for t in (out, model(*given).sin())))


def test_what_a_hook_kept_of_an_hgts_child_stays_as_it_was():
    model, kept = ours("HGTConv", "cpu"), []
    model.layer.out_lin.register_forward_hook(lambda module, args, out: kept.extend([out, {**out}]))
    model(*inputs("cpu"))
    assert kept[0]["node"] is kept[1]["node"]


def test_a_lazy_hetero_linear_saves_and_loads(device):
    x, types = torch.randn(9, 3, device=device), torch.randint(2, (9,), device=device)
    trained, fresh = (nn.HeteroLinear(-1, 4, 2).to(device) for _ in range(2))
    fresh.load_state_dict(trained.state_dict())
    out = trained(x, types)
    fresh.load_state_dict(trained.state_dict())
    assert repr(fresh) == repr(trained)
    assert torch.equal(fresh(x, types), out)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_asking_for_the_weights_changes_no_bit(device, name):
    conv, given = (
        ours(name, device, torch.float32, dropout=0.3).layer,
        inputs(device, dtype=torch.float32),
    )
    torch.manual_seed(0)
    out, _ = conv(given.x, given.edges, return_attention_weights=True)
    torch.manual_seed(0)
    assert torch.equal(out, conv(given.x, given.edges))


@pytest.mark.parametrize("slope", [-0.5, 0.0, 0.2, 1.0, 1.5])
def test_gatv2_gives_no_weight_to_a_score_of_minus_infinity(device, slope):
    options = {"edge_dim": 1, "negative_slope": slope, "add_self_loops": False}
    conv = nn.GATv2Conv(2, 1, **options).to(device)
    conv.att.data.fill_(-1)
    conv.lin_edge.weight.data.fill_(1)
    given = torch.ones(3, 2), torch.tensor([[0, 1], [2, 2]]), torch.tensor([[torch.inf], [1.0]])
    out, (_, weights) = conv(*(t.to(device) for t in given), return_attention_weights=True)
    assert weights.tolist() == [[0], [1]]
    assert out.isfinite().all()


@pytest.mark.parametrize("root_weight", [True, False])
def test_an_rgcns_flops_are_those_of_its_pairs_and_its_root(device, root_weight):
    conv = nn.RGCNConv(3, 4, 2, root_weight=root_weight).to(device)
    x = torch.ones(5, 3, device=device, requires_grad=True)
    edges, types = torch.tensor([[0, 1, 2], [1, 2, 2]]), torch.tensor([0, 1, 0])
    with FlopCounterMode(display=False) as counter:
        conv(x, edges.to(device), types.to(device)).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * (3 + 5 * root_weight) * 3 * 4


@each_layer
def test_a_result_is_no_view(device, name):
    model = ours(name, device, **{"layer_norm": True} if name.startswith("General") else {})
    out = model.layer(*model.arguments(*inputs(device)))
    assert (out["node"] if isinstance(out, dict) else out)._base is None


def test_fsdp_shards_every_layer(device, tmp_path, request):
    """In two processes, or one with a GPU. Results are edited in place, as views must not be."""
    code = f"""
        import sys, torch, torch.distributed as dist
        sys.path.append({str(request.path.parents[1])!r})
        from torch.distributed.fsdp import fully_shard
        import gnnlayers
        from layers import LAYERS, inputs, ours

        DEVICE, RANKS = {device!r}, {1 if device == "cuda" else 2}

        def gradients(model, given):
            for _ in range(2):
                out = model.layer(*model.arguments(*given))
                out = out["node"] if isinstance(out, dict) else out
                out.mul_(3).sin().sum().backward()
            return [p.grad for p in model.parameters() if p.grad is not None]

        def work(rank):
            backend = "nccl" if DEVICE == "cuda" else "gloo"
            dist.init_process_group(backend, "file://{tmp_path}/store", rank=rank, world_size=RANKS)
            mesh = dist.init_device_mesh(DEVICE, (RANKS,))
            for name in LAYERS:
                for children in (False, True):
                    options = {{"activation": None}} if name.startswith("General") else {{}}
                    model, given = ours(name, DEVICE, **options), inputs(DEVICE)
                    expected = gradients(ours(name, DEVICE, **options), given)
                    for child in model.layer.children() if children else ():
                        if type(child).__name__ == "Linear" and name != "GeneralizedRelationalConv":
                            fully_shard(child, mesh=mesh)
                    fully_shard(model.layer, mesh=mesh, reshard_after_forward=True)
                    with gnnlayers.strict():
                        found = [grad.full_tensor() for grad in gradients(model, given)]
                    torch.testing.assert_close(found, expected)
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=RANKS)
            print("done")
    """
    assert run_python(code, tmp_path, OMP_NUM_THREADS="1").endswith("done")
