"""The paths behind an answer, against a search of all of them."""

import pytest
import torch

from gnnlayers import Graph
from gnnlayers.models import NBFNet
from gnnlayers.models._paths import heaviest_paths

NODES, DEPTH = 6, 3


def all_paths(edge_index, weights, source, target):
    """The heaviest first. A path of n edges crosses them in the last n layers."""
    edges, found, paths = edge_index.T.tolist(), [], [([source], [])]
    for length in range(1, DEPTH + 1):
        paths = [
            ([*nodes, end], [*path, edge])
            for nodes, path in paths
            for edge, (start, end) in enumerate(edges)
            if start == nodes[-1] and end not in nodes
        ]
        ended = [path for nodes, path in paths if nodes[-1] == target]
        found += [(weights[range(-length, 0), path].sum().item(), path) for path in ended]
    return sorted(found, reverse=True)


@pytest.mark.parametrize("seed", range(10))
def test_a_wide_beam_finds_every_path(device, seed):
    torch.manual_seed(seed)
    edge_index = torch.randint(NODES, (2, 25), device=device)
    weights = torch.randn(DEPTH, 25, dtype=torch.float64, device=device)
    expected = all_paths(edge_index, weights, 0, 1)
    found = heaviest_paths(edge_index, weights, 0, 1, width=1000)
    assert found == [(pytest.approx(weight), path) for weight, path in expected]
    narrow = heaviest_paths(edge_index, weights, 0, 1, width=2)
    assert len(narrow) <= 2
    assert all(each in found for each in narrow)


def test_a_paths_weight_is_the_scores_slope_along_it(device):
    edge_index = torch.tensor([[0, 1, 0, 3], [1, 2, 2, 0]], device=device)
    graph = Graph(edge_index, 4, torch.tensor([0, 1, 2, 0], device=device))
    model = NBFNet(3, 8, 2, aggregate_func="sum").to(device, torch.float64)
    query = [torch.tensor([id], device=device) for id in (0, 2)]

    def slope(*crossed):
        step = torch.zeros(2, 4, dtype=torch.float64, device=device)
        step[tuple(zip(*crossed, strict=True))] = 1e-6
        up, down = (model(graph, *query, edge_weight=1 + s)[0, 2].item() for s in (step, -step))
        return pytest.approx((up - down) / 2e-6, abs=1e-6)

    with torch.no_grad():
        paths, unreached = model.explain(graph, 0, 2, [2, 3])
    assert unreached == []
    assert sorted(paths, key=lambda path: path.relations) == [
        (slope((0, 0), (1, 1)), [0, 1, 2], [0, 1]),
        (slope((1, 2)), [0, 2], [2]),
    ]
