import copy
import io
import pickle

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch_geometric import EdgeIndex

from gnnlayers import Graph

from support import awkward_graph, poison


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


def test_masks_add_up_and_share_the_sorted_edges(device):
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


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state["indices"]["source"].fill_(10**8), r"edge_index\[0\] must lie in"),
        (lambda state: state["indices"]["target"].fill_(-1), r"edge_index\[1\] must lie in"),
        (lambda state: state["sizes"].update(relation=1), "edge_type must lie in"),
        (lambda state: state["sizes"].update(target=2**40), "at most"),
        (lambda state: state["sizes"].update(target="3"), "size must be an integer"),
        (lambda state: state["sizes"].pop("relation"), "has indices for"),
        (lambda state: state["indices"]["target"].resize_(1), r"must have shape \[2\]"),
        (lambda state: state["indices"].update(source=state["mask"].long()), "torch.int32"),
        (lambda state: state.update(mask=state["mask"][:1]), r"mask must have shape \[2\]"),
        (lambda state: state.update(inferred=()), "inferred must be a pair"),
        (lambda state: state.pop("mask"), "mask"),
    ],
)
def test_a_damaged_pickle_is_refused(device, damage, message):
    edges = torch.tensor([[0, 1], [1, 2]], device=device)
    state = Graph(edges, 3, edges[0], 2).masked(edges[0] > 0).__getstate__()
    damage(state)
    with pytest.raises(ValueError, match=f"pickle is damaged: .*{message}"):
        Graph.__new__(Graph).__setstate__(state)


def test_a_graph_loads_from_torchs_old_file_format(device, tmp_path):
    """That format fills the tensors only after it has unpickled the graph."""
    graph = Graph(torch.randint(3, (2, 1000), device=device), 3)
    torch.save(graph, tmp_path / "graph.pt", _use_new_zipfile_serialization=False)
    poison("cpu")
    loaded = torch.load(tmp_path / "graph.pt", weights_only=False)
    assert torch.equal(loaded.edge_index, graph.edge_index)


def test_no_tensor_of_a_prepared_graph_has_an_offset_that_compiling_would_guard_on(device):
    edge_index, edge_type = awkward_graph(device)
    graph = Graph(edge_index, 40, edge_type).prepare().prepare("loops")
    csrs = graph._csr, graph._csr.with_loops()
    leaves = tree_leaves([[csr.indices, [*csr.parts.values()]] for csr in csrs])
    assert {leaf.storage_offset() for leaf in leaves if torch.is_tensor(leaf)} == {0}
