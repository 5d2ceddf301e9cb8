"""SpMM's epilogue, as GCN, GraphSAGE, GIN, GINE and R-GCN use it."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gnnlayers import Graph, nn
from gnnlayers._backend import accumulator
from gnnlayers._primitives import ABSENT, Epilogue, Message, Operand, spmm
from gnnlayers.graph import EDGE, SOURCE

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


def case(device, dtype, width, addend="rows", mean=False, scaled=True, masked=True, hub=300):
    """The op, its formula and their inputs."""
    edge_index, _ = awkward_graph(device, SOURCES, TARGETS, hub=hub)
    keep = torch.rand(edge_index.shape[1], device=device) < (0.8 if masked else 2)
    graph = Graph(edge_index, (SOURCES, TARGETS))
    adj, reduce = (
        (graph.masked(keep) if masked else graph).prepare()._csr,
        "mean" if mean else "sum",
    )
    weight, row_scale = (
        torch.rand(rows, device=device, dtype=accumulator(dtype)) if scaled else None
        for rows in (SOURCES, TARGETS)
    )

    def function(x, addend=None):
        message = Message(
            "copy", Operand(x, SOURCE), ABSENT, Operand(weight, SOURCE if scaled else EDGE)
        )
        return spmm(adj, message, reduce, Epilogue(row_scale, addend))

    matrix = torch.zeros(TARGETS, SOURCES, device=device, dtype=torch.float64)
    matrix.index_put_((edge_index[1], edge_index[0]), keep.double(), accumulate=True)
    if mean:
        matrix /= matrix.sum(1, keepdim=True).clamp(min=1)
    if scaled:
        matrix *= row_scale.double()[:, None] * weight.double()
    shapes = [(SOURCES, width), *{"rows": [(TARGETS, width)], "bias": [(width,)], None: []}[addend]]
    return (
        function,
        lambda x, addend=0: matrix @ x + addend,
        *(leaf(*shape, device=device, dtype=dtype) for shape in shapes),
    )


@pytest.mark.parametrize("addend", ["rows", "bias", None])
@pytest.mark.parametrize("width", [1, 7, 64, 137])
def test_it_matches_the_formula(device, dtype, addend, width):
    for mean, hub in ((False, 300), (True, 1000)):  # the second has its rows scaled first
        assert_matches_formula(*case(device, dtype, width, addend, mean, masked=mean, hub=hub))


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


@pytest.mark.parametrize("addend", ["rows", "bias"])
@pytest.mark.parametrize("mean", [False, True])
def test_second_gradients_and_the_reference(device, addend, mean):
    function, formula, *inputs = case(device, torch.float64, 3, addend, mean, hub=5)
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
    """The op, its formula, and x, eps and perhaps the edges' features."""
    edge_index, _ = awkward_graph(device, SOURCES, SOURCES, hub=hub)
    (source, target), keep = edge_index, torch.rand(edge_index.shape[1], device=device) < 0.8
    adj, reduce = Graph(edge_index, SOURCES).prepare().masked(keep)._csr, kind.split()[-1]

    def function(x, eps, features=None):
        message = Message("copy", Operand(x, SOURCE))
        if features is not None:
            message = Message("add_relu", message.lhs, Operand(features, EDGE))
        return spmm(adj, message, reduce, Epilogue(addend=x, eps=eps))

    def formula(x, eps, features=None):
        messages = x[source] if features is None else (x[source] + features).relu()
        sums = torch.zeros_like(x).index_add(0, target[keep], messages[keep])
        counts = target[keep].bincount(minlength=SOURCES).clamp(min=1)[:, None]
        return (1 + eps) * x + (sums / counts if reduce == "mean" else sums)

    shapes = [(SOURCES, width), (1,), (len(keep), width)][: 3 if "relu" in kind else 2]
    return function, formula, *(make(*shape, device=device, dtype=dtype) for shape in shapes)


@pytest.mark.parametrize("kind", ["sum", "mean", "relu sum", "relu mean"])
@pytest.mark.parametrize("width", [1, 7, 64, 300])
def test_a_nodes_own_row_is_scaled_and_added(device, dtype, kind, width):
    function, formula, x, eps, *features = gin_case(device, dtype, width, kind)
    rest = [value.detach() for value in (eps, *features)]
    assert_matches_formula(
        lambda x: function(x, *rest), lambda x: formula(x, *(t.double() for t in rest)), x
    )
    # The gradient of eps is one sum, whose terms cancel.
    assert_matches_formula(
        function, formula, x, eps, *features, slacks=[1, 20, *[1] * len(features)]
    )


@pytest.mark.parametrize("kind", ["sum", "mean", "relu sum", "relu mean"])
def test_second_gradients_and_the_reference_with_eps(device, kind):
    function, formula, *inputs = gin_case(device, torch.float64, 3, kind, leaf, hub=5)
    assert_differentiable_twice(function, *inputs)
    with reference_route():
        assert_matches_formula(function, formula, *inputs)
    assert opcheck_calls(lambda: function(*inputs).sum().backward()) == (
        {"spmm", "sddmm"} if "relu" in kind else {"spmm"}
    )


def test_opcheck(device):
    function, _, *inputs = case(device, torch.float32, 3, hub=5)
    assert opcheck_calls(lambda: function(*inputs).sum().backward()) == {"spmm"}
    edge_index, edge_type = awkward_graph(device, 9, 9, hub=4)
    conv, graph = nn.RGCNConv(3, 4, 5).to(device), Graph(edge_index, 9, edge_type).prepare()
    checked = opcheck_calls(lambda: conv(leaf(9, 3, device=device), graph).sum().backward())
    assert checked == {"rgcn_with_root_weight", "rgcn_with_root_weight_backward"}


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
