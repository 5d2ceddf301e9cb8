import pytest
import torch
import torch_geometric.nn

from gnnlayers import Graph
from gnnlayers.models import RGCN, RGCNDistMult

NODES, RELATIONS = 7, 3


@pytest.fixture
def graph(device):
    edge_index, edge_type = torch.randint(NODES, (2, 30)), torch.randint(RELATIONS, (30,))
    return Graph(edge_index, NODES, edge_type, RELATIONS).to(device)


@pytest.mark.parametrize("num_bases", [None, 2])
@pytest.mark.parametrize("featureless", [False, True])
def test_rgcn_matches_a_stack_of_pyg_layers(graph, device, featureless, num_bases):
    x = None if featureless else torch.randn(NODES, NODES, device=device)
    model = RGCN(NODES, 5, 2, RELATIONS, num_bases=num_bases).to(device)
    first = torch_geometric.nn.RGCNConv(NODES, 5, RELATIONS, num_bases)
    second = torch_geometric.nn.RGCNConv(5, 2, RELATIONS, num_bases)
    torch.nn.ModuleList([first, second]).to(device).load_state_dict(model.convs.state_dict())

    edges = graph.edge_index.long(), graph.edge_type.long()
    torch.testing.assert_close(model(x, graph), second(first(x, *edges).relu(), *edges))


@pytest.mark.parametrize(
    ("num_layers", "widths"), [(1, [(4, 2)]), (3, [(4, 5), (5, 5), (5, 2)])], ids=["one", "three"]
)
def test_rgcn_widths(num_layers, widths):
    model = RGCN(4, 5, 2, RELATIONS, num_layers)
    assert [(conv.in_channels, conv.out_channels) for conv in model.convs] == widths


def test_rgcn_needs_a_layer():
    with pytest.raises(ValueError, match="num_layers"):
        RGCN(4, 5, 2, RELATIONS, num_layers=0)


def test_distmult_scores_are_three_way_products(graph, device):
    model = RGCNDistMult(NODES, RELATIONS, channels=4, dropout=0.5).to(device).eval()
    source, relation = torch.tensor([[0, 6, 6], [2, 0, 1]], device=device)

    z = model.encoder(model.entity, graph)
    expected = (z[source, None] * model.relation[relation, None] * z).sum(-1)
    torch.testing.assert_close(model(graph, source, relation), expected)


def test_distmult_trains_every_parameter(graph, device):
    model = RGCNDistMult(NODES, RELATIONS, channels=8, num_bases=2).to(device)
    model(graph, *torch.tensor([[0, 6], [2, 0]], device=device)).square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
