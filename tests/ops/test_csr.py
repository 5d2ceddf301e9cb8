"""`csrmm`, `csrsum` and `csrmask`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from gnnlayers import Graph
from gnnlayers.ops import csrmask, csrmm, csrsum

from support import (
    assert_differentiable_twice,
    assert_matches_formula,
    leaf,
    opcheck_calls,
    peak_bytes,
)


def random_graph(device, height, width, edges, hubs=False):
    """Unsorted, with parallel edges; with `hubs`, row 0 and column 1 are nearly full."""
    edge_index = torch.stack([torch.randint(n, (edges,)) for n in (height, width)])
    if hubs:
        edge_index[0, ::3], edge_index[1, 1::3] = 0, 1
    return Graph(edge_index.to(device), (height, width))


def dense(graph, weights=None):
    weights = torch.ones(graph.num_edges, device=graph.device) if weights is None else weights
    weights = weights if graph.mask is None else weights * graph.mask
    return weights.new_zeros(graph.size).index_put(
        tuple(graph.edge_index), weights, accumulate=True
    )


def check_product(a, b, dtype):
    pattern = dense(a) @ dense(b) > 0
    inputs = [leaf(graph.num_edges, device=a.device, dtype=dtype) for graph in (a, b)]
    product, _ = csrmm(a, inputs[0], b, inputs[1])
    assert product.size == pattern.shape
    assert torch.equal(product.edge_index, pattern.nonzero().T)
    assert_matches_formula(
        lambda u, v: csrmm(a, u, b, v)[1],
        lambda u, v: (dense(a, u) @ dense(b, v))[pattern],
        *inputs,
    )
    return inputs


@pytest.mark.usefixtures("route")
def test_csrmm_with_hubs_matches_the_dense_product(device, dtype):
    a, b = (random_graph(device, *size, 6000, hubs=True) for size in ((300, 500), (500, 900)))
    check_product(a, b, dtype)


@given(
    height=st.sampled_from([1, 5, 70]),
    depth=st.sampled_from([1, 4, 40]),
    width=st.sampled_from([1, 33, 9000, 600_000]),
    edges=st.tuples(*[st.sampled_from([0, 1, 30, 400])] * 2),
)
def test_csrmm_of_any_size(device, height, depth, width, edges):
    if width > 9000:
        height, depth = min(height, 5), min(depth, 4)
    a, b = (
        random_graph(device, height, depth, edges[0]),
        random_graph(device, depth, width, edges[1]),
    )
    check_product(a, b, torch.float64)


def test_masks_chains_and_second_gradients(device):
    a, b = random_graph(device, 5, 6, 14), random_graph(device, 6, 5, 12)
    a = a.masked(torch.arange(14, device=device) % 3 > 0)
    inputs = check_product(a, b, torch.float64)

    def chain(u, v):
        return csrmm(*csrmm(a, u, b, v), a, u)

    assert_matches_formula(
        lambda u, v: dense(*chain(u, v)),
        lambda u, v: dense(a, u) @ dense(b, v) @ dense(a, u),
        *inputs,
    )
    assert_differentiable_twice(lambda u, v: chain(u, v)[1], *inputs)


def weighted(matrix, device):
    matrix = torch.tensor(matrix, dtype=torch.float32, device=device)
    return Graph(matrix.nonzero().T, matrix.shape), matrix[matrix != 0].requires_grad_()


def test_a_cancelled_entry_stays(device):
    a, b = weighted([[1, 1], [0, 2]], device), weighted([[3, 4], [-3, 0]], device)
    _, weights = csrmm(*a, *b)
    weights.sum().backward()
    assert weights.tolist() == [0, 4, -6]
    assert (a[1].grad.tolist(), b[1].grad.tolist()) == ([7, -3, -3], [1, 1, 3])


def test_columns_are_sorted_and_unique(device):
    b = weighted([[0, 0, 5], [7, 0, 0], [0, 1, 1]], device)
    product, weights = csrmm(*weighted([[1, 2, 3]], device), *b)
    assert (product.edge_index[1].tolist(), weights.tolist()) == ([0, 1, 2], [14, 3, 8])


def test_memory_does_not_follow_the_partial_products(device):
    full = Graph(torch.ones(100, 100, device=device).nonzero().T, 100)
    weights = leaf(10_000, device=device)
    peak = peak_bytes(lambda: csrmm(full, weights, full, weights)[1].sum().backward(), device)
    assert peak < 100**3  # a byte for each


def test_a_dispatch_mode_changes_nothing(device):
    a, b = random_graph(device, 5, 5, 40), random_graph(device, 5, 5, 30)
    with FlopCounterMode(display=False):
        check_product(a, b, torch.float32)
        total, _ = csrsum([a], [torch.ones(40, device=device)])
    assert torch.equal(total.edge_index, dense(a).nonzero().T)


def test_inferred_sizes_grow_to_fit(device):
    a, b = torch.tensor([[0], [1]], device=device), torch.tensor([[1, 3], [4, 0]], device=device)
    ones = torch.ones(2, device=device)
    assert csrmm(a, ones[:1], b, ones)[0].edge_index.tolist() == [[0], [4]]
    assert csrmm(b, ones, a, ones[:1])[0].edge_index.tolist() == [[3], [1]]
    assert csrsum([a, b], [ones[:1], ones])[0].size == (5, 5)
    assert csrmask(a, ones[:1], b).tolist() == [0, 0]


@pytest.mark.usefixtures("route")
def test_csrsum_and_csrmask(device, dtype):
    graphs = [random_graph(device, 6, 9, edges) for edges in (30, 0, 25)]
    graphs[2] = graphs[2].masked(torch.arange(25, device=device) % 2 > 0)
    inputs = [leaf(graph.num_edges, device=device, dtype=dtype) for graph in graphs]
    pattern = sum(map(dense, graphs)) > 0
    assert torch.equal(csrsum(graphs, inputs)[0].edge_index, pattern.nonzero().T)

    def total(*weights):
        return csrsum(graphs, weights)[1]

    assert_matches_formula(total, lambda *w: sum(map(dense, graphs, w))[pattern], *inputs)
    for a, weights in zip(graphs, inputs, strict=True):
        for b in graphs:
            live = 1 if b.mask is None else b.mask
            assert_matches_formula(
                lambda w, a=a, b=b: csrmask(a, w, b),
                lambda w, a=a, b=b, live=live: dense(a, w)[tuple(b.edge_index)] * live,
                weights,
            )
    if dtype == torch.float64:
        assert_differentiable_twice(lambda u, v: total(u, inputs[1], v), *inputs[::2])
        assert_differentiable_twice(lambda w: csrmask(graphs[0], w, graphs[2]), inputs[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, w: csrmm(g, w, g, w), "a's targets and b's sources must be equally many"),
        (lambda g, w: csrmm(g, w[:1], g, w), r"a_weights must have shape \[4\]"),
        (lambda g, w: csrmm(g, w, g, w.double()), "b_weights must be torch.float32"),
        (lambda g, w: csrmask(g, w.long(), g), "a_weights must be float16"),
        (lambda g, w: csrmask(g, w, Graph(g.edge_index, 3)), "sources of a and b must be equally"),
        (lambda g, w: csrsum([], []), "graphs and weights must be equally long and not empty"),
        (lambda g, w: csrsum([g, g], [w, w[:, None]]), r"weights\[1\] must have shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(random_graph("cpu", 2, 3, 4), torch.ones(4))


def test_opcheck(device):
    graph, weights = random_graph(device, 5, 5, 12), leaf(12, device=device)
    names = opcheck_calls(lambda: csrmm(graph, weights, graph, weights)[1].sum().backward())
    assert {"spgemm_pattern", "spgemm"} <= names


def test_a_graph_counts_the_bytes_that_a_product_adds(device):
    graph = Graph(torch.tensor([[1, 0, 1], [0, 1, 0]], device=device))
    before, weights = graph.nbytes, torch.ones(3, device=device)
    csrmm(graph, weights, graph, weights)
    assert graph.nbytes > before
