"""`HeteroConv` and `to_hetero`, against PyG's in float64."""

import copy
import io
import random
import warnings

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

import gnnlayers
from gnnlayers import Graph, accelerate, restore
from gnnlayers._backend import outruns_torchs_product
from gnnlayers._primitives import MANY_ROWS
from gnnlayers.nn._hetero import groups
from gnnlayers.nn.conv import _linears

from support import native_calls

pytestmark = pytest.mark.filterwarnings("ignore:There exist node types")

COUNTS = {"a": 9, "b": 14, "c": 5, "d": 0}
TYPES = [
    ("a", "r0", "b"),
    ("b", "r1", "a"),
    ("c", "r2", "b"),
    ("b", "r3", "b"),
    ("a", "r4", "c"),
    ("c", "r5", "a"),
    ("d", "r6", "a"),
    ("a", "r7", "d"),
]
LOOPS = [("a", "r0", "a"), ("b", "r1", "b"), ("a", "r2", "a"), ("d", "r3", "d")]
WIDTH, EDGE_WIDTH = 6, 3


def perceptron(*rest):
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, 5), torch.nn.ReLU(True), *rest)


def attention(kind, **options):
    return lambda ends: kind(ends, 2, heads=3, **options)


GAT = {"add_self_loops": False}
# Each one's maker, the width of its edge values (0 for weights), and whether its ends may differ.
LAYERS = {
    "SAGE": (lambda ends: pyg.SAGEConv(ends, 4), None, True),
    "SAGE max": (lambda ends: pyg.SAGEConv(ends, 4, "max", root_weight=False), None, True),
    "SAGE unit": (lambda ends: pyg.SAGEConv(ends, 4, "sum", True, bias=False), None, True),
    "SAGE project": (lambda ends: pyg.SAGEConv(ends, 4, project=True), None, True),
    "GraphConv": (lambda ends: pyg.GraphConv(ends, 4, "mean"), 0, True),
    "GIN": (lambda _: pyg.GINConv(perceptron(pyg.Linear(5, 4)), 0.2, True), None, False),
    "GINE": (lambda _: pyg.GINEConv(perceptron(torch.nn.LayerNorm(5)), 0.1), WIDTH, False),
    "GINE mapped": (lambda _: pyg.GINEConv(perceptron(), edge_dim=3, aggr="max"), 3, False),
    "GAT": (attention(pyg.GATConv, **GAT), None, True),
    "GAT edges": (attention(pyg.GATConv, edge_dim=3, concat=False, residual=True, **GAT), 3, True),
    "GATv2": (attention(pyg.GATv2Conv, bias=False, **GAT), None, True),
    "GATv2 edges": (attention(pyg.GATv2Conv, edge_dim=3, residual=True, **GAT), 3, True),
    "Transformer": (attention(pyg.TransformerConv), None, True),
    "Transformer gated": (attention(pyg.TransformerConv, beta=True, edge_dim=3), 3, True),
}
ON_ONE_TYPE = {
    "GCN": (lambda ends: pyg.GCNConv(ends[0], 4), None, True),
    "GCN weights": (lambda ends: pyg.GCNConv(ends[0], 4, improved=True), 0, True),
    "GCN plain": (lambda ends: pyg.GCNConv(ends[0], 4, normalize=False, bias=False), 0, True),
    "GAT loops": (lambda ends: pyg.GATConv(ends[0], 2, 3, edge_dim=3), 3, True),
    "GATv2 loops": (
        lambda ends: pyg.GATv2Conv(ends[0], 2, 3, edge_dim=3, fill_value=2.0, share_weights=True),
        3,
        True,
    ),
}
ALL = LAYERS | ON_ONE_TYPE


def inputs(device, types=TYPES, values=None, unequal=False):
    def leaf(*shape):
        return (
            (torch.rand(shape, dtype=torch.float64) + 0.1 - 0.6 * (len(shape) > 1))
            .to(device)
            .requires_grad_()
        )

    x = {key: leaf(count, WIDTH + unequal * k) for k, (key, count) in enumerate(COUNTS.items())}
    edges = {}
    for k, key in enumerate(types):
        ends = COUNTS[key[0]], COUNTS[key[2]]
        count = 0 if 0 in ends or k == 5 else 20 + k
        edges[key] = torch.stack([torch.randint(max(n, 1), (count,)) for n in ends]).to(device)
        if values == 0:  # PyG's GCN gives a gradient to repeated loops that it drops
            edges[key] = edges[key].unique(dim=1).contiguous() if count else edges[key]
    if values is None:
        return x, edges
    return x, edges, {k: leaf(e.shape[1], *[values] * (values > 0)) for k, e in edges.items()}


def shaken(model, device):
    """Biases start as zeros, which would hide them."""
    for parameter in model.parameters():
        if not isinstance(parameter, torch.nn.UninitializedParameter):
            torch.nn.init.uniform_(parameter, -0.8, 0.8)
    return model.to(device, torch.float64)


def case(name, device, aggr="sum", unequal=False):
    (make, values, may_differ), types = ALL[name], LOOPS if name in ON_ONE_TYPE else TYPES
    given = inputs(device, types, values, unequal and may_differ)
    convs = {key: make((given[0][key[0]].shape[1], given[0][key[2]].shape[1])) for key in types}
    return shaken(pyg.HeteroConv(convs, aggr), device), given


def derivatives(model, given, read="abcd", order=1, **keywords):
    """With None for what the outputs that are `read` do not depend on."""
    torch.manual_seed(3)
    outs = model(*given, **keywords)
    values = [t for each in (*given, *keywords.values()) for t in each.values()]
    wanting = [t for t in values if getattr(t, "requires_grad", False)] + [*model.parameters()]
    found, last = [[*outs], *outs.values()], [out for key, out in outs.items() if key in read]
    for left in reversed(range(order)):
        loss = sum((t + 0.3).sin().sum() for t in last if t is not None and t.requires_grad)
        last = torch.autograd.grad(loss, wanting, create_graph=left > 0, allow_unused=True)
        found += last
    return found


def assert_equal(found, expected, exact_nones=True):
    assert found[0] == expected[0]
    for own, plain in zip(found[1:], expected[1:], strict=True):
        if plain is None and not exact_nones:
            assert own is None or not own.any()
        else:
            torch.testing.assert_close(own, plain, rtol=1e-9, atol=1e-9)


def called_alone(model, *given, **keywords):
    """How many children run their own `forward`, without a hook that would make them."""
    calls, call = [], torch.nn.Module.__call__

    def counted(module, *args, **kwargs):
        calls.extend([module] * isinstance(module, pyg.MessagePassing))
        return call(module, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.Module, "__call__", counted)
        model(*given, **keywords)
    return len(calls)


@pytest.mark.parametrize("unequal", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_each_layer_is_pygs(device, name, unequal):
    stock, given = case(name, device, unequal=unequal)
    ours = accelerate(copy.deepcopy(stock))
    # Without edges, PyG's GAT skips its edge features. Ours gives them zeros.
    exact_nones = name not in ("GAT edges", "GAT loops")
    for read in ("abcd", "b"):
        assert_equal(derivatives(ours, given, read), derivatives(stock, given, read), exact_nones)
    assert_equal(*[derivatives(m, given, "b", order=2) for m in (ours, stock)], exact_nones=False)
    # Without a map before them, only sources of one width can be aggregated together.
    apart = unequal and name in ("SAGE max", "SAGE project")
    assert called_alone(ours, *given) == (1 if apart else 0)


@pytest.mark.parametrize("name", ["SAGE", "GraphConv", "GAT", "GAT loops"])
def test_the_formulas_that_the_other_device_prefers_are_pygs_too(device, name, monkeypatch):
    monkeypatch.setattr("gnnlayers.nn._hetero.union.HOST_BOUND", ("cpu",))
    stock, given = case(name, device)
    ours = accelerate(copy.deepcopy(stock))
    assert_equal(*[derivatives(m, given, "b", order=2) for m in (ours, stock)], exact_nones=False)
    assert called_alone(ours, *given) == 0


@pytest.mark.parametrize("aggr", ["mean", "min", "max", "prod", "cat", None])
@pytest.mark.parametrize("name", ["SAGE", "GAT", "GIN"])
def test_each_aggregation_is_pygs(device, name, aggr):
    stock, given = case(name, device, aggr)
    ours = accelerate(copy.deepcopy(stock))
    assert_equal(derivatives(ours, given, "ad"), derivatives(stock, given, "ad"))
    assert called_alone(ours, *given) == 0


def test_too_few_layers_to_gain_are_called_in_turn(device, monkeypatch):
    stock, given = case("SAGE", device)
    ours = accelerate(copy.deepcopy(stock))
    for fewest, alone in ((len(TYPES), 0), (len(TYPES) + 1, len(TYPES))):
        monkeypatch.setattr(groups, "FEWEST_JOINED", fewest)
        assert_equal(derivatives(ours, given, "ad"), derivatives(stock, given, "ad"))
        assert called_alone(ours, *given) == alone


def test_a_cpu_leaves_attention_among_many_nodes_of_one_type_alone(device, monkeypatch):
    types = [("a", name, "a") for name in "rs"]
    conv = accelerate(pyg.HeteroConv({key: pyg.GATConv(4, 4) for key in types}).to(device))
    x = {"a": torch.randn(30, 4, device=device)}
    edges = {key: torch.randint(30, (2, 50), device=device) for key in types}
    assert called_alone(conv, x, edges) == 0
    monkeypatch.setattr("gnnlayers.nn._hetero.layers.MANY_ROWS", 30)
    assert called_alone(conv, x, edges) == (2 if device == "cpu" else 0)


def test_a_formula_by_hand_with_empty_and_missing_types(device):
    types = ("u", "r1", "v"), ("u", "r2", "v")
    x = {"u": torch.tensor([[2.0], [4]], device=device), "v": torch.tensor([[10.0]], device=device)}
    edge_index = torch.tensor([[0, 1], [0, 0]], device=device)
    for aggr, expected in {"sum": [23], "mean": [11.5], "cat": [13, 10]}.items():
        conv = gnnlayers.nn.HeteroConv({key: pyg.SAGEConv((1, 1), 1) for key in types}, aggr)
        for name, parameter in conv.to(device).named_parameters():
            torch.nn.init.constant_(parameter, "weight" in name)
        edges = dict(zip(types, (edge_index, edge_index[:, :0]), strict=True))
        assert called_alone(conv, x, edges) == 0
        assert conv(x, edges)["v"].tolist() == [expected]
        out = conv(x, {types[0]: edge_index})["v"]
        out.backward()
        assert out.tolist() == [[13]]
        assert conv.convs[types[1]].lin_r.weight.grad is None


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(12 * metafunc.config.getoption("draws")))


def test_a_random_mix_of_lazy_layers(device, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(
        "gnnlayers.nn._hetero.groups.MOST_ROWS",
        dict.fromkeys([False, True], rng.choice([100, 1000])),
    )
    makers = [
        lambda: pyg.SAGEConv((-1, -1), 6, rng.choice(["mean", "mean", "max", "softmax"])),
        lambda: pyg.GraphConv((-1, -1), 6, bias=rng.random() < 0.8),
        lambda: pyg.GATConv(
            (-1, -1), 3, 2, add_self_loops=False, negative_slope=rng.choice([0.2, 0.5])
        ),
        lambda: pyg.TransformerConv((-1, -1), 2, 3),
        lambda: pyg.ResGatedGraphConv((-1, -1), 6),
    ]
    chosen = rng.sample(makers, 2)
    convs = {key: rng.choice(chosen)() for key in TYPES}
    convs[TYPES[2]] = convs[TYPES[2]] if rng.random() < 0.7 else pyg.SAGEConv((-1, -1), 6)
    stock = shaken(pyg.HeteroConv(convs, rng.choice(["sum", "mean", "max"])), device)
    ours, unequal = accelerate(copy.deepcopy(stock)), rng.random() < 0.5
    for step in range(3):
        x, edges = inputs(device, unequal=unequal)
        edges = {
            key: e for key, e in edges.items() if not step or key[2] == "b" or rng.random() < 0.7
        }
        with gnnlayers.strict(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert_equal(*[derivatives(model, (x, edges), "b") for model in (ours, stock)])


def test_launches_do_not_grow_with_the_relations(device):
    def calls(relations):
        types = [("ab"[k % 2], f"r{k}", "ab"[k // 2 % 2]) for k in range(relations)]
        conv = gnnlayers.nn.HeteroConv({key: LAYERS["GAT"][0]((WIDTH, WIDTH)) for key in types})
        with native_calls() as found:
            derivatives(shaken(conv, device), inputs(device, types))
        return [name for name in found if name != "checksum"]

    assert calls(4) == calls(24) != []


def test_keywords_and_other_forms_of_edges(device):
    stock, (x, edges, weights) = case("GraphConv", device)
    ours, keywords = accelerate(copy.deepcopy(stock)), {"edge_weight_dict": weights}
    del weights[TYPES[0]], weights[TYPES[1]]
    expected = derivatives(stock, (x, edges), **keywords)
    for form in (Graph, EdgeIndex, torch.Tensor.int):
        given = x, {key: form(e) if k % 2 else e for k, (key, e) in enumerate(edges.items())}
        assert_equal(derivatives(ours, given, **keywords), expected)
        assert called_alone(ours, *given, **keywords) == 0


def test_a_watched_or_changed_child_runs_alone(device, lenient):
    stock, given = case("SAGE", device)
    ours, seen = accelerate(copy.deepcopy(stock)), []
    for model in (ours, stock):
        convs = [*model.convs.values()]
        convs[0].register_forward_hook(lambda _, args, out: out * 2)
        convs[1].lin_r.register_forward_pre_hook(lambda *_: seen.append(1))
        convs[2].register_message_forward_hook(lambda _, args, out: out.sin())
        convs[3].message = lambda x_j: x_j * 3
    with pytest.warns(gnnlayers.FallbackWarning):
        assert_equal(derivatives(ours, given), derivatives(stock, given))
    assert (len(seen), called_alone(ours, *given)) == (2, 4)


@pytest.mark.parametrize("aggr", ["sum", "cat"])
@pytest.mark.parametrize("unequal", [False, True])
def test_results_may_be_edited(device, aggr, unequal):
    stock, given = case("GATv2", device, aggr, unequal)

    def edited(conv):
        outs = conv(*given)
        loss = sum(out.mul_(2).relu_().sum() for out in outs.values())
        return torch.autograd.grad(loss, [*given[0].values(), *conv.parameters()])

    torch.testing.assert_close(edited(accelerate(copy.deepcopy(stock))), edited(stock))


@pytest.mark.parametrize("name", ALL)
def test_autocast_gives_pygs_dtypes(device, name):
    stock, given = case(name, device)
    exact = stock(*given)
    given = [{k: t.float() if t.is_floating_point() else t for k, t in d.items()} for d in given]
    ours = accelerate(copy.deepcopy(stock.float()))
    with torch.autocast(device, torch.bfloat16):
        found, expected = ours(*given), stock(*given)
        assert called_alone(ours, *given) == 0
    sum(out.sum() for out in found.values()).backward()
    for key, out in found.items():
        assert out.dtype == expected[key].dtype
        assert (out - exact[key]).norm() <= 0.03 * exact[key].norm()


@pytest.mark.parametrize("is_shared", [False, True])
def test_batch_norms_see_what_pygs_do(device, is_shared):
    shared, types = pyg.MLP([WIDTH, 5, 4]), TYPES[:6]
    convs = {key: pyg.GINConv(shared if is_shared else copy.deepcopy(shared)) for key in types}
    stock, given = shaken(pyg.HeteroConv(convs), device), inputs(device, types)
    ours = accelerate(copy.deepcopy(stock))
    assert_equal(derivatives(ours, given), derivatives(stock, given))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert called_alone(ours, *given) == len(types) * is_shared


def test_dropout_follows_the_mode(device):
    convs = {key: pyg.GATConv((WIDTH, WIDTH), 4, dropout=0.5, **GAT) for key in TYPES}
    stock, given = shaken(pyg.HeteroConv(convs), device).eval(), inputs(device)
    ours = accelerate(copy.deepcopy(stock))
    assert_equal(derivatives(ours, given), derivatives(stock, given))
    draws = torch.stack([ours.train()(*given)["b"].detach() for _ in range(200)])
    assert draws.std(0).mean() > 0.1
    assert (draws.mean(0) - stock(*given)["b"]).abs().mean() < 0.1


def test_bad_input_is_named(device):
    conv, (x, edges) = case("SAGE", device)
    accelerate(conv)
    with pytest.raises(ValueError, match=r"x must have shape \[\d+, 6\]"):
        conv({key: rows[:, 1:] for key, rows in x.items()}, edges)
    edges[TYPES[2]][0, 3] = COUNTS["c"]  # which is a node of the next type
    with pytest.raises(ValueError, match=r"edge_index_dict\[\('c', 'r2', 'b'\)\]\[0\]"):
        conv(x, edges)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.first = pyg.Linear(-1, WIDTH), pyg.GraphConv((-1, -1), WIDTH)
        self.second, self.head = LAYERS["GAT"][0]((WIDTH, WIDTH)), torch.nn.Linear(WIDTH, 2)

    def forward(self, x, edge_index):
        x = self.encoder(x)
        x = self.first(x, edge_index).relu_() + x
        return self.head(torch.add(self.second(x, edge_index), self.second(x.sin(), edge_index)))


def converted(device, aggr="sum", before=lambda model: model):
    torch.manual_seed(0)
    return pyg.to_hetero(before(Model()), ([*COUNTS], TYPES), aggr).to(device, torch.float64)


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "mul"])
@pytest.mark.parametrize("order", ["before", "after"])
def test_to_hetero_is_fused(device, aggr, order):
    stock, given = converted(device, aggr), inputs(device, unequal=True)
    ours = (
        converted(device, aggr, accelerate)
        if order == "before"
        else accelerate(converted(device, aggr))
    )
    for read in ("abcd", "c"):  # the first call draws the lazy parameters
        assert_equal(derivatives(ours, given, read), derivatives(stock, given, read))
    assert (ours.code, [*ours.state_dict()]) == (stock.code, [*stock.state_dict()])
    assert called_alone(ours, *given) == 0
    assert type(ours(*given)["a"].grad_fn).__name__ == "SegmentMatmulBackward"


def test_too_few_linear_maps_to_gain_are_grouped_only_if_one_has_many_rows(device, monkeypatch):
    monkeypatch.setitem(_linears._FEWEST_GROUPED, device == "cpu", 3)
    linears = [torch.nn.Linear(16, 16, device=device) for _ in range(3)]
    is_faster = outruns_torchs_product(linears[0].weight.device)
    for counts, is_grouped in (((5, 7), False), ((5, 7, 9), True), ((5, MANY_ROWS), is_faster)):
        used, xs = linears[: len(counts)], [torch.randn(n, 16, device=device) for n in counts]
        outs = _linears.grouped_linears(used, xs)
        assert (type(outs[0].grad_fn).__name__ == "SegmentMatmulBackward") == is_grouped
        for out, linear, x in zip(outs, used, xs, strict=True):
            expected = x.double() @ linear.weight.double().T + linear.bias.double()
            torch.testing.assert_close(out, expected.float())


def test_a_converted_model_is_copied_saved_compiled_and_restored(device, fresh_compiler):
    ours, given, file = accelerate(converted(device)), inputs(device), io.BytesIO()
    expected = derivatives(ours, given)
    torch.save(ours, file)
    for twin in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert called_alone(twin, *given) == 0
        torch.testing.assert_close(twin(*given), ours(*given))
    whole = gnnlayers.report(ours, *given)[0]
    assert (whole.route, whole.difference < 1e-12) == ("kernel", True)
    compiled = torch.compile(ours, backend="eager")
    torch.testing.assert_close(compiled(*given), ours(*given))

    assert_equal(derivatives(restore(ours), given), expected)
    assert called_alone(ours, *given) == 3 * len(TYPES)
    torch.save(ours, file := io.BytesIO())
    assert b"gnnlayers" not in file.getvalue()
