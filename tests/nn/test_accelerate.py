import copy
import logging
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import gnnlayers
from gnnlayers import accelerate, nn, restore

from layers import DROP_INS, LAYERS, each_drop_in, inputs, ours, pygs
from stock import assert_same, double, results
from support import awkward_graph

WRITES, CITES, WRITTEN = EDGE_TYPES = [
    ("author", "writes", "paper"),
    ("paper", "cites", "paper"),
    ("paper", "written_by", "author"),
]
METADATA = ["paper", "author"], EDGE_TYPES


def is_ours(module):
    return type(module).__module__.startswith("gnnlayers.")


def hetero_inputs(device):
    nodes = {"paper": 40, "author": 25}
    edges = {
        key: awkward_graph(device, nodes[key[0]], nodes[key[2]], hub=5)[0] for key in EDGE_TYPES
    }
    return {key: double(count, 8, device=device) for key, count in nodes.items()}, edges


def assert_accelerates(model, device, *given, converted):
    stock = model.to(device, torch.float64)
    fast, found = accelerate(copy.deepcopy(stock)), []
    for version in (fast, stock):
        torch.manual_seed(2)  # for lazy parameters
        found.append(results(version, *given))
    assert_same(*found)
    assert sum(map(is_ours, fast.modules())) == converted


class TwoLayers(torch.nn.Module):
    def __init__(self, width, attends=True):
        super().__init__()
        self.first = pyg.SAGEConv((width, width), 8)
        self.second = pyg.GATConv((width, width), 4, heads=2, add_self_loops=False)
        if not attends:
            self.second = pyg.GINConv(torch.nn.Linear(8, 8))

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def test_the_tests_know_every_layer():
    by_graph = [*nn.norm.__all__, *nn.pool.__all__]  # see test_by_graph.py
    assert sorted([*LAYERS, *by_graph, "HeteroConv"]) == sorted(nn.__all__)


@each_drop_in
def test_converts_in_place_and_back(device, name):
    model, given = pygs(name, device), inputs(device)
    expected, parameters, text = results(model, *given), list(model.parameters()), repr(model)
    assert accelerate(accelerate(model)) is model
    assert type(model.layer) is getattr(nn, name)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert repr(model) == text
    for version in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(results(version, *given), expected)

    assert restore(model) is model
    assert type(model.layer) is getattr(pyg, name)
    assert_same(results(model, *given), expected)


@each_drop_in
def test_a_restored_pickle_does_not_name_gnnlayers(name):
    model, given = ours(name, "cpu"), inputs("cpu")
    expected = results(model, *given)
    saved = pickle.dumps(restore(model))
    assert b"gnnlayers" not in saved
    assert_same(results(pickle.loads(saved), *given), expected)


def test_an_optimizer_and_a_checkpoint_carry_on(device):
    x, edge_index = inputs(device)[:2]
    states = []
    for change in (accelerate, lambda model: model):
        torch.manual_seed(1)
        model = pyg.GraphSAGE(8, 8, 2).to(device, torch.float64)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for step in range(6):
            if step == 3:
                saved = copy.deepcopy(model.state_dict())
                change(model).load_state_dict(saved)
            optimizer.zero_grad()
            model(x, edge_index).square().mean().backward()
            optimizer.step()
        states.append(model.state_dict())
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("width", [8, -1])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GCN", {}),
        ("GraphSAGE", {"jk": "cat"}),
        ("GIN", {}),
        ("GAT", {"heads": 2}),
        ("GAT", {"v2": True}),
    ],
    ids=str,
)
def test_pygs_models(device, name, options, width):
    model = getattr(pyg, name)(width, 8, 3, 4, norm="layer_norm", **options)
    converted = 3 + sum(type(module) is pyg.LayerNorm for module in model.modules())
    assert_accelerates(model, device, *inputs(device)[:2], converted=converted)


def test_sequential(device):
    steps = [(pyg.GCNConv(8, 6), "x, e -> x"), torch.nn.ReLU(), (pyg.GATConv(6, 2), "x, e -> x")]
    assert_accelerates(pyg.Sequential("x, e", steps), device, *inputs(device)[:2], converted=2)


def test_hetero_conv(device):
    convs = {
        WRITES: pyg.SAGEConv((-1, -1), 4),
        CITES: pyg.GCNConv(-1, 4),
        WRITTEN: pyg.GATConv((-1, -1), 4, add_self_loops=False),
    }
    assert_accelerates(pyg.HeteroConv(convs), device, *hetero_inputs(device), converted=4)


@pytest.mark.parametrize("width", [8, -1])
@pytest.mark.parametrize("first", [accelerate, lambda model: model], ids=["before", "after"])
def test_to_hetero(device, width, first):
    given, found = hetero_inputs(device), []
    for before, after in ((first, accelerate), (restore, restore)):
        torch.manual_seed(1)
        model = after(pyg.to_hetero(before(TwoLayers(width)), METADATA)).to(device, torch.float64)
        assert sum(map(is_ours, model.modules())) == (6 if after is accelerate else 0)
        found.append(results(model, *given))
    assert_same(*found)


@pytest.mark.usefixtures("lenient")
@pytest.mark.filterwarnings("ignore::gnnlayers.FallbackWarning")
@pytest.mark.parametrize("first", [accelerate, lambda model: model], ids=["before", "after"])
def test_to_hetero_with_bases_keeps_its_hooks(device, first, caplog):
    given, found = hetero_inputs(device), []
    for before, after in ((first, accelerate), (restore, restore)):
        torch.manual_seed(1)
        model = pyg.to_hetero_with_bases(before(TwoLayers(8, attends=False)), METADATA, num_bases=2)
        model = after(model).to(device, torch.float64)
        assert list(model(*given)) == METADATA[0]
        found.append(results(model, *given))
    assert_same(*found)
    assert ("it runs PyG's code: a message passing hook" in caplog.text) == (
        first is not accelerate
    )


def test_a_lazy_hetero_linear(device):
    given = inputs(device)
    assert_accelerates(pyg.HeteroLinear(-1, 4, 5), device, given.x, given.node_type, converted=1)


def test_a_gcn_keeps_the_graph_that_it_cached(device):
    model, given = pygs("GCNConv", device, cached=True), inputs(device)
    expected = results(model, *given)
    other = given._replace(edges=given.edges.flip(0))
    assert_same(results(accelerate(model), *other), expected)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_model(device):
    model, given = pygs("SAGEConv", device), inputs(device)
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph)
    expected = results(compiled, *given)
    assert_same(results(accelerate(compiled), *given), expected)
    assert ["gnnlayers" in code for code in graphs] == [False, True]


@pytest.mark.usefixtures("lenient")
@pytest.mark.filterwarnings("ignore::gnnlayers.FallbackWarning")
@pytest.mark.parametrize("name", [name for name in DROP_INS[:7] if name != "GCNConv"])
def test_during_and_after_an_explanation(name):
    model, given = pygs(name, "cpu"), inputs("cpu")
    plain, mask = results(model, *given), torch.rand(len(given.edge_type))
    set_masks(model, mask, given.edges)
    masked = results(model, *given)
    assert_same(results(accelerate(model), *given), masked)
    clear_masks(model)
    with gnnlayers.strict():
        assert_same(results(model, *given), plain)
    twin = copy.deepcopy(accelerate(restore(model)))
    set_masks(twin, mask, given.edges)
    assert_same(results(twin, *given), masked)


def test_logs_what_it_converts_and_leaves(caplog):
    class Mine(pyg.GCNConv):
        pass

    layers = {"plain": pyg.GCNConv(2, 2), "mine": Mine(2, 2), "other": pyg.GraphConv(2, 2)}
    layers |= {"std": pyg.SAGEConv(2, 2, "std"), "normed": pyg.RGCNConv(2, 2, 2)}
    layers |= {"patched": pyg.GCNConv(2, 2), "scripted": torch.jit.script(pyg.SAGEConv(2, 2))}
    torch.nn.utils.parametrizations.weight_norm(layers["normed"], "root")
    layers["patched"].forward = layers["plain"].forward
    with caplog.at_level(logging.INFO, "gnnlayers"):
        model = accelerate(torch.nn.ModuleDict(layers))
    assert [name for name, layer in model.items() if is_ours(layer)] == ["plain", "std"]
    assert caplog.messages == [
        "converted plain (GCNConv)",
        "took over the messages of mine (Mine)",
        "took over the messages of other (GraphConv)",
        "converted std (SAGEConv), but it runs PyG's code: aggr=std is not sum, mean, min or max",
        "left normed (ParametrizedRGCNConv): it is parametrized; accelerate it before that",
        "left patched (GCNConv): its forward is replaced",
        "left scripted (SAGEConv): it is scripted",
    ]


@pytest.mark.parametrize("function", [accelerate, restore])
def test_bad_input(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got type"):
        function(pyg.GCN)
