"""`gspmm` and `gsddmm`."""

import itertools
import math
import operator

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric import EdgeIndex
from torch_geometric.utils import scatter

from gnnlayers import Graph
from gnnlayers.ops import gsddmm, gspmm

from support import (
    assert_differentiable_twice,
    assert_matches_formula,
    assert_near,
    awkward_graph,
    leaf,
    on_grid,
    opcheck_calls,
    peak_bytes,
    reduce_groups,
    tracked,
)

OPS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "copy_lhs": lambda a, b: a,
    "copy_rhs": lambda a, b: b,
}
BINARY = ["add", "sub", "mul", "div"]
REDUCERS = ["sum", "mean", "min", "max"]
SHAPES = [
    ((), ()),
    ((7,), (7,)),
    ((2, 8), (2, 1)),
    ((16,), ()),
    ((3, 8), (8,)),
    ((3, 1), (1, 5)),
    ((1,), (2, 4)),
    ((2, 3, 1), (2, 1, 4)),
]
SOURCES, TARGETS = 9, 7


def small_graph(device, hub=300):
    edge_index, _ = awkward_graph(device, SOURCES, TARGETS, hub=hub)
    return Graph(edge_index, (SOURCES, TARGETS))


def combine(op, a, b):
    """`op` after the shorter feature shape has gained leading ones."""
    if op.startswith("copy"):
        return OPS[op](a, b)
    dims = max(a.dim(), b.dim())
    a, b = (t.reshape(len(t), *[1] * (dims - t.dim()), *t.shape[1:]) for t in (a, b))
    return (a * b).sum(-1, keepdim=True) if op == "dot" else OPS[op](a, b)


def used(op, lhs, rhs):
    """The operands that `op` reads, and a function that puts others in their places."""
    if op.startswith("copy"):
        return [lhs if op == "copy_lhs" else rhs], lambda x: (x, x)
    return [lhs, rhs], lambda *both: both


def slacks_of(op, shapes):
    """As in torch, a broadcast operand's gradient is a sum of rounded terms, which may cancel."""
    full = torch.broadcast_shapes(*shapes).numel()
    return used(op, *(1 if math.prod(shape) == full else 4 for shape in shapes))[0]


def spmm_pair(graph, op, reducer):
    source, target = graph.edge_index
    keep = target >= 0 if graph.mask is None else graph.mask
    place = used(op, None, None)[1]

    def formula(*inputs):
        lhs, rhs = place(*inputs)
        terms = combine(op, None if op == "copy_rhs" else lhs[source], rhs)
        return reduce_groups(terms[keep], target[keep], graph.size[1], reducer)

    return lambda *inputs: gspmm(graph, op, reducer, *place(*inputs)), formula


def spmm_inputs(graph, op, shapes, make, **options):
    rows = graph.size[0], graph.num_edges
    return used(op, *(make(n, *shape, **options) for n, shape in zip(rows, shapes, strict=True)))[0]


@pytest.mark.parametrize("reducer", REDUCERS)
@pytest.mark.parametrize("op", OPS)
def test_gspmm_matches_the_formula(device, dtype, op, reducer):
    graph = small_graph(device)
    for shapes in SHAPES:
        inputs = spmm_inputs(graph, op, shapes, on_grid, device=device, dtype=dtype)
        assert_matches_formula(
            *spmm_pair(graph, op, reducer), *inputs, slacks=slacks_of(op, shapes)
        )


@pytest.mark.parametrize("reducer", REDUCERS)
@pytest.mark.parametrize("op", OPS)
def test_gspmm_second_gradients(device, op, reducer):
    graph = small_graph(device, hub=3)
    for shapes in SHAPES:
        inputs = spmm_inputs(graph, op, shapes, leaf, device=device, dtype=torch.float64)
        inputs[-1].data += inputs[-1].sign()  # away from a pole of div
        assert_differentiable_twice(spmm_pair(graph, op, reducer)[0], *inputs)


SIZES = st.lists(st.tuples(st.sampled_from([0, 2, 3, 4]), st.booleans(), st.booleans()), max_size=4)


def shapes_of(axes):
    return [tuple(axis[0] if axis[1 + side] else 1 for axis in axes) for side in (0, 1)]


@pytest.mark.usefixtures("route")
@given(axes=SIZES, op=st.sampled_from(BINARY), reducer=st.sampled_from(REDUCERS))
def test_gspmm_broadcasts_any_shapes_on_a_masked_graph(device, axes, op, reducer):
    graph = small_graph(device, hub=5)
    graph = graph.masked(torch.rand(graph.num_edges).to(device) < 0.7)
    inputs = spmm_inputs(graph, op, shapes_of(axes), on_grid, device=device)
    assert_matches_formula(*spmm_pair(graph, op, reducer), *inputs)


@pytest.mark.parametrize("reducer", REDUCERS)
def test_gspmm_matches_pyg(device, reducer):
    edge_index, _ = awkward_graph(device)
    assert_matches_formula(
        lambda x, w: gspmm(edge_index, "mul", reducer, x, w),
        lambda x, w: scatter(x[edge_index[0]] * w, edge_index[1], 0, 40, reducer),
        leaf(40, 4, 32, device=device),
        leaf(edge_index.shape[1], 4, 1, device=device),
    )


def sddmm_case(graph, op, targets, shapes, make, **options):
    rows = {"u": graph.size[0], "v": graph.size[1], "e": graph.num_edges}
    picks = dict(zip("uve", [*graph.edge_index, slice(None)], strict=True))
    operands = (make(rows[t], *shape, **options) for t, shape in zip(targets, shapes, strict=True))
    inputs, place = used(op, *operands)

    def formula(*values):
        lhs, rhs = place(*values)
        lhs = None if op == "copy_rhs" else lhs[picks[targets[0]]]
        out = combine(op, lhs, None if op == "copy_lhs" else rhs[picks[targets[1]]])
        return out if graph.mask is None else (out.movedim(0, -1) * graph.mask).movedim(-1, 0)

    return lambda *values: gsddmm(graph, op, *place(*values), *targets), formula, *inputs


@pytest.mark.parametrize("targets", ["".join(pair) for pair in itertools.product("uve", repeat=2)])
@pytest.mark.parametrize("op", [*OPS, "dot"])
def test_gsddmm_matches_the_formula(device, dtype, op, targets):
    graph = small_graph(device, hub=150)
    dots = [((7,), (7,)), ((2, 64), (2, 64)), ((3, 8), (8,)), ((2, 1, 4), (3, 4))]
    for shapes in dots if op == "dot" else SHAPES:
        case = sddmm_case(graph, op, targets, shapes, on_grid, device=device, dtype=dtype)
        assert_matches_formula(*case, slacks=slacks_of(op, shapes))
    if dtype == torch.float64:
        shapes = dots[2] if op == "dot" else SHAPES[5]
        function, _, *inputs = sddmm_case(
            small_graph(device, 3), op, targets, shapes, on_grid, device=device, dtype=dtype
        )
        assert_differentiable_twice(function, *inputs)


@pytest.mark.usefixtures("route")
@given(axes=SIZES, op=st.sampled_from(["sub", "mul", "dot"]), last=st.sampled_from([0, 1, 36]))
def test_gsddmm_broadcasts_any_shapes_on_a_masked_graph(device, axes, op, last):
    graph = small_graph(device, hub=5)
    graph = graph.masked(torch.rand(graph.num_edges).to(device) < 0.7)
    shapes = shapes_of([*axes[:3], (last, True, True)] if op == "dot" else axes)
    assert_matches_formula(*sddmm_case(graph, op, "ue", shapes, on_grid, device=device))


def test_a_dot_of_vectors_is_a_vector(device):
    x, edge_index = torch.tensor([2.0, 3], device=device), torch.tensor([[0, 1], [1, 1]])
    assert gsddmm(edge_index.to(device), "dot", x, x).tolist() == [6, 9]


@pytest.mark.parametrize("reducer", ["mean", "max"])
@pytest.mark.parametrize("op", BINARY)
@pytest.mark.parametrize("shape", [(16, 1), (1, 16), (1, 1)])
def test_a_broadcast_operand_is_never_expanded(device, op, reducer, shape):
    graph = small_graph(device, hub=1000)
    x, w = leaf(SOURCES, 16, 16, device=device), leaf(graph.num_edges, *shape, device=device)
    peak = peak_bytes(lambda: gspmm(graph, op, reducer, x, w).sum().backward(), device)
    assert peak < graph.num_edges * x[0].nbytes / 2


@pytest.mark.parametrize("width", [1, 4])
def test_a_masked_edge_may_divide_by_zero(device, width):
    keep = torch.tensor([True, False], device=device)
    graph = Graph(torch.zeros(2, 2, dtype=torch.long, device=device)).masked(keep)
    w = torch.tensor([[2.0], [0]], device=device, requires_grad=True)
    gspmm(graph, "div", "sum", torch.ones(1, width, device=device), w).mean().backward()
    assert w.grad.tolist() == [[-0.25], [0]]


def test_more_columns_than_one_launch_has_slabs(device):
    edge_index, x = (
        torch.tensor([[0, 1], [1, 1]], device=device),
        leaf(2, 2**21 + 33, device=device),
    )
    assert_matches_formula(
        lambda x: gspmm(edge_index, "copy_rhs", "sum", None, x)[1], lambda x: x.sum(0), x
    )


@pytest.mark.parametrize("op", ["mul", "dot"])
@pytest.mark.parametrize("width", [72, 75])
def test_rows_that_are_gathered_a_narrow_slab_at_a_time(device, op, width):
    """On a GPU, they are too many for its cache at their full width."""
    edge_index = torch.randint(2**17, (2, 2**19 + 77)).to(device)
    x, some = torch.randn(2**17, width, device=device), slice(None, None, 1001)
    source, target = edge_index[:, some]
    assert_near(
        gsddmm(edge_index, op, x, x)[some], tracked(combine, op, x[source].double(), x[target])
    )
    if op == "mul":
        assert_near(
            gspmm(edge_index, "copy_lhs", "sum", x, None),
            tracked(scatter, x[edge_index[0]], edge_index[1], 0, len(x)),
        )


def test_strided_operands(device, dtype):
    graph = small_graph(device)
    function, formula = spmm_pair(graph, "mul", "max")
    x = on_grid(8, SOURCES + 1, device=device, dtype=dtype)
    w = on_grid(graph.num_edges, 9, device=device, dtype=dtype)
    assert_matches_formula(
        lambda x, w: function(x.T[1:], w[:, 1:]), lambda x, w: formula(x.T[1:], w[:, 1:]), x, w
    )


def test_how_many_rows_the_result_has(device):
    edge_index, x = torch.tensor([[0, 1], [1, 2]], device=device), torch.ones(5, device=device)

    def rows(graph):
        return gspmm(graph, "copy_lhs", "sum", x, None).tolist()

    assert rows(edge_index) == rows(Graph(edge_index)) == [0, 1, 1, 0, 0]
    assert rows(Graph(edge_index, (5, 3))) == [0, 1, 1]
    assert rows(EdgeIndex(edge_index, sparse_size=(5, 4))) == [0, 1, 1, 0]
    assert gspmm(edge_index, "copy_rhs", "sum", None, x[:2]).tolist() == [0, 1, 1]


@pytest.mark.parametrize("reducer", REDUCERS)
@pytest.mark.parametrize(("nodes", "width"), [(3, 4), (0, 4), (3, 0)])
def test_no_edges(device, reducer, nodes, width):
    graph = Graph(torch.empty(2, 0, dtype=torch.long, device=device), nodes)
    x, w = leaf(nodes, width, device=device), leaf(0, 1, device=device)
    out = gspmm(graph, "mul", reducer, x, w)
    edges = gsddmm(graph, "dot", x, x)
    (out.sum() + edges.sum()).backward()
    assert (out.shape, edges.shape, w.grad.shape) == ((nodes, width), (0, 1), (0, 1))
    assert not out.any()
    assert not x.grad.any()


def test_autocast(device):
    graph, x = small_graph(device), leaf(SOURCES, 8, device=device, dtype=torch.bfloat16)
    w = leaf(graph.num_edges, 1, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = gspmm(graph, "mul", "mean", x, w)
    out.sum().backward()
    assert (out.dtype, x.grad.dtype, w.grad.dtype) == (x.dtype, x.dtype, w.dtype)
    assert_near(out, tracked(gspmm, graph, "mul", "mean", x.float(), w))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"op": "pow"}, "op must be one of add, sub, mul, div, copy_lhs, copy_rhs"),
        ({"reduce_op": "std"}, "reduce_op must be one of sum, mean, min, max"),
        ({"lhs_data": torch.ones(3, 2).long()}, "lhs_data must be float16, bfloat16, float32 or"),
        ({"rhs_data": torch.ones(2, 2).double()}, "rhs_data must be torch.float32"),
        ({"rhs_data": torch.ones(2, 3)}, r"lhs_data and rhs_data must be equal or 1.*\[2, 3\]"),
        ({"rhs_data": torch.ones(1, 2)}, r"rhs_data must have shape \[2, 2\]"),
        ({"rhs_data": None}, "rhs_data must be a tensor"),
        ({"lhs_data": torch.tensor(1.0)}, "lhs_data must have a first axis"),
        ({"lhs_data": torch.ones(2, 2)}, r"edge_index\[1\] must lie in \[0, 2\)"),
        ({"graph": Graph(torch.tensor([[0, 1], [1, 2]]), 4)}, "lhs_data has rows for"),
        ({"graph": [[0, 1], [1, 2]]}, "graph must be a Graph or a tensor"),
    ],
)
def test_bad_input_to_gspmm(arguments, message):
    good = {"graph": torch.tensor([[0, 1], [1, 2]]), "op": "mul", "reduce_op": "sum"}
    good |= {"lhs_data": torch.ones(3, 2), "rhs_data": torch.ones(2, 2)}
    with pytest.raises((ValueError, TypeError), match=message):
        gspmm(**good | arguments)


def test_bad_input_to_gsddmm():
    edge_index, x = torch.tensor([[0, 1], [1, 2]]), torch.ones(3, 2)
    with pytest.raises(ValueError, match="rhs_target must be one of u, v, e"):
        gsddmm(edge_index, "add", x, x, "u", "w")
    with pytest.raises(ValueError, match="must be equal in the last axis"):
        gsddmm(edge_index, "dot", x, x[:, :1])
    with pytest.raises(ValueError, match=r"rhs_data must have shape \[2, 2\]"):
        gsddmm(edge_index, "add", x, x, "u", "e")
    with pytest.raises(ValueError, match=r"lhs_data must have shape \[4, 2\]"):
        gsddmm(edge_index, "add", x, torch.ones(4, 2), "u", "u")


@pytest.mark.parametrize("reducer", ["mean", "max"])
def test_opcheck(device, reducer):
    graph = small_graph(device, hub=3)
    x, w = leaf(SOURCES, 2, 3, device=device), leaf(graph.num_edges, 2, 1, device=device)
    names = opcheck_calls(lambda: gspmm(graph, "mul", reducer, x, w).sum().backward())
    assert {"spmm", "sddmm"} <= names
