import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn.functional import elu

from gnnlayers import Graph
from gnnlayers.models import GAT, HGT

from support import assert_near, awkward_graph, leaf, tracked


def test_gat_matches_a_stack_of_pyg_layers(device):
    model = GAT(5, 12, 3, heads=4, out_heads=2, dropout=0.5).to(device).eval()
    first, second = pyg.GATConv(5, 3, heads=4), pyg.GATConv(12, 3, heads=2, concat=False)
    torch.nn.ModuleList([first, second]).to(device).load_state_dict(model.convs.state_dict())
    x, (edge_index, _) = leaf(40, 5, device=device), awkward_graph(device, hub=5)
    assert_near(
        model(x, Graph(edge_index, 40)),
        tracked(lambda: second(elu(first(x, edge_index)), edge_index)),
    )


def test_hgt_keeps_the_features_of_a_type_that_nothing_reaches(device):
    writes = "author", "writes", "paper"
    model = HGT({"author": 3, "paper": 5}, 8, 2, [writes], "paper", heads=2).to(device)
    convs = [pyg.HGTConv(8, 8, (["author", "paper"], [writes]), 2) for _ in range(2)]
    torch.nn.ModuleList(convs).to(device).load_state_dict(model.convs.state_dict())
    x = {"author": leaf(40, 3, device=device), "paper": leaf(30, 5, device=device)}
    graph = {writes: awkward_graph(device, 40, 30, hub=5)[0]}

    def by_pyg():
        hidden = {key: rows.relu() for key, rows in model.embed(x).items()}
        for conv in convs:
            hidden["paper"] = conv(hidden, graph)["paper"]
        return model.classify(hidden["paper"])

    assert_near(model(x, graph), tracked(by_pyg))


def test_hgt_embeds_a_type_without_features_and_normalizes_each_layer(device):
    hosts = "venue", "hosts", "paper"
    given = {"venue": 1, "paper": 5}, 8, 2, [hosts], "paper"
    model = HGT(*given, num_layers=1, num_embeddings={"venue": 40}, norm=True).to(device)
    x = {"venue": torch.ones(40, 1, device=device), "paper": leaf(30, 5, device=device)}
    graph = {hosts: awkward_graph(device, 40, 30, hub=5)[0]}

    def by_hand():
        paper = model.embed({"paper": x["paper"]})["paper"].relu()
        out = model.convs[0]({"venue": model.tables["venue"].weight, "paper": paper}, graph)
        return model.classify(torch.nn.functional.layer_norm(out["paper"], [8]))

    torch.testing.assert_close(model(x, graph), by_hand())
    ids, renamed = torch.arange(40, device=device).flip(0), graph[hosts].clone()
    renamed[0] = 39 - renamed[0]
    torch.testing.assert_close(model(x | {"venue": ids}, {hosts: renamed}), by_hand())
    with pytest.raises(ValueError, match=r"x\['venue'\] must hold node ids"):
        model(x | {"venue": x["venue"][:7]}, graph)
    with pytest.raises(ValueError, match=r"num_embeddings has \['city'\]"):
        HGT(*given, num_embeddings={"city": 3})


def test_bad_arguments():
    with pytest.raises(ValueError, match="heads must divide"):
        GAT(5, 12, 3, heads=5)
    with pytest.raises(ValueError, match="x is missing"):
        GAT(5, 8, 3)(None, Graph(torch.tensor([[0], [1]])))
    with pytest.raises(ValueError, match="in_channels must give"):
        HGT({"author": 3}, 8, 2, [], "paper")
