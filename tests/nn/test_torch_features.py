"""What PyTorch offers a module, for every layer."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex

import gnnlayers

from layers import CONVS, DROP_INS, LAYERS, Stack, each_layer, inputs, ours, pygs
from stock import assert_same, results
from support import assert_near, graph_building_ops, tracked

ONCE = "fail_on_recompile"
DROPS = "GATConv", "GATv2Conv", "TransformerConv", "RGATConv"


@pytest.mark.usefixtures("fresh_compiler")
def test_inductor_compiles_all_layers_whole_and_once(device):
    model = Stack([ours(name, device, torch.float32) for name in LAYERS if name != "FastRGCNConv"])
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    # Sizes that are equal at first must stay so. At 43 nodes, a GPU's work list is one of those.
    for stance, nodes, hub in (("default", 47, 300), (ONCE, 57, 9)):
        given = inputs(device, nodes, hub, torch.float32)
        with torch.compiler.set_stance(stance):
            actual = results(compiled, *given.prepared())
        for found, right in zip(actual[:2], tracked(results, model, *given), strict=False):
            assert_near(found, right, slack=30)


@each_layer
@pytest.mark.usefixtures("fresh_compiler")
def test_compiles_whole_and_once_on_tensors(device, name):
    model = ours(name, device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, nodes, hub in (("default", 43, 300), (ONCE, 57, 9), (ONCE, 17_000, 9)):
        given = inputs(device, nodes, hub)
        with torch.compiler.set_stance(stance):
            assert_same(results(compiled, *given), results(model, *given))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.skipif(torch.__version__ < "2.9", reason="that torch breaks the graph at an EdgeIndex")
def test_compiles_on_pygs_edge_index(device):
    model, given = Stack([ours(name, device) for name in CONVS[:2]]), inputs(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    wrapped = given._replace(edges=EdgeIndex(given.edges, sparse_size=(40, 40)))
    assert_same(results(compiled, *wrapped), results(model, *given))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "name", [name for name in LAYERS if name.endswith("Conv") and name != "HGTConv"]
)
def test_a_prepared_graph_is_not_sorted_again_under_compile(device, name):
    assert not graph_building_ops(ours(name, device), *inputs(device).prepared())


@each_layer
def test_exports_with_dynamic_sizes(device, name):
    model, dynamic = ours(name, device), torch.export.Dim.AUTO
    shapes = [{0: dynamic}, {1: dynamic}, {0: dynamic}, {0: dynamic}, {0: dynamic}]
    program = torch.export.export(model, tuple(inputs(device, 43)), dynamic_shapes=shapes)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    given = inputs(device, 57, 300)
    assert_same(results(torch.export.load(file).module(), *given)[:2], results(model, *given)[:2])


def test_exports_a_model_that_holds_its_graph(device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = Stack([ours(name, device) for name in ("GCNConv", "GATConv", "RGCNConv")])

        def forward(self, x):
            return self.layers(x, given.edges, None, None, None)

    model, given = Model(), inputs(device).prepared()
    assert_near(torch.export.export(model, (given.x,)).module()(given.x), model(given.x))


@each_layer
@pytest.mark.filterwarnings("ignore::gnnlayers.FallbackWarning", "ignore:There is a performance")
def test_grad_vmap_and_jvp(device, name):
    model, (x, *rest) = ours(name, device), inputs(device, 6, 2)
    x, tangent, state = x.detach(), torch.randn_like(x), dict(model.named_parameters())

    def loss(state, x):
        return torch.func.functional_call(model, state, (x, *rest)).square().sum()

    with gnnlayers.strict(False):
        each = torch.func.vmap(torch.func.grad(loss), (None, 0))(state, torch.stack([x, tangent]))
        batched = torch.func.vmap(lambda x: model(x, *rest))(torch.stack([x, tangent]))
        pushed = torch.func.jvp(lambda x: model(x, *rest), (x,), (tangent,))[1]
    expected = torch.autograd.grad(loss(state, tangent), [*state.values()], materialize_grads=True)
    assert_same([grads[1] for grads in each.values()], expected)
    assert_near(batched[1], model(tangent, *rest))
    assert_near(
        pushed, torch.autograd.functional.jvp(lambda x: model(x, *rest), x, tangent)[1], slack=100
    )


@each_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, name, reentrant):
    model = ours(name, device, **{"dropout": 0.5} if name in DROPS else {})
    given, found = inputs(device), []
    for run in (lambda: checkpoint(model, *given, use_reentrant=reentrant), lambda: model(*given)):
        torch.manual_seed(3)
        model.zero_grad()
        given.x.grad = None
        run().square().sum().backward()
        found.append([tensor.grad for tensor in (given.x, *model.parameters())])
    assert_same(*found)


@each_layer
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("half_input", [False, True])
def test_autocast(device, name, half, half_input):
    model, given = ours(name, device, torch.float32), inputs(device, dtype=torch.float32)
    expected = tracked(model, *given)
    with torch.autocast(device, half):
        out = model(given.x.to(half) if half_input else given.x, *given[1:])
        if name in DROP_INS and not half_input:
            assert out.dtype == pygs(name, device, torch.float32)(*given).dtype
    assert_near(out, expected, half, slack=2)
    grads = torch.autograd.grad(out.sum(), [given.x, *model.parameters()], materialize_grads=True)
    assert all(grad.dtype == torch.float32 and grad.isfinite().all() for grad in grads)


@each_layer
@pytest.mark.parametrize("prepared", [False, True])
def test_training_and_copies_after_inference_mode(device, name, prepared):
    model, given = ours(name, device), inputs(device)
    keys, expected = list(model.state_dict()), results(ours(name, device), *copy.deepcopy(given))
    with torch.inference_mode():
        given = given.prepared() if prepared else given
        assert_near(model(*given), expected[0])
    for version in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(results(version, *given), expected)
    assert list(model.state_dict()) == keys


class Caller(torch.nn.Module):
    """TorchScript resolves an overloaded `forward` only where it is called."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        return self.layer(x, edge_index)


@pytest.mark.parametrize("name", [n for n in DROP_INS if "GAT" not in n and n != "HGTConv"])
@pytest.mark.parametrize("accelerated", [False, True])
def test_torchscript(name, accelerated):
    model = gnnlayers.accelerate(pygs(name, "cpu")) if accelerated else ours(name, "cpu")
    layer, given = copy.deepcopy(model.layer), inputs("cpu")
    scripted = torch.jit.script(Caller(layer) if name == "TransformerConv" else layer)
    out = scripted(*model.arguments(*given))
    assert_near(out["node"] if isinstance(out, dict) else out, model(*given))
