import pytest
import torch
from torch_geometric import EdgeIndex

import gnnlayers
from gnnlayers._backend.modules import module_for
from gnnlayers.graph import _cache
from gnnlayers.nn import RGCNConv, SAGEConv
from gnnlayers.ops import gspmm, sampled_sub, scatter_add, segment_matmul

from support import awkward_graph, native_calls, no_collector


@pytest.fixture
def conv(device):
    gnnlayers.clear_cache()
    return RGCNConv(4, 4, 5).to(device)


@pytest.fixture
def x(device):
    return torch.randn(40, 4, device=device, requires_grad=True)


@pytest.fixture
def sorts():
    with native_calls("build_csr") as calls:
        yield calls


def assert_current(conv, x, edge_index, edge_type):
    fresh = gnnlayers.Graph(edge_index, 40, edge_type, 5)
    assert torch.equal(conv(x, edge_index, edge_type), conv(x, fresh))


def test_layers_and_epochs_sort_once(device, conv, x, sorts):
    edges = awkward_graph(device)
    conv(x, *edges).sum().backward()
    assert sorts
    sorts.clear()
    conv(conv(x, *edges), *edges).sum().backward()
    assert not sorts
    gnnlayers.clear_cache()
    conv(x, *edges)
    assert sorts


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_a_prepared_graph_is_never_sorted_again(device, x, sorts, flow):
    edge_index, edge_type = awkward_graph(device)
    graph = gnnlayers.Graph(edge_index, 40, edge_type).prepare()
    sorts.clear()
    for width in (1, 4):
        RGCNConv(4, width, 5, flow=flow).to(device)(x, graph.masked(edge_type > 0)).sum().backward()
    assert not sorts


@pytest.mark.parametrize(
    "as_edge_index", [lambda ids: ids.view(2, -1), lambda ids: ids.view(-1, 2).T], ids=["flat", "T"]
)
def test_the_rows_of_an_edge_index_that_is_a_view_are_sorted_once(device, sorts, as_edge_index):
    edge_index, values = as_edge_index(torch.randint(40, (200,), device=device)), torch.ones(100)
    for row in (0, 1, 0, 1):
        found = scatter_add(values.to(device), edge_index[row], 40)
        assert found.tolist() == edge_index[row].bincount(minlength=40).tolist()
    assert len(sorts) == 2


def test_turning_it_off(device, conv, x):
    edges = awkward_graph(device)
    gnnlayers.set_cache_enabled(False)
    try:
        assert_current(conv, x, *edges)
        assert not _cache._entries
    finally:
        gnnlayers.set_cache_enabled(True)


def test_new_tensors_at_old_addresses_and_edits_in_place(device, conv, x):
    for _ in range(10):
        edge_index, edge_type = awkward_graph(device, hub=5)
        assert_current(conv, x, edge_index, edge_type)
        edge_index[1, 0] = 39
        assert_current(conv, x, edge_index, edge_type)
        edge_type[0] = 1
        assert_current(conv, x, edge_index, edge_type)
        del edge_index, edge_type


def test_edits_that_leave_the_version_alone():
    conv, x, (edge_index, edge_type) = RGCNConv(4, 4, 5), torch.randn(40, 4), awkward_graph("cpu")
    conv(x, edge_index, edge_type)
    edge_index.numpy()[:] = edge_index.numpy()[::-1].copy()  # the same values in another order
    assert_current(conv, x, edge_index, edge_type)
    edge_type.data[-1] = 1
    assert_current(conv, x, edge_index, edge_type)

    ptr, weight = torch.tensor([0, 1, 2]), torch.tensor([[[1.0]], [[2.0]]])
    assert segment_matmul(torch.ones(2, 1), ptr, weight).tolist() == [[1], [2]]
    ptr.numpy()[1] = 2
    assert segment_matmul(torch.ones(2, 1), ptr, weight).tolist() == [[1], [1]]


def test_inference_tensors(device, conv, x):
    with torch.inference_mode():
        edge_index, edge_type = awkward_graph(device)
        conv(x, edge_index, edge_type)
        edge_index[1, 0] = 39
        assert_current(conv, x, edge_index, edge_type)


@pytest.mark.parametrize("as_graph", [False, True])
def test_training_after_a_first_call_in_inference_mode(device, conv, x, as_graph):
    edges = edge_index, edge_type = awkward_graph(device)
    with torch.inference_mode():
        if as_graph:
            edges = (gnnlayers.Graph(edge_index, 40, edge_type, 5),)
        first = conv(x, *edges)
    out = conv(x, *edges)
    out.sum().backward()
    assert torch.equal(out, first)
    assert x.grad.abs().sum() > 0


def test_entries_die_with_their_tensors_and_are_bounded(device, conv, x, monkeypatch):
    with no_collector():
        edges = awkward_graph(device)
        conv(x, *edges)
        assert len(_cache._entries) == 1
        del edges
        assert not _cache._entries
    monkeypatch.setattr(_cache, "_CAPACITY", 3)
    for edges in (kept := [awkward_graph(device, hub=1) for _ in range(5)]):
        conv(x, *edges)
    assert len(_cache._entries) == 3 < len(kept)


@pytest.mark.parametrize(
    "edit",
    [
        lambda edges: edges.copy_(edges.flip(0)),
        lambda edges: edges[1].zero_(),
        lambda edges: edges.as_tensor()[1].zero_(),
    ],
    ids=["copy_", "a row", "inside"],
)
def test_an_edit_of_pygs_edge_index(device, conv, x, edit, monkeypatch):
    # As on a GPU, which takes no checksum.
    monkeypatch.setattr(module_for("cpu").Kernels, "checksum", lambda *_: 0)
    edge_index, edge_type = awkward_graph(device)
    edge_index, plain, values = EdgeIndex(edge_index), SAGEConv(4, 4).to(device), x[edge_type]
    calls = [
        lambda edges: conv(x, edges, edge_type),
        lambda edges: plain(x, edges),
        lambda edges: scatter_add(values, edges[1], 40),
        lambda edges: sampled_sub(x, x, edges[0], edges[1]),
    ]
    before = [call(edge_index) for call in calls]
    edit(edge_index)
    for call, old in zip(calls, before, strict=True):
        assert torch.equal(call(edge_index), call(edge_index.as_tensor().clone()))
        assert not torch.equal(call(edge_index), old)


@pytest.mark.parametrize("wrap", [torch.clone, EdgeIndex, lambda edges: edges.int()[:, 1:]])
def test_a_collective_that_writes_without_counting(device, conv, x, wrap, sorts):
    edge_index, edge_type = awkward_graph(device)
    edge_index = wrap(edge_index)
    edge_type = edge_type[: edge_index.shape[1]]
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        conv(x, edge_index, edge_type)
        sorts.clear()
        conv(x, edge_index, edge_type)
        assert not sorts
        # As another rank's broadcast would.
        getattr(edge_index, "_data", edge_index).data[1, -1] = 39
        assert_current(conv, x, edge_index, edge_type)
    finally:
        torch.distributed.destroy_process_group()


def test_entries_are_bounded_by_bytes(device, monkeypatch, sorts):
    gnnlayers.clear_cache()
    x = torch.ones(100_000, 1, device=device)
    graphs = [torch.tensor([[0], [i]], device=device) for i in range(20)]
    each = gnnlayers.Graph(graphs[0], len(x)).prepare("target").nbytes
    monkeypatch.setattr(_cache, "_most_bytes", lambda device: 3.5 * each)
    for edge_index in graphs:
        gspmm(edge_index, "copy_lhs", "sum", x, None)
    assert len(_cache._entries) == _cache._ALWAYS_KEPT + 3
    sorts.clear()
    for edge_index in graphs[-7:]:
        gspmm(edge_index, "copy_lhs", "sum", x, None)
    assert not sorts
