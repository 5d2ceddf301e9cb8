import pytest
import torch

import gnnlayers
from gnnlayers import Graph, nn

from stock import assert_near_float64, assert_same, assert_trains_alike, both, double, results
from support import assert_differentiable_twice, assert_near, awkward_graph, tracked

NODES = {"paper": 40, "author": 25, "venue": 6}
WRITES, CITES, WRITTEN, HOSTS = EDGE_TYPES = [
    ("author", "writes", "paper"),
    ("paper", "cites", "paper"),
    ("paper", "written_by", "author"),
    ("venue", "hosts", "paper"),
]
WIDTHS = {"paper": 12, "author": 5, "venue": 12}


def layers(device, in_channels=WIDTHS, heads=3):
    return both("HGTConv", device, in_channels, 12, (list(NODES), EDGE_TYPES), heads)


def inputs(device, hub=300, widths=WIDTHS):
    x_dict = {key: double(nodes, widths[key], device=device) for key, nodes in NODES.items()}
    ends = {key: (NODES[key[0]], NODES[key[2]]) for key in EDGE_TYPES}
    return x_dict, {key: awkward_graph(device, *ends[key], hub=hub)[0] for key in EDGE_TYPES}


@pytest.mark.parametrize(("in_channels", "heads"), [(WIDTHS, 3), (12, 1), (-1, 4)], ids=str)
def test_matches_pyg(device, in_channels, heads):
    given, outs = inputs(device, widths=dict.fromkeys(NODES, 12) if heads == 1 else WIDTHS), []
    for conv in layers(device, in_channels, heads):
        torch.manual_seed(2)
        assert list(conv(*given)) == ["paper", "author"]
        outs.append(results(conv, *given))
    assert_same(*outs)


def test_the_order_of_the_dictionaries_does_not_matter(device):
    (ours, stock), given = layers(device), inputs(device, 5)
    out = ours(*(dict(reversed(dictionary.items())) for dictionary in given))
    assert_same(out.values(), stock(*given).values())


def test_takes_masked_graphs(device):
    (ours, stock), (x_dict, edges) = layers(device), inputs(device, 5)
    keep = torch.rand(edges[WRITES].shape[1], device=device) < 0.5
    graphs = edges | {WRITES: Graph(edges[WRITES]).masked(keep), CITES: Graph(edges[CITES], 40)}
    expected = results(stock, x_dict, edges | {WRITES: edges[WRITES][:, keep]})
    assert_same(results(ours, x_dict, graphs), expected)


@pytest.mark.parametrize("present", [[CITES, WRITTEN], []])
def test_a_missing_relation_is_an_empty_one(device, present):
    (ours, stock), (x_dict, edges) = layers(device), inputs(device, 5)
    emptied = {key: index if key in present else index[:, :0] for key, index in edges.items()}
    expected = results(stock, x_dict, emptied)
    assert_same(results(ours, x_dict, {key: edges[key] for key in present}), expected)
    assert_same(results(ours, x_dict, emptied), expected)


def test_a_missing_node_type_gets_zero_gradients(device):
    ours, stock = layers(device, 12)
    x_dict, edges = inputs(device, 5, dict.fromkeys(NODES, 12))
    given = {"paper": x_dict["paper"], "unknown": x_dict["venue"]}, {CITES: edges[CITES]}
    ((key, out),) = ours(*given).items()
    assert_near(out, stock(*given)[key])
    out.sum().backward()
    unused = [name for name, value in ours.named_parameters() if value.grad is None]
    assert unused == ["out_lin.lins.venue.weight", "out_lin.lins.venue.bias", "skip.venue"]
    assert not ours.skip["author"].grad.any()


def test_a_short_training_run_matches_pyg(device):
    assert_trains_alike(*layers(device), *inputs(device, 5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_narrower_types(device, dtype):
    assert_near_float64(layers(device)[0], dtype, *inputs(device, 30))


def test_autocast(device):
    (ours, stock), (x_dict, edges) = layers(device), inputs(device, 5)
    expected = tracked(stock, x_dict, edges)
    with torch.autocast(device, torch.bfloat16):
        out = ours.float()({key: x.float() for key, x in x_dict.items()}, edges)
    for key, rows in out.items():
        assert_near(rows, expected[key], torch.bfloat16)


def test_has_second_derivatives(device):
    conv, (x_dict, edges) = layers(device)[0], inputs(device, 2)
    assert_differentiable_twice(
        lambda *x: tuple(conv(dict(zip(NODES, x, strict=True)), edges).values()), *x_dict.values()
    )


@pytest.mark.usefixtures("fresh_compiler")
def test_compiles_whole(device):
    conv = layers(device)[0]
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    for hub in (5, 9):
        given = inputs(device, hub)
        assert_same(results(compiled, *given), results(conv, *given))


@pytest.mark.usefixtures("lenient")
def test_a_hooked_relation_map_falls_back_in_the_metadatas_order():
    (ours, stock), (x_dict, edges) = layers("cpu"), inputs("cpu", 5)
    for conv in (ours, stock):
        conv.v_rel.register_forward_hook(lambda module, args, out: -out)
    with pytest.warns(gnnlayers.FallbackWarning, match="v_rel"):
        out = ours(x_dict, {key: Graph(edges[key]) for key in reversed(edges)})
    assert_same(out.values(), stock(x_dict, edges).values())


def test_bad_input(device):
    conv, (x_dict, edges) = layers(device)[0], inputs(device, 5)
    for row, bad in ((0, 25), (0, -1), (1, 40)):
        index = edges[WRITES].clone()
        index[row, 3] = bad
        with pytest.raises(IndexError, match=rf"'writes', 'paper'\)\]\[{row}\] must lie in"):
            conv(x_dict, edges | {WRITES: index})
    with pytest.raises(KeyError, match="which the metadata lacks"):
        conv(x_dict, {("paper", "likes", "paper"): edges[CITES]})
    with pytest.raises(IndexError, match=r"'hosts', 'paper'\)\]\[0\] must lie in \[0, 0\)"):
        conv({key: x_dict[key] for key in ("paper", "author")}, edges)
    with pytest.raises(ValueError, match=r"x_dict\['author'\] must have shape \[\*, 5\]"):
        conv(x_dict | {"author": x_dict["paper"]}, edges)
    with pytest.raises(ValueError, match="must hold integers"):
        conv(x_dict, {CITES: edges[CITES].float()})


def test_a_layer_without_relations_returns_nothing():
    assert nn.HGTConv(4, 4, (["a"], []))({"a": torch.ones(2, 4)}, {}) == {}
