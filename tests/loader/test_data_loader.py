import copy
import logging
import pickle
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch_geometric.loader
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data as sampling
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData, InMemoryDataset

from gnnlayers.graph import Groups, groups_of
from gnnlayers.loader import DataLoader

from support import DEVICES, native_calls, needs_cuda, no_collector, no_syncs, poison


def molecule(nodes, edges):
    edges = edges if nodes else 0
    return Data(
        x=torch.randn(nodes, 3),
        edge_index=torch.randint(max(nodes, 1), (2, edges)),
        edge_attr=torch.randint(4, (edges,)),
        y=torch.randn(1),
    )


def molecules(count=11):
    return [molecule((3 * i + 2) % 7, 5 * i % 9) for i in range(count)]


def rich(i):
    graph = molecule(i % 4 + 1, i % 3)
    nodes = graph.num_nodes
    graph.update({"name": f"g{i}", "count": i, "share": i / 3, "flag": i % 2 == 0})
    graph.update({"array": np.arange(i), "words": ["a"] * i, "scalar": torch.tensor(i / 2)})
    graph.update({"root_index": i % nodes, "face": torch.randint(nodes, (3, i % 2))})
    graph.update({"short_index": torch.zeros(2, dtype=torch.int32), "mask": graph.x > 0})
    graph.update({"half": graph.x.half(), "wide": torch.randn(nodes, 2, 4).transpose(1, 2)})
    graph.update({"none": torch.zeros(nodes, 0), "wave": torch.randn(2, dtype=torch.cfloat).conj()})
    graph.num_nodes = nodes
    return graph


def hetero(i):
    graph, papers, authors = HeteroData(), i % 4 + 1, i % 3 + 2
    graph["paper"].x, graph["author"].num_nodes = torch.randn(papers, 2), authors
    ends = torch.randint(authors, (i % 5,)), torch.randint(papers, (i % 5,))
    graph["author", "writes", "paper"].edge_index = torch.stack(ends)
    graph["author", "writes", "paper"].edge_attr = torch.randn(i % 5, 4)
    graph["paper", "cites", "paper"].edge_index = torch.randint(papers, (2, 3)).int()
    graph["author"].age = torch.rand(authors)
    graph.y, graph.name = torch.tensor([i]), str(i)
    return graph


class Bipartite(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key in ("edge_index", "pairs"):
            sizes = torch.tensor([len(self.x_s), len(self.x_t)])
            return sizes[:, None] if key == "edge_index" else sizes
        return super().__inc__(key, value, *args, **kwargs)

    def __cat_dim__(self, key, value, *args, **kwargs):
        axes = {"vector": None, "middle": 1}
        return axes[key] if key in axes else super().__cat_dim__(key, value, *args, **kwargs)


def bipartite(i, sources=2, targets=3):
    edge_index = torch.tensor([[0, 1], [2, 0]])
    graph = Bipartite(edge_index=edge_index, pairs=edge_index.T, num_nodes=sources + targets)
    graph.update({"x_s": torch.randn(sources, 1), "x_t": torch.randn(targets, 1)})
    graph.update({"vector": torch.randn(4), "middle": torch.randn(2, i, 3)})
    return graph.update({"root_index": torch.tensor([1]), "root": torch.tensor([1])})


class Stored(InMemoryDataset):
    def __init__(self, graphs, transform=None):
        super().__init__(transform=transform)
        self._data, self.slices = self.collate(graphs)


def assert_same(ours, theirs, where="batch"):
    if isinstance(theirs, Data | HeteroData):
        assert type(ours) is type(theirs)
        for own, their in zip(ours.stores, theirs.stores, strict=True):
            assert own._key == their._key
            assert_same(own.to_dict(), their.to_dict(), where)
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}.{key}")
    elif isinstance(theirs, list | tuple):
        for own, their in zip(ours, theirs, strict=True):
            assert_same(own, their, where)
    elif isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda m: f"{where}: {m}")
    else:
        assert np.array_equal(ours, theirs), where


def assert_as_pyg(dataset, device, *args, packs=True, options=dict, **kwargs):
    """For two epochs, between whose batches the caller draws random numbers too."""
    found = []
    for kind, extra in (DataLoader, {"device": device}), (torch_geometric.loader.DataLoader, {}):
        torch.manual_seed(3)
        poison(device)
        loader, batches, states = kind(dataset, *args, **kwargs, **options(), **extra), [], []
        with native_calls("gather_graphs") as calls:
            for batch in (batch for _ in range(2) for batch in loader):
                batches.append(batch if extra else batch.to(device))
                generator = loader.generator or torch.default_generator
                states.append([torch.rand(1, generator=generator), torch.get_rng_state()])
        assert len(calls) == (len(batches) if extra and packs else 0)
        found.append((batches, states, torch.get_rng_state(), len(loader)))
    assert_same(*found)
    for ours, theirs in zip(found[0][0], found[1][0], strict=True):
        assert ours.num_graphs == len(ours) == theirs.num_graphs
        assert_same(ours._slice_dict, theirs._slice_dict)
        assert_same(ours._inc_dict, theirs._inc_dict)
    assert_same(ours.to_data_list(), theirs.to_data_list())
    assert_same(ours[0], theirs[0])


@pytest.mark.parametrize("holder", [list, Stored])
@pytest.mark.parametrize(
    "make", [lambda i: molecule(i % 5, i), rich, hetero, lambda i: bipartite(i, 2 + i, 3 + i % 2)]
)
def test_batches_are_pygs(device, holder, make):
    dataset = holder([make(i) for i in range(7)])
    assert_as_pyg(dataset, device, 3, True)
    assert_as_pyg(dataset[1:6], device, 4, False, ["x", "x_t", "edge_index", "name"], ["y"])


@settings(max_examples=25)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 6)), min_size=1, max_size=9),
    batch_size=st.integers(1, 10),
    holder=st.sampled_from([list, tuple, Stored]),
    device=st.sampled_from(DEVICES),
)
def test_any_sizes(sizes, batch_size, holder, device):
    dataset = holder([molecule(*size) for size in sizes])
    assert_as_pyg(dataset, device, batch_size, True, ["edge_attr"])


class Wandering(sampling.Sampler):
    """Draws from torch's generator for each index."""

    def __iter__(self):
        return (torch.randint(-11, 11, ()) for _ in range(len(self)))

    def __len__(self):
        return 9


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
        lambda: {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
        lambda: {"batch_size": 11, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
        lambda: {"batch_size": 2, "sampler": sampling.DistributedSampler(range(11), 2, 1)},
        lambda: {"batch_size": 3, "sampler": sampling.WeightedRandomSampler([1.0] * 11, 7)},
        lambda: {"batch_size": 3, "sampler": sampling.SubsetRandomSampler(np.arange(2, 9))},
        lambda: {"batch_size": 4, "sampler": Wandering()},
        lambda: {"batch_sampler": [[3], [1, 1, 10], torch.tensor([0, 2])]},
    ],
)
def test_samplers_and_random_numbers(device, options):
    assert_as_pyg(molecules(), device, options=options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_change_no_random_number(persistent):
    assert_as_pyg(molecules(), "cpu", 6, True, num_workers=1, persistent_workers=persistent)


def test_subsets_and_large_graphs(device):
    stored = Stored(molecules())
    assert_as_pyg(stored.shuffle()[:7], device, 3, True)
    assert_as_pyg(sampling.Subset(stored[2:], [4, -1, 4]), device, 2)
    assert_as_pyg(sampling.Subset(molecules(), torch.tensor([5, 0])) + stored, device, 5)
    assert_as_pyg([molecule(30_000, 50_000), molecule(1, 1), molecule(20_000, 9)], device, 3)
    many = [Data(num_nodes=2, **{f"a{k}": torch.randn(i) for k in range(70)}) for i in range(3)]
    assert_as_pyg(many, device, 2)


def test_parts_of_a_long_list_are_joined(device, monkeypatch):
    monkeypatch.setattr("gnnlayers.loader._columns._GRAPHS_AT_ONCE", 2)
    monkeypatch.setattr("gnnlayers.loader._epoch._GRAPHS_AHEAD", 3)
    assert_as_pyg([rich(i) for i in range(9)], device, 2, True)
    assert_as_pyg([Data(num_nodes=1, y=y) for y in (1, 2, 0.5)], device, 3, packs=False)


def test_an_in_memory_data_set_is_not_taken_apart():
    stored = Stored(molecules())
    with mock.patch("gnnlayers.loader._datasets.read_graphs", side_effect=AssertionError):
        next(iter(loader := DataLoader(stored, 4)))
        next(iter(DataLoader(Stored([hetero(i) for i in range(3)]), 2)))
    assert loader._pack._fields[0].source is stored._data.x
    assert stored._data_list is None
    list(stored)
    with mock.patch("gnnlayers.loader._datasets.read_graphs", side_effect=AssertionError):
        next(iter(DataLoader(stored, 4)))


def test_graphs_that_an_in_memory_data_set_has_kept_come_first(device):
    stored = Stored(molecules())
    stored._data_list = molecules()
    assert_as_pyg(stored, device, 4)


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
@pytest.mark.parametrize("holder", [list, Stored])
@pytest.mark.parametrize(
    "make",
    [
        lambda i: Data(edge_index=torch.tensor([[0], [i]])),
        lambda i: Data(y=torch.ones(i)),
        lambda i: Data(node_id=torch.arange(i + 1), pos=torch.ones(i + 2), index=torch.tensor([i])),
        lambda i: Data(torch.ones(3), cluster_batch=torch.tensor([0, 0, i]), ptr=torch.ones(2)),
        lambda i: Data(batch=torch.tensor([0, i]), x=torch.ones(2)),
    ],
)
def test_attributes_whose_names_matter(device, holder, make):
    assert_as_pyg(holder([make(i) for i in range(5)]), device, 3, True)


def test_increments_axes_and_followed_attributes(device):
    (batch,) = DataLoader([bipartite(1)] * 2, 2, follow_batch=["x_t"], device=device)
    assert batch.edge_index.tolist() == [[0, 1, 2, 3], [2, 0, 5, 3]]
    assert (batch.x_t_batch.tolist(), batch.x_t_ptr.tolist()) == ([0, 0, 0, 1, 1, 1], [0, 3, 6])
    assert batch.vector.shape == (2, 4)
    assert (batch.root_index.tolist(), batch.root.tolist()) == ([1, 6], [1, 1])


def changed(**values):
    return [
        graph.update({k: v(i) for k, v in values.items()}) for i, graph in enumerate(molecules())
    ]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Stored(molecules(), lambda g: g.update({"y": torch.rand(1)})), "a transform"),
        (lambda: changed(extra=lambda i: {"a": torch.ones(i)}), "extra is not always"),
        (lambda: changed(extra=lambda i: [torch.ones(i)]), "extra is not always"),
        (
            lambda: changed(y=lambda i: torch.ones(1).to([torch.int64, torch.float32][i % 2])),
            "dtype",
        ),
        (lambda: changed(y=lambda i: torch.ones(1, requires_grad=True)), "gradient"),
        (lambda: changed(soft_index=lambda i: torch.ones(1)), "incremented"),
        (lambda: changed(edge_index=lambda i: EdgeIndex(torch.zeros(2, 0).long())), "plain"),
    ],
)
def test_the_rest_goes_through_pygs_collate(device, make, reason, caplog):
    with caplog.at_level(logging.INFO, "gnnlayers"):
        assert_as_pyg(make(), device, 4, True, packs=False)
    assert reason in caplog.text


def test_items_that_are_no_graphs(device):
    ((graphs, labels),) = DataLoader([(graph, 1) for graph in molecules(3)], 3, device=device)
    assert graphs.x.device.type == labels.device.type == device
    assert groups_of(graphs.batch) == Groups(3, 2)
    assert list(DataLoader([], 2, device=device)) == []


@pytest.mark.parametrize("transform", [None, copy.copy])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_batch_vectors_are_noted(device, transform, mode):
    graphs = Stored([molecule(2, 1), molecule(3, 0), molecule(0, 0)], transform)
    with mode():
        (batch,) = DataLoader(graphs, 3, follow_batch=["edge_attr"], device=device)
        (empty,) = DataLoader(graphs[2:], device=device)
    assert groups_of(batch.batch) == Groups(size=3, largest=1)
    assert groups_of(batch.edge_attr_batch) == Groups(size=3, largest=0)
    assert groups_of(empty.batch) == Groups(size=1, largest=-1)


def test_a_batch_is_the_callers_own(device):
    graphs = molecules()
    first = next(iter(loader := DataLoader(graphs, 4, device=device)))
    for twin in first.clone(), copy.deepcopy(first), pickle.loads(pickle.dumps(first)):
        assert_same(twin.cpu().to_data_list(), graphs[:4])
    first.x.zero_()
    first.extra = 1
    for again in loader, pickle.loads(pickle.dumps(loader)):
        assert_same(next(iter(again)).cpu().to_data_list(), graphs[:4])
        assert "extra" not in next(iter(again))


def test_nothing_waits_for_the_garbage_collector(device):
    with no_collector():
        batch = next(iter(loader := DataLoader(molecules(), 4, device=device)))
        watched = [weakref.ref(kept) for kept in (batch.edge_index, batch.batch, loader._pack)]
        del batch, loader
        assert [ref() for ref in watched] == [None] * 3


@pytest.mark.parametrize(
    ("holder", "edit"),
    [
        (list, list.reverse),
        (list, lambda graphs: graphs.append(molecule(2, 2))),
        (list, lambda graphs: [graph.x.neg_() for graph in graphs]),
        (list, lambda graphs: [graph.update({"y": graph.y + 1}) for graph in graphs]),
        (Stored, lambda graphs: graphs[3].x.neg_()),
        (Stored, lambda graphs: setattr(graphs, "transform", lambda g: g.update({"z": 1}))),
    ],
)
def test_an_edited_data_set_is_packed_again(device, holder, edit):
    list(loader := DataLoader(graphs := holder(molecules()), 4, device=device))
    pack, _ = loader._pack, list(loader)
    assert loader._pack is pack
    edit(graphs)
    assert_same(list(loader), [b.to(device) for b in torch_geometric.loader.DataLoader(graphs, 4)])


def test_lightning_injects_its_sampler(device):
    update = pytest.importorskip("lightning.pytorch.utilities.data")._update_dataloader
    graphs, sampler = molecules(), sampling.DistributedSampler(range(11), 2, 0)
    loader = update(DataLoader(graphs, 4, True, ["x"], ["y"], device=device), sampler)
    stock = torch_geometric.loader.DataLoader(graphs, 4, False, ["x"], ["y"], sampler=sampler)
    assert_same(list(loader), [batch.to(device) for batch in stock])
    assert loader._pack is not None


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="device must be"):
        DataLoader(molecules(), device="gpu")
    with pytest.raises(IndexError, match="index 11, but dataset has 11 graphs"):
        list(DataLoader(molecules(), sampler=[0, 11]))
    with pytest.raises(TypeError, match="sampler must yield integers"):
        list(DataLoader(molecules(), sampler=[0.5]))
    with pytest.raises(ValueError, match="batch_sampler gave a batch of no graphs"):
        list(DataLoader(molecules(), batch_sampler=[[]]))


@needs_cuda
@pytest.mark.parametrize("pinned", [False, True])
def test_a_gpu_never_waits(pinned, monkeypatch):
    monkeypatch.setattr("gnnlayers.loader._pack._SHARE_OF_GPU", 0 if pinned else 1)
    assert_as_pyg([rich(i) for i in range(9)], "cuda", 2, True)
    list(loader := DataLoader(molecules(), 4, True, device="cuda"))
    assert loader._pack.is_pinned == pinned
    with no_syncs():
        assert len(list(loader)) == 3


@needs_cuda
def test_pinned_batches_and_graphs_on_a_gpu():
    assert next(iter(DataLoader(molecules(), 4, pin_memory=True))).x.is_pinned()
    on_gpu = [graph.cuda() for graph in molecules()]
    assert_as_pyg(on_gpu, "cuda", 4)
    assert next(iter(DataLoader(on_gpu, 4))).x.is_cuda
