import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric import EdgeIndex

from gnnlayers import Graph, nn

from support import (
    assert_differentiable_twice,
    assert_near,
    awkward_graph,
    leaf,
    peak_bytes,
    poison,
    reference_route,
    tracked,
)

WEIGHTS = {"plain": {}, "bases": {"num_bases": 3}, "blocks": {"num_blocks": 2}}


def formula(conv, x, edge_index, edge_type, edge_weight=None):
    """The layer's definition, with a loop over relations."""
    source, target = x if isinstance(x, tuple) else (x, x)
    all_ids = torch.arange(conv.in_channels_l, device=edge_index.device)
    source, target = (all_ids if nodes is None else nodes for nodes in (source, target))
    j, i = edge_index if conv.flow == "source_to_target" else edge_index.flip(0)
    out = conv.weight.new_zeros(len(target), conv.out_channels)
    for r in range(conv.num_relations):
        if conv.num_bases:
            matrix = torch.einsum("b,bio->io", conv.comp[r], conv.weight)
        else:
            matrix = torch.block_diag(*conv.weight[r]) if conv.num_blocks else conv.weight[r]
        mine = edge_type == r
        messages = source[j[mine]] if source.is_floating_point() else matrix[source[j[mine]]]
        if edge_weight is not None:
            messages = messages * edge_weight[mine, None]
        reducer = {"add": "sum", "max": "amax", "min": "amin"}.get(conv.aggr, conv.aggr)
        start = messages.new_full((len(target), messages.shape[1]), torch.nan)
        index = i[mine, None].expand_as(messages)
        reduced = start.scatter_reduce(0, index, messages, reducer, include_self=False).nan_to_num()
        out = out + (reduced @ matrix if source.is_floating_point() else reduced)
    if conv.root is not None:
        out = out + (target @ conv.root if target.is_floating_point() else conv.root[target])
    return out if conv.bias is None else out + conv.bias


def floats_in(value):
    parts = value if isinstance(value, tuple) else (value,)
    return [part for part in parts if part is not None and part.is_floating_point()]


def doubled(value):
    if isinstance(value, tuple):
        return tuple(map(doubled, value))
    return value.detach().double().requires_grad_() if floats_in(value) else value


def assert_same_layer(conv, call, oracle, x, edge_weight=None, twin=None):
    """Compares `call(conv, x, edge_weight)` with `oracle` on a float64 twin, gradients included."""
    twin = (twin or copy.deepcopy(conv)).double()
    exact = doubled((x, edge_weight))
    poison(conv.weight.device)
    out, expected = call(conv, x, edge_weight), tracked(oracle, twin, *exact)
    assert out.dtype == conv.weight.dtype
    assert_near(out, expected)
    upstream = torch.randn_like(out)
    ours = [*conv.parameters(), *floats_in(x), *floats_in(edge_weight)]
    theirs = [*twin.parameters(), *floats_in(exact[0]), *floats_in(exact[1])]
    wanted = tracked(
        torch.autograd.grad, expected, theirs, upstream.double(), materialize_grads=True
    )
    grads = torch.autograd.grad(out, ours, upstream, materialize_grads=True)
    for grad, right in zip(grads, wanted, strict=True):
        assert_near(grad, right)


def assert_matches_formula(conv, x, edge_index, edge_type, edge_weight=None):
    assert_same_layer(
        conv,
        lambda conv, x, weight: conv(x, edge_index, edge_type, edge_weight=weight),
        lambda conv, x, weight: formula(conv, x, edge_index, edge_type, weight),
        x,
        edge_weight,
    )


def make_input(kind, device, dtype=torch.float32):
    """in_channels, x and the number of targets, for 40 sources."""
    features = leaf(40, 12, device=device, dtype=dtype)
    ids = torch.randint(12, (40,), device=device)
    return {
        "features": (12, features, 40),
        "bipartite": ((12, 5), (features, leaf(25, 5, device=device, dtype=dtype)), 25),
        "none": (40, None, 40),
        "ids": (12, ids, 40),
        "bipartite ids": ((12, 7), (ids, ids[:25] % 7), 25),
    }[kind]


INPUTS = ["features", "bipartite", "none", "ids", "bipartite ids"]
VARIANTS = [(w, i) for w in WEIGHTS for i in INPUTS if w != "blocks" or i in INPUTS[:2]]


@pytest.mark.parametrize(("weights", "kind"), VARIANTS)
@pytest.mark.parametrize("aggr", ["add", "mean", "max"])
@pytest.mark.parametrize("out_channels", [4, 18])
def test_matches_pyg_and_the_formula(device, weights, kind, aggr, out_channels):
    in_channels, x, targets = make_input(kind, device)
    edges = awkward_graph(device, 40, targets)
    args, options = (in_channels, out_channels, 5), {"aggr": aggr, **WEIGHTS[weights]}
    conv, stock = (family.RGCNConv(*args, **options).to(device) for family in (nn, pyg))
    torch.nn.init.normal_(conv.bias)
    stock.load_state_dict(conv.state_dict())
    assert_same_layer(
        conv, lambda c, x, _: c(x, *edges), lambda c, x, _: c(x, *edges), x, twin=stock
    )
    assert_matches_formula(conv, x, *edges, leaf(len(edges[1]), device=device))


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_fast_rgcn_matches_pygs(device, weights, aggr):
    options = {"aggr": aggr, "root_weight": False, "bias": False, **WEIGHTS[weights]}
    conv, stock = (family.FastRGCNConv(12, 6, 5, **options).to(device) for family in (nn, pyg))
    stock.load_state_dict(conv.state_dict())
    edges, x = awkward_graph(device), leaf(40, 12, device=device)
    assert_same_layer(
        conv, lambda c, x, _: c(x, *edges), lambda c, x, _: c(x, *edges), x, twin=stock
    )


def test_fast_rgcn_looks_ids_up_by_id(device):
    conv = nn.FastRGCNConv(12, 6, 5).to(device)
    assert_matches_formula(conv, make_input("ids", device)[1], *awkward_graph(device))


@pytest.mark.parametrize(("weights", "kind"), VARIANTS)
def test_every_dtype(device, dtype, weights, kind):
    in_channels, x, targets = make_input(kind, device, dtype)
    conv = nn.RGCNConv(in_channels, 16, 5, **WEIGHTS[weights]).to(device, dtype)
    assert_matches_formula(conv, x, *awkward_graph(device, 40, targets))


@given(
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(0, 60), st.integers(1, 4)),
    widths=st.tuples(st.sampled_from([1, 3, 33, 64]), st.sampled_from([1, 7, 32])),
    aggr=st.sampled_from(["sum", "mean", "min", "max"]),
    flow=st.sampled_from(["source_to_target", "target_to_source"]),
)
def test_any_small_graph(device, sizes, widths, aggr, flow):
    sources, targets, count, relations = sizes
    torch.manual_seed(count)
    ends = [torch.randint(nodes, (count,), device=device) for nodes in (sources, targets)]
    edge_index = torch.stack(ends if flow == "source_to_target" else ends[::-1])
    conv = nn.RGCNConv((widths[0], 2), widths[1], relations, aggr=aggr, flow=flow).to(device)
    x = leaf(sources, widths[0], device=device), leaf(targets, 2, device=device)
    assert_matches_formula(conv, x, edge_index, torch.randint(relations, (count,), device=device))


def test_no_nodes(device):
    conv, none = nn.RGCNConv(4, 3, 2).to(device), torch.zeros(2, 0, dtype=torch.long, device=device)
    assert_matches_formula(conv, leaf(0, 4, device=device), none, none[0])


def test_the_mean_is_for_each_relation_and_edges_run_from_row_0(device):
    conv = nn.RGCNConv(1, 1, 2, root_weight=False, bias=False).to(device)
    torch.nn.init.ones_(conv.weight)

    def run(x, *edges):
        tensors = (torch.tensor(value, device=device) for value in (x, *edges))
        return conv(next(tensors)[:, None], *tensors).flatten().tolist()

    assert run([2.0, 4, 9, 0], [[0, 1, 2], [3, 3, 3]], [0, 0, 1]) == [0, 0, 0, 12]
    conv.weight.data = torch.tensor([2.0, 3], device=device).view(2, 1, 1)
    assert run([1.0, 10, 100], [[0, 1], [1, 2]], [0, 1]) == [0, 2, 30]


def test_every_way_to_give_the_edges(device):
    conv, x = nn.RGCNConv(12, 12, 6).to(device), leaf(40, 12, device=device)
    edge_index, edge_type = awkward_graph(device)
    edge_type, order = edge_type.sort()
    edge_index = edge_index[:, order]
    ptr = torch.searchsorted(edge_type, torch.arange(7, device=device))
    for call in (
        lambda c, x, _: c(x, edge_index.int(), edge_type.int()),
        lambda c, x, _: c(x, EdgeIndex(edge_index), edge_type),
        lambda c, x, _: c(x, edge_index, edge_type_ptr=ptr),
        lambda c, x, _: c(x, edge_index, edge_type, edge_type_ptr=ptr.cpu()),
        lambda c, x, _: c(x, Graph(edge_index, 40, edge_type, 6).prepare()),
        lambda c, x, _: c(
            x, Graph(edge_index, edge_type=edge_type)
        ),  # infers 38 nodes, 5 relations
        lambda c, x, _: c(x, Graph(edge_index), edge_type),
        lambda c, x, _: c(x, Graph(edge_index), edge_type_ptr=ptr),
    ):
        assert_same_layer(conv, call, lambda c, x, _: formula(c, x, edge_index, edge_type), x)


@pytest.mark.parametrize("kind", ["features", "none"])
@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.parametrize("weighted", [False, True])
def test_masked_edges_count_for_nothing(device, kind, aggr, weighted):
    in_channels, x, _ = make_input(kind, device)
    edge_index, edge_type = awkward_graph(device)
    keep = (torch.rand(len(edge_type), device=device) < 0.5) & (edge_index[1] != 1)
    graph = Graph(edge_index, edge_type=edge_type).masked(keep)
    assert_same_layer(
        nn.RGCNConv(in_channels, 8, 6, aggr=aggr).to(device),
        lambda c, x, w: c(x, graph, edge_weight=w),
        lambda c, x, w: formula(
            c, x, edge_index[:, keep], edge_type[keep], w[keep] if weighted else w
        ),
        x,
        leaf(len(keep), device=device) if weighted else None,
    )


@pytest.mark.parametrize(("weights", "kind"), VARIANTS)
@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_second_gradients_and_the_reference(device, weights, kind, aggr):
    in_channels, x, targets = make_input(kind, device, torch.float64)
    edges = awkward_graph(device, 40, targets, hub=3)
    conv = nn.RGCNConv(in_channels, 4, 5, aggr=aggr, **WEIGHTS[weights]).to(device).double()
    edge_weight = leaf(len(edges[1]), device=device, dtype=torch.float64)
    with reference_route():
        assert_matches_formula(conv, x, *edges, edge_weight)
    # gradcheck perturbs its inputs in place, which the layer sees.
    inputs = *conv.parameters(), *floats_in(x), edge_weight
    assert_differentiable_twice(lambda *_: conv(x, *edges, edge_weight=edge_weight), *inputs)


@pytest.mark.parametrize(("weights", "kind"), VARIANTS)
@pytest.mark.parametrize("half_input", [False, True])
def test_autocast_returns_float32(device, weights, kind, half_input):
    in_channels, x, targets = make_input(
        kind, device, torch.bfloat16 if half_input else torch.float32
    )
    conv = nn.RGCNConv(in_channels, 8, 5, **WEIGHTS[weights]).to(device)
    edges = awkward_graph(device, 40, targets)
    with torch.autocast(device, torch.bfloat16):
        out = conv(x, *edges)
    out.sum().backward()
    assert out.dtype == conv.weight.grad.dtype == torch.float32
    assert_near(out, tracked(formula, conv.double(), doubled(x), *edges), torch.bfloat16)


@pytest.mark.parametrize("weights", ["plain", "blocks"])
def test_large_pairs_are_multiplied_in_parts_and_freed_early(device, monkeypatch, weights):
    conv = nn.RGCNConv(32, 32, 24, **WEIGHTS[weights]).double().to(device)
    edge_index, edge_type = torch.randint(60, (2, 3000)), torch.randint(24, (3000,))
    edge_index[1, :400], edge_type[:400] = 0, 11  # a GPU splits this pair's row
    given = leaf(60, 32, device=device).double(), edge_index.to(device), edge_type.to(device)
    wanting = given[0], *conv.parameters()

    def step(layer=conv, **options):
        return (out := layer(*given)), *torch.autograd.grad(out, wanting, out, **options)

    whole, expected = peak_bytes(step, device), step(lambda *given: formula(conv, *given))
    monkeypatch.setattr("gnnlayers._primitives.root_weight.MOST_BYTES", 50_000)
    torch.testing.assert_close(step(), expected)
    assert peak_bytes(step, device) < whole - 150_000  # of 320,000 in a row for each pair

    out, *_ = step(retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(out, wanting, out), expected[1:])
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        torch.testing.assert_close(step(), expected)
    assert all(tensor.untyped_storage().nbytes() >= tensor.nbytes for tensor in kept)


def test_a_missing_relation_gets_zeros_and_nothing_of_an_edges_size_is_saved(device):
    conv, saved = nn.RGCNConv(64, 64, 5).to(device), []
    edges = awkward_graph(device, hub=20_000)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        conv(leaf(40, 64, device=device), *edges).sum().backward()
    assert not conv.weight.grad[1].any()
    assert max(saved) < len(edges[1])


@pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv"])
def test_seeds_state_repr_and_a_training_run_are_pygs(device, name):
    edges, x, runs = awkward_graph(device, hub=20), torch.randn(40, 8, device=device), []
    for family in (nn, pyg):
        torch.manual_seed(1)
        conv = getattr(family, name)(8, 8, 5, num_bases=2).to(device)
        optimizer = torch.optim.SGD(conv.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            conv(conv(x, *edges).relu(), *edges).square().mean().backward()
            optimizer.step()
        runs.append(conv)
    ours, stock = runs
    assert repr(ours) == repr(stock)
    assert isinstance(ours, type(stock))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(twin(x, *edges), ours(x, *edges))


def bumped(tensor, value):
    return torch.cat([tensor[..., :-1], torch.full_like(tensor[..., -1:], value)], -1)


BAD_CALLS = {
    r"edge_index\[0\] must lie in": lambda c, x, e, t: c(x, bumped(e, 40), t),
    r"edge_index\[1\] must lie in": lambda c, x, e, t: c((x, x[:9]), e, t),
    "edge_index.* got -1": lambda c, x, e, t: c(x, bumped(e, -1), t),
    "edge_index must hold integers": lambda c, x, e, t: c(x, e.float(), t),
    "edge_index must be on": lambda c, x, e, t: c(x, e.to("meta"), t),
    r"edge_type must lie in \[0, 5\), got 5": lambda c, x, e, t: c(x, e, bumped(t, 5)),
    "edge_type must lie in .* the Graph has": lambda c, x, e, t: c(x, Graph(e, 40, t, 6)),
    "edge_type must have shape": lambda c, x, e, t: c(x, e, t[1:]),
    "edge_type is missing": lambda c, x, e, t: c(x, Graph(e)),
    "edge_type_ptr must not decrease": lambda c, x, e, t: c(
        x, e, edge_type_ptr=t[:6].new_tensor([0, 9, 3, 9, 9, len(t)])
    ),
    "edge_type_ptr must run from": lambda c, x, e, t: c(x, e, edge_type_ptr=t[:6] * 0),
    "edge_weight must have shape": lambda c, x, e, t: c(x, e, t, edge_weight=x[0]),
    "edge_weight must be float": lambda c, x, e, t: c(x, e, t, edge_weight=t),
    "x has rows for": lambda c, x, e, t: c(x, Graph(e, 39, t)),
    "x must have shape": lambda c, x, e, t: c(x[None], e, t),
    "x must be torch.float32": lambda c, x, e, t: c(x.double(), e, t),
    "x must (lie in|hold features)": lambda c, x, e, t: c(t[:40] * 0 + 4, e, t),
    r"x\[1\] must be a tensor": lambda c, x, e, t: c((x, None), e, t),
}


@pytest.mark.parametrize("weights", ["plain", "blocks"])
@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_names_the_argument(device, weights, message):
    conv = nn.RGCNConv(4, 4, 5, **WEIGHTS[weights]).to(device)
    with pytest.raises(ValueError, match=message):
        BAD_CALLS[message](conv, torch.ones(40, 4, device=device), *awkward_graph(device, hub=5))
