"""Layers that run only where they matter give the plain loop's scores and gradients."""

from itertools import combinations_with_replacement

import pytest
import torch

from gnnlayers import Graph
from gnnlayers.models import ULTRA, NBFNet, _bellman_ford, _pruning
from gnnlayers.models._pruning import Plan, choose_plan

DEPTH, NODES, RELATIONS = 3, 40, 6
PLANS = [Plan(a, DEPTH - b) for a, b in combinations_with_replacement(range(DEPTH + 1), 2)]


def sparse_graph(device, seed=0):
    """So few edges that most nodes are out of a source's reach; with a loop and a repeat."""
    draw = torch.Generator().manual_seed(seed)
    edges = torch.randint(NODES - 3, (2, 45), generator=draw)
    edges = torch.cat([edges, edges[:, :1], torch.tensor([[2], [2]])], 1)
    types = torch.randint(RELATIONS, edges.shape[1:], generator=draw)
    return Graph(edges.to(device), NODES, types.to(device), RELATIONS)


def queries(graph):
    source = torch.cat([graph.edge_index[0, :4], graph.edge_index[1, :2]])
    source[-1] = NODES - 1  # which has no edges
    candidates = torch.randint(NODES, (6, 4), device=graph.device)
    candidates[:4, 0], candidates[:, 1] = graph.edge_index[1, :4], source
    return source, torch.tensor([0, 4, 0, 1, 4, 4], device=graph.device), candidates


def results(model, prune, *arguments):
    model.prune = prune
    scores = model(*arguments)
    loss = (scores * torch.arange(scores.numel()).cos().view_as(scores).to(scores)).sum()
    return scores, torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)


def assert_every_plan_agrees(model, graph, monkeypatch):
    for parameter in model.parameters():  # at 0 and 1, the norms would hide mistakes
        parameter.data += 0.3 * torch.randn_like(parameter)
    source, relation, candidates = queries(graph)
    for asked in candidates, None:
        expected = results(model, False, graph, source, relation, asked)
        for plan in PLANS:
            if asked is None and plan.narrowed:
                continue
            untaken = [plan]
            monkeypatch.setattr(_pruning, "choose_plan", lambda *_, own=untaken: own.pop())
            found = results(model, True, graph, source, relation, asked)
            assert not untaken
            torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-9, msg=str(plan))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dependent": False},
        {"message_func": "transe", "aggregate_func": "mean"},
        {"message_func": "transe", "dependent": False, "layer_norm": False},
        {"message_func": "rotate", "aggregate_func": "max", "residual": False},
        {"aggregate_func": "min"},
        {"aggregate_func": "sum"},
    ],
    ids=str,
)
def test_nbfnet_under_every_plan(device, options, masked, monkeypatch):
    graph = sparse_graph(device)
    if masked:
        graph = graph.masked(torch.arange(graph.num_edges, device=device) % 5 != 1)
    model = NBFNet(RELATIONS, 4, DEPTH, **options).to(device, torch.float64)
    assert_every_plan_agrees(model, graph, monkeypatch)


@pytest.mark.parametrize("seed", range(2))
def test_ultra_under_every_plan(device, seed, monkeypatch):
    model = ULTRA(channels=4, num_layers=DEPTH).to(device, torch.float64)
    assert_every_plan_agrees(model, sparse_graph(device, seed), monkeypatch)


def test_the_cheapest_plan_is_chosen():
    assert choose_plan([1, 2, 9, 9], 5, [9, 9, 9, 1]) == Plan(shared=2, narrowed=1)
    assert choose_plan([6, 1, 9], 5, [torch.inf] * 3) == Plan(shared=2, narrowed=0)
    assert choose_plan([9, 9], 5, [9, 9]) == Plan(shared=0, narrowed=0)


def test_a_hook_sees_every_node(device):
    model, graph = NBFNet(RELATIONS, 4, DEPTH, prune=True).to(device), sparse_graph(device)
    seen = []
    model.layers[1].register_forward_hook(lambda _, __, out: seen.append(out.shape))
    model(graph, *queries(graph))
    assert seen == [(6, NODES, 4)]


@pytest.mark.parametrize("prune", [False, True])
def test_scoring_takes_as_many_queries_as_fit(device, prune, monkeypatch):
    model = NBFNet(RELATIONS, 4, DEPTH, prune=prune).to(device, torch.float64)
    graph, sizes = sparse_graph(device), []
    asked = queries(graph)
    expected = model(graph, *asked).detach()
    monkeypatch.setattr(_bellman_ford.BellmanFord, "_queries_that_fit", lambda *_: 4)
    model.mlp.register_forward_hook(lambda _, __, out: sizes.append(len(out)))
    with torch.no_grad():
        torch.testing.assert_close(model(graph, *asked), expected)
    assert sizes == [4, 2]
