"""Each kind of op on padded rows, against the same step without padding."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric import nn as pyg
from torch_geometric import utils

import gnnlayers
from gnnlayers._capture.rules import reductions

from steps import WIDTH, Net, Twins, batches, with_loss

C = WIDTH


def with_edits(x, b):
    x = x.clone()
    x[b.z == 1] = 0.5
    x[:, 0] = x[:, 1] * 2
    x[:2] *= 3
    return x.index_add_(0, b.edge_index[1], b.edge_attr, alpha=0.5)


def with_put(x, b):
    return x.index_put((b.edge_index[0], b.edge_type), b.edge_attr[:, 0] * x[0, 0], accumulate=True)


def with_loops(x, b):
    edge_index, weight = utils.add_self_loops(b.edge_index, b.edge_attr[:, 0], num_nodes=len(x))
    messages = x[edge_index[0]] * weight[:, None]
    return utils.scatter(messages, edge_index[1], 0, len(x)), messages, messages.mean(0)


def without_loops(x, b):
    weight = x[b.edge_index[0], 0].sigmoid()
    _, kept = utils.remove_self_loops(b.edge_index, weight)
    edge_index, filled = utils.add_remaining_self_loops(b.edge_index, weight, num_nodes=len(x))
    own = weight[b.edge_index[1] == b.edge_index[0]]
    return kept, kept.mean(), own.sum(), utils.scatter(filled, edge_index[1], 0, len(x))


def attention_in_graphs(x, b):
    scores = (x @ x.T).masked_fill(b.batch[:, None] != b.batch, -math.inf)
    return scores.softmax(-1) @ x


def both_ways(x, b):
    ends = torch.cat([b.edge_index, b.edge_index.flip(0)], dim=1)
    return x.new_zeros(x.shape).index_add(0, ends[1], x.index_select(0, ends[0]))


# Each takes the nodes' differentiable features, and the batch.
OPS = {
    "sum": lambda x, b: (x.sum(), x.sum(0), x.sum(1), x.nansum(0), b.z.sum()),
    "mean": lambda x, b: (x.mean(), x.mean(0, keepdim=True), x.T.mean(1), x.mean(1)),
    "extremes": lambda x, b: (x.max(), x.amin(0), *x.max(0), x.argmin(), x.max(x.cos()), b.z.min()),
    "logic": lambda x, b: (x * (x > 9).any() + x * (x > -9).all(0), x.count_nonzero()),
    "variance": lambda x, b: (x.var(0), x.std(0, correction=0), *torch.var_mean(x[:, 0])),
    "norms": lambda x, b: (x.norm(), x.norm(1, dim=0), F.normalize(x), x.logsumexp(0)),
    "softmax": lambda x, b: (x.softmax(0), x.log_softmax(0), x.softmax(1)),
    "sizes": lambda x, b: (
        x.sum(0) / b.num_nodes,
        x / math.sqrt(len(x)),
        x * b.num_edges / (len(x) - 1),
        x.sum() / x.numel(),
        b.num_nodes,
    ),
    "products": lambda x, b: (
        x.T @ x,
        x[:, 0] @ x,
        x[:, 0] @ x[:, 1],
        torch.einsum("ni,nj->ij", x, b.pos),
    ),
    "pairs": attention_in_graphs,
    "views": lambda x, b: (
        x.view(-1, 2).mean(0),
        x.flatten().view(-1, 3, 2),
        x[:, :4].T.flatten().mean(),
    ),
    "slices": lambda x, b: (
        x[:3],
        x[2],
        x[1:] - x[:-1],
        x[:, 1:4],
        x[4:].mean(0),
        x.chunk(2, 1)[1],
    ),
    "cat": lambda x, b: (torch.cat([x, b.edge_attr]).square().mean(0), torch.cat([x, b.pos], 1)),
    "repeat": lambda x, b: (x.repeat(2, 1).mean(0), x[0].repeat(len(x), 1), torch.stack([x, x], 1)),
    "other dims": lambda x, b: (
        x.sort(1)[0],
        x.cumsum(1),
        x.topk(2)[0],
        F.glu(x),
        F.pad(x, (1, 2)),
    ),
    "running sum": lambda x, b: (x, b.z.cumsum(0)),
    "positions": lambda x, b: x * (torch.arange(len(x), device=x.device) - b.ptr[b.batch])[:, None],
    "roots": lambda x, b: (x[b.ptr[:-1]], x[b.ptr[1:] - 1], x[b.ptr[:2] - 1]),
    "gathers": lambda x, b: (
        x[b.edge_index],
        x.gather(1, b.z[:, None]),
        x[b.edge_index[0], b.edge_type],
    ),
    "edits": with_edits,
    "fill": lambda x, b: x.index_fill(0, -1 - b.z, 2.0),
    "put": with_put,
    "loops": with_loops,
    "no loops": without_loops,
    "both ways": both_ways,
    "scatter": lambda x, b: tuple(
        utils.scatter(x[b.edge_index[0]], b.edge_index[1], 0, len(x), reduce)
        for reduce in ("sum", "mean", "min", "max")
    ),
    "degree": lambda x, b: x * utils.degree(b.edge_index[0], len(x), x.dtype)[:, None],
    "edge softmax": lambda x, b: utils.softmax(
        x[b.edge_index[0]], b.edge_index[1], num_nodes=len(x)
    ),
    "pooling": lambda x, b: tuple(
        getattr(pyg, f"global_{name}_pool")(x, b.batch) for name in ("add", "mean", "max")
    ),
    "graph count": lambda x, b: x + x.new_ones(b.batch[-1].item() + 1, C).cumsum(0)[b.batch],
    "unsafe padding": lambda x, b: (x[b.edge_index[0]] - x[b.edge_index[1]]).norm(dim=1).log(),
    "regression": lambda x, b: tuple(
        loss(x, b.x, reduction=reduction)
        for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
        for reduction in ("mean", "sum")
    ),
    "binary": lambda x, b: (
        F.binary_cross_entropy(x.sigmoid(), b.x.sigmoid()),
        F.binary_cross_entropy_with_logits(x, b.x.sigmoid()),
        F.kl_div(x.log_softmax(1), b.x.softmax(1), reduction="batchmean"),
    ),
    "classes": lambda x, b: (
        F.cross_entropy(x, b.z),
        F.cross_entropy(x, b.z, x.new_tensor([1, 2, 3, 4, 5, 6]), ignore_index=2),
        F.cross_entropy(x, b.z, label_smoothing=0.1),
        (x.argmax(1) == b.z).double().mean(),
    ),
    "activations": lambda x, b: tuple(
        f(x) for f in (F.gelu, F.silu, F.elu, F.leaky_relu, F.softplus, F.logsigmoid, F.hardtanh)
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_padding_reaches_no_number(device, name):
    net = Net(lambda net, b: with_loss(OPS[name](net.lin(b.x), b)))
    assert Twins(net, device).run(batches(5, device)).replays == 3


def mlp(width=C):
    return nn.Sequential(nn.Linear(width, C), nn.BatchNorm1d(C), nn.ReLU(), nn.Linear(C, C))


def on_edges(layer, x, b):
    return layer(x, b.edge_index)


def with_features(layer, x, b):
    return layer(x, b.edge_index, b.edge_attr)


def by_graph(layer, x, b):
    return layer(x, b.batch)


def alone(layer, x, b):
    return layer(x)


LAYERS = {
    "GCN": (lambda: pyg.GCNConv(C, C), on_edges),
    "weighted GCN": (
        lambda: pyg.GCNConv(C, C),
        lambda f, x, b: f(x, b.edge_index, b.edge_attr[:, 0].abs()),
    ),
    "SAGE": (lambda: pyg.SAGEConv(C, C, aggr="max"), on_edges),
    "GIN": (lambda: pyg.GINConv(mlp(), train_eps=True), on_edges),
    "GINE": (lambda: pyg.GINEConv(mlp(), edge_dim=C), with_features),
    "GAT": (lambda: pyg.GATConv(C, 4, heads=2), on_edges),
    "GAT with edges": (lambda: pyg.GATConv(C, 3, heads=2, edge_dim=C), with_features),
    "GATv2": (lambda: pyg.GATv2Conv(C, 4, heads=2, edge_dim=C), with_features),
    "Transformer": (lambda: pyg.TransformerConv(C, 4, heads=2, edge_dim=C), with_features),
    "GraphConv": (lambda: pyg.GraphConv(C, C, aggr="mean"), on_edges),
    "ResGated": (lambda: pyg.ResGatedGraphConv(C, C), on_edges),
    "CGConv": (lambda: pyg.CGConv(C, C, batch_norm=True), with_features),
    "GEN": (lambda: pyg.GENConv(C, C, learn_t=True), with_features),
    "APPNP": (lambda: pyg.APPNP(2, 0.1), on_edges),
    "FeaSt": (lambda: pyg.FeaStConv(C, C, heads=3), on_edges),
    "AGNN": (lambda: pyg.AGNNConv(), on_edges),
    "EdgeConv": (lambda: pyg.EdgeConv(mlp(2 * C)), on_edges),
    "NNConv": (lambda: pyg.NNConv(C, C, nn.Linear(C, C * C)), with_features),
    "GatedGraph": (lambda: pyg.GatedGraphConv(C, 2), on_edges),
    "PNA": (
        lambda: pyg.PNAConv(
            C, C, ["mean", "max", "std"], ["identity", "attenuation"], torch.ones(5), C
        ),
        with_features,
    ),
    "attention pooling": (lambda: pyg.AttentionalAggregation(nn.Linear(C, 1)), by_graph),
    "Set2Set": (lambda: pyg.Set2Set(C, 2), by_graph),
    "GraphNorm": (lambda: pyg.GraphNorm(C), by_graph),
    "InstanceNorm": (lambda: pyg.InstanceNorm(C, affine=True), by_graph),
    "graph LayerNorm": (lambda: pyg.LayerNorm(C), by_graph),
    "PairNorm": (lambda: pyg.PairNorm(), by_graph),
    "GraphSizeNorm": (lambda: pyg.GraphSizeNorm(), by_graph),
    "BatchNorm": (lambda: nn.BatchNorm1d(C, affine=False, track_running_stats=False), alone),
    "frozen BatchNorm": (lambda: nn.BatchNorm1d(C).eval(), alone),
    "LayerNorm": (lambda: nn.LayerNorm(C), alone),
    "RMSNorm": (lambda: nn.RMSNorm(C), alone),
    "PReLU": (lambda: nn.PReLU(C), alone),
    "small table": (lambda: nn.Embedding(5, C, padding_idx=1), lambda f, x, b: x * f(b.z)),
    "large table": (lambda: nn.Embedding(400, C), lambda f, x, b: x * f(b.z * 70)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_follow_pyg(device, name):
    make, call = LAYERS[name]
    net = Net(lambda net, b: with_loss(call(net.layer, net.lin(b.x), b)), layer=make())
    assert Twins(net, device, tolerance=1e-7).run(batches(4, device)).replays == 2


@pytest.mark.parametrize("norm", [nn.Identity, nn.LayerNorm, nn.BatchNorm1d])
def test_a_loss_on_forces(device, norm):
    def forces(net, b):
        pos, (source, target) = b.pos.requires_grad_(), b.edge_index
        weight = (pos[source] - pos[target]).norm(dim=1, keepdim=True).reciprocal()
        x = utils.scatter(net.lin(b.x)[source] * weight, target, 0, b.num_nodes)
        x = net.conv(F.silu(net.norm(x)), b.edge_index)
        energy = pyg.global_add_pool(x.tanh().sum(1), b.batch)
        (force,) = torch.autograd.grad(energy.sum(), pos, create_graph=True)
        return F.l1_loss(energy, b.y) + F.mse_loss(force, b.x[:, :3]), force

    net = Net(forces, conv=pyg.SAGEConv(C, C), norm=norm(C))
    assert Twins(net, device).run(batches(4, device)).replays == 2


def test_a_batch_with_a_loop_is_not_replayed_as_one_without(device, lenient):
    given = batches(5, device)
    given[3].edge_index[1, 7] = given[3].edge_index[0, 7]
    twins = Twins(Net(lambda net, b: with_loss(without_loops(net.lin(b.x), b))), device)
    assert twins.run(given[:3]).replays == 1
    with pytest.warns(gnnlayers.FallbackWarning, match="a shape that depends on the data"):
        twins.run(given[3:])


def test_graphs_of_one_size_may_drop_their_loops_too(device):
    (first,) = batches(1, device)
    given = [first.clone() for _ in range(4)]
    for shift, batch in enumerate(given):
        batch.edge_index = (batch.edge_index + shift) % batch.num_nodes
    net = Net(lambda net, b: with_loss(without_loops(net.lin(b.x), b)))
    assert Twins(net, device).run(given).replays == 2


def test_a_tall_product_leaves_out_the_padding(device, monkeypatch):
    monkeypatch.setattr(reductions, "_suits_our_matmul", lambda like, rows, *_: rows > 3 * C)
    net = Net(lambda net, b: with_loss((net.lin(b.x), net.lin(torch.cat([b.x, b.edge_attr])))))
    twins = Twins(net, device).run(batches(3, device))
    (record,) = twins.ours.step._records
    products = [c for c in record.program.tape.calls if "gnnlayers.segment_matmul.d" in str(c.op)]
    assert [call.named.get("ptr") is not None for call in products] == [True, False]


def edited_mask(x, b):
    mask = b.edge_index[0] != b.edge_index[1]
    mask &= b.edge_type > 0
    return x[b.edge_index[0, mask]]


REFUSED = {
    "`look_ahead=True` can follow.: aten.index": edited_mask,
    "a shape that depends on the data: ": lambda x, b: x[x[:, 0] > 0],
    "reads a tensor's value": lambda x, b: x * x.sum().item(),
    "reads a tensor's value|computes outside": lambda x, b: x * b.z.tolist()[0],
    "no masked form.*sort": lambda x, b: x.sort(0)[0],
    "no masked form.*flip": lambda x, b: x.flip(0) * x,
    "a position that moves.*select": lambda x, b: x[-1],
    "a position that moves.*slice": lambda x, b: x[-3:],
    "works out a number": lambda x, b: x * math.log(len(x)),
    "works out a shape": lambda x, b: x[: len(x) // 2],
    "has concatenated": lambda x, b: torch.cat([x, x[:2]])[b.edge_index[0] + 1],
    "Python numbers that change": lambda x, b: x * x.new_tensor(len(x)),
    "edits a tensor of its arguments": lambda x, b: x * b.pos.mul_(2)[:, :1],
    "a single graph|on the host|fails when padded": lambda x, b: x * b[0].y,
    "draws random numbers in Python": lambda x, b: x * (1 + 0 * __import__("random").random()),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refused_step_says_why_once_and_still_trains(device, reason, lenient):
    net = Net(lambda net, b: with_loss(REFUSED[reason](net.lin(b.x), b)))
    with pytest.warns(gnnlayers.FallbackWarning, match=reason) as caught:
        twins = Twins(net, device).run(batches(5, device))
    assert len([w for w in caught if w.category is gnnlayers.FallbackWarning]) == 1
    assert twins.replays == 0


def test_strict_raises_with_the_line(device):
    def dense_readout(net, b):
        dense, _ = utils.to_dense_batch(net.lin(b.x), b.batch)
        return dense.sum()

    line = r"test_rules.py:\d+ \(`dense, _ = utils.to_dense_batch"
    with pytest.raises(gnnlayers.FallbackError, match=line):
        Twins(Net(dense_readout), device).run(batches(2, device))
