"""The group kernel, and the copies and loops that come before it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gnnlayers import Graph
from gnnlayers.graph._group import add_loops, find_pairs, group, group_ends

from support import opcheck_calls

CHUNK = 256


def assert_grouped(index, groups, keys, grouping):
    order, offsets, work = grouping
    ranks, expected = torch.where(index < 0, groups, index).sort(stable=True)
    assert torch.equal(order.long(), expected)
    assert torch.equal(keys, index[expected])
    bounds = torch.arange(groups + 1, device=index.device)
    assert torch.equal(offsets.long(), torch.searchsorted(ranks, bounds))
    if index.is_cuda:
        assert_chunks_tile_the_groups(offsets, *work.tensor_split([(len(work) + groups) // 2]))


def assert_chunks_tile_the_groups(offsets, chunks, splits):
    chunks, splits = (items[items[:, 0] >= 0].long() for items in (chunks, splits))
    owner, begin, end, slot = chunks[(chunks[:, 0] << 32 | chunks[:, 1]).argsort()].T
    assert torch.equal(owner.unique(), torch.arange(len(offsets) - 1, device=owner.device))
    assert torch.equal(begin[1:], end[:-1])
    assert ((offsets[owner] <= begin) & (end <= offsets[owner + 1]) & (end - begin <= CHUNK)).all()
    assert (end - begin).sum() == offsets[-1]
    long = offsets.diff() > CHUNK
    assert torch.equal(slot >= 0, long[owner])
    assert len(slot[slot >= 0].unique()) == (slot >= 0).sum()
    assert torch.equal(splits[:, 0], long.nonzero()[:, 0])
    steps = ((chunks[:, 2] - chunks[:, 1]).clamp(min=32) - 1) // 4
    assert (steps.diff() <= 0).all()


@given(st.lists(st.sampled_from([0, 1, 255, 256, 257, 600, 1024, 4096]), min_size=1, max_size=8))
def test_a_grouping_lists_each_position_once(device, counts):
    """The first count is of dropped positions."""
    groups = len(counts) - 1
    index = torch.arange(-1, groups).repeat_interleave(torch.tensor(counts))
    index = index[torch.randperm(len(index))].to(device, torch.int32)
    assert_grouped(index, groups, *group(index, groups))


@pytest.mark.parametrize(
    ("count", "groups"),
    [
        *[(0, [3, 5]), (1, [1]), (4097, [511, 512]), (50_000, [25_000, 7]), (300_000, [2**18])],
        *[(300_000, [100, 1_000_000]), (2**22 + 5, [70_000, 300])],
    ],
)
def test_both_ends_at_once(device, count, groups):
    skewed = torch.rand(2, count, device=device) ** 3
    ends = [((n + 1) * u).int().clamp(max=n) - 1 for n, u in zip(groups * 2, skewed, strict=False)]
    found = group_ends(ends, groups)
    for i, (size, (grouped, other)) in enumerate(zip(groups, found, strict=True)):
        assert_grouped(ends[i], size, *grouped)
        assert torch.equal(other, ends[1 - i][grouped[1].order])


@pytest.mark.parametrize("kind", [torch.int64, torch.int32, torch.int16])
@pytest.mark.parametrize("count", [1, 2049, 300_000])
def test_strided_indices_are_copied_and_their_every_value_checked(device, kind, count):
    columns = torch.randint(100, (count, 4), device=device).to(kind)
    edge_index, edge_type = columns[:, 1:3].T, columns[:, 3]
    graph = Graph(edge_index, None, edge_type)
    assert torch.equal(graph.edge_index, edge_index.long())
    assert torch.equal(graph.edge_type, edge_type.long())
    assert (graph.size[0], graph.num_relations) == (edge_index.max() + 1, edge_type.max() + 1)
    for place, bad in ((0, 100), (count // 2, -1), (-1, torch.iinfo(kind).max)):
        spoiled = edge_index.clone()
        spoiled[1, place] = bad
        with pytest.raises(ValueError, match=rf"edge_index\[1\] must lie in .* got {bad}"):
            Graph(spoiled, 100)


@pytest.mark.usefixtures("route")
def test_loops_are_dropped_and_added(device):
    ends = torch.tensor([[0, 1, -1, 2], [1, 1, 0, 0]], dtype=torch.int32, device=device)
    assert torch.stack([*add_loops(*ends, 2)]).tolist() == [
        [0, -1, -1, 2, 0, 1],
        [1, -1, 0, 0, 0, 1],
    ]


def test_opcheck(device):
    ends = torch.randint(5, (2, 20), dtype=torch.int32, device=device)

    def calls():
        group_ends([*add_loops(*ends, 5)], [5, 5])
        find_pairs(ends[0], 5, ends[1], 5)

    assert opcheck_calls(calls) == {"add_loops", "group", "sort", "segment"}


@pytest.mark.parametrize("nodes", [5, 2**30])
@given(edges=st.lists(st.tuples(st.integers(-1, 3), st.integers(-1, 4)), max_size=30))
def test_pairs_are_distinct_and_sorted(device, nodes, edges):
    relation, node = torch.tensor(edges, dtype=torch.int32, device=device).view(-1, 2).T
    pairs = find_pairs(node, nodes, relation, 4)[0]
    expected = sorted({edge for edge in edges if min(edge) >= 0})
    assert list(zip(pairs.relation.tolist(), pairs.node.tolist(), strict=True)) == expected
    assert pairs.of_edge.tolist() == [expected.index(e) if min(e) >= 0 else -1 for e in edges]
    assert pairs.ptr.tolist() == [sum(r < bound for r, _ in expected) for bound in range(5)]
