"""One huge id among a few edges takes no gigabytes."""

import pytest
import torch

from gnnlayers import Graph, ops

from support import leaf, peak_bytes

IDS = 0, 7, 3_000_000, 10**9, 2 * 10**9


def results(call, edges, weights):
    found = call(edges, weights)
    graph, values = found if isinstance(found, tuple) else (None, found)
    return graph, values, *torch.autograd.grad(values.sin().sum(), weights)


@pytest.mark.parametrize(
    "call",
    [
        ops.edge_softmax,
        lambda g, w: ops.edge_softmax(g, w[:4], torch.arange(4, device=w.device), "src"),
        lambda g, w: ops.csrmm(g, w, g, w.cos()),
        lambda g, w: ops.csrsum([g, g], [w, w.cos()]),
        lambda g, w: ops.csrmask(g, w, g),
    ],
    ids=["edge_softmax", "some edges", "csrmm", "csrsum", "csrmask"],
)
@pytest.mark.parametrize("masked", [False, True])
def test_an_op_on_edges_gives_what_it_gives_for_small_ids(device, call, masked):
    ids, small = torch.tensor(IDS, device=device), torch.randint(5, (2, 30), device=device)
    weights, keep = leaf(30, device=device), torch.rand(30, device=device) < 0.7

    def wrapped(edges):
        return Graph(edges).masked(keep) if masked else edges

    graph, *actual = results(call, wrapped(ids[small]), weights)
    right, *expected = results(call, wrapped(small), weights)
    torch.testing.assert_close(actual, expected)
    if graph is not None:
        assert torch.equal(graph.edge_index, ids[right.edge_index])
        assert graph.size == (IDS[-1] + 1,) * 2
    assert peak_bytes(lambda: results(call, wrapped(ids[small]), weights), device) < 1 << 20


@pytest.mark.parametrize(
    "call",
    [
        lambda edges: Graph(edges).prepare(),
        lambda edges: Graph(edges % 2, edge_type=edges[1]),
        lambda edges: ops.gspmm(edges, "copy_rhs", "sum", None, edges[0].float()),
        lambda edges: ops.sample_neighbors(Graph(edges), edges[0], [2]),
    ],
    ids=["prepare", "relation", "gspmm", "sample_neighbors"],
)
def test_a_job_for_each_node_names_the_id(device, call):
    with pytest.raises(ValueError, match="holds the id 1,000,000,000 among only 2 edges"):
        call(torch.tensor([[0, 1], [1, 10**9]], device=device))
