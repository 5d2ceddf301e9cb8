"""A batch's edges and its `batch` vector arrive sorted."""

import contextlib
import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data, HeteroData

from gnnlayers import accelerate, nn
from gnnlayers.graph import SOURCE, TARGET, as_csr, index_csr
from gnnlayers.loader import DataLoader

from support import native_calls, no_syncs, poison


def graphs(sizes=((5, 9), (0, 0), (3, 0), (40, 300), (1, 2), (7, 20), (0, 0))):
    found = []
    for nodes, edges in sizes:
        x, features = torch.randn(nodes, 4).double(), torch.randn(edges, 4).double()
        found.append(Data(x, torch.randint(max(nodes, 1), (2, edges)), features))
    return found


WITH_LONG_ROWS = (4, 7), (2, 1500), (700, 10), (1, 300), (3, 3)


def assert_same_arrays(ours, theirs):
    assert torch.equal(ours.rowptr, theirs.rowptr)
    positions = torch.arange(len(theirs.indices[1]), device=theirs.rowptr.device).int()
    for own, their in zip(ours.indices, theirs.indices, strict=True):
        assert torch.equal(positions if own is None else own, their)
    items = [sorted(arrays.work.view(-1, 4).tolist()) for arrays in (ours, theirs)]
    assert items[0] == items[1]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("long_rows", [False, True])
def test_the_csrs_are_those_that_sorting_gives(device, long_rows, pinned, monkeypatch):
    monkeypatch.setattr("gnnlayers.loader._pack._SHARE_OF_GPU", 0 if pinned else 1)
    dataset = graphs(WITH_LONG_ROWS) if long_rows else graphs()
    for batch in DataLoader(dataset, 3, shuffle=True, device=device):
        nodes, where = batch.num_nodes, batch.x.device
        poison(device)
        with native_calls("gather_graphs") as calls:
            edges, copied = (
                as_csr("edge_index", index, (nodes, nodes), where, "x")
                for index in (batch.edge_index, batch.edge_index.clone())
            )
            groups, sorted_groups = (
                index_csr("batch", index, (nodes,), len(batch), where)
                for index in (batch.batch, batch.batch.clone())
            )
        assert len(calls) == 2
        for role in TARGET, SOURCE:
            assert torch.equal(edges.index(role), copied.index(role))
            assert_same_arrays(edges.by(role).arrays, copied.by(role).arrays)
        assert_same_arrays(groups.arrays, sorted_groups.arrays)


@pytest.mark.parametrize("long_rows", [False, True])
@pytest.mark.parametrize(
    ("make", "sorts"),
    [
        (lambda: pyg.GINEConv(torch.nn.Linear(4, 4)), False),
        (lambda: pyg.SAGEConv(4, 4, flow="target_to_source"), False),
        (lambda: pyg.TransformerConv(4, 4), False),
        (lambda: pyg.GCNConv(4, 4), True),  # its edges with loops
    ],
)
def test_layers_neither_sort_nor_wait(device, make, sorts, long_rows):
    stock = make().to(device, torch.float64)
    fast = accelerate(copy.deepcopy(stock))
    (batch,) = DataLoader(graphs(WITH_LONG_ROWS) if long_rows else graphs(), 9, device=device)

    def step(conv, pool):
        x = batch.x.clone().requires_grad_()
        extra = [batch.edge_attr] if isinstance(conv, pyg.GINEConv) else []
        out = pool(conv(x, batch.edge_index, *extra), batch.batch, len(batch))
        return out, torch.autograd.grad(out.square().sum(), x)[0]

    waits = no_syncs() if device == "cuda" else contextlib.nullcontext()
    with native_calls("build_csr", "sort") as calls, waits:
        found = step(fast, nn.global_mean_pool)
    assert bool(calls) == (sorts or (long_rows and device == "cuda"))  # which lists their chunks
    torch.testing.assert_close(found, step(stock, pyg.global_mean_pool))


def test_edges_between_two_types(device):
    dataset = []
    for i in range(1, 5):
        dataset.append(graph := HeteroData())
        graph["a"].x, graph["b"].x = torch.randn(i, 4), torch.randn(7 - i, 4)
        graph["a", "b"].edge_index = torch.stack([torch.randint(n, (6,)) for n in (i, 7 - i)])
    (batch,) = DataLoader(dataset, 4, shuffle=True, device=device)
    stock, given = pyg.SAGEConv(4, 4).to(device), (batch["a"].x, batch["b"].x)
    with native_calls("build_csr") as calls:
        out = accelerate(copy.deepcopy(stock))(given, batch["a", "b"].edge_index)
    assert not calls
    torch.testing.assert_close(out, stock(given, batch["a", "b"].edge_index))


@pytest.mark.parametrize("change", ["in place", "behind torch's back", "more nodes"])
def test_other_edges_are_sorted_anew(device, change):
    (batch,) = DataLoader(graphs(), 9, device=device)
    x, edge_index = batch.x, batch.edge_index
    if change == "more nodes":
        x = torch.cat([x, x[:2]])
    else:
        (edge_index if change == "in place" or device == "cuda" else edge_index.numpy())[0, :9] = 7
    expected = pyg.GINConv(torch.nn.Identity()).to(device)(x, edge_index)
    torch.testing.assert_close(nn.GINConv(torch.nn.Identity()).to(device)(x, edge_index), expected)


def test_an_edge_that_leaves_its_graph_is_left_to_the_layer(device):
    dataset = [Data(torch.randn(2, 4), torch.tensor([[0], [end]])) for end in (3, 1)]
    conv, stock = (family.GINConv(torch.nn.Identity()).to(device) for family in (nn, pyg))
    (batch,) = DataLoader(dataset, 2, device=device)
    torch.testing.assert_close(conv(batch.x, batch.edge_index), stock(batch.x, batch.edge_index))
    batch = next(iter(DataLoader(dataset, 1, device=device)))
    with pytest.raises(IndexError, match=r"edge_index\[1\] must lie in \[0, 2\)"):
        conv(batch.x, batch.edge_index)


def test_an_edgeless_graph_and_an_empty_one_last(device):
    none = torch.zeros(2, 0, dtype=torch.int64)
    pair = Data(torch.tensor([[1.0], [2]]), torch.tensor([[0, 1], [1, 0]]))
    dataset = [pair, Data(torch.tensor([[5.0]]), none), Data(torch.zeros(0, 1), none)]
    (batch,) = DataLoader(dataset, 3, device=device)
    h = nn.GINConv(torch.nn.Identity()).to(device)(batch.x, batch.edge_index)
    assert (h.flatten().tolist(), batch.ptr.tolist()) == ([3, 3, 5], [0, 2, 3, 3])
    assert nn.global_add_pool(h, batch.batch).flatten().tolist() == [6, 5, 0]
    assert nn.global_mean_pool(h, batch.batch).flatten().tolist() == [3, 5, 0]
    assert nn.global_max_pool(-h, batch.batch).flatten().tolist() == [-3, -5, 0]
