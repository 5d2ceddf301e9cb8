import copy
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric import EdgeIndex

from gnnlayers import Graph
from gnnlayers.graph._group import find_pairs, group

from support import awkward_graph


def test_sizes_are_inferred_or_given(device):
    edge_index = torch.tensor([[0, 4], [2, 1]], device=device)
    graph = Graph(edge_index, edge_type=torch.tensor([6, 0], device=device))
    assert (graph.size, graph.num_edges, graph.num_relations) == ((5, 5), 2, 7)
    assert Graph(edge_index, 9).size == (9, 9)
    assert Graph(edge_index, (None, 7)).size == (5, 7)
    assert Graph(EdgeIndex(edge_index, sparse_size=(6, 3))).size == (6, 3)
    assert Graph(edge_index[:, :0]).prepare().size == (0, 0)


def test_a_graph_owns_its_edges(device):
    edge_index = torch.tensor([[0, 1], [1, 2]], device=device, dtype=torch.int32)
    keep = torch.tensor([True, False], device=device)
    graph = Graph(edge_index).masked(keep)
    for tensor in (edge_index, keep, graph.edge_index, graph.mask):
        tensor.zero_()
    assert (graph.edge_index.tolist(), graph.mask.tolist()) == ([[0, 1], [1, 2]], [True, False])


def test_masks_add_up_and_share_groupings(device):
    graph = Graph(torch.zeros(2, 3, dtype=torch.long, device=device))
    first, second = torch.tensor([[1, 1, 0], [0, 1, 1]], device=device).bool()
    bare = graph.nbytes
    assert graph.masked(first).masked(second).prepare().mask.tolist() == [False, True, False]
    assert graph.mask is None
    assert graph.nbytes > bare


def test_copies_pickles_and_moves_keep_everything(device):
    edge_index, edge_type = awkward_graph(device)
    graph = Graph(edge_index, (41, 42), edge_type, 6).masked(edge_type > 0).prepare()
    file = io.BytesIO()
    torch.save(graph, file)
    file.seek(0)
    with torch.serialization.safe_globals([Graph]):
        loaded = torch.load(file, map_location="cpu")
    moved = graph.to("cpu").to(device)
    for twin in (pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph), loaded.to(device), moved):
        assert repr(twin) == repr(graph)
        assert torch.equal(twin.edge_index, edge_index)
        assert torch.equal(twin.edge_type, edge_type)
        assert torch.equal(twin.mask, edge_type > 0)
    assert moved.nbytes == graph.nbytes
    assert graph.to(device) is graph


BAD_CALLS = {
    r"edge_index\[0\] must lie in \[0, 2\), got 2": lambda e: Graph(e.flip(0), (2, 3)),
    r"edge_index\[1\] must lie in \[0, 2\), got 2": lambda e: Graph(e, 2),
    r"edge_index\[0\] .* got -1": lambda e: Graph(e - 1),
    r"edge_index\[0\] may refer to at most": lambda e: Graph(e + 2**31),
    "edge_index must hold integers": lambda e: Graph(e.float()),
    "edge_index must have shape": lambda e: Graph(e[0]),
    "edge_index must be a tensor": lambda e: Graph(e.tolist()),
    "edge_type must lie in": lambda e: Graph(e, 3, e[1], 2),
    "edge_type must have shape": lambda e: Graph(e, 3, e[1, :1]),
    "edge_type must be on": lambda e: Graph(e, 3, e[1].to("meta")),
    "num_relations needs edge_type": lambda e: Graph(e, num_relations=2),
    "size must not be negative": lambda e: Graph(e, -1),
    "size must be an integer": lambda e: Graph(e, 3.0),
    "size must be a number or": lambda e: Graph(e, (3, 3, 3)),
    "keep must be torch.bool": lambda e: Graph(e).masked(e[0]),
    "by must be among": lambda e: Graph(e).prepare("pair"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_names_the_argument(device, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message](torch.tensor([[0, 1], [1, 2]], device=device))


@given(st.lists(st.sampled_from([0, 1, 255, 256, 257, 600, 1024]), min_size=1, max_size=8))
def test_a_grouping_lists_each_position_once(device, counts):
    """The first count is of dropped positions."""
    groups = len(counts) - 1
    index = torch.arange(-1, groups).repeat_interleave(torch.tensor(counts))
    index = index[torch.randperm(len(index))].int()
    _, (order, offsets, work) = group(index.to(device), groups)
    offsets = offsets.tolist()
    for g in range(groups):
        assert order[offsets[g] : offsets[g + 1]].tolist() == (index == g).nonzero()[:, 0].tolist()
    if device == "cuda":
        chunks = [c for c in work[: (len(work) + groups) // 2].tolist() if c[0] >= 0]
        covered = sorted((g, p) for g, begin, end, _ in chunks for p in range(begin, end))
        assert covered == [(g, p) for g in range(groups) for p in range(*offsets[g : g + 2])]
        steps = [max(end - begin - 1, 0) // 4 for _, begin, end, _ in chunks]
        assert steps == sorted(steps, reverse=True)


@pytest.mark.parametrize("nodes", [5, 2**30])
@given(edges=st.lists(st.tuples(st.integers(-1, 3), st.integers(-1, 4)), max_size=30))
def test_pairs_are_distinct_and_sorted(device, nodes, edges):
    relation, node = torch.tensor(edges, dtype=torch.int32, device=device).view(-1, 2).T
    pairs = find_pairs(node, nodes, relation, 4)[0]
    expected = sorted({edge for edge in edges if min(edge) >= 0})
    assert list(zip(pairs.relation.tolist(), pairs.node.tolist(), strict=True)) == expected
    assert pairs.of_edge.tolist() == [expected.index(e) if min(e) >= 0 else -1 for e in edges]
    assert pairs.ptr.tolist() == [sum(r < bound for r, _ in expected) for bound in range(5)]
