"""ULTRA against its definition, and its weights from files."""

import hashlib
from itertools import product

import pytest
import torch

from gnnlayers import Graph
from gnnlayers.models import ULTRA, ultra

import relational

NODES, NAMED = 12, 3


def with_inverses(device, seed=0):
    draw = torch.Generator().manual_seed(seed)
    edges = torch.randint(NODES, (2, 7), generator=draw)
    types = torch.randint(NAMED, (7,), generator=draw)
    edges, types = torch.cat([edges, edges.flip(0)], 1), torch.cat([types, types + NAMED])
    return Graph(edges.to(device), NODES, types.to(device), 2 * NAMED)


def meetings(graph):
    """(relation, relation, kind), for head-head, tail-tail, head-tail and tail-head."""
    triples = list(zip(*graph.edge_index.tolist(), graph.edge_type.tolist(), strict=True))
    return sorted(
        {
            (first[2], second[2], kind)
            for first, second in product(triples, repeat=2)
            for kind, (a, b) in enumerate([(0, 0), (1, 1), (0, 1), (1, 0)])
            if first[a] == second[b]
        }
    )


def formula(model, graph, source, relation):
    """One query's scores. The authors' kernel sends messages from row 1 to row 0."""

    def run(layers, edge_index, edge_type, nodes, start, vector):
        boundary = torch.eye(nodes).to(vector)[start, None, :, None] * vector
        state = boundary
        for layer in layers:
            state = state + relational.conv(
                layer, state, None, boundary, edge_index.flip(0), edge_type
            )
        return state

    among = torch.tensor(meetings(graph), device=graph.device).T
    ones = torch.ones(4, dtype=torch.float64, device=graph.device)
    vectors = run(
        model.relation_model.layers, among[:2], among[2], 2 * NAMED, relation % NAMED, ones
    )
    for layer in model.entity_model.layers:
        layer.relation = vectors
    query = vectors[0, relation]
    (state,) = run(
        model.entity_model.layers, graph.edge_index, graph.edge_type, NODES, source, query
    )
    return model.entity_model.mlp(torch.cat([state, query.expand_as(state)], 1))[:, 0]


@pytest.mark.parametrize("seed", range(5))
def test_relations_are_linked_where_they_meet(device, seed):
    graph = with_inverses(device, seed)
    among = ultra.relation_graph(graph)
    found = zip(*among.edge_index.tolist(), among.edge_type.tolist(), strict=True)
    assert sorted(found) == meetings(graph)


@pytest.mark.parametrize("prune", [False, True])
def test_scores_and_gradients_are_the_formulas(device, prune):
    model = ULTRA(channels=4, num_layers=3, prune=prune).to(device, torch.float64)
    graph, asked = with_inverses(device), [(0, 1), (3, 4), (5, 4), (5, 2)]
    scores = model(graph, *torch.tensor(asked, device=device).T)
    expected = torch.stack([formula(model, graph, *query) for query in asked])
    torch.testing.assert_close(scores, expected)
    parameters = [*model.parameters()]
    gradients = [torch.autograd.grad(each.sin().sum(), parameters) for each in (scores, expected)]
    torch.testing.assert_close(*gradients)


def test_a_graph_needs_inverses():
    graph = Graph(torch.tensor([[0], [1]]), edge_type=torch.tensor([0]))
    with pytest.raises(ValueError, match="an inverse for each relation"):
        ULTRA(channels=4)(graph, torch.tensor([0]), torch.tensor([0]))


def test_weights_come_from_a_file_like_the_authors(tmp_path):
    state, path = ULTRA(channels=4).state_dict(), tmp_path / "mine.pth"
    assert "entity_model.layers.5.relation_projection.2.bias" in state
    assert "relation_model.layers.0.relation.weight" in state
    torch.save({"model": state, "optimizer": {}}, path)
    torch.testing.assert_close(ULTRA(path, channels=4).state_dict(), state)
    with pytest.raises(ValueError, match="not ULTRA's with 6 layers of 8 channels"):
        ULTRA(path, channels=8)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="damaged"):
        ULTRA(path, channels=4)
    with pytest.raises(FileNotFoundError, match=r"ultra_5g.*ultra_4g"):
        ULTRA("ultra_5g")


def test_a_download_is_checked_and_kept(tmp_path, monkeypatch):
    state, served = ULTRA(channels=4).state_dict(), tmp_path / "ultra_4g.pth"
    torch.save({"model": state}, served)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(ultra, "_FOLDER", tmp_path.as_uri())
    with pytest.raises(FileNotFoundError, match="invalid hash"):
        ULTRA("ultra_4g", channels=4)
    monkeypatch.setitem(
        ultra._CHECKSUMS, "ultra_4g", hashlib.sha256(served.read_bytes()).hexdigest()
    )
    ULTRA("ultra_4g", channels=4)
    served.unlink()
    torch.testing.assert_close(ULTRA("ultra_4g", channels=4).state_dict(), state)
