import math
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data, HeteroData

from gnnlayers.train import GraphSetData, OGBMolecules


def graph(number=0, **fields):
    """A path of three nodes, whose target is its number."""
    usual = {"edge_index": torch.tensor([[0, 1, 1], [1, 0, 2]]), "y": torch.tensor([float(number)])}
    return Data(**usual | fields, num_nodes=3)


def numbers(data, split):
    loader = data._loader(split)
    return [int(number) for batch in loader for number in batch.graphs.y]


class WithSplit(list):
    def get_idx_split(self):
        return self.split


def with_split(count, **split):
    graphs = WithSplit(graph(i) for i in range(count))
    graphs.split = split
    return lambda root: graphs


def test_a_random_split_is_seeded_and_each_epoch_has_every_graph_in_a_new_order():
    graphs = [graph(i) for i in range(30)]
    data, same, other = (
        GraphSetData(lambda root: graphs, batch_size=7, split_seed=seed) for seed in (0, 0, 1)
    )
    train, val, test = (numbers(data, split) for split in ("train", "val", "test"))
    assert (len(val), len(test), sorted(train + val + test)) == (3, 3, [*range(30)])
    assert numbers(same, "test") == test != numbers(other, "test")
    loader = data.train_dataloader()
    first, second = ([batch.graphs.y.tolist() for batch in loader] for _ in range(2))
    assert [len(batch) for batch in second] == [7, 7, 7, 3]
    assert len(loader) == 4
    assert first != second


def test_a_data_sets_own_splits_are_kept():
    data = GraphSetData(with_split(6, train=[5, 0], valid=torch.tensor([1]), test=[4, 2]))
    assert (numbers(data, "val"), numbers(data, "test")) == ([1], [4, 2])
    assert not GraphSetData(with_split(6, train=[0], test=[1])).has_validation

    data = GraphSetData(lambda root, split: [graph(len(split))])
    assert [numbers(data, split) for split in ("train", "val", "test")] == [[5], [3], [4]]


def test_sizes_cover_all_splits_and_degrees_only_the_training_one():
    def dataset(root, split):
        x, hub = torch.tensor([[len(split), 0], [0, 1], [0, 0]]), torch.tensor([[0, 1, 2], [0] * 3])
        edges = {} if split == "train" else {"edge_index": hub}
        return [graph(x=x, edge_attr=torch.ones(3), y=torch.tensor([7 - len(split)]), **edges)]

    data = GraphSetData(dataset)
    assert (data.num_features, data.num_edge_features, data.num_classes) == ([6, 2], 1, 5)
    assert data.mean_log_degree == pytest.approx(math.log(2))
    assert GraphSetData(dataset, float_targets=True).num_classes == 1
    bare = GraphSetData(lambda root: [graph(y=torch.ones(1, 4))] * 3)
    assert (bare.num_features, bare.num_edge_features, bare.num_classes) == (0, 0, 4)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (lambda root: [graph()] * 2, "dataset has 2 graphs"),
        (lambda root: [HeteroData()] * 3, "must hold Data objects"),
        (lambda root: [graph(y=None)] * 3, "no targets y"),
        (lambda root: [graph(math.nan)] * 3, "no targets y"),
        (lambda root: [graph(y=torch.ones(3, 1))] * 3, "one row of y"),
        (lambda root, split: [graph(), graph(y=torch.ones(3))], "a y of one size"),
        (lambda root, split: [graph(y=torch.ones(len(split)))], "same type and columns of y"),
        (lambda root: [graph(y=torch.tensor([-1]))] * 3, "float_targets"),
        (lambda root: [graph(y=torch.tensor([[0, 1]]))] * 3, "float_targets"),
        (lambda root: [graph(x=torch.tensor([0, -1, 1]))] * 3, "negative category in x"),
        (lambda root: [graph(x=torch.ones(3, 2, 2))] * 3, "x of shape"),
        (lambda root, split: [graph(x=torch.ones(3, len(split)))], "same type and columns of x"),
        (with_split(3, train=[0], test=[3]), "numbers below 3"),
        (with_split(3, train=[0], valid=[1]), "no test graphs"),
    ],
)
def test_a_bad_data_set(dataset, message):
    with pytest.raises(ValueError, match=message):
        GraphSetData(dataset)


def test_ogb_molecules_are_downloaded_once_and_get_both_directions(tiny_molhiv, served):
    served["hiv.zip"] = tiny_molhiv.read_bytes()
    OGBMolecules("elsewhere", "ogbg-molhiv")
    molecules = OGBMolecules("elsewhere", "ogbg-molhiv")
    assert len(molecules) == 23
    assert molecules[3].x.tolist() == [[1, 0], [1, 1], [1, 2]]
    assert molecules[3].edge_index.tolist() == [[0, 1, 1, 2], [1, 0, 2, 1]]
    assert molecules[3].edge_attr.tolist() == [[0, 1], [0, 1], [2, 0], [2, 0]]
    assert molecules[3].y.tolist() == [[1]]
    assert molecules[4].y.isnan().all()
    assert molecules.get_idx_split()["valid"].tolist() == [11, 12, 13, 14, 15]


def test_ogb_molecules_that_cannot_be_had(tiny_molhiv):
    with pytest.raises(FileNotFoundError, match=r"tox21.zip \(no network\). Put that file into"):
        OGBMolecules("data", "ogbg-moltox21")
    assert not list(Path("data/ogbg-moltox21/raw").iterdir())
    with pytest.raises(ValueError, match="name must be one of"):
        OGBMolecules("data", "hiv")
    tiny_molhiv.write_bytes(tiny_molhiv.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"hiv\.zip is damaged"):
        OGBMolecules("data", "ogbg-molhiv")
