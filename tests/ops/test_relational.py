import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gnnlayers import Graph
from gnnlayers.compat import nbfnet
from gnnlayers.ops import generalized_rspmm, rspmm

import relational
from support import (
    assert_differentiable_twice,
    assert_matches_formula,
    assert_near,
    awkward_graph,
    leaf,
    on_grid,
    opcheck_calls,
    peak_bytes,
)

SUMS = ["add", "min", "max"]
each_sum = pytest.mark.parametrize("sum", SUMS)
each_mul = pytest.mark.parametrize("mul", ["mul", "add", "rotate"])


def operands(make, edges, batch, width, device, dtype=torch.float32, nodes=40):
    shapes = (batch, 5, width), (batch, nodes, width), (edges,)
    return [make(*shape, device=device, dtype=dtype) for shape in shapes]


def assert_rspmm(graph, edges, sum, mul, *inputs, keep=slice(None)):
    kept, targets = (edges[0][:, keep], edges[1][keep]), graph.size[1]
    assert_matches_formula(
        lambda r, x, w: rspmm(graph, r, x, w, sum=sum, mul=mul),
        lambda r, x, w: relational.rspmm(*kept, r, x, w[keep], sum, mul, targets),
        *inputs,
    )


@each_sum
@each_mul
@pytest.mark.parametrize(("make", "width"), [(on_grid, 32), (on_grid, 6), (leaf, 44)])
def test_matches_the_formula(device, dtype, sum, mul, make, width):
    edges = awkward_graph(device, 40, 30)
    inputs = operands(make, len(edges[1]), 3, width, device, dtype)
    assert_rspmm(Graph(edges[0], (40, 30), edges[1], 5), edges, sum, mul, *inputs)


@each_sum
@each_mul
def test_a_masked_edge_counts_for_nothing(device, route, sum, mul):
    edges = awkward_graph(device)
    keep = (torch.rand(len(edges[1]), device=device) < 0.7) & (edges[0][1] != 3)
    relation, input, weight = operands(on_grid, len(keep), 2, 8, device)
    weight.data[~keep] = torch.nan
    graph = Graph(edges[0], 40, edges[1], 5).masked(keep)
    assert_rspmm(graph, edges, sum, mul, relation, input, weight, keep=keep)


@given(
    st.integers(1, 12),
    st.integers(0, 700),
    st.integers(1, 5),
    st.sampled_from([1, 2, 3, 4, 7, 16, 17, 33, 130]),
    st.sampled_from(SUMS),
    st.sampled_from(["mul", "add", "rotate"]),
)
def test_any_sizes(device, nodes, count, batch, width, sum, mul):
    torch.manual_seed(count)
    edges = torch.randint(nodes, (2, count)).to(device), torch.randint(5, (count,)).to(device)
    width *= 2 if mul == "rotate" else 1
    inputs = operands(on_grid, count, batch, width, device, nodes=nodes)
    assert_rspmm(Graph(edges[0], nodes, edges[1], 5), edges, sum, mul, *inputs)


@each_sum
@pytest.mark.parametrize("layout", ["nodes first", "sliced", "shifted", "columns first", "shared"])
def test_any_strides(device, sum, layout):
    edges = awkward_graph(device, hub=20)
    graph, view = (
        Graph(edges[0], 40, edges[1], 5),
        {
            "nodes first": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
            "sliced": lambda t: t.repeat(1, 1, 3)[..., 8:16],
            "shifted": lambda t: t.repeat(1, 1, 2)[..., 1:9],
            "columns first": lambda t: t.mT.contiguous().mT,
            "shared": lambda t: t[:1].expand_as(t),
        }[layout],
    )
    assert_matches_formula(
        lambda r, x, w: view(rspmm(graph, view(r), view(x), w[::2], sum=sum)),
        lambda r, x, w: view(relational.rspmm(*edges, view(r), view(x), w[::2], sum, "mul")),
        *operands(on_grid, 2 * len(edges[1]), 3, 8, device),
    )


@pytest.mark.parametrize("batched", list(itertools.product([False, True], repeat=2)))
def test_either_operand_may_lack_the_batch_axis(device, batched):
    edges = awkward_graph(device, hub=20)
    relation, input, weight = operands(leaf, len(edges[1]), 3, 4, device)

    def formula(r, x):
        r, x = (t if own else t[0].expand_as(t) for t, own in zip((r, x), batched, strict=True))
        out = relational.rspmm(*edges, r, x, torch.ones_like(weight), "add", "mul")
        return out if any(batched) else out[0]

    def function(r, x):
        r, x = (t if own else t[0] for t, own in zip((r, x), batched, strict=True))
        return rspmm(edges[0], r, x, edge_type=edges[1])

    assert_matches_formula(function, formula, relation, input)


def test_a_graph_of_inferred_size_takes_more_nodes_and_relations(device):
    edges = awkward_graph(device, 30, 30, 3, hub=5)
    graph = Graph(edges[0], edge_type=edges[1])
    assert_matches_formula(
        lambda r, x, w: rspmm(graph, r, x, w, sum="max"),
        lambda r, x, w: relational.rspmm(*edges, r, x, w, "max", "mul"),
        *operands(leaf, len(edges[1]), 2, 4, device),
    )


@each_sum
@each_mul
def test_has_second_derivatives(device, sum, mul):
    edges = awkward_graph(device, 6, 6, hub=2)
    graph = Graph(edges[0], 6, edges[1], 5)
    inputs = operands(leaf, len(edges[1]), 2, 4, device, torch.float64, nodes=6)
    assert_differentiable_twice(lambda *t: rspmm(graph, *t, sum=sum, mul=mul), *inputs)


@each_sum
@each_mul
def test_a_gradient_that_keeps_its_graph_is_the_same(device, sum, mul):
    edges = awkward_graph(device, hub=20)
    relation, _, weight = operands(on_grid, len(edges[1]), 2, 4, device)
    input = relation.repeat(1, 8, 1)  # one operand made from the other
    out = rspmm(Graph(edges[0], 40, edges[1], 5), relation, input, weight, sum=sum, mul=mul)
    composed = torch.autograd.grad(out.sum(), (relation, weight), create_graph=True)
    torch.testing.assert_close(composed, torch.autograd.grad(out.sum(), (relation, weight)))


@each_sum
def test_any_subset_may_want_gradients(device, sum):
    edges = awkward_graph(device, hub=5)
    graph, inputs = Graph(edges[0], 40, edges[1], 5), operands(leaf, len(edges[1]), 2, 4, device)
    expected = torch.autograd.grad(rspmm(graph, *inputs, sum=sum).sum(), inputs)
    for wanted in range(3):
        own = [t if i == wanted else t.detach() for i, t in enumerate(inputs)]
        (grad,) = torch.autograd.grad(rspmm(graph, *own, sum=sum).sum(), inputs[wanted])
        assert torch.equal(grad, expected[wanted])


@each_sum
@pytest.mark.parametrize("empty", ["edges", "nodes", "batch", "width"])
def test_empty_inputs(device, route, sum, empty):
    count, nodes, batch, width = (
        0 if empty == name or (empty, name) == ("nodes", "edges") else 4
        for name in ("edges", "nodes", "batch", "width")
    )
    ids = torch.zeros(count, dtype=torch.long, device=device)
    inputs = operands(leaf, count, batch, width, device, nodes=nodes)
    out = rspmm(Graph(ids.expand(2, -1), nodes, ids, 5), *inputs, sum=sum)
    assert out.shape == (batch, nodes, width)
    for result in (out, *torch.autograd.grad(out.sum(), inputs)):
        assert not result.any()


def star(values, device, dtype=torch.float32):
    """Sends each value to node 0, with the relation 1."""
    x = torch.tensor([0, *values], device=device, dtype=dtype)[:, None].requires_grad_()
    sources = torch.arange(1, len(x), device=device)
    graph = Graph(torch.stack([sources, 0 * sources]), len(x), 0 * sources, 1)
    return graph, torch.ones_like(x[:1]), x


def test_extremes_at_the_limits(device, route):
    graph, relation, x = star([2, 2, 1], device)
    (grad,) = torch.autograd.grad(-rspmm(graph, relation, x, sum="max").sum(), x)
    assert grad.flatten().tolist() == [0, -1, -1, 0]
    assert rspmm(*star([-3, -1], device), sum="max").flatten().tolist() == [-1, 0, 0]
    assert rspmm(*star([torch.inf] * 2, device), sum="min")[0] == torch.inf
    assert rspmm(*star([1, torch.nan, 2], device), sum="max")[0].isnan()


def test_half_types_accumulate_in_float32(device):
    assert rspmm(*star([1] * 5000, device, torch.float16))[0] == 5000
    assert rspmm(*star([1] * 5000, device, torch.bfloat16))[0] == 4992


def test_autocast_takes_mixed_operands(device):
    graph, relation, x = star([1, 2], device)
    with torch.autocast(device, torch.bfloat16):
        out = rspmm(graph, relation.bfloat16(), x)
    assert (out.dtype, out[0].item()) == (torch.bfloat16, 3)
    assert torch.autograd.grad(out.sum(), x)[0].dtype == torch.float32


@each_sum
@each_mul
def test_builds_no_message_for_each_edge(device, sum, mul):
    edges = awkward_graph(device, hub=2000)
    graph, inputs = Graph(edges[0], 40, edges[1], 5), operands(leaf, len(edges[1]), 2, 16, device)
    graph.prepare()
    peak = peak_bytes(lambda: rspmm(graph, *inputs, sum=sum, mul=mul).sum().backward(), device)
    assert peak < graph.num_edges * inputs[1][:, 0].nbytes / 2


def test_passes_opcheck(device):
    edges = awkward_graph(device, 6, 6, hub=2)
    graph = Graph(edges[0], 6, edges[1], 5).prepare()
    inputs = operands(leaf, len(edges[1]), 2, 4, device, nodes=6)
    checked = opcheck_calls(lambda: rspmm(graph, *inputs, sum="max").sum().backward())
    assert checked == {"rspmm", "rspmm_backward"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sum": "mean"}, "sum must be one of"),
        ({"mul": "div"}, "mul must be one of"),
        ({"mul": "rotate"}, "input must have an even width"),
        ({"input": torch.ones(3)}, "input must have shape"),
        ({"input": torch.ones(2, 3)}, "input has rows for"),
        ({"input": torch.ones(3, 3).long()}, "input must be float"),
        ({"relation": torch.ones(2, 4)}, "relation must have the width"),
        ({"relation": torch.ones(2, 2, 3), "input": torch.ones(4, 3, 3)}, "and the batch"),
        ({"relation": torch.ones(1, 3)}, r"edge_type must lie in \[0, 1\)"),
        ({"relation": torch.ones(2, 3).double()}, "relation must be torch.float32"),
        ({"edge_weight": torch.ones(3)}, r"edge_weight must have shape \[2\]"),
        ({"graph": torch.tensor([[0], [1]])}, "edge_type is missing"),
        ({"graph": None, "edge_type": torch.tensor([0])}, "graph must be a tensor"),
    ],
)
def test_bad_input(change, message):
    graph = Graph(torch.tensor([[0, 1], [1, 2]]), 3, torch.tensor([0, 1]))
    given = {"graph": graph, "relation": torch.ones(2, 3), "input": torch.ones(3, 3)}
    with pytest.raises((ValueError, TypeError), match=message):
        rspmm(**given | change)


def finite_empty(sum, dtype):
    return torch.finfo(dtype).max * (1 if sum == "min" else -1)


def assert_with_finite_empties(function, formula, sum, *inputs):
    """The two last rows have no edges."""
    if sum != "add":
        assert (function(*inputs)[-2:] == finite_empty(sum, inputs[0].dtype)).all()
    assert_matches_formula(lambda *t: function(*t)[:-2], lambda *t: formula(*t)[0, :-2], *inputs)


@each_sum
@pytest.mark.parametrize("mul", ["mul", "add"])
def test_nbfnets_op_runs_from_row_1_to_row_0(device, dtype, sum, mul):
    edge_index, edge_type = awkward_graph(device, 12, 12, hub=150)
    relation, input, weight = operands(on_grid, len(edge_type), 1, 8, device, dtype, nodes=12)
    assert_with_finite_empties(
        lambda r, x, w: nbfnet.generalized_rspmm(edge_index, edge_type, w, r[0], x[0], sum, mul),
        lambda r, x, w: relational.rspmm(edge_index.flip(0), edge_type, r, x, w, sum, mul),
        sum,
        relation,
        input,
        weight,
    )


def sparse_of(edges, values, size):
    indices = torch.cat([edges[0].flip(0), edges[1][None]])
    return torch.sparse_coo_tensor(indices, values, size, check_invariants=True)


@each_sum
@pytest.mark.parametrize("mul", ["mul", "add"])
def test_torchdrugs_op_adds_duplicates_first(device, dtype, sum, mul):
    edges, size = awkward_graph(device, 12, 9, hub=40), (9, 12, 5)
    relation, input, values = operands(on_grid, len(edges[1]), 1, 8, device, dtype, nodes=12)

    def formula(r, x, w):
        merged = sparse_of(edges, w, size).coalesce()
        index = merged.indices()
        return relational.rspmm(index[:2].flip(0), index[2], r, x, merged.values(), sum, mul, 9)

    assert_with_finite_empties(
        lambda r, x, w: generalized_rspmm(sparse_of(edges, w, size), r[0], x[0], sum, mul),
        formula,
        sum,
        relation,
        input,
        values,
    )


def test_a_sparse_leaf_gets_a_sparse_gradient_with_a_derivative(device):
    edges = awkward_graph(device, 6, 6, hub=2)
    relation, input, values = operands(leaf, len(edges[1]), 1, 3, device, torch.float64, nodes=6)
    sparse = sparse_of(edges, values.detach(), (6, 6, 5)).coalesce().requires_grad_()
    dense = sparse.detach().to_dense().requires_grad_()
    out = generalized_rspmm(sparse, relation[0], input[0])
    expected = torch.einsum("ijr,rd,jd->id", dense, relation[0], input[0])

    (grad,) = torch.autograd.grad(out.square().sum(), sparse, create_graph=True)
    (right,) = torch.autograd.grad(expected.square().sum(), dense, create_graph=True)
    right = right * (dense != 0)
    assert torch.equal(grad.indices(), sparse.indices())
    assert_near(grad.to_dense(), right)
    assert_near(
        *(torch.autograd.grad(g.square().sum(), input)[0] for g in (grad.to_dense(), right))
    )


def test_the_sparse_tensor_must_fit():
    sparse, relation, input = torch.ones(2, 3, 4).to_sparse(), torch.ones(4, 2), torch.ones(3, 2)
    for arguments, message in [
        ((torch.ones(2, 3).to_sparse(), relation, input), "sparse must have three sparse axes"),
        ((sparse.to_dense(), relation, input), "sparse must be a sparse"),
        ((sparse, relation[:3], input), r"relation must have shape \[4, 2\]"),
        ((sparse, relation, input[:2]), r"input must have shape \[3, \*\]"),
        ((sparse, relation, input, "add", "rotate"), "mul must be one of mul, add"),
    ]:
        with pytest.raises(ValueError, match=message):
            generalized_rspmm(*arguments)
