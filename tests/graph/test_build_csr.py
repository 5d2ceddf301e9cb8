"""build_csr: its copies, its range check, its loops and its sorts."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gnnlayers import Graph, nn, ops
from gnnlayers._primitives import scatter
from gnnlayers.graph import CSR, SOURCE, TARGET, find_pairs

from support import native_calls, opcheck_calls

CHUNK = 256


def assert_sorted(csr):
    index, rows = csr.index(TARGET), csr.size(TARGET)
    rowptr, work, _, (perm, keys, *_) = csr.arrays
    work = work.view(len(work) // 4, 4)
    ranks, expected = torch.where(index < 0, rows, index).sort(stable=True)
    assert torch.equal(perm.long(), expected)
    assert torch.equal(keys, index[expected])
    bounds = torch.arange(rows + 1, device=index.device)
    assert torch.equal(rowptr.long(), torch.searchsorted(ranks, bounds))
    if index.is_cuda:
        assert_chunks_tile_the_rows(rowptr, *work.tensor_split([(len(work) + rows) // 2]))


def assert_chunks_tile_the_rows(rowptr, chunks, splits):
    chunks, splits = (items[items[:, 0] >= 0].long() for items in (chunks, splits))
    owner, begin, end, slot = chunks[(chunks[:, 0] << 32 | chunks[:, 1]).argsort()].T
    assert torch.equal(owner.unique(), torch.arange(len(rowptr) - 1, device=owner.device))
    assert torch.equal(begin[1:], end[:-1])
    assert ((rowptr[owner] <= begin) & (end <= rowptr[owner + 1]) & (end - begin <= CHUNK)).all()
    assert (end - begin).sum() == rowptr[-1]
    long = rowptr.diff() > CHUNK
    assert torch.equal(slot >= 0, long[owner])
    assert len(slot[slot >= 0].unique()) == (slot >= 0).sum()
    assert torch.equal(splits[:, 0], long.nonzero()[:, 0])
    steps = ((chunks[:, 2] - chunks[:, 1]).clamp(min=32) - 1) // 4
    assert (steps.diff() <= 0).all()


@given(st.lists(st.sampled_from([0, 1, 255, 256, 257, 600, 1024, 4096]), min_size=1, max_size=8))
def test_a_csr_lists_each_position_once(device, counts):
    """The first count is of dropped positions."""
    rows = len(counts) - 1
    index = torch.arange(-1, rows).repeat_interleave(torch.tensor(counts))
    index = index[torch.randperm(len(index))].to(device, torch.int32)
    assert_sorted(CSR.of_index(index, rows))


@pytest.mark.parametrize(
    ("count", "rows"),
    [
        *[(0, [3, 5]), (1, [1]), (4097, [511, 512]), (50_000, [25_000, 7]), (300_000, [2**18])],
        *[(300_000, [100, 1_000_000]), (2**22 + 5, [70_000, 300])],
    ],
)
def test_both_ends_at_once(device, count, rows):
    skewed = torch.rand(2, count, device=device) ** 3
    ends = [((n + 1) * u).int().clamp(max=n) - 1 for n, u in zip(rows * 2, skewed, strict=False)]
    sizes = dict(zip(("target", "source"), rows * 2, strict=False))
    csr = CSR(dict(zip(sizes, ends, strict=True)), sizes)
    roles = [TARGET, SOURCE][: len(rows)]
    with native_calls() as calls:
        for view in map(csr.prepare(*roles).by, roles):
            assert_sorted(view)
            assert torch.equal(view.col, view.index(SOURCE)[view.perm])
    assert calls == ["build_csr"]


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
    ends = torch.tensor([[0, 1, -1, 2], [1, 1, -1, 0]], dtype=torch.int32, device=device)
    csr = CSR({"target": ends[0], "source": ends[1]}, {"target": 3, "source": 2})
    assert torch.stack([*csr.with_loops().indices.values()]).tolist() == [
        [0, -1, -1, 2, 0, 1],
        [1, -1, -1, 0, 0, 1],
    ]


def test_opcheck(device):
    ends = torch.randint(5, (2, 20), dtype=torch.int32, device=device)

    def calls():
        sizes = {"target": 5, "source": 5}
        CSR.checked(dict(zip(sizes, ends.long(), strict=True)), sizes, "ab", sorts=2, loops=True)
        find_pairs(ends[0], 5, ends[1], 5)

    assert opcheck_calls(calls) == {"build_csr", "radix_sort"}


@pytest.mark.parametrize("nodes", [5, 2**30])
@given(edges=st.lists(st.tuples(st.integers(-1, 3), st.integers(-1, 4)), max_size=30))
def test_pairs_are_distinct_and_sorted(device, nodes, edges):
    relation, node = torch.tensor(edges, dtype=torch.int32, device=device).view(-1, 2).T
    pairs = find_pairs(node, nodes, relation, 4)
    expected = sorted({edge for edge in edges if min(edge) >= 0})
    assert list(zip(pairs.relation.tolist(), pairs.node.tolist(), strict=True)) == expected
    assert pairs.edges.index(TARGET).tolist() == [
        expected.index(e) if min(e) >= 0 else -1 for e in edges
    ]
    assert pairs.ptr.tolist() == [sum(r < bound for r, _ in expected) for bound in range(5)]


@pytest.mark.parametrize("layer", ["GCNConv", "SAGEConv", "GATConv", "TransformerConv"])
@pytest.mark.usefixtures("route")
def test_a_bad_edge_raises_in_each_call_and_is_not_kept(device, layer):
    conv, x = getattr(nn, layer)(4, 4).to(device), torch.ones(3, 4, device=device)
    edge_index = torch.tensor([[0, 1], [1, 3]], device=device)
    alive = weakref.ref(edge_index)
    for _ in range(2):
        with pytest.raises(IndexError, match=r"edge_index\[1\] must lie in \[0, 3\), got 3"):
            conv(x, edge_index)
    del edge_index
    gc.collect()
    assert alive() is None


def test_a_check_that_another_error_cut_off_is_made_by_the_next_caller(device):
    x, edge_index = torch.ones(3, 4, device=device), torch.tensor([[0, 5], [1, 2]], device=device)
    with pytest.raises(ValueError, match="edge_weight must have shape"):
        nn.SAGEConv(4, 4).to(device)(x, edge_index, edge_weight=x[0])
    with pytest.raises(IndexError, match="got 5"):
        ops.gsddmm(edge_index, "add", x, x)


def test_a_report_that_later_builds_overwrote_proves_nothing(device):
    def build(*values):
        index = torch.tensor(values, device=device)
        return CSR.checked({"target": index}, {"target": 2}, ["index"], sorts=1)

    bad, good, hub = build(0, 2), build(0, 1), build(*[1] * 1000)
    small = torch.arange(300, device=device)
    for _ in range(2100):  # there are 4096 reports, and a build takes two
        CSR.checked({"target": small}, {"target": 300}, ["index"], sorts=1)
    with pytest.raises(IndexError, match="got 2"):
        bad.check()
    assert scatter(good.check(), torch.ones(2, device=device)).tolist() == [1, 1]
    assert scatter(hub, torch.ones(1000, device=device)).tolist() == [0, 1000]
