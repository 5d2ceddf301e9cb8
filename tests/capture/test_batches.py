"""The kinds of arguments: odd batches, full graphs, sampled ones, and graphs of many types."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data, HeteroData

import gnnlayers
from gnnlayers._capture import fusion
from gnnlayers._capture import step as steps_module

from steps import WIDTH, Net, Twins, batches, graph, replays, training_step


def pooled():
    def forward(net, b):
        x = net.norm(net.conv(b.x, b.edge_index)).relu()
        return net.lin(pyg.global_add_pool(x, b.batch)).square().mean(), x

    return Net(forward, conv=pyg.SAGEConv(WIDTH, WIDTH), norm=nn.BatchNorm1d(WIDTH))


def batch_of(sizes, device):
    generator = torch.Generator().manual_seed(sum(sizes))
    return Batch.from_data_list([graph(size, generator) for size in sizes]).to(device)


def test_last_batches_and_empty_graphs(device):
    sizes = [[9, 8, 7], [9, 9, 9], [8, 1, 14], [12, 0, 12], [12, 12, 0], [8, 9], [9, 9], [1, 1, 1]]
    twins = Twins(pooled(), device).run([batch_of(each, device) for each in sizes * 2])
    assert twins.replays >= 9


def test_batch_norm_counts_live_rows_alone(device):
    norm = nn.BatchNorm1d(1).to(device)
    step = gnnlayers.capture(norm, pad=True)(torch.no_grad()(lambda x: norm(x)))
    for rows in (3, 4):
        step(torch.randn(rows, 1, device=device))
    norm.reset_running_stats()
    out = step(torch.tensor([[1.0], [3.0]], device=device))
    assert replays(step) == 1
    assert out.flatten().tolist() == pytest.approx([-1, 1], abs=1e-5)
    assert [norm.running_mean.item(), norm.running_var.item()] == pytest.approx([0.2, 1.1])
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        step(torch.tensor([[5.0]], device=device))


def test_records_stay_few_whatever_the_sizes(device, lenient):
    model = nn.Linear(2, 2).to(device)
    step = gnnlayers.capture(model, pad=True)(torch.no_grad()(lambda x: model(x).mean(0)))
    for rows in torch.randint(2, 5000, (300,)).tolist():
        x = torch.randn(rows, 2, device=device)
        torch.testing.assert_close(step(x), model(x).mean(0))
        assert len(step._records) <= steps_module._MOST_RECORDS
    assert replays(step) > 250


def test_a_batch_on_the_host_is_moved_by_the_step(device):
    def make_step(model, optimizer):
        return training_step(lambda batch: model(batch.to(device)), optimizer)

    assert Twins(pooled(), device, make_step).run(batches(5, "cpu")).replays == 3


def test_stated_sizes_and_names_may_vary(device):
    given = batches(5, device)
    for number, batch in enumerate(given):
        batch.num_nodes, batch.smiles = len(batch.x), ["C" * number] * 5
    net = Net(lambda net, b: net.lin(b.x).sum() / b.num_nodes)
    assert Twins(net, device).run(given).replays == 3
    with pytest.raises(gnnlayers.FallbackError, match="attribute smiles, which is no tensor"):
        Twins(Net(lambda net, b: net.lin(b.x).sum() * len(b.smiles[0])), device).run(given)


def test_the_devices_loader(device):
    generator = torch.Generator().manual_seed(0)
    graphs = [graph(size, generator) for size in torch.randint(5, 12, (42,)).tolist()]
    loader = gnnlayers.loader.DataLoader(graphs, batch_size=8, shuffle=True, device=device)
    assert Twins(pooled(), device).run([*loader, *loader, *loader]).replays >= 11


def test_the_devices_loader_under_inference_mode(device):
    generator, net = (
        torch.Generator().manual_seed(0),
        gnnlayers.accelerate(pooled().to(device).eval()),
    )
    graphs, step = (
        [graph(size, generator) for size in range(5, 25)],
        gnnlayers.capture(net, pad=True)(net),
    )
    with torch.inference_mode():
        for batch in gnnlayers.loader.DataLoader(graphs, batch_size=4, shuffle=True, device=device):
            torch.testing.assert_close(step(batch), net(batch))
    assert replays(step) >= 2


def test_hubs_of_every_length(device):
    """On a GPU a replay splits rows sooner than a plain call does."""

    def forward(net, b):
        x = net.sage(net.gat(net.lin(b.x), b.edge_index), b.edge_index)
        return net.gatv2(x, b.edge_index).square().mean()

    given = batches(4, device, nodes=(100, 110))
    for batch in given:
        hubs = torch.arange(6).repeat_interleave(torch.tensor([15, 16, 17, 33, 100, 300]))
        batch.edge_index[1, : len(hubs)] = batch.edge_index[0, -len(hubs) :] = hubs
    layers = {"gat": pyg.GATConv(WIDTH, WIDTH), "gatv2": pyg.GATv2Conv(WIDTH, 4, heads=2)}
    twins = Twins(Net(forward, sage=pyg.SAGEConv(WIDTH, WIDTH, "max"), **layers), device).run(given)
    (record,) = twins.ours.step._records
    assert record.replays == 2
    assert any(call.named.get("fine") for call in record.program.tape.calls) == (device == "cuda")


def test_a_sampled_batch_scores_its_seeds(device):
    def forward(net, b):
        out = net.conv(b.x, b.edge_index)[: b.batch_size]
        return F.cross_entropy(net.lin(out), b.z[: b.batch_size]), out

    generator = torch.Generator().manual_seed(0)
    given = [graph(size, generator).to(device) for size in (30, 34, 28, 40, 20, 16)]
    for number, data in enumerate(given):
        data.batch_size, data.num_sampled_nodes = 16, [16, number]
    assert Twins(Net(forward, conv=pyg.SAGEConv(WIDTH, WIDTH)), device).run(given).replays >= 3


def test_graphs_of_many_types(device):
    kinds = [("user", "buys", "item"), ("item", "like", "item")]
    convs = pyg.HeteroConv({kind: pyg.SAGEConv((WIDTH, WIDTH), WIDTH) for kind in kinds})

    def forward(net, data):
        return net.lin(net.convs(data.x_dict, data.edge_index_dict)["item"]).square().mean()

    given = [HeteroData() for _ in range(5)]
    for more, data in enumerate(given):
        data["user"].x = torch.randn(20 + more, WIDTH, dtype=torch.float64)
        data["item"].x = torch.randn(30 + 2 * more, WIDTH, dtype=torch.float64)
        for edges, kind in enumerate(kinds):
            data[kind].edge_index = torch.randint(20, (2, 50 + 9 * edges + more))
    twins = Twins(Net(forward, convs=convs), device)
    assert twins.run([data.to(device) for data in given]).replays == 3


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("passed", [True, False])
def test_a_full_batch_may_use_its_masks(device, passed, ours):
    def forward(net, data):
        out = net.gat(net.gcn(net.lin(data.x), data.edge_index).relu(), data.edge_index)
        return F.cross_entropy(out[data.mask], data.z[data.mask]) / int(data.mask.sum())

    def make_step(model, optimizer):
        step = training_step(model, optimizer)
        return step if passed else lambda: step(data)

    data = graph(40, torch.Generator().manual_seed(0)).to(device)
    data.mask, arguments = data.z > 1, [data] * passed
    net = Net(forward, gcn=pyg.GCNConv(WIDTH, WIDTH), gat=pyg.GATConv(WIDTH, WIDTH))
    twins = Twins(net, device, make_step, ours=ours)
    for _ in range(3):
        twins(*arguments)
    data.x.mul_(2)
    twins(*arguments)
    (record,) = twins.ours.step._records
    assert record.replays == 2
    assert not [call for call in record.program.tape.calls if "build_csr" in str(call.op)]


def test_a_full_batchs_masks_may_take_turns_and_its_edges_change(device):
    def make_step(model, _):
        return torch.no_grad()(lambda mask: model(data)[mask].mean())

    data = graph(40, torch.Generator().manual_seed(0)).to(device)
    net = Net(lambda net, data: net.conv(data.x, data.edge_index), conv=pyg.GCNConv(WIDTH, WIDTH))
    twins, masks = Twins(net, device, make_step), [data.z > 1, data.z < 3]
    assert twins.run(masks * 4).replays == 4
    data.edge_index[0, :5] = 0
    assert twins.run(masks * 2).replays == 2
    data.edge_index[0, :5] = 1  # which is no longer taken for a constant
    assert twins.run(masks).replays == 4


def test_the_check_finds_a_planted_leak(device, monkeypatch):
    padding = gnnlayers._capture.padding.Padding
    monkeypatch.setattr(padding, "filled", lambda self, tensor, *_: tensor)
    with pytest.raises(gnnlayers.FallbackError, match=r"gives other .* when it is padded"):
        Twins(pooled_nodes(), device).run(batches(3, device))


def pooled_nodes():
    return Net(lambda net, b: net.lin(b.x).square().sum())


def test_the_check_finds_a_kernel_that_no_mode_sees(device):
    def forward(net, b):
        copy = torch.empty_like(b.y)
        with torch.utils._python_dispatch._disable_current_modes():
            copy.copy_(b.y)
        return net.lin(b.x).sum() * copy.sum()

    with pytest.raises(gnnlayers.FallbackError, match=r"gives other .* when it is padded"):
        Twins(Net(forward), device).run(batches(3, device))


def test_a_norm_is_one_call_with_its_relu_and_residual(device):
    def forward(net, b):
        x = net.lin(b.x)
        for _ in range(2):
            x = x + net.norm(net.conv(x, b.edge_index)).relu()
        return x.square().mean()

    net = Net(forward, conv=pyg.GINConv(nn.Identity()), norm=nn.BatchNorm1d(WIDTH))
    (record,) = Twins(net, device).run(batches(3, device)).ours.step._records
    calls = record.program.tape.calls
    norms = [call.named for call in calls if call.op is fusion._BATCH_NORM]
    assert [(named["relu"], "residual" in named) for named in norms] == [(True, True)] * 2
    names = [call.op.__name__.split(".")[0] for call in calls]
    assert (names.count("build_csr"), {"relu", "threshold_backward"} & {*names}) == (1, set())


def test_an_index_out_of_range_is_an_error():
    given = batches(3, "cpu")
    twins = Twins(pooled(), "cpu").run(given)
    given[2].edge_index[0, 3] = len(given[2].x)  # a row of the padding
    with pytest.raises(IndexError, match="out of range"):
        twins.ours.step(given[2])


def test_a_step_just_runs_on_a_cpu():
    model, calls = nn.Linear(2, 2), []
    step = gnnlayers.capture(model)(lambda data: calls.append(model(data.x).sum().item()))
    for _ in range(4):
        step(Data(x=torch.ones(3, 2)))
    assert len(calls) == 4
