"""The loaders' batches, and how they work with PyG, workers, Lightning and `capture`."""

import inspect
import pickle

import pytest
import torch
import torch_geometric.loader as pyg_loader
from torch.nn import functional as F
from torch_geometric import nn as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NumNeighbors
from torch_geometric.utils import trim_to_layer

import gnnlayers
from gnnlayers.loader import LinkNeighborLoader, NeighborLoader, NeighborSampler

from steps import WIDTH, Net, Twins
from support import assert_identical, assert_near, native_calls, tracked

RATES, RATED = ("user", "rates", "item"), ("item", "rev_rates", "user")
FOLLOWS = "user", "follows", "user"


def plain(nodes=30, edges=150):
    return Data(
        x=torch.randn(nodes, WIDTH, dtype=torch.float64),
        edge_index=torch.randint(nodes, (2, edges)),
        edge_attr=torch.randn(edges, 2),
        y=torch.randint(3, (nodes,)),
        time=torch.randint(9, (nodes,)),
    )


def typed(users=20, items=12, edges=90):
    data = HeteroData(name="shop", scale=torch.ones(1))
    for key, count in (("user", users), ("item", items)):
        data[key].x = torch.randn(count, WIDTH, dtype=torch.float64)
        data[key].time = torch.randint(9, (count,))
    rates = torch.stack([torch.randint(count, (edges,)) for count in (users, items)])
    data[RATED].edge_index, data[RATES].edge_index = rates.flip(0), rates
    data[RATES].stars = torch.randint(5, (edges,))
    data[FOLLOWS].edge_index = torch.randint(users, (2, edges))
    return data


def assert_same(batch, expected):
    assert type(batch) is type(expected)
    for own, other in zip(batch.stores, expected.stores, strict=True):
        assert (own._key, sorted(own)) == (other._key, sorted(other))
        for name, value in own.items():
            if isinstance(value, torch.Tensor):
                assert_identical(value.cpu(), other[name].cpu())
            else:
                assert value == other[name]


def epoch(loader):
    torch.manual_seed(5)
    return list(loader)


def assert_same_epochs(loader, expected):
    for batch, other in zip(epoch(loader), epoch(expected), strict=True):
        assert_same(batch, other)


def devices(batch):
    values = [value for store in batch.stores for value in store.values()]
    return {value.device.type for value in values if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("ours", [NeighborLoader, LinkNeighborLoader])
def test_the_signatures_are_pygs(ours):
    def positional(loader):
        found = inspect.signature(loader).parameters.values()
        return [(p.name, p.default) for p in found if p.kind != p.KEYWORD_ONLY]

    assert positional(ours) == positional(getattr(pyg_loader, ours.__name__))


OPTIONS = [{}, {"time_attr": "time"}, {"subgraph_type": "bidirectional"}, {"directed": False}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("make", [plain, typed])
def test_a_batch_is_what_pyg_makes_of_the_sample(device, make, options):
    data, mask = make(), torch.arange(30) % 3 > 0
    seeds = ("item", mask[:12]) if make is typed else mask
    data.stores[-1].edge_rank = torch.arange(data.stores[-1].num_edges)
    data.node_stores[0].num_nodes = data.node_stores[0].num_nodes
    data.node_stores[0].codes = torch.arange(data.node_stores[0].num_nodes).numpy()
    loader = NeighborLoader(
        data, [3, 2], seeds, batch_size=7, shuffle=True, device=device, **options
    )
    stock = pyg_loader.NodeLoader(data, loader.node_sampler, seeds, batch_size=7, shuffle=True)
    assert_same_epochs(loader, stock)
    assert devices(next(iter(loader))) == {device}


@pytest.mark.parametrize("negatives", [None, ("binary", 1.5), ("triplet", 2)], ids=str)
@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize("edge_type", [None, RATES, RATED, FOLLOWS], ids=str)
def test_a_batch_of_pairs(device, edge_type, is_timed, negatives):
    data = typed() if edge_type else plain()
    pairs = (data[edge_type] if edge_type else data).edge_index[:, :9]
    given = {
        "edge_label_index": (edge_type, pairs) if edge_type else pairs,
        "edge_label": torch.arange(9) if negatives is None else None,
        "edge_label_time": torch.arange(9) if is_timed else None,
        "neg_sampling": negatives,
        "batch_size": 5,
    }
    time_attr = "time" if is_timed else None
    loader = LinkNeighborLoader(data, [3, 2], time_attr=time_attr, device=device, **given)
    assert_same_epochs(loader, pyg_loader.LinkLoader(data, loader.link_sampler, **given))

    batch = next(iter(loader))
    source, own, target = [batch] * 3
    if edge_type:
        source, own, target = batch[edge_type[0]], batch[edge_type], batch[edge_type[2]]
    if negatives and negatives[0] == "triplet":
        index = source.src_index, target.dst_pos_index
        assert target.dst_neg_index.shape == (5, 2)
    else:
        index = own.edge_label_index[:, :5]
        assert own.edge_label.tolist() == ([1] * 5 + [0] * 8 if negatives else [0, 1, 2, 3, 4])
    assert [source.n_id[index[0]].tolist(), target.n_id[index[1]].tolist()] == pairs[:, :5].tolist()
    assert devices(batch) == {device}


def test_trimming_and_layerwise_inference_give_the_whole_graphs_result(device):
    data = plain().to(device)
    model = gnnlayers.accelerate(pyg.GraphSAGE(WIDTH, 8, 2)).to(device, torch.float64).eval()
    expected = tracked(model, data.x, data.edge_index)
    outs = []
    for batch in NeighborLoader(data, [-1, -1], batch_size=8):
        hops = batch.num_sampled_nodes, batch.num_sampled_edges
        out = model(batch.x, batch.edge_index, None, None, None, None, *hops)
        outs.append(out[: batch.batch_size])
    assert_near(torch.cat(outs), expected)
    out = model.inference(NeighborLoader(data, [-1], batch_size=8), device)
    assert_near(out.to(device), expected)


def test_typed_layers_can_be_trimmed(device):
    data = typed().to(device)
    convs = [pyg.HeteroConv({k: pyg.SAGEConv(WIDTH, WIDTH) for k in data.edge_types}) for _ in "12"]
    batch = next(iter(NeighborLoader(data, [-1, -1], "item", batch_size=2)))
    hops = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
    whole, x, edges = data.x_dict, batch.x_dict, batch.edge_index_dict
    for layer, conv in enumerate(convs):
        x, edges, _ = trim_to_layer(layer, *hops, x, edges)
        x, whole = conv.to(device, torch.float64)(x, edges), conv(whole, data.edge_index_dict)
    assert len(x["item"]) == 2 < len(batch["item"].x)
    torch.testing.assert_close(x["item"], whole["item"][:2])


def test_a_layer_does_not_check_a_batchs_edges_unless_they_are_edited(device):
    conv = gnnlayers.nn.SAGEConv(WIDTH, 2).to(device, torch.float64)
    loader = NeighborLoader(plain(), [3, 3], batch_size=8, device=device)
    batch, edited = loader(range(8)), loader(range(8))
    assert gnnlayers.graph.as_csr("", batch.edge_index, batch.size(), batch.x.device, "").ordered
    assert_near(conv(batch.x, batch.edge_index), tracked(conv, batch.x, batch.edge_index.clone()))
    edited.edge_index[1, 0] = 999
    with pytest.raises(ValueError, match="must lie in"):
        conv(edited.x, edited.edge_index)


def test_attributes_are_read_for_each_batch_and_the_data_is_left_alone():
    data = plain()
    loader = NeighborLoader(data, [2], transform=lambda batch: (batch.n_id, batch.y, "x" in batch))
    data.y, data.num_nodes, data.n_id = -torch.arange(30), 30, torch.arange(30) + 100
    del data.x
    n_id, y, has_x = loader([7])
    assert (n_id[0], y[0], has_x) == (107, -7, False)
    assert sorted(data.keys()) == ["edge_attr", "edge_index", "n_id", "num_nodes", "time", "y"]


def test_a_transformed_sample_is_not_trusted():
    def turned(out):
        out.row, out.col = out.col, out.row
        return out

    data = plain()
    batch = NeighborLoader(data, [3], transform_sampler_output=turned)([0, 1])
    assert batch.n_id[batch.edge_index].equal(data.edge_index[:, batch.e_id].flip(0))
    assert not gnnlayers.graph.as_csr(
        "", batch.edge_index, batch.size(), batch.x.device, ""
    ).ordered


def test_graphs_without_edges_and_samples_without_hops(device):
    empty = Data(torch.eye(3), torch.empty(2, 0, dtype=torch.long), weight=torch.empty(0))
    batch = NeighborLoader(empty, [2, -1], weight_attr="weight", device=device)([2, 0])
    assert (batch.num_sampled_nodes, batch.edge_index.shape) == ([2, 0, 0], (2, 0))
    batch = NeighborLoader(plain(), [], device=device)([4])
    assert (batch.n_id.tolist(), batch.num_sampled_edges) == ([4], [])
    counts = NumNeighbors({RATES: [0]}, default=[-1])
    batch = NeighborLoader(typed(), counts, "item", device=device)([4])
    assert (batch.num_edges, batch["user"].x.shape) == (0, (0, WIDTH))


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
@pytest.mark.parametrize("filter_per_worker", [True, False])
def test_workers(device, filter_per_worker):
    data, given = typed(), {"batch_size": 45, "hide_supervised_edges": True, "device": device}
    in_workers = {"num_workers": 2, "filter_per_worker": filter_per_worker}
    loader = LinkNeighborLoader(data, [-1, -1], RATES, **in_workers, **given)
    assert_same_epochs(loader, LinkNeighborLoader(data, [-1, -1], RATES, **given))
    if filter_per_worker:
        loader = NeighborLoader(
            plain(), [2, 2], [0] * 16, batch_size=8, device=device, **in_workers
        )
        first, second = loader
        assert not first.e_id.equal(second.e_id)
        assert devices(first) == {device}


def test_a_loader_can_be_pickled_as_for_a_spawned_worker():
    loader = LinkNeighborLoader(typed(), [2], RATES, batch_size=45, hide_supervised_edges=True)
    assert_same_epochs(pickle.loads(pickle.dumps(loader)), loader)


def test_loaders_share_their_sorted_edges():
    first = NeighborLoader(data := plain(), [2], time_attr="time")
    with native_calls("sort") as calls:
        second = NeighborLoader(data, [3], time_attr="time", neighbor_sampler=first.node_sampler)
    assert not calls
    assert_same_epochs(second, NeighborLoader(data, [3], time_attr="time"))
    with pytest.raises(ValueError, match=r"neighbor_sampler has .*time_attr='time'"):
        NeighborLoader(data, [3], neighbor_sampler=first.node_sampler)
    with pytest.raises(ValueError, match="neighbor_sampler was made for other data"):
        NeighborLoader(plain(), [3], time_attr="time", neighbor_sampler=first.node_sampler)


def test_processes_divide_the_seeds_anew_each_epoch(monkeypatch):
    monkeypatch.setattr("gnnlayers._backend.modes.is_distributed", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    data, shares = plain(), []
    for rank in (0, 1):
        monkeypatch.setattr("torch.distributed.get_rank", lambda rank=rank: rank)
        loader = NeighborLoader(data, [2], range(29), batch_size=4, shuffle=True, distributed=True)
        shares.append([torch.cat([batch.input_id for batch in loader]).tolist() for _ in "12"])
    for first, second in zip(*shares, strict=True):
        assert (len(first), len(second), {*first, *second}) == (15, 15, {*range(29)})
    assert shares[0][0] != shares[0][1]


def test_lightning_keeps_every_option_when_it_divides_the_seeds():
    from lightning.pytorch.utilities.data import _update_dataloader

    data = typed()
    given = {"time_attr": "time", "temporal_strategy": "last", "replace": True}
    pairs = {"edge_label": torch.arange(90), "edge_label_time": torch.arange(90) % 9}
    pairs |= {"neg_sampling": "binary", "hide_supervised_edges": True}
    for kind, seeds, own in ((NeighborLoader, "user", {}), (LinkNeighborLoader, RATES, pairs)):
        loader = kind(data, [2, 2], seeds, batch_size=5, **given, **own)
        share = torch.utils.data.DistributedSampler(loader.dataset, 2, 1)
        expected = kind(data, [2, 2], seeds, batch_size=5, sampler=share, **given, **own)
        assert_same_epochs(_update_dataloader(loader, share), expected)


def node_model():
    def forward(net, b):
        x = net.last(net.norm(net.first(b.x, b.edge_index)).relu(), b.edge_index)
        return F.cross_entropy(x[: b.batch_size], b.y[: b.batch_size])

    convs = {"first": pyg.SAGEConv(WIDTH, WIDTH), "last": pyg.GATConv(WIDTH, 3)}
    return Net(forward, norm=torch.nn.BatchNorm1d(WIDTH), **convs)


def link_model():
    def forward(net, b):
        x, (source, target) = net.conv(b.x_dict, b.edge_index_dict), b[RATES].edge_label_index
        scores = (x["user"][source] * x["item"][target]).sum(1)
        return F.binary_cross_entropy_with_logits(scores, b[RATES].edge_label.double())

    convs = {key: pyg.SAGEConv(WIDTH, WIDTH) for key in (RATES, RATED, FOLLOWS)}
    return Net(forward, conv=pyg.HeteroConv(convs))


@pytest.mark.parametrize("kind", ["nodes", "timed nodes", "typed pairs"])
def test_sampled_steps_are_replayed(device, kind):
    given = {"batch_size": 16, "device": device}
    if kind == "typed pairs":
        data, model = typed(300, 200, 1500), link_model()
        given |= {"neg_sampling": "binary", "hide_supervised_edges": True}
        loader = LinkNeighborLoader(data, [3, 3], (RATES, data[RATES].edge_index[:, :160]), **given)
    else:
        time_attr, model = "time" if kind == "timed nodes" else None, node_model()
        loader = NeighborLoader(plain(160, 1500), [3, 3], time_attr=time_attr, **given)
    assert Twins(model, device).run(list(loader)).replays >= 5


def test_a_step_that_trims_is_not_replayed(device):
    model = pyg.GraphSAGE(WIDTH, 4, 2).to(device, torch.float64)

    @gnnlayers.capture(model, pad=True)
    def step(b):
        hops = b.num_sampled_nodes, b.num_sampled_edges
        return model(b.x, b.edge_index, None, None, None, None, *hops)[: b.batch_size]

    loader = NeighborLoader(plain(160, 1500), [3, 3], batch_size=16, device=device)
    with torch.no_grad(), pytest.raises(gnnlayers.FallbackError, match="capture would leave"):
        [*map(step, loader)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": (None, None)}, "data must be a Data or a HeteroData"),
        ({"data": Data(torch.eye(2), adj_t=torch.eye(2))}, "edge_index is needed in place of adj"),
        ({"data": Data(torch.eye(2), torch.tensor([[0], [2]]))}, r"edge_index\[1\] must lie in"),
        ({"data": Data(torch.eye(2), torch.ones(2, 1))}, "data.edge_index must hold integers"),
        ({"data": Data(edge_index=torch.tensor([[0], [2**30]]))}, "set data.num_nodes"),
        ({"data": Data(num_nodes=2**31)}, "data may have at most"),
        ({"num_neighbors": 5}, "num_neighbors must list counts"),
        ({"num_neighbors": [-2]}, "num_neighbors must list counts"),
        ({"num_neighbors": {RATES: [2]}}, "num_neighbors must list counts"),
        ({"num_neighbors": [2**40], "replace": True}, "num_neighbors gives a batch more than"),
        ({"input_nodes": torch.tensor([30])}, r"input_nodes must lie in \[0, 30\)"),
        ({"input_nodes": torch.ones(3).bool()}, r"input_nodes must have shape \[30\]"),
        ({"input_nodes": torch.ones(3)}, "input_nodes must hold integers"),
        ({"input_nodes": "user"}, "input_nodes must be ids or a mask"),
        ({"input_time": torch.ones(30)}, "'time_attr' is not set"),
        ({"input_time": torch.ones(3), "time_attr": "time"}, "input_time must have shape"),
        ({"input_time": torch.zeros(30) / 0, "time_attr": "time"}, "input_time must not hold NaN"),
        ({"time_attr": "date"}, "time_attr must name an attribute"),
        ({"time_attr": "x"}, r"data.x must have shape \[30\]"),
        ({"time_attr": "edge_sign"}, "input_time is needed"),
        ({"weight_attr": "mass"}, "weight_attr must name an attribute"),
        ({"weight_attr": "edge_sign"}, "data.edge_sign must be finite and not negative"),
        ({"temporal_strategy": "first"}, "temporal_strategy must be one of"),
        ({"temporal_strategy": "last"}, "needs time_attr"),
        ({"temporal_strategy": "last", "time_attr": "time", "weight_attr": "w"}, "weight_attr"),
        ({"subgraph_type": "whole"}, "subgraph_type must be one of"),
        ({"subgraph_type": "induced", "time_attr": "time"}, "'induced' cannot go with"),
        ({"neighbor_sampler": NeighborSampler(plain(), [1])}, "neighbor_sampler must be"),
        ({"distributed": True}, "distributed needs a process group"),
        ({"distributed": True, "sampler": [0]}, "distributed cannot go with sampler"),
        ({"batch_size": None}, "batch_size must be a number"),
        ({"device": "gpu"}, "device must be a device"),
        ({"data": typed()}, "input_nodes must be one of the node types"),
        ({"data": typed(), "num_neighbors": {RATES: [2]}}, "num_neighbors does not fit data"),
    ],
)
@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
def test_bad_input(change, message):
    data = plain()
    data.edge_sign = -torch.ones(150)
    with pytest.raises((TypeError, ValueError), match=message):
        next(iter(NeighborLoader(**{"data": data, "num_neighbors": [2]} | change)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_label_index": None}, "edge_label_index must be an edge type"),
        ({"edge_label_index": ("user", "sells", "item")}, "edge_label_index must be an edge type"),
        ({"edge_label_index": (RATES, torch.tensor([[0], [12]]))}, r"index\[1\] must lie in"),
        ({"edge_label": torch.ones(3)}, r"edge_label must have shape \[90\]"),
        ({"edge_label_time": torch.ones(3), "time_attr": "time"}, "edge_label_time must have"),
        ({"time_attr": "time"}, "'edge_label_time' is not set"),
        ({"neg_sampling": "pairs"}, "neg_sampling is not valid"),
        ({"neg_sampling": "binary", "neg_sampling_ratio": 1}, "neg_sampling_ratio cannot go"),
    ],
)
def test_bad_pairs(change, message):
    with pytest.raises(ValueError, match=message):
        LinkNeighborLoader(typed(), [2], **{"edge_label_index": RATES} | change)
