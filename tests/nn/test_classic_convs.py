"""GCNConv, SAGEConv, GINConv and GINEConv beside PyG's and beside their formulas."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch_geometric import EdgeIndex

import gnnlayers
from gnnlayers import Graph, nn

from stock import double, results
from support import (
    assert_differentiable_twice,
    assert_identical,
    assert_matches_formula,
    assert_near,
    awkward_graph,
    leaf,
    peak_bytes,
    reduce_groups,
    tracked,
)

NAMES = ["GCNConv", "SAGEConv", "GINConv", "GINEConv"]
AGGRS = ["sum", "mean", "min", "max"]


def build(module, name, width=8, out=6, **options):
    torch.manual_seed(1)
    if name.startswith("GIN"):
        return getattr(module, name)(torch.nn.Linear(width, out), **{"eps": 0.5, **options})
    conv = getattr(module, name)(width, out, **options)
    if getattr(conv, "bias", None) is not None:
        torch.nn.init.normal_(conv.bias)
    return conv


def both(name, device, **options):
    return [build(module, name, **options).to(device) for module in (nn, torch_geometric.nn)]


def extra(name, edge_index, width=8, **options):
    """The per-edge argument that a layer cannot do without."""
    return [leaf(edge_index.shape[1], width, **options)] if name == "GINEConv" else []


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert ours.dtype == theirs.dtype
            assert_near(ours, theirs)


def assert_as_pyg(name, device, options, *args, **keywords):
    ours, stock = (conv.double() for conv in both(name, device, **options))
    assert_same(results(ours, *args, **keywords), results(stock, *args, **keywords))


def simple_loops(edge_index):
    """Without repeated loops, of which PyG gives even the ignored ones a gradient."""
    loops = edge_index[0] == edge_index[1]
    return torch.cat([edge_index[:, loops].unique(dim=1), edge_index[:, ~loops]], 1)


@pytest.mark.parametrize("name", NAMES)
def test_the_seeded_state_and_the_repr_are_pygs(name):
    ours, stock = both(name, "cpu")
    assert repr(ours) == repr(stock)
    assert_identical(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("batch", [(), (3,), (2, 2)])
@pytest.mark.parametrize("aggr", AGGRS)
@pytest.mark.parametrize("name", NAMES)
def test_every_aggregation_matches_pyg(device, name, aggr, batch, flow):
    edge_index, _ = awkward_graph(device, hub=300)
    attr = extra(name, edge_index, device=device, dtype=torch.float64)
    x = double(*batch, 40, 8, device=device)
    assert_as_pyg(name, device, {"aggr": aggr, "flow": flow}, x, edge_index, *attr)


@pytest.mark.parametrize(
    ("name", "options"), [("SAGEConv", {"project": True}), ("SAGEConv", {}), ("GINConv", {})]
)
@pytest.mark.parametrize("size", [(40, 40), (40, 30)])
def test_a_pair_is_senders_and_receivers_under_either_flow(device, name, options, size):
    edge_index, _ = awkward_graph(device, *size, hub=30)
    x = tuple(double(nodes, 8, device=device) for nodes in size)
    ours = both(name, device, flow="target_to_source", **options)[0].double()
    stock = both(name, device, **options)[1].double()
    assert_same(results(ours, x, edge_index.flip(0)), results(stock, x, edge_index))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"improved": True},
        {"add_self_loops": False},
        {"normalize": False},
        {"bias": False, "aggr": "max"},
        {"flow": "target_to_source", "aggr": "mean"},
        {"cached": True, "improved": True},
    ],
)
def test_gcn_options_match_pyg(device, options, weighted):
    edge_index = simple_loops(awkward_graph(device, hub=300)[0])
    weight = (torch.rand(edge_index.shape[1]) + 0.1).to(device, torch.float64).requires_grad_()
    x = double(2, 40, 8, device=device)
    assert_as_pyg("GCNConv", device, options, x, edge_index, weight if weighted else None)


def test_gcn_matches_the_dense_formula(device, dtype):
    edge_index, _ = awkward_graph(device, hub=300)
    edge_index = edge_index[:, edge_index[0] != edge_index[1]]
    conv = build(nn, "GCNConv").to(device, dtype)

    def formula(x, weight):
        eye = torch.eye(40, dtype=x.dtype, device=device)
        matrix = eye.index_put((edge_index[1], edge_index[0]), weight, accumulate=True)
        scale = matrix.sum(1).rsqrt()
        return (
            scale[:, None] * matrix * scale
        ) @ x @ conv.lin.weight.double().T + conv.bias.double()

    weight = (torch.rand(edge_index.shape[1]) + 0.5).to(device, dtype).requires_grad_()
    x = leaf(40, 8, device=device, dtype=dtype)
    assert_matches_formula(lambda x, w: conv(x, edge_index, w), formula, x, weight)


def test_gcn_keeps_the_last_of_several_loops(device):
    conv, x = build(nn, "GCNConv").to(device), leaf(3, 8, device=device)
    edge_index = torch.tensor([[0, 0, 1, 0], [0, 1, 0, 0]], device=device)
    weight = torch.tensor([5.0, 1, 2, 3], device=device, requires_grad=True)
    out = conv(x, edge_index, weight)
    assert_near(out, conv(x, edge_index[:, 1:], weight[1:]))
    assert torch.autograd.grad(out.sum(), weight)[0][0] == 0


def test_a_cached_gcn_ignores_later_graphs_until_a_reset(device):
    conv, x = build(nn, "GCNConv", cached=True).to(device), leaf(40, 8, device=device)
    first, second = awkward_graph(device)[0], awkward_graph(device)[0]
    with torch.inference_mode():
        expected = conv(x, Graph(first))
    assert conv._cached_edge_index is not None
    assert_near(results(conv, x, second)[0], expected)
    conv.reset_parameters()
    uncached = build(nn, "GCNConv").to(device)
    conv.load_state_dict(uncached.state_dict())
    torch.testing.assert_close(conv(x, second), uncached(x, second))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SAGEConv", {"normalize": True, "project": True}),
        ("SAGEConv", {"root_weight": False, "bias": False}),
        ("SAGEConv", {"out": 3}),
        ("SAGEConv", {"out": 3, "aggr": "max"}),
        ("GINConv", {"train_eps": True}),
        ("GINEConv", {"train_eps": True, "edge_dim": 8}),
    ],
)
@pytest.mark.parametrize("form", ["pair", "no target", "size", "EdgeIndex"])
def test_bipartite_input_matches_pyg(device, name, options, form):
    edge_index, _ = awkward_graph(device, 30, 20 if form == "no target" else 40, hub=300)
    attr = extra(name, edge_index, device=device, dtype=torch.float64)
    x = double(30, 8, device=device), double(40, 8, device=device) if form == "pair" else None
    if form == "EdgeIndex":
        edge_index = EdgeIndex(edge_index, sparse_size=(30, 40))
    size = (30, 40) if form == "size" else None
    assert_as_pyg(name, device, options, x, edge_index, *attr, size=size)


@pytest.mark.parametrize("aggr", AGGRS)
@pytest.mark.parametrize("name", NAMES[1:])
def test_edge_weights_scale_the_messages(device, name, aggr):
    edge_index, _ = awkward_graph(device, 9, 9, hub=4)
    conv = build(nn, name, aggr=aggr).to(device, torch.float64)

    def function(x, weight, *attr):
        return conv(x, edge_index, *attr, edge_weight=weight)

    def formula(x, weight, *attr):
        terms = (x[edge_index[0]] + attr[0]).relu() if attr else x[edge_index[0]]
        out = reduce_groups(terms * weight[:, None], edge_index[1], 9, aggr)
        return conv.lin_l(out) + conv.lin_r(x) if name == "SAGEConv" else conv.nn(out + 1.5 * x)

    inputs = [double(9, 8, device=device), double(edge_index.shape[1], device=device)]
    inputs += extra(name, edge_index, device=device, dtype=torch.float64)
    assert_matches_formula(function, formula, *inputs)
    assert_differentiable_twice(function, *inputs)


def test_gcn_has_second_gradients(device):
    edge_index, conv = (
        awkward_graph(device, 9, 9, hub=4)[0],
        build(nn, "GCNConv").to(device).double(),
    )
    weight = (torch.rand(edge_index.shape[1]) + 0.5).to(device, torch.float64).requires_grad_()
    assert_differentiable_twice(
        lambda x, w: conv(x, edge_index, w), double(9, 8, device=device), weight
    )


@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.parametrize("name", NAMES)
def test_a_masked_graph_of_inferred_size_is_its_kept_edges(device, name, aggr):
    edge_index, _ = awkward_graph(device, hub=300)
    keep = torch.rand(edge_index.shape[1]).to(device) < 0.6
    conv, x = build(nn, name, aggr=aggr).to(device), leaf(40, 8, device=device)
    graph, attr = Graph(edge_index).masked(keep), extra(name, edge_index, device=device)
    for weight in (None, torch.rand(len(keep)).to(device)):
        kept = None if weight is None else weight[keep]
        expected = conv(x, edge_index[:, keep], *[a[keep] for a in attr], edge_weight=kept)
        assert_near(conv(x, graph, *attr, edge_weight=weight), expected)
    conv.register_message_forward_hook(lambda *_: None)
    with gnnlayers.strict(False), pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)
        assert_near(conv(x, graph, *attr), conv(x, edge_index[:, keep], *[a[keep] for a in attr]))


@pytest.mark.parametrize("name", NAMES)
def test_half_types_and_autocast(device, name):
    edge_index, _ = awkward_graph(device, hub=20)
    ours, stock = both(name, device)
    x, attr = leaf(40, 8, device=device), extra(name, edge_index, device=device)
    expected = tracked(stock, x, edge_index, *attr)
    with torch.autocast(device, torch.bfloat16):
        actual = results(ours, x, edge_index, *attr)
        assert actual[0].dtype == stock(x, edge_index, *attr).dtype
    assert {grad.dtype for grad in actual[1:]} == {torch.float32}
    assert_near(actual[0], expected, torch.bfloat16)
    for half in (torch.float16, torch.bfloat16):
        out = copy.deepcopy(ours).to(half)(x.to(half), edge_index, *[a.to(half) for a in attr])
        assert out.dtype == half
        assert_near(out, expected)


@pytest.mark.parametrize("name", NAMES[:2])
def test_the_bias_gradient_of_many_rows(device, name, monkeypatch):
    monkeypatch.setattr("gnnlayers._primitives.bias._LEAST_ELEMENTS", 0)
    edge_index, x = awkward_graph(device, 9, 9, hub=4)[0], double(9, 8, device=device)
    assert_as_pyg(name, device, {}, x, edge_index)
    assert_as_pyg(name, device, {}, x.detach(), edge_index)
    conv = build(nn, name).to(device, torch.float64)
    bias = conv.bias if name == "GCNConv" else conv.lin_l.bias
    assert_differentiable_twice(lambda x, _: conv(x, edge_index).tanh_(), x, bias)
    conv.float()
    with torch.autocast(device, torch.bfloat16):
        conv(x.float(), edge_index).sum().backward()
    assert bias.grad.tolist() == [9] * 6
    conv.bfloat16().zero_grad()
    conv(torch.ones(5000, 8).to(bias), edge_index).sum().backward()
    assert bias.grad.tolist() == [4992] * 6


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.parametrize("out", [6, 12])
def test_sage_on_many_rows_matches_pyg(device, bias, aggr, out):
    edge_index, x = (
        torch.randint(20_000, (2, 50_000), device=device),
        leaf(20_000, 8, device=device),
    )
    ours, stock = both("SAGEConv", device, bias=bias, aggr=aggr, out=out)
    expected = tracked(results, stock.double(), x.double(), edge_index)
    for actual, right in zip(results(ours, x, edge_index), expected, strict=True):
        # A bias's gradient is a sum that nearly cancels.
        assert_near(actual, right, slack=10 if right.dim() == 1 else 1)


@pytest.mark.parametrize("nodes", [0, 3])
@pytest.mark.parametrize("name", NAMES)
def test_no_edges(device, name, nodes):
    edge_index = torch.empty(2, 0, dtype=torch.long, device=device)
    attr = extra(name, edge_index, device=device, dtype=torch.float64)
    assert_as_pyg(name, device, {}, double(nodes, 8, device=device), edge_index, *attr)


@pytest.mark.parametrize("name", NAMES)
def test_a_short_training_run_follows_pygs(device, name):
    edge_index, _ = awkward_graph(device, hub=20)
    x, attr = (
        double(40, 8, device=device),
        extra(name, edge_index, device=device, dtype=torch.float64),
    )
    convs = [conv.double() for conv in both(name, device)]
    with torch.inference_mode():
        convs[0](x, edge_index, *attr)
    convs[0] = pickle.loads(pickle.dumps(convs[0]))
    for conv in convs:
        optimizer = torch.optim.Adam(conv.parameters(), 0.05)
        for _ in range(10):
            optimizer.zero_grad()
            (conv(x, edge_index, *attr) - x[:, :6]).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(*(conv.state_dict() for conv in convs))


@pytest.mark.parametrize("name", NAMES[:2])
def test_lazy_widths(device, name):
    x, edge_index = leaf(40, 16, device=device), awkward_graph(device)[0]
    lazy, stock = getattr(nn, name)(-1, 6).to(device), getattr(torch_geometric.nn, name)(16, 6)
    out = lazy(x, edge_index)
    stock.load_state_dict(lazy.state_dict())
    assert_near(out, tracked(lambda: stock.to(device)(x, edge_index)))


@pytest.mark.parametrize("aggr", ["sum", "max"])
@pytest.mark.parametrize("name", NAMES)
def test_no_message_is_stored(device, name, aggr):
    edge_index, _ = awkward_graph(device, hub=2000)
    conv, x = build(nn, name, 64, 64, aggr=aggr).to(device), leaf(40, 64, device=device)
    attr = [a.detach() for a in extra(name, edge_index, 64, device=device)]
    peak = peak_bytes(lambda: results(conv, x, edge_index, *attr), device)
    assert peak < edge_index.shape[1] * x[0].nbytes / 2


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("form", ["tensor", "Graph"])
@pytest.mark.parametrize("name", NAMES)
def test_compiles_whole_and_once(device, name, form):
    conv = build(nn, name, aggr="max" if name == "GINEConv" else "mean").to(device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(conv, fullgraph=True, dynamic=True, backend=counter)
    for nodes, hub, weighted in ((40, 300, False), (57, 400, False), (57, 400, True)):
        edge_index, _ = awkward_graph(device, nodes, nodes, hub=hub)
        edges = (
            edge_index if form == "tensor" else Graph(edge_index, nodes).prepare().prepare("loops")
        )
        args = leaf(nodes, 8, device=device), edges, *extra(name, edge_index, device=device)
        weight = torch.rand(edge_index.shape[1]).to(device).requires_grad_() if weighted else None
        expected = tracked(results, conv, *args, edge_weight=weight)
        assert_same(results(compiled, *args, edge_weight=weight), expected)
        assert counter.frame_count <= 1 + weighted


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("name", NAMES[:3])
def test_what_cannot_be_fused_runs_pygs_code(device, name):
    edge_index, x = awkward_graph(device, hub=20)[0], leaf(40, 8, device=device)
    ours, stock = both(name, device, aggr="std")
    with pytest.warns(gnnlayers.FallbackWarning, match="aggr=std"):
        assert_near(ours(x, Graph(edge_index, 40)), tracked(stock, x, edge_index))
    if name != "GCNConv":
        with pytest.raises(ValueError, match="edge_weight needs the compiled path"):
            ours(x, edge_index, edge_weight=torch.ones(edge_index.shape[1]))
    ours, stock = both(name, device)
    assert_near(torch.jit.script(copy.deepcopy(ours))(x, edge_index), tracked(stock, x, edge_index))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("GCNConv", {"x": (torch.ones(3, 8),) * 2}, "does not support bipartite"),
        ("GCNConv", {"edge_weight": torch.ones(3)}, r"edge_weight must have shape \[2\]"),
        ("GCNConv", {"x": torch.ones(2, 8)}, r"edge_index\[1\] must lie in \[0, 2\)"),
        ("SAGEConv", {"x": torch.ones(8)}, r"x must have shape \[\*, rows, channels\]"),
        ("SAGEConv", {"x": None}, "x must be a tensor or a pair"),
        ("SAGEConv", {"size": (3, 4)}, "x has 3 nodes at end 1, but size has 4"),
        ("SAGEConv", {"size": 3}, r"size must be \(sources, targets\)"),
        ("GINConv", {"edge_index": torch.ones(2, 2)}, "edge_index must hold integers"),
        ("GINConv", {"edge_index": torch.tensor([[-1], [0]])}, r"edge_index\[0\] must lie in"),
        ("GINEConv", {}, "edge_attr must be a tensor"),
        ("GINEConv", {"edge_attr": torch.ones(2, 5)}, "edge_attr must have 8 channels"),
        ("GINEConv", {"edge_attr": torch.ones(3, 8)}, r"edge_attr must have shape \[2, 8\]"),
    ],
)
def test_bad_input(name, arguments, message):
    good = {"x": torch.ones(3, 8), "edge_index": torch.tensor([[0, 1], [1, 2]])}
    with pytest.raises((ValueError, TypeError), match=message):
        build(nn, name)(**good | arguments)
