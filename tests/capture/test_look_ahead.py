"""Steps whose shapes and numbers come from their arguments' values."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric import nn as pyg
from torch_geometric import utils

import gnnlayers

from steps import WIDTH, Net, Twins, batches, graph, replays, with_loss


def assigned(x, b):
    x, mask = x.clone(), b.z > 1
    x[mask] = x[mask].sin() + b.x[mask].mean(0)
    return x


def subgraph(x, b):
    edge_index, edge_attr = utils.subgraph(b.z > 0, b.edge_index, b.edge_attr, num_nodes=len(x))
    return utils.scatter(x[edge_index[0]] * edge_attr, edge_index[1], 0, len(x), "mean")


def distinct(x, b):
    nodes, inverse, counts = b.edge_index[0, b.edge_type > 0].unique(True, True, True)
    return x[nodes].square().sum() / len(nodes), x[nodes][inverse], counts, b.z.unique()


def among_concatenated(x, b):
    return torch.cat([x, b.edge_attr])[torch.cat([b.z, b.edge_type]) == 1].square().mean(0)


SELECTIONS = {
    "a loss on some nodes": lambda x, b: F.cross_entropy(x[b.z > 1], b.z[b.z > 1]),
    "rows and their count": lambda x, b: (x[b.z > 1], x[b.z > 1].sum() / len(b.x[b.z > 1])),
    "a mask of floats": lambda x, b: F.mse_loss(x[b.x > 0], b.x[b.x > 0]),
    "a mask of columns": lambda x, b: x.T[:, b.z != 2].softmax(1),
    "a selection of a selection": lambda x, b: x[b.z > 0][b.z[b.z > 0] < 4].var(0),
    "assigned": assigned,
    "positions": lambda x, b: (x[b.z.nonzero()[:, 0]], (b.x > 1).nonzero(), *torch.where(b.z > 2)),
    "subgraph": subgraph,
    "distinct": distinct,
    "repeated": lambda x, b: x.repeat_interleave(b.z, 0).mean(0),
    "a batch vector": lambda x, b: x * b.y.repeat_interleave(b.ptr.diff())[:, None],
    "a known size": lambda x, b: (
        x * b.y.repeat_interleave(b.ptr.diff(), output_size=len(x))[:, None]
    ),
    "among concatenated": among_concatenated,
    "an inferred size": lambda x, b: (
        x * utils.degree(b.edge_index.flatten(), dtype=x.dtype)[:, None]
    ),
    "a check": lambda x, b: x if (b.z >= 0).all() else -x,
}


def twins_of(function, device, **children):
    net = Net(
        lambda net, b: with_loss(function(net.lin(b.x), b, *[*net.children()][1:])), **children
    )
    return Twins(net, device, look_ahead=True)


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_is_replayed_exactly(device, name):
    twins = twins_of(SELECTIONS[name], device).run(batches(7, device, graphs=8))
    assert twins.replays >= 4


def test_dense_batches_take_a_record_for_each_largest_graph(device):
    def transformer(x, b, first, second):
        return second(first(x, b.edge_index, b.batch), b.edge_index, b.batch)

    layers = {name: pyg.GPSConv(WIDTH, pyg.GCNConv(WIDTH, WIDTH), heads=2) for name in "ab"}
    given = batches(10, device, graphs=3)
    largest = {int(batch.ptr.diff().max()) for batch in given}
    twins = twins_of(transformer, device, **layers).run(given * 2)
    records = twins.ours.step._records
    assert len(records) == len(largest) > 1
    assert twins.replays == 20 - 1 - len(records)
    assert {len(record.guards) for record in records} == {2}  # for both layers


def test_counts_far_from_the_recorded_one_are_not_replayed_with_it(device):
    given = batches(9, device, graphs=30)
    for batch, kept in zip(given, [60, 60, 0, 1, 2, 200, 61, 0, 1], strict=True):
        batch.z = (torch.arange(batch.num_nodes, device=device) < kept).long()

    def guarded(x, b):
        rows = x[b.z > 0]
        return rows.std(0) if len(rows) > 1 else x.mean(0) + rows.sum(0)

    twins = twins_of(guarded, device).run(given)
    assert twins.replays == 3


def test_a_full_batchs_mask_may_be_drawn_anew_in_place(device):
    data = graph(60, torch.Generator().manual_seed(0)).to(device)
    data.mask = data.z > 1
    net = Net(lambda net, data: net.lin(data.x)[data.mask].square().mean())
    twins = Twins(net, device, look_ahead=True)
    for _ in range(7):
        data.mask.bernoulli_(0.5)
        twins(data)
    assert twins.replays >= 4


REFUSED = {
    "the model's output": lambda x, b: x[x[:, 0] > 0],
    "a draw": lambda x, b: x + 0 * x[torch.rand(len(x), device=x.device) > 0.5].sum(),
    "a float": lambda x, b: x * b.y.sum().item(),
    "a prediction": lambda x, b: x * int((x.argmax(1) == b.z).sum()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_arguments_alone_do_not_decide_is_refused(device, name, lenient):
    with pytest.warns(gnnlayers.FallbackWarning, match=r"(the data|the host): aten"):
        assert twins_of(REFUSED[name], device).run(batches(4, device)).replays == 0


def test_a_count_that_the_step_changes_is_not_read_ahead(device, lenient):
    model, seen = nn.Linear(2, 2).to(device), torch.zeros(3, dtype=torch.long, device=device)

    @gnnlayers.capture(model, pad=True, look_ahead=True)
    def step(x, seen):
        return model(x).detach() * int(seen.add_(1).max())

    with pytest.warns(gnnlayers.FallbackWarning, match="on the host"):
        [step(torch.ones(3, 2, device=device), seen) for _ in range(4)]
    assert (seen.tolist(), replays(step)) == ([4] * 3, 0)


def test_a_mask_that_keeps_every_row_needs_no_option(device):
    def labeled(net, b):
        out, known = pyg.global_add_pool(net.lin(b.x), b.batch)[:, 0], b.y == b.y
        return F.mse_loss(out[known], b.y[known])

    assert Twins(Net(labeled), device).run(batches(4, device)).replays == 2
