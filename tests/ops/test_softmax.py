"""`edge_softmax` and `softmax_csr`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.utils import softmax

from gnnlayers import Graph
from gnnlayers.ops import edge_softmax, softmax_csr

from support import (
    assert_differentiable_twice,
    assert_matches_formula,
    awkward_graph,
    leaf,
    opcheck_calls,
    ptr_of,
    reference_route,
)

INF = torch.inf


def by_group(x, index):
    out = torch.zeros_like(x)
    for group in index[index >= 0].unique():
        out[index == group] = x[index == group].softmax(0)
    return out


@pytest.mark.parametrize("norm_by", ["dst", "src"])
@pytest.mark.parametrize("shape", [(), (7,), (8, 1), (2, 68)])
def test_edge_softmax_matches_the_formula_and_pyg(device, dtype, norm_by, shape):
    edge_index, _ = awkward_graph(device, 12, 9)
    index, x = (
        edge_index[int(norm_by == "dst")],
        leaf(edge_index.shape[1], *shape, device=device, dtype=dtype),
    )
    for formula in (by_group, softmax):
        assert_matches_formula(
            lambda x: edge_softmax(edge_index, x, norm_by=norm_by),
            lambda x, f=formula: f(x, index),
            x,
        )


@pytest.mark.parametrize("subset", [False, True])
def test_masks_subsets_and_second_gradients(device, subset):
    edge_index, _ = awkward_graph(device, 6, 6, hub=4)
    keep = torch.rand(edge_index.shape[1]).to(device) < 0.7
    graph, index = Graph(edge_index, 6).masked(keep), torch.where(keep, edge_index[1], -1)
    eids = torch.randperm(len(index))[:15].to(device) if subset else None
    index = index[eids] if subset else index
    x = leaf(len(index), 3, device=device, dtype=torch.float64)
    functions = lambda x: edge_softmax(graph, x, eids), lambda x: by_group(x, index)
    assert_matches_formula(*functions, x)
    with reference_route():
        assert_matches_formula(*functions, x)
    assert_differentiable_twice(lambda x: edge_softmax(graph, x, eids), x)


@given(
    sizes=st.lists(st.sampled_from([0, 1, 3, 256, 257, 700]), min_size=1, max_size=4),
    others=st.lists(st.sampled_from([1, 3, 4]), max_size=2),
    dim=st.integers(-3, 2),
    scale=st.sampled_from([1, 30]),
)
def test_softmax_csr_along_any_axis(device, sizes, others, dim, scale):
    dim = dim % (len(others) + 1) - (len(others) + 1) * (dim < 0)
    x = (leaf(sum(sizes), *others, device=device) * scale).movedim(0, dim).detach().requires_grad_()
    out = softmax_csr(x, ptr_of(sizes).to(device), dim)
    expected = torch.cat([part.softmax(dim) for part in x.double().split(sizes, dim)], dim)
    upstream = torch.randn(x.shape).to(device)
    grads = [torch.autograd.grad(y, x, upstream.to(y))[0] for y in (out, expected)]
    torch.testing.assert_close(out, expected.float(), rtol=2e-5, atol=1e-37)
    torch.testing.assert_close(*grads)


@pytest.fixture(params=["by index", "by ptr"])
def in_pairs(request, device):
    def run(scores):
        groups = torch.arange(len(scores), device=device) // 2
        if request.param == "by ptr":
            return softmax_csr(scores, ptr_of([2] * (len(scores) // 2)))
        return edge_softmax(groups.expand(2, -1), scores)

    return run


@pytest.mark.usefixtures("route")
def test_infinite_and_large_scores(device, dtype, in_pairs):
    x = torch.tensor([-INF, -INF, 0, -INF, 1000, 1000], device=device, dtype=dtype)
    out = in_pairs(x.requires_grad_())
    out.backward(torch.arange(6).to(out))
    assert out.tolist() == [0, 0, 1, 0, 0.5, 0.5]
    assert x.grad.tolist() == [0, 0, 0, 0, -0.25, 0.25]


@pytest.mark.usefixtures("route")
def test_far_scores_and_nan(device, in_pairs):
    lowest = torch.finfo(torch.float32).min
    far = torch.tensor([-1e4, -1e4, 9e4, 9e4, lowest, lowest], device=device)
    assert in_pairs(far).tolist() == [0.5] * 6
    out = in_pairs(torch.tensor([torch.nan, 0, 0, torch.nan, 0, INF, 1, 1], device=device))
    assert str(out.tolist()) == str([torch.nan] * 6 + [0.5, 0.5])


def test_a_long_group_that_is_all_but_one_minus_infinity(device):
    x = torch.full((2000,), -INF, device=device)
    x[700] = -5
    assert softmax_csr(x, ptr_of([1000, 1000])).tolist() == (x > -INF).tolist()


def test_no_edges(device):
    x = leaf(0, 3, device=device)
    edge_softmax(torch.empty(2, 0, dtype=torch.long, device=device), x).sum().backward()
    assert x.grad.shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, x: edge_softmax(g, x, norm_by="u"), "norm_by must be one of dst, src"),
        (lambda g, x: edge_softmax(g, x[:1]), r"logits must have shape \[2, 3\]"),
        (lambda g, x: edge_softmax(g, x.long()), "logits must be float16"),
        (lambda g, x: edge_softmax(g, x, torch.tensor([0, 2])), r"eids must lie in \[0, 2\)"),
        (lambda g, x: softmax_csr(x, ptr_of([2]), 2), r"dim must be an integer in \[-2, 2\)"),
        (lambda g, x: softmax_csr(x, ptr_of([2]), 1), "ptr must run from 0 to 3"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.tensor([[0, 1], [1, 1]]), torch.ones(2, 3))


def test_opcheck(device):
    graph, x = Graph(torch.tensor([[0, 1, 2], [1, 1, 0]], device=device)), leaf(3, 2, device=device)
    names = opcheck_calls(lambda: edge_softmax(graph, x).square().sum().backward())
    assert {"edge_softmax", "edge_softmax_backward"} <= names
