"""GATConv, GATv2Conv and TransformerConv beside PyG's."""

import sys
from unittest import mock

import pytest
import torch
from torch_geometric import EdgeIndex

import gnnlayers
from gnnlayers import Graph, nn
from gnnlayers._backend import outruns_torchs_product

from stock import assert_near_float64, assert_same, assert_trains_alike, both, double, results
from support import (
    assert_differentiable_twice,
    assert_near,
    awkward_graph,
    leaf,
    native_calls,
    tracked,
)

NAMES = ["GATConv", "GATv2Conv", "TransformerConv"]
each_layer = pytest.mark.parametrize("name", NAMES)
each_gat = pytest.mark.parametrize("name", NAMES[:2])
SHARED = [
    {},
    {"heads": 1},
    {"concat": False},
    {"bias": False},
    {"edge_dim": 3},
    {"flow": "target_to_source", "edge_dim": 3},
    {"aggr": "mean"},
    {"aggr": "max", "edge_dim": 3},
    {"out_channels": 16, "heads": 8},
    {"in_channels": (8, 8)},
]
OF_GATS = [
    {"add_self_loops": False, "edge_dim": 3},
    {"negative_slope": 0.7, "residual": True},
    {"residual": True, "concat": False},
    *[{"edge_dim": 3, "fill_value": fill} for fill in ("add", "min", "max", 0.5, None)],
    {"edge_dim": 3, "fill_value": torch.tensor([1.0, 2, 3])},
]
OPTIONS = [
    *[(name, options) for name in NAMES for options in SHARED],
    *[(name, options) for name in NAMES[:2] for options in OF_GATS],
    ("GATv2Conv", {"share_weights": True}),
    ("TransformerConv", {"beta": True}),
    ("TransformerConv", {"beta": True, "concat": False}),
    ("TransformerConv", {"root_weight": False}),
]


def layers(name, device, **options):
    return both(name, device, **{"in_channels": 8, "out_channels": 5, "heads": 3, **options})


def attributes(options, edge_index):
    return [double(edge_index.shape[1], 3, device=edge_index.device)] * ("edge_dim" in options)


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
@pytest.mark.parametrize("weights", [None, True])
def test_options_match_pyg(device, name, options, weights):
    edge_index, _ = awkward_graph(device, hub=300)
    given = double(40, 8, device=device), edge_index, *attributes(options, edge_index)
    ours, stock = layers(name, device, **options)
    assert repr(ours) == repr(stock)
    assert_same(*(results(c, *given, return_attention_weights=weights) for c in (ours, stock)))


@each_layer
@pytest.mark.parametrize(("heads", "width"), [(1, 7), (8, 1), (3, 25), (2, 127)])
@pytest.mark.parametrize(("nodes", "options"), [(40, {}), (400, {"edge_dim": 3})], ids=str)
def test_a_gpu_pads_no_head_on_a_sparse_graph(device, dtype, name, heads, width, nodes, options):
    """With the fewer nodes, GAT saves its partial sums."""
    edge_index, _ = awkward_graph(device, nodes, nodes, hub=300)
    given = double(nodes, 8, device=device), edge_index, *attributes(options, edge_index)
    conv = layers(name, device, heads=heads, out_channels=width, **options)[0].to(dtype)
    module = sys.modules["gnnlayers._primitives.attention"]
    with (
        native_calls("attention") as calls,
        mock.patch.object(module, "pad", wraps=module.pad) as pad,
    ):
        conv(*[t.to(dtype) if t.is_floating_point() else t for t in given])
    assert (calls, pad.called) == (["attention"], device == "cpu" or dtype == torch.float64)
    if dtype == torch.float32 or width > 1:  # as in the next test
        assert_near_float64(conv, dtype, *given)


def dense_graph(device):
    """On a GPU, GAT's backward takes a shorter way from a mean degree of 8 on."""
    return torch.cat([awkward_graph(device)[0], torch.randint(38, (2, 1500)).to(device)], 1)


@pytest.mark.parametrize(("heads", "width"), [(1, 1), (8, 16), (5, 36), (2, 200)])
@pytest.mark.parametrize("options", [{}, {"add_self_loops": False, "edge_dim": 3}], ids=str)
def test_gat_on_a_dense_graph_matches_pyg(device, dtype, heads, width, options):
    edge_index = dense_graph(device)
    given = double(40, 8, device=device), edge_index, *attributes(options, edge_index)
    ours, stock = layers("GATConv", device, heads=heads, out_channels=width, **options)
    assert_same(results(ours, *given), results(stock, *given))
    if dtype == torch.float32 or width > 1:  # one channel's rounding moves scores over the kink
        assert_near_float64(ours, dtype, *given)


def test_gat_on_few_nodes_of_many_edges_matches_pyg(device):
    given = double(12, 8, device=device), torch.randint(12, (2, 5000)).to(device)
    ours, stock = layers("GATConv", device, heads=11, out_channels=20)
    assert_same(results(ours, *given), results(stock, *given))
    assert_near_float64(ours, torch.float32, *given)


@pytest.mark.parametrize("options", [{}, {"edge_dim": 3}], ids=str)
def test_wide_gat_on_a_sparse_graph_matches_pyg(device, dtype, options):
    edge_index, _ = awkward_graph(device, 400, 400, hub=300)
    given = double(400, 8, device=device), edge_index, *attributes(options, edge_index)
    ours, stock = layers("GATConv", device, heads=3, out_channels=24, **options)
    assert_same(results(ours, *given), results(stock, *given))
    assert_near_float64(ours, dtype, *given)


def test_gat_on_a_dense_graph_follows_dropout_and_the_mask(device):
    edge_index, x = dense_graph(device), double(40, 8, device=device)
    graph = Graph(edge_index, 40).masked((edge_index[0] % 5 > 0) & (edge_index[1] != 3))
    conv, found = layers("GATConv", device, dropout=0.4, add_self_loops=False)[0], []
    upstream = torch.randn(40, 15).to(x)
    upstream[[3, 39]] = torch.nan  # of targets without edges, so it reaches the bias alone
    for weights in (None, True):
        torch.manual_seed(2)
        out = conv(x, graph, return_attention_weights=weights)
        out = out[0] if weights else out
        found.append([out, *torch.autograd.grad(out, [x, conv.att_src, conv.att_dst], upstream)])
    assert_same(*found)


@each_layer
@pytest.mark.parametrize("size", [(40, 30), (30, 40)])
@pytest.mark.parametrize("options", [{"in_channels": (8, 6)}, {"edge_dim": 3}], ids=str)
def test_bipartite_input_matches_pyg(device, name, size, options):
    edge_index, _ = awkward_graph(device, *size, hub=30)
    widths = options.get("in_channels", (8, 8))
    x = tuple(double(*shape, device=device) for shape in zip(size, widths, strict=True))
    fill = {} if name == "TransformerConv" else {"fill_value": 0.5, "residual": True}
    ours, stock = layers(name, device, **options, **fill)
    extra = attributes(options, edge_index)
    for weights in (None, True):
        expected = results(stock, x, edge_index, *extra, return_attention_weights=weights)
        assert_same(
            results(ours, x, edge_index, *extra, return_attention_weights=weights), expected
        )


@each_layer
def test_the_other_flow_swaps_the_rows_of_a_bipartite_graph(device, name):
    edge_index, _ = awkward_graph(device, 40, 30, hub=30)
    x = double(40, 8, device=device), double(30, 8, device=device)
    ours, stock = layers(name, device, flow="target_to_source")[0], layers(name, device)[1]
    for graph in (edge_index.flip(0), Graph(edge_index.flip(0), (30, 40))):
        assert_same(results(ours, x, graph), results(stock, x, edge_index))


@pytest.mark.parametrize("size", [None, (40, 30), (40, 50)])
def test_gat_without_target_features_matches_pyg(device, size):
    edge_index, _ = awkward_graph(device, 40, 30, hub=30)
    x = double(40, 8, device=device), None
    assert_same(*(results(c, x, edge_index, size=size) for c in layers("GATConv", device)))


@each_layer
def test_quirks_of_edge_attr_and_of_false_match_pyg(device, name):
    edge_index, _ = awkward_graph(device, hub=30)
    x, edges = double(40, 8, device=device), edge_index.shape[1]
    cases = {
        "GATConv": [({"edge_dim": 1}, (edges,)), ({}, (edges, 2)), ({"edge_dim": 2}, None)],
        "GATv2Conv": [({"edge_dim": 1}, (edges,)), ({"edge_dim": 2}, None)],
        "TransformerConv": [({}, (edges, 3, 5)), ({}, (edges, 1, 5)), ({}, (5,))],
    }
    for options, shape in cases[name]:
        given = x, edge_index, shape and double(*shape, device=device)
        pair = layers(name, device, **options)
        assert_same(*(results(c, *given, return_attention_weights=False) for c in pair))


@each_layer
def test_lazy_widths_match_pyg(device, name):
    edge_index, _ = awkward_graph(device, hub=5)
    x = double(40, 8, device=device), double(40, 6, device=device)
    given, outs = (x, edge_index, double(edge_index.shape[1], 3, device=device)), []
    for conv in layers(name, device, in_channels=(-1, -1), edge_dim=-1):
        torch.manual_seed(2)
        outs.append(results(conv, *given))
    assert_same(*outs)


@each_gat
def test_loops_replace_the_existing_ones(device, name):
    edge_index = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 2]], device=device)
    conv, x = layers(name, device)[0], double(4, 8, device=device)
    for graph in (edge_index.int(), EdgeIndex(edge_index), Graph(edge_index)):
        _, (index, weights) = conv(x, graph, return_attention_weights=True)
        assert index.tolist() == [[0, 0, 1, 0, 1, 2, 3], [1, 1, 2, 0, 1, 2, 3]]
        assert weights.shape == (7, 3)
        assert isinstance(index, EdgeIndex) == isinstance(graph, EdgeIndex)
        assert index.dtype == getattr(graph, "dtype", torch.int64)


@each_layer
@pytest.mark.parametrize("options", [{}, {"edge_dim": 3}], ids=str)
def test_a_masked_graph_is_the_graph_without_those_edges(device, name, options):
    edge_index, _ = awkward_graph(device, hub=30)
    keep, x = torch.rand(edge_index.shape[1], device=device) < 0.6, double(40, 8, device=device)
    (ours, stock), extra = layers(name, device, **options), attributes(options, edge_index)
    expected = stock(x, edge_index[:, keep], *[attr[keep] for attr in extra])
    assert_near(ours(x, Graph(edge_index).masked(keep), *extra), expected)


@each_layer
@pytest.mark.parametrize("options", [{"concat": False}, {"in_channels": (8, 8)}], ids=str)
@pytest.mark.parametrize("own_attributes", [False, True])
def test_a_batch_is_its_members_one_by_one(device, name, options, own_attributes):
    edge_index, _ = awkward_graph(device, hub=30)
    ours, stock = layers(name, device, edge_dim=3, **options)
    x = double(2, 40, 8, device=device)
    attr = double(*[2] * own_attributes, edge_index.shape[1], 3, device=device)
    members = [
        stock(x[b], edge_index, attr[b] if own_attributes else attr, return_attention_weights=True)
        for b in range(2)
    ]
    out, expected = ours(x, edge_index, attr), torch.stack([out for out, _ in members])
    assert_same(
        torch.autograd.grad(out.square().sum(), [x, attr, *ours.parameters()]),
        torch.autograd.grad(expected.square().sum(), [x, attr, *stock.parameters()]),
    )
    also, (_, weights) = ours(x, edge_index, attr, return_attention_weights=True)
    assert_same(
        [out, also, weights], [expected, expected, torch.stack([w for _, (_, w) in members])]
    )


@each_layer
@pytest.mark.parametrize("nodes", [0, 3])
def test_a_graph_without_edges(device, name, nodes):
    x, none = double(nodes, 8, device=device), torch.zeros(2, 0, dtype=torch.long, device=device)
    assert_same(*(results(conv, x, none) for conv in layers(name, device)))


@each_layer
def test_a_short_training_run_matches_pyg(device, name):
    edge_index, _ = awkward_graph(device, hub=30)
    given = double(40, 8, device=device), edge_index, double(edge_index.shape[1], 3, device=device)
    assert_trains_alike(*layers(name, device, edge_dim=3), *given)


@each_layer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_narrower_types(device, name, dtype):
    conv = layers(name, device, out_channels=16)[0]
    assert_near_float64(
        conv, dtype, double(40, 8, device=device), awkward_graph(device, hub=300)[0]
    )


@each_layer
def test_many_rows_go_through_the_segment_matmul(device, name):
    edge_index = torch.randint(20_000, (2, 30_000), device=device)
    x = double(20_000, 16, device=device)  # a CPU leaves narrower rows to torch
    conv = layers(name, device, in_channels=16, heads=2, out_channels=4)[0]
    with native_calls("segment_matmul") as calls:
        assert_near_float64(conv, torch.float32, x, edge_index)
    assert bool(calls) == outruns_torchs_product(x.device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_gat_whose_ends_share_one_projection(device, dtype):
    given = double(41, 8, device=device), awkward_graph(device, hub=30)[0]
    assert_same(*(results(conv, *given) for conv in layers("GATConv", device)))
    assert_near_float64(layers("GATConv", device, negative_slope=0.9)[0], dtype, *given)


@each_layer
def test_autocast_with_edge_features(device, name):
    edge_index, _ = awkward_graph(device, hub=30)
    given = leaf(40, 8, device=device), edge_index, leaf(edge_index.shape[1], 3, device=device)
    ours, stock = (conv.float() for conv in layers(name, device, edge_dim=3))
    with torch.autocast(device, torch.bfloat16):
        out = ours(*given)
    assert out.dtype == (
        torch.bfloat16 if (name, device) == ("TransformerConv", "cpu") else torch.float32
    )
    assert_near(out, tracked(stock, *given), torch.bfloat16)
    assert {g.dtype for g in torch.autograd.grad(out.sum(), [*ours.parameters()])} == {
        torch.float32
    }


@each_layer
def test_has_second_derivatives(device, name):
    edge_index, _ = awkward_graph(device, 6, 6, hub=2)
    conv = layers(name, device, edge_dim=3)[0]
    keys = [key for key, _ in conv.named_parameters()]

    def function(x, attr, *parameters):
        state = dict(zip(keys, parameters, strict=True))
        return torch.func.functional_call(conv, state, (x, edge_index, attr))

    given = double(6, 8, device=device), double(edge_index.shape[1], 3, device=device)
    assert_differentiable_twice(function, *given, *conv.parameters())


@each_layer
def test_dropout_acts_in_training_and_shows_in_the_gats_weights(device, name):
    edge_index, _ = awkward_graph(device, hub=300)
    (ours, stock), x = layers(name, device, dropout=0.5), double(40, 8, device=device)
    torch.manual_seed(3)
    fused = results(ours, x, edge_index)
    torch.manual_seed(3)
    out, (_, weights) = ours(x, edge_index, return_attention_weights=True)
    assert_near(out, fused[0])
    rate = 0 if name == "TransformerConv" else 0.5
    assert (weights == 0).double().mean().item() == pytest.approx(rate, abs=0.04)
    assert not torch.allclose(out, ours.eval()(x, edge_index))
    assert_near(ours(x, edge_index), stock.eval()(x, edge_index))


@each_layer
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_saves_nothing_for_each_edge(device, name, dropout):
    conv, saved = getattr(nn, name)(64, 16, heads=4, dropout=dropout).to(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        conv(leaf(500, 64, device=device), torch.randint(500, (2, 50_000), device=device))
    assert max(saved) == 500 * 64 * (2 if (name, device) == ("GATConv", "cuda") else 1)


@each_layer
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("prepared", [False, True])
def test_compiles_whole(device, name, prepared):
    conv = layers(name, device, edge_dim=3)[0]
    compiled = torch.compile(conv, fullgraph=True, dynamic=True, backend="aot_eager")
    for nodes in (40, 57):
        edge_index, _ = awkward_graph(device, nodes, nodes, hub=nodes)
        graph = Graph(edge_index, nodes).prepare().prepare("loops") if prepared else edge_index
        given = (
            double(nodes, 8, device=device),
            graph,
            double(edge_index.shape[1], 3, device=device),
        )
        assert_same(results(compiled, *given), results(conv, *given))


@each_layer
@pytest.mark.usefixtures("lenient")
def test_a_hook_falls_back_to_pyg(device, name):
    edge_index, _ = awkward_graph(device, hub=30)
    x, attr = double(40, 8, device=device), double(edge_index.shape[1], 3, device=device)
    ours, stock = layers(name, device, edge_dim=3)
    for conv in (ours, stock):
        conv.register_message_forward_hook(lambda module, args, out: 2 * out)
    with pytest.warns(gnnlayers.FallbackWarning, match="hook"):
        actual = results(ours, x, Graph(edge_index, 40), attr)
    assert_same(actual, results(stock, x, edge_index, attr))


@pytest.mark.parametrize(
    ("name", "options", "change", "message"),
    [
        *[(name, {}, {"x": torch.ones(8)}, "x must have shape") for name in NAMES],
        *[(name, {}, {"x": torch.ones(3, 7)}, r"x must have shape \[3, 8\]") for name in NAMES],
        *[(name, {}, {"x": torch.ones(2, 8)}, r"edge_index\[1\] must lie") for name in NAMES],
        *[
            (name, {"edge_dim": 2}, {"edge_attr": attr}, "edge_attr must have shape")
            for name in NAMES
            for attr in (torch.ones(3, 2), torch.ones(2, 3))
        ],
        *[(name, {}, {"x": (torch.ones(3, 8), None)}, r"x\[1\] must be") for name in NAMES[1:]],
        ("GATConv", {}, {"x": (torch.ones(3, 8), torch.ones(2, 3, 8))}, "with one batch"),
        ("GATConv", {}, {"size": (3, 4)}, "but size has 4"),
        ("GATConv", {"dropout": 2}, {}, "dropout must be"),
        ("GATv2Conv", {}, {"edge_attr": torch.ones(2, 2)}, "edge_attr needs a layer"),
        ("TransformerConv", {"edge_dim": 2}, {}, "edge_attr is missing"),
        ("TransformerConv", {}, {"edge_attr": torch.ones(2, 3)}, "edge_attr must broadcast"),
    ],
)
def test_bad_input(name, options, change, message):
    given = {"x": torch.ones(3, 8), "edge_index": torch.tensor([[0, 1], [1, 2]])}
    with pytest.raises(ValueError, match=message):
        getattr(nn, name)(8, 4, **options)(**given | change)


@each_layer
@pytest.mark.parametrize("concat", [False, True])
def test_an_empty_batch(device, name, concat):
    conv = getattr(nn, name)(3, 4, heads=2, concat=concat).to(device)
    x = torch.ones(0, 5, 3, device=device, requires_grad=True)
    out = conv(x, torch.tensor([[0, 1], [1, 2]], device=device))
    assert out.shape == (0, 5, 8 if concat else 4)
    assert torch.autograd.grad(out.sum(), x)[0].shape == x.shape
