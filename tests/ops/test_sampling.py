from collections import Counter
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader
from torch_geometric.nn import GraphSAGE

from gnnlayers import Graph, accelerate, nn
from gnnlayers.loader import NeighborSampler
from gnnlayers.ops import sample_neighbors

from support import assert_near, awkward_graph, native_calls, reference_route, tracked


@given(
    st.lists(st.integers(0, 39), max_size=6),
    st.lists(st.sampled_from([-1, 0, 1, 3, 70, 500]), max_size=3),
    st.booleans(),
)
def test_each_new_node_gets_its_number_of_distinct_edges(device, seeds, fan_outs, masked):
    torch.manual_seed(len(seeds))
    edge_index, edge_type = awkward_graph(device, hub=100)
    keep = edge_type != 2 if masked else edge_type >= 0
    whole = Graph(edge_index, 40, edge_type, 5)
    graph, nodes, edges, added, drawn = sample_neighbors(
        whole.masked(keep) if masked else whole, torch.tensor(seeds, dtype=torch.long), fan_outs
    )
    assert nodes[: len(seeds)].tolist() == seeds
    assert len(set(nodes.tolist())) == len(set(seeds)) + sum(added[1:])
    assert set(nodes.tolist()) == {*seeds, *edge_index[0, edges].tolist()}
    assert torch.equal(nodes[graph.edge_index], edge_index[:, edges])
    assert torch.equal(graph.edge_type, edge_type[edges])
    assert keep[edges].all()
    assert (sum(added), sum(drawn)) == (len(nodes), len(edges))

    pairs = list(zip(graph.edge_index[1].tolist(), edges.tolist(), strict=True))
    assert len(set(pairs)) == len(pairs)
    degree = edge_index[1, keep].bincount(minlength=40)[nodes].tolist()
    expected = [
        node
        for count, hop in zip(fan_outs, pairwise(accumulate([0, *added])), strict=False)
        for node in range(*hop)
        for _ in range(degree[node] if count < 0 else min(count, degree[node]))
    ]
    assert [target for target, _ in pairs] == expected


@pytest.mark.parametrize("masked", [False, True])
def test_the_reference_gives_the_cpu_kernels_sample(device, masked):
    edge_index, edge_type = awkward_graph("cpu", hub=100)

    def sample(device):
        whole = Graph(edge_index.to(device), 40)
        graph = whole.masked(edge_type.to(device) != 2) if masked else whole
        torch.manual_seed(1)
        part, nodes, edges, *counts = sample_neighbors(graph, torch.arange(20) // 2, [70, 3, -1])
        return part.edge_index.tolist(), nodes.tolist(), edges.tolist(), counts

    with native_calls("sample_neighbors") as calls:
        expected = sample("cpu")
        with reference_route():
            assert sample(device) == expected
    assert calls == ["sample_neighbors"]


def test_every_subset_is_as_likely_and_the_seed_decides(device):
    star = Graph(torch.stack([torch.arange(1, 6), torch.zeros(5).long()]).to(device))
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(sample_neighbors(star, torch.zeros(20_000).long(), [3]).edges)
    assert [torch.equal(draws[0], other) for other in draws[1:]] == [True, False]
    counts = Counter(frozenset(row) for row in draws[0].view(-1, 3).tolist())
    assert list(counts.values()) == pytest.approx([2000] * 10, abs=200)


def test_all_neighbors_give_the_whole_graphs_result(device):
    edge_index, edge_type = awkward_graph(device, hub=300)
    whole, x = Graph(edge_index, 40, edge_type), torch.randn(40, 8, device=device)
    conv, seeds = nn.RGCNConv(8, 8, 5).to(device), torch.tensor([1, 39, 7], device=device)
    part, nodes, *_ = sample_neighbors(whole, seeds, [-1, -1])
    assert_near(
        conv(conv(x[nodes], part), part)[:3], tracked(lambda: conv(conv(x, whole), whole)[seeds])
    )


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [0, 1])
def test_pygs_node_loader(device, workers):
    edge_index, edge_type = awkward_graph("cpu" if workers else device, hub=9)
    data = Data(torch.randn(40, 8).to(edge_index.device), edge_index, edge_type=edge_type)
    model = accelerate(GraphSAGE(8, 8, 2)).to(edge_index.device)
    loader = NodeLoader(data, NeighborSampler(data, [-1, -1]), batch_size=16, num_workers=workers)
    outs = []
    for batch in loader:
        assert torch.equal(batch.edge_type, edge_type[batch.e_id])
        hops = batch.num_sampled_nodes, batch.num_sampled_edges
        outs.append(
            model(batch.x, batch.edge_index, None, None, None, None, *hops)[: batch.batch_size]
        )
    assert_near(torch.cat(outs), tracked(model, data.x, edge_index))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"graph": torch.tensor([[0], [1]])}, "graph must be a Graph"),
        ({"graph": Graph(torch.tensor([[0], [1]]), (2, 3))}, "one set of nodes"),
        ({"seeds": torch.tensor([2])}, r"seeds must lie in \[0, 2\)"),
        ({"seeds": torch.tensor([True])}, "seeds must hold integers"),
        ({"num_neighbors": 5}, "num_neighbors must list counts"),
    ],
)
def test_bad_input(change, message):
    given = {
        "graph": Graph(torch.tensor([[0], [1]])),
        "seeds": torch.tensor([1]),
        "num_neighbors": [1],
    }
    with pytest.raises((TypeError, ValueError), match=message):
        sample_neighbors(**given | change)
