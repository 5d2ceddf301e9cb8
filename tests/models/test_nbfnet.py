import copy

import pytest
import torch

from gnnlayers import Graph
from gnnlayers.models import NBFNet

import relational
from support import assert_near, awkward_graph


def formula(model, edge_index, edge_type, source, relation, weights):
    query = model.query.weight[relation]
    state = boundary = torch.nn.functional.one_hot(source, 40)[:, :, None] * query[:, None]
    for layer, weight in zip(model.layers, weights, strict=True):
        state = state + relational.conv(
            layer, state, query, boundary, edge_index, edge_type, weight
        )
    return model.mlp(torch.cat([state, query[:, None].expand_as(state)], 2))[..., 0]


def queries(device):
    return torch.randint(38, (9,), device=device), torch.randint(5, (9,), device=device)


@pytest.mark.parametrize("dependent", [False, True])
def test_training_on_a_masked_graph_follows_the_formula(device, dependent):
    model = NBFNet(5, 8, 3, dependent=dependent).to(device, torch.float64)
    twin, edges = copy.deepcopy(model), awkward_graph(device, hub=30)
    graph = Graph(edges[0], 40, edges[1], 5).prepare()
    optimizers = [torch.optim.SGD(m.parameters(), 0.01) for m in (model, twin)]
    for _ in range(3):
        keep, asked = torch.rand(graph.num_edges, device=device) < 0.8, queries(device)
        candidates = torch.randint(40, (9, 4), device=device)
        scores = model(graph.masked(keep), *asked, candidates)
        expected = formula(twin, edges[0][:, keep], edges[1][keep], *asked, [None] * 3)
        expected = expected.gather(1, candidates)
        assert_near(scores, expected, slack=1e4)
        for out, optimizer in zip((scores, expected), optimizers, strict=True):
            optimizer.zero_grad()
            out.square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_each_layers_edge_weights_get_their_gradients(device):
    model, edges = NBFNet(5, 8, 2).to(device, torch.float64), awkward_graph(device, hub=30)
    graph, asked = Graph(edges[0], 40, edges[1], 5), queries(device)
    weights = torch.rand(2, graph.num_edges, device=device).double().requires_grad_()
    scores = model(graph, *asked, edge_weight=weights), formula(model, *edges, *asked, weights)
    assert_near(*(torch.autograd.grad(out.sum(), weights)[0] for out in scores), slack=1e4)
    shared = model(graph, *asked, edge_weight=weights[0])
    assert_near(shared, formula(model, *edges, *asked, weights[[0, 0]]), slack=1e4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"graph": torch.tensor([[0], [1]])}, "graph must be a Graph"),
        ({"source": torch.tensor([-1])}, r"source must lie in \[0, 2\)"),
        ({"relation": torch.tensor([3])}, r"relation must lie in \[0, 3\)"),
        ({"relation": torch.tensor([0, 1])}, r"relation must have shape \[1\]"),
        ({"candidates": torch.tensor([[2]])}, r"candidates must lie in \[0, 2\)"),
        ({"edge_weight": torch.ones(3, 1)}, r"edge_weight must have shape \[E\] or \[2, E\]"),
    ],
)
def test_bad_input(change, message):
    graph, zero = Graph(torch.tensor([[0], [1]]), 2, torch.tensor([1])), torch.tensor([0])
    with pytest.raises((TypeError, ValueError), match=message):
        NBFNet(3, 4, 2)(**{"graph": graph, "source": zero, "relation": zero} | change)
