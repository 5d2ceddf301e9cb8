"""The reduce kernel's scaled sums, and R-GCN's and GINE's ops that are made of them."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gnnlayers import Graph, nn
from gnnlayers._backend.kernels import accumulator
from gnnlayers.ops._rectified import rectified_sum
from gnnlayers.ops._row_sum import row_sum

from support import (
    assert_differentiable_twice,
    assert_matches_formula,
    assert_near,
    awkward_graph,
    leaf,
    on_grid,
    opcheck_calls,
    reference_route,
    tracked,
)

SOURCES, TARGETS = 20, 12


def case(device, dtype, width, start="rows", mean=False, scaled=True, masked=True, hub=300):
    """The op, its formula and their inputs."""
    edge_index, _ = awkward_graph(device, SOURCES, TARGETS, hub=hub)
    keep = torch.rand(edge_index.shape[1], device=device) < (0.8 if masked else 2)
    edges = Graph(edge_index, (SOURCES, TARGETS))._groupings.edges(
        {"target": True, "source": True}, keep if masked else None
    )
    scales = {
        name: torch.rand(rows, device=device, dtype=accumulator(dtype))
        for name, rows in (("before", SOURCES), ("after", TARGETS))
        if scaled
    }
    matrix = torch.zeros(TARGETS, SOURCES, device=device, dtype=torch.float64)
    matrix.index_put_((edge_index[1], edge_index[0]), keep.double(), accumulate=True)
    if mean:
        matrix /= matrix.sum(1, keepdim=True).clamp(min=1)
    if scaled:
        matrix *= scales["after"].double()[:, None] * scales["before"].double()
    shapes = [(SOURCES, width), *{"rows": [(TARGETS, width)], "bias": [(width,)], None: []}[start]]
    return (
        lambda x, start=None: row_sum(edges, x, mean=mean, start=start, **scales),
        lambda x, start=0: matrix @ x + start,
        *(leaf(*shape, device=device, dtype=dtype) for shape in shapes),
    )


@pytest.mark.parametrize("start", ["rows", "bias", None])
@pytest.mark.parametrize("width", [1, 7, 64, 137])
def test_it_matches_the_formula(device, dtype, start, width):
    for mean, hub in ((False, 300), (True, 1000)):  # the second has its rows scaled first
        assert_matches_formula(*case(device, dtype, width, start, mean, masked=mean, hub=hub))


@given(width=st.integers(1, 300), flags=st.tuples(*[st.booleans()] * 3))
def test_any_width(device, width, flags):
    assert_matches_formula(*case(device, torch.float32, width, "rows", *flags))


@pytest.mark.parametrize(
    "lay",
    [
        lambda t: t.T.contiguous().T,
        lambda t: torch.cat([t[:, :1], t], 1)[:, 1:],
        lambda t: t[:1].expand(t.shape),
        lambda t: t[:, :1].expand(t.shape),
    ],
)
@pytest.mark.parametrize("which", [0, 1])
def test_any_strides(device, lay, which):
    function, formula, *inputs = case(device, torch.float32, 32)
    inputs[which] = lay(inputs[which])
    assert_near(function(*inputs), tracked(formula, *(t.double() for t in inputs)))


@pytest.mark.parametrize("start", ["rows", "bias"])
@pytest.mark.parametrize("mean", [False, True])
def test_second_gradients_and_the_reference(device, start, mean):
    function, formula, *inputs = case(device, torch.float64, 3, start, mean, hub=5)
    assert_differentiable_twice(function, *inputs)
    with reference_route():
        assert_matches_formula(function, formula, *inputs)


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=4))[1:])
def test_the_gradients_of_any_of_rgcns_inputs(device, needs):
    conv = nn.RGCNConv(3, 4, 5).to(device, torch.float64)
    x, edges = leaf(9, 3, device=device, dtype=torch.float64), awkward_graph(device, 9, 9, hub=4)
    inputs = [
        t.requires_grad_(need) for t, need in zip((x, *conv.parameters()), needs, strict=True)
    ]
    assert torch.autograd.gradcheck(lambda x, *_: conv(x, *edges), inputs, fast_mode=True)


def gin_case(device, dtype, width, kind, make=on_grid, hub=300):
    """The op, its formula, and x, epsilon and perhaps the edges' features."""
    edge_index, _ = awkward_graph(device, SOURCES, SOURCES, hub=hub)
    (source, target), keep = edge_index, torch.rand(edge_index.shape[1], device=device) < 0.8
    edges = Graph(edge_index, SOURCES)._groupings.edges({"target": True, "source": True}, keep)

    def function(x, epsilon, features=None):
        if kind == "rectified":
            return rectified_sum(edges, x, features, epsilon)
        return row_sum(edges, x, mean=kind == "mean", epsilon=epsilon)

    def formula(x, epsilon, features=None):
        messages = x[source] if features is None else (x[source] + features).relu()
        sums = torch.zeros_like(x).index_add(0, target[keep], messages[keep])
        counts = target[keep].bincount(minlength=SOURCES).clamp(min=1)[:, None]
        return (1 + epsilon) * x + (sums / counts if kind == "mean" else sums)

    shapes = [(SOURCES, width), (1,), (len(keep), width)][: 3 if kind == "rectified" else 2]
    return function, formula, *(make(*shape, device=device, dtype=dtype) for shape in shapes)


@pytest.mark.parametrize("kind", ["sum", "mean", "rectified"])
@pytest.mark.parametrize("width", [1, 7, 64, 300])
def test_a_nodes_own_row_is_scaled_and_added(device, dtype, kind, width):
    function, formula, x, epsilon, *features = gin_case(device, dtype, width, kind)
    rest = [value.detach() for value in (epsilon, *features)]
    assert_matches_formula(
        lambda x: function(x, *rest), lambda x: formula(x, *(t.double() for t in rest)), x
    )
    # The gradient of epsilon is one sum, whose terms cancel.
    assert_matches_formula(
        function, formula, x, epsilon, *features, slacks=[1, 20, *[1] * len(features)]
    )


@pytest.mark.parametrize("kind", ["sum", "mean", "rectified"])
def test_second_gradients_and_the_reference_with_epsilon(device, kind):
    function, formula, *inputs = gin_case(device, torch.float64, 3, kind, leaf, hub=5)
    assert_differentiable_twice(function, *inputs)
    with reference_route():
        assert_matches_formula(function, formula, *inputs)
    assert opcheck_calls(lambda: function(*inputs).sum().backward()) == (
        {"rectified_sum", "rectified_sum_gradient"} if kind == "rectified" else {"row_sum"}
    )


def test_opcheck(device):
    function, _, *inputs = case(device, torch.float32, 3, hub=5)
    assert opcheck_calls(lambda: function(*inputs).sum().backward()) == {"row_sum"}
    edge_index, edge_type = awkward_graph(device, 9, 9, hub=4)
    conv, graph = nn.RGCNConv(3, 4, 5).to(device), Graph(edge_index, 9, edge_type).prepare()
    checked = opcheck_calls(lambda: conv(leaf(9, 3, device=device), graph).sum().backward())
    assert checked == {"rooted_relations", "rooted_relations_gradient"}


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1, 5, 11, 37])  # each size of a CPU's vectors, and its overlap
@pytest.mark.parametrize("reducer", ["sum", "max"])
def test_every_half_value_is_read_and_rounded_as_torch_does(device, half, width, reducer):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(half)
    x = values[torch.arange(-(-len(values) // width) * width, device=device) % len(values)]
    x, nodes = x.view(-1, width), torch.arange(len(x) // width, device=device)
    weight = torch.full((len(nodes),), 1.5, device=device)  # half of the products are ties
    conv = nn.GINConv(torch.nn.Identity(), aggr=reducer)
    out = conv((x, None), nodes.expand(2, -1), edge_weight=weight)
    torch.testing.assert_close(out, (x.float() * 1.5).to(half), rtol=0, atol=0, equal_nan=True)
