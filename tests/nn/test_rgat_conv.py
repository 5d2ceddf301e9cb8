import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gnnlayers
from gnnlayers import Graph, nn

from stock import assert_near_float64, assert_same, assert_trains_alike, both, double, results
from support import (
    assert_differentiable_twice,
    assert_near,
    awkward_graph,
    leaf,
    native_calls,
    peak_bytes,
    tracked,
)

MULTIPLY = {"attention_mode": "multiplicative-self-attention"}


@pytest.fixture(autouse=True, params=["found pairs", "all pairs"])
def pairs(request, monkeypatch):
    if request.param == "found pairs":
        monkeypatch.setattr("gnnlayers._primitives.relational._MOST_PAIRS_AN_EDGE", 0)


def layers(device, **options):
    return both("RGATConv", device, 8, 6, 5, **{"heads": 3, **options})


@pytest.mark.parametrize("mechanism", ["across-relation", "within-relation"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 1, "bias": False, "negative_slope": 0.5},
        {"concat": False, "edge_dim": 3},
        {"num_bases": 2},
        {"num_blocks": 2},
        {"flow": "target_to_source"},
        {"aggr": "mean"},
        {"dropout": 0.5},
        MULTIPLY,
        {"dim": 2, "edge_dim": 3, "num_blocks": 2, **MULTIPLY},
        {"dim": 2, "concat": False, **MULTIPLY},
    ],
    ids=str,
)
@pytest.mark.parametrize("weights", [None, False])
def test_matches_pyg(device, mechanism, options, weights):
    edges, outs = awkward_graph(device, hub=300), []
    attr = double(len(edges[1]), 3, device=device) if "edge_dim" in options else None
    given = double(40, 8, device=device), *edges, attr
    for conv in layers(device, attention_mechanism=mechanism, **options):
        torch.manual_seed(2)
        outs.append(results(conv, *given, return_attention_weights=weights))
    assert_same(*outs)


def test_bipartite_input_and_a_masked_graph_match_pyg(device):
    (ours, stock), (edge_index, edge_type) = layers(device), awkward_graph(device, 40, 30, 4, hub=9)
    x = double(40, 8, device=device), double(30, 8, device=device)
    keep = torch.rand(len(edge_type), device=device) < 0.6
    graph = Graph(edge_index, (40, 30), edge_type).masked(keep)
    assert_same(results(ours, x, graph), results(stock, x, edge_index[:, keep], edge_type[keep]))


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_a_prepared_graph_is_not_sorted_again(device, flow):
    (ours, stock), edges = layers(device, flow=flow), awkward_graph(device, hub=9)
    graph, x = Graph(edges[0], 40, edges[1], 5).prepare(), double(40, 8, device=device)
    with native_calls("build_csr", "sort") as sorts:
        assert_same(results(ours, x, graph), results(stock, x, *edges))
    assert not sorts


def test_a_checkpoint_recomputes_after_another_layer_found_the_pairs(device):
    conv, narrow = layers(device)[0], nn.RGCNConv(18, 2, 5).to(device, torch.float64)
    x, edges = double(40, 8, device=device), awkward_graph(device, hub=9)
    saving = narrow(checkpoint(conv, x, *edges, use_reentrant=False), *edges)
    plain = narrow(conv(x, *edges), *edges)
    assert_same(*(torch.autograd.grad(out.sum(), x) for out in (saving, plain)))


def test_a_nan_in_a_node_without_edges_reaches_no_gradient(device):
    x, edges = double(40, 8, device=device), awkward_graph(device, hub=9)
    x.data[-1] = torch.nan
    actual, expected = (results(conv, x, *edges) for conv in layers(device))
    assert all(part is None or part.isfinite().all() for part in actual)
    assert_same(actual, expected)


def test_a_graph_without_edges_gives_the_bias(device):
    conv, none = layers(device)[0], torch.zeros(2, 0, dtype=torch.long, device=device)
    out, *grads = results(conv, double(3, 8, device=device), none, none[0])
    assert torch.equal(out, conv.bias.expand(3, -1))
    assert all(grad is None or grad.isfinite().all() for grad in grads)


def test_l2_is_initialized():
    assert torch.equal(nn.RGATConv(8, 4, 2).l2, torch.full((4, 4), 0.25))


def test_a_short_training_run_matches_pyg(device):
    assert_trains_alike(
        *layers(device), double(40, 8, device=device), *awkward_graph(device, hub=9)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_narrower_types(device, dtype):
    conv = layers(device, negative_slope=0.9)[0]  # rounding may put a score across the kink
    assert_near_float64(conv, dtype, double(40, 8, device=device), *awkward_graph(device, hub=30))


def test_autocast(device):
    conv, given = (
        layers(device, num_bases=2)[0].float(),
        (leaf(40, 8, device=device), *awkward_graph(device)),
    )
    with torch.autocast(device, torch.bfloat16):
        out = conv(*given)
    assert out.dtype == torch.float32
    assert_near(out, tracked(conv, *given), torch.bfloat16)


def test_has_second_derivatives(device):
    conv, edges = layers(device)[0], awkward_graph(device, 6, 6, hub=2)
    assert_differentiable_twice(lambda x: conv(x, *edges), double(6, 8, device=device))


def test_builds_no_row_for_each_edge(device):
    conv = nn.RGATConv(8, 64, 5, heads=2).to(device, torch.float64)
    edge_index, edge_type = awkward_graph(device, hub=3000)
    graph, x = Graph(edge_index, 40, edge_type, 5).prepare(), double(40, 8, device=device)
    messages = graph.num_edges * conv.heads * conv.out_channels * x.element_size()
    assert peak_bytes(lambda: results(conv, x, graph), device) < messages / 2


@pytest.mark.usefixtures("fresh_compiler")
def test_compiles_whole(device):
    conv = layers(device)[0]
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    for hub in (5, 9):
        given = double(40, 8, device=device), *awkward_graph(device, hub=hub)
        assert_same(results(compiled, *given), results(conv, *given))


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("mod", ["additive", "scaled", "f-additive", "f-scaled"])
def test_a_mod_falls_back_to_pyg(mod):
    (ours, stock), (edge_index, edge_type) = layers("cpu", mod=mod), awkward_graph("cpu", hub=9)
    stock.load_state_dict(ours.state_dict())
    x = double(40, 8, device="cpu")
    with pytest.warns(gnnlayers.FallbackWarning, match="mod is"):
        actual = results(ours, x, Graph(edge_index, 40, edge_type))
    assert_same(actual, results(stock, x, edge_index, edge_type))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(3, 7)}, r"x must have shape \[\*, 8\]"),
        ({"edge_type": None}, "edge_type is missing"),
        ({"edge_type": torch.tensor([2])}, r"edge_type must lie in \[0, 2\)"),
        ({"edge_attr": torch.ones(1, 2)}, "edge_attr needs a layer"),
        ({"size": (3, 4)}, "but size has 4"),
    ],
)
def test_bad_input(change, message):
    given = {"x": torch.ones(3, 8), "edge_index": torch.tensor([[0], [1]])}
    with pytest.raises(ValueError, match=message):
        nn.RGATConv(8, 4, 2)(**given | {"edge_type": torch.tensor([1])} | change)
