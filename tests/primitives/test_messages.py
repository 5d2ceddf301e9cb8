"""SpMM and SDDMM, over their functors."""

import operator

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gnnlayers import FallbackError, Graph, strict
from gnnlayers._backend import accumulator
from gnnlayers._primitives import ABSENT, Message, Operand, combines, sddmm, spmm
from gnnlayers._primitives.spmm import SpMM
from gnnlayers.graph import CSR, EDGE, RELATION, SOURCE, TARGET

from support import (
    assert_differentiable_twice,
    assert_matches_formula,
    awkward_graph,
    leaf,
    opcheck_calls,
    poison,
    reduce_rows,
    reference_route,
)

COMBINES = {
    "copy": lambda a, b: a,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "add_relu": lambda a, b: (a + b).relu(),
}


def grid(*reducers):
    return [(c, r) for c in COMBINES for r in reducers if (c, r) != ("add_relu", "moments")]


class Case:
    """weight[e] * combine(a[source], b[relation]) on a graph, by the kernels and by a loop."""

    def __init__(self, graph, combine):
        self.graph, self.combine = graph, combine
        self.adj = graph._csr.view(("target", "source", "relation"), graph.mask)
        self.adj.prepare(TARGET, SOURCE, RELATION)
        self.keep = graph.edge_type >= 0 if graph.mask is None else graph.mask

    def inputs(self, outer, inner, dtype):
        """Values on a grid, so that messages are exact, and tie alike, in every type."""
        graph, powers = self.graph, torch.tensor([-2, -1, 0.5, 1, 2])
        a = torch.randint(-8, 9, (graph.size[0], outer, inner)) / 4
        b = powers[torch.randint(5, (graph.num_relations, outer, inner))]
        weight = powers[torch.randint(5, (graph.num_edges, outer))]
        values = (a, b, weight) if self.combine != "copy" else (a, weight)
        return [value.to(graph.device, dtype).requires_grad_() for value in values]

    def message(self, a, *rest):
        rhs = Operand(rest[0], RELATION) if self.combine != "copy" else ABSENT
        weight = Operand(rest[-1].to(accumulator(a.dtype)), EDGE)
        return Message(self.combine, Operand(a, SOURCE), rhs, weight)

    def reduce(self, reducer):
        if reducer == "moments":
            return lambda *v: torch.stack(
                SpMM(self.adj, self.message(*v), v[0].shape[1:], reducer).run()
            )
        return lambda *v: spmm(self.adj, self.message(*v), reducer)[None]

    def values(self, a, *rest):
        b = rest[0][self.graph.edge_type] if self.combine != "copy" else None
        return COMBINES[self.combine](a[self.graph.edge_index[0]], b)

    def formula(self, reducer):
        def by_loop(*inputs):
            values, rows = self.values(*inputs), []
            weighted, targets = inputs[-1][..., None] * values, self.graph.edge_index[1]
            for target in range(self.graph.size[1]):
                (mine,) = (self.keep & (targets == target)).nonzero(as_tuple=True)
                terms = weighted[mine]
                stats = {"sum": terms.sum(0), "squares": (terms * values[mine]).sum(0)}
                for name in ("min", "max"):
                    stats[name] = reduce_rows(terms, name, split_ties=reducer != "moments")
                chosen = stats.values() if reducer == "moments" else [reduce_rows(terms, reducer)]
                rows.append(torch.stack([*chosen]))
            return torch.stack(rows, 1)

        return by_loop


def typed_graph(device, masked=True, hub=600):
    edge_index, edge_type = awkward_graph(device, 20, 12, hub=hub)
    graph = Graph(edge_index, (20, 12), edge_type, 5).prepare()
    keep = (torch.rand(graph.num_edges).to(device) < 0.8) & (edge_index[1] != 3)
    return graph.masked(keep) if masked else graph


@pytest.mark.parametrize(("combine", "reducer"), grid("sum", "mean", "min", "max", "moments"))
@pytest.mark.parametrize(("outer", "inner"), [(1, 33), (2, 16)])
def test_spmm_matches_the_formula(device, dtype, combine, reducer, outer, inner):
    case = Case(typed_graph(device, masked=outer == 2), combine)
    inputs = case.inputs(outer, inner, dtype)
    assert_matches_formula(case.reduce(reducer), case.formula(reducer), *inputs)


@pytest.mark.parametrize("combine", COMBINES)
@pytest.mark.parametrize("inner", [7, 520])
def test_sddmm_matches_the_formula(device, dtype, combine, inner):
    case = Case(typed_graph(device, hub=20), combine)
    inputs, keep = case.inputs(2, inner, dtype), case.keep[:, None, None]
    assert_matches_formula(
        lambda *v: sddmm(case.adj, case.message(*v)),
        lambda *v: v[-1][..., None] * case.values(*v) * keep,
        *inputs,
    )
    weight = inputs.pop()
    assert_matches_formula(
        lambda c, *v: sddmm(
            case.adj, case.message(*v, weight)._replace(weight=ABSENT), Operand(c, TARGET)
        ).to(dtype),
        lambda c, *v: (case.values(*v) * c[case.graph.edge_index[1]] * keep).sum(2),
        leaf(12, 2, inner, device=device, dtype=dtype),
        *inputs,
    )


@given(
    degrees=st.lists(st.sampled_from([0, 1, 3, 255, 256, 257, 512, 700]), min_size=1, max_size=6),
    inner=st.sampled_from([0, 1, 3, 4, 100, 132, 300]),
    reducer=st.sampled_from(["sum", "mean", "max", "moments"]),
)
def test_rows_of_any_length_and_width(device, degrees, inner, reducer):
    target = torch.arange(len(degrees)).repeat_interleave(torch.tensor(degrees))
    source = torch.randint(9, target.shape)
    graph = Graph(
        torch.stack([source, target]).to(device), (9, len(degrees)), source.to(device) % 2, 2
    )
    case = Case(graph, "mul")
    inputs = case.inputs(1, inner, torch.float32)
    assert_matches_formula(case.reduce(reducer), case.formula(reducer), *inputs)


@given(
    pair=st.sampled_from(grid("sum", "mean", "max", "moments")),
    outer=st.integers(1, 3),
    # Around a CPU's vectors, and the widths up to which it takes a run of edges at once.
    inner=st.sampled_from([2, 5, 8, 9, 17, 31, 32, 48, 49, 64, 65]),
    broadcasts=st.booleans(),
)
def test_narrow_messages_match_the_formula(device, dtype, pair, outer, inner, broadcasts):
    case = Case(typed_graph(device, hub=140), pair[0])

    def viewed(function):
        return lambda a, *rest: function(a[..., :1].expand(a.shape) if broadcasts else a, *rest)

    functions = case.reduce(pair[1]), case.formula(pair[1])
    assert_matches_formula(*map(viewed, functions), *case.inputs(outer, inner, dtype))


@pytest.mark.parametrize("width", [1, 3, 20, 300])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_messages_that_round_alike_tie(device, half, width):
    adj = CSR.of_index(torch.zeros(3, dtype=torch.int32, device=device), 1)
    x = torch.ones(3, width, dtype=half, device=device, requires_grad=True)
    weight = Operand(torch.tensor([1, 1 + 2**-13, 0.5], device=device), EDGE)
    out = spmm(adj, Message("copy", Operand(x, EDGE), weight=weight), "max")
    (grad,) = torch.autograd.grad(out.sum(), x)
    assert (out.tolist(), grad.T.tolist()) == ([[1] * width], [[0.5, 0.5, 0]] * width)


@pytest.mark.parametrize(("combine", "reducer"), grid("sum", "mean", "max", "moments"))
def test_second_gradients_and_the_reference(device, combine, reducer):
    case = Case(typed_graph(device, hub=4), combine)
    inputs = case.inputs(2, 3, torch.float64)
    with reference_route():
        assert_matches_formula(case.reduce(reducer), case.formula(reducer), *inputs)
    untied = [(value + torch.rand_like(value) / 8).detach().requires_grad_() for value in inputs]
    assert_differentiable_twice(case.reduce(reducer), *untied)


@pytest.mark.filterwarnings("ignore::gnnlayers.FallbackWarning")
@pytest.mark.parametrize("combine", combines.COMBINES)
@pytest.mark.parametrize("reducer", ["mean", "max", None])
def test_each_functor_has_the_values_and_derivatives_of_its_formula(device, combine, reducer):
    """So a new combine needs no test of its own."""
    case, curved = Case(typed_graph(device, hub=4), combine), combine in combines.CURVED
    shapes = [value.shape for value in case.inputs(2, 3, torch.float64)]
    inputs = [leaf(*shape, device=device, dtype=torch.float64) for shape in shapes]

    def function(*values):
        message = case.message(*values)
        return spmm(case.adj, message, reducer) if reducer else sddmm(case.adj, message)

    def formula(*values):
        with reference_route():
            return function(*values)

    def batched(*values):  # whose backward runs on the reference
        out = function(*values)
        ones = out.new_ones(1, *out.shape)
        with strict(False):
            return torch.autograd.grad(out, values, ones, is_grads_batched=True)

    assert_matches_formula(function, formula, *inputs)
    expected = torch.autograd.grad(function(*inputs).sum(), inputs)
    torch.testing.assert_close([grad[0] for grad in batched(*inputs)], list(expected))
    if curved:
        on_this_thread = torch.autograd.set_multithreading_enabled(False)  # for which strict holds
        with on_this_thread, pytest.raises(FallbackError, match=f"{combine} would .* second"):
            torch.autograd.grad(function(*inputs).sum(), inputs, create_graph=True)
    with strict(not curved):  # on a GPU, the reference's sums are atomic
        options = {"fast_mode": True, "nondet_tol": 1e-12 * curved}
        assert torch.autograd.gradgradcheck(function, inputs, **options)


def test_broadcast_and_strided_operands(device, dtype):
    case = Case(typed_graph(device), "mul")
    a, b, weight = case.inputs(3, 8, dtype)

    def through_views(function):
        def viewed(a, b, weight):
            a = a.permute(2, 1, 0).contiguous().permute(2, 1, 0)
            return function(a, b[:, :, :1].expand(b.shape), weight[:, :1].expand(weight.shape))

        return viewed

    functions = case.reduce("sum"), case.formula("sum")
    assert_matches_formula(*map(through_views, functions), a, b, weight)


def segment_reduce(values, groups, count, reducer, device, dtype=torch.float32, **options):
    """The reduced values, and a function from an upstream gradient to theirs."""
    values = torch.tensor(values, device=device, dtype=dtype, requires_grad=True)
    groups = torch.tensor(groups, device=device)
    adj = CSR.of_index(groups.int(), count)
    poison(device)
    message = Message("copy", Operand(values.view(-1, 1, 1), EDGE))
    out = spmm(adj, message, reducer, **options).flatten()
    return out.tolist(), lambda up: torch.autograd.grad(out, values, out.new_tensor(up))[0].tolist()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    ("reducer", "values", "grads"),
    [("sum", [0, 3, 3, 0, 0], [2, 2, 3]), ("max", [0, 2, 3, 0, 0], [0, 2, 3])],
)
def test_empty_rows(device, reducer, values, grads):
    out, backward = segment_reduce([1, 2, 3], [1, 1, 2], 5, reducer, device)
    assert (out, backward([1, 2, 3, 4, 5])) == (values, grads)


@pytest.mark.usefixtures("route")
def test_extremes(device, dtype):
    def reduce(values, reducer, **options):
        return segment_reduce(values, [0] * len(values), 2, reducer, device, dtype, **options)

    assert reduce([-3, -1, -2], "max")[0] == [-1, 0]
    assert reduce([torch.inf] * 2, "min")[0] == [torch.inf, 0]
    assert reduce([-torch.inf] * 600, "max")[0] == [-torch.inf, 0]
    for values in ([1, torch.nan], [torch.nan] + [1] * 600):
        assert str(reduce(values, "max")[0]) == "[nan, 0.0]"
    assert reduce([1], "max", finite_empty=True)[0] == [1, torch.finfo(dtype).min]
    assert reduce([1], "min", finite_empty=True)[0] == [1, torch.finfo(dtype).max]
    assert reduce([2, 2, 1], "max")[1]([1, 1]) == [0.5, 0.5, 0]
    assert reduce([2, 2, 1], "max")[1]([-1, 1]) == [-0.5, -0.5, 0]
    assert reduce([0, -1, -2], "max")[1]([1, 1]) == [1, 0, 0]
    assert reduce([2, 2, 1], "max", split_ties=False)[1]([1, 1]) == [1, 1, 0]


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(("half", "total"), [(torch.float16, 5000), (torch.bfloat16, 4992)])
def test_half_types_accumulate_in_float32(device, half, total):
    assert segment_reduce([1] * 5000, [0] * 5000, 1, "sum", device, half)[0] == [total]


def test_more_ties_than_float16_can_count(device):
    _, backward = segment_reduce([1] * 2**17, [0] * 2**17, 1, "max", device, torch.float16)
    assert set(backward([1024])) == {2**-7}


def test_direction_and_a_second_derivative(device):
    edge_index = torch.tensor([[0, 1, 1, 2], [0, 0, 1, 1]], device=device)
    adj = Graph(edge_index, (3, 2))._csr
    x = torch.tensor([1.0, 2, 3], device=device, requires_grad=True)
    weight = Operand(torch.tensor([[1.0], [2], [1], [3]], device=device), EDGE)
    y = spmm(adj, Message("copy", Operand(x.view(3, 1, 1), SOURCE), ABSENT, weight))
    (grad,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    assert grad.tolist() == [10, 42, 66]
    assert torch.autograd.grad(grad.sum(), x)[0].tolist() == [6, 20, 24]


def test_element_offsets_are_64_bit(device):
    rows = 2**24 + 1
    x = torch.empty(rows, 1, 128, dtype=torch.float16, device=device)  # mostly never touched
    x[:1000], x[-1] = 0, 7
    source = torch.cat([torch.arange(1000), torch.tensor([rows - 1])]).to(device)
    graph = Graph(torch.stack([source, source * 0]), (rows, 1))
    adj = graph._csr
    out = spmm(adj, Message("copy", Operand(x, SOURCE)), "max")
    assert out.unique().tolist() == [7]


def test_opcheck(device):
    case = Case(typed_graph(device, hub=4), "mul")
    inputs = case.inputs(2, 3, torch.float32)
    names = opcheck_calls(lambda: case.reduce("moments")(*inputs).sum().backward())
    assert names == {"spmm", "sddmm"}
