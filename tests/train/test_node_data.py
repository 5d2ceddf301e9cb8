import pytest
import torch
from torch_geometric.data import Data, HeteroData

from gnnlayers.train import NodeData

EDGES = torch.tensor([[0, 1, 2], [1, 2, 3]])


def masked(**changes):
    masks = dict(zip(("train_mask", "val_mask", "test_mask"), torch.eye(4).bool(), strict=False))
    fields = {"x": torch.ones(4, 5), "edge_index": EDGES, "y": torch.tensor([1, 0, 2, 0]), **masks}
    return Data(**fields | changes)


def indexed(edge_index=EDGES):
    return Data(
        edge_index=edge_index,
        edge_type=torch.tensor([0, 2, 1]),
        num_nodes=4,
        train_idx=torch.tensor([3, 0]),
        train_y=torch.tensor([0, 1]),
        test_idx=torch.tensor([2]),
        test_y=torch.tensor([1]),
    )


def typed():
    data = HeteroData({"paper": masked().to_dict()})
    del data["paper"].edge_index
    data["author"].num_nodes = 3
    data["author", "writes", "paper"].edge_index = EDGES
    return data


def load(*graphs):
    return NodeData(lambda root: graphs)


def contents(loader):
    (batch,) = loader
    return batch.nodes.tolist(), batch.labels.tolist()


def test_masks():
    data = load(masked())
    assert (data.num_features, data.num_classes, data.num_relations) == (5, 3, 1)
    assert contents(data.train_dataloader()) == ([0], [1])
    assert contents(*data.val_dataloader()) == ([1], [0])
    assert contents(data.test_dataloader()) == ([2], [2])


def test_indices_without_features():
    data = load(indexed())
    assert (data.num_features, data.num_classes, data.num_relations) == (4, 2, 3)
    assert contents(data.train_dataloader()) == ([3, 0], [0, 1])
    assert not data.has_validation


def test_several_node_types():
    data = load(typed())
    assert (data.num_features, data.target_type) == ({"paper": 5, "author": 1}, "paper")
    assert list(next(iter(data.train_dataloader())).graph) == data.edge_types
    assert contents(data.test_dataloader()) == ([2], [2])


def test_a_checkpoint_is_tied_to_the_numbering_only_without_features():
    load(masked(edge_index=3 - EDGES)).load_state_dict(load(masked()).state_dict())
    state = load(indexed()).state_dict()
    load(indexed()).load_state_dict(state)
    with pytest.raises(ValueError, match="other node ids"):
        load(indexed(3 - EDGES)).load_state_dict(state)


@pytest.mark.parametrize(
    ("graphs", "error", "message"),
    [
        ([masked(), masked()], ValueError, "one graph"),
        ([HeteroData()], ValueError, "a split on one node type"),
        ([EDGES], TypeError, "a Data or a HeteroData"),
        ([masked(test_mask=None)], ValueError, "no test nodes"),
        ([masked(train_mask=torch.eye(4).bool())], ValueError, "several splits"),
        ([masked(y=torch.eye(4))], ValueError, "one int64 class"),
    ],
)
def test_unusable_data_sets(graphs, error, message):
    with pytest.raises(error, match=message):
        load(*graphs)
