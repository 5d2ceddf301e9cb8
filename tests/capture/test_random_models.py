"""Seeded random models, on batches whose sizes wander, follow PyG step by step."""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric import nn as pyg
from torch_geometric import utils

from steps import WIDTH, Net, Twins, batches

C = WIDTH


def gated(x, other, b):
    gate = (x[b.edge_index[0]] + other[b.edge_index[1]] + b.edge_attr).sigmoid()
    return utils.scatter(gate, b.edge_index[1], 0, len(x), "mean")


def edited(x, other, b):
    out = x * 1
    out += other
    out[:, :2] *= 0.5
    return out.index_add_(0, b.edge_index[0], b.edge_attr)


# A module or None, and its call on the latest features and on earlier ones.
BLOCKS = [
    (lambda: nn.Linear(C, C), lambda f, x, other, b: f(x)),
    (lambda: nn.BatchNorm1d(C), lambda f, x, other, b: f(x)),
    (lambda: nn.BatchNorm1d(C), lambda f, x, other, b: other + f(x).relu()),
    (lambda: nn.BatchNorm1d(C), lambda f, x, other, b: f(x).relu_() + other.sin()),
    (lambda: nn.BatchNorm1d(C), lambda f, x, other, b: (y := f(x).relu()) + other + y.mean(0)),
    (lambda: nn.BatchNorm1d(C), lambda f, x, other, b: (y := f(x)).relu() + y),
    (lambda: nn.BatchNorm1d(C), lambda f, x, other, b: f(x).relu() + f(other).relu()),
    (lambda: nn.BatchNorm1d(C), lambda f, x, other, b: f(x).relu() + other[0]),
    (lambda: nn.LayerNorm(C), lambda f, x, other, b: f(x + other)),
    (lambda: pyg.GraphNorm(C), lambda f, x, other, b: f(x, b.batch)),
    (lambda: pyg.GCNConv(C, C), lambda f, x, other, b: f(x, b.edge_index)),
    (lambda: pyg.GATConv(C, C // 2, heads=2), lambda f, x, other, b: f(x, b.edge_index)),
    (lambda: pyg.SAGEConv(C, C), lambda f, x, other, b: f((x, other), b.edge_index)),
    (lambda: pyg.GINEConv(nn.Tanh()), lambda f, x, other, b: f(x, b.edge_index, b.edge_attr)),
    (lambda: pyg.GraphConv(C, C), lambda f, x, other, b: f(x, b.edge_index.flip(0))),
    (lambda: nn.Embedding(5, C), lambda f, x, other, b: x + f(b.z)),
    (nn.Identity, lambda f, x, other, b: gated(x, other, b)),
    (nn.Identity, lambda f, x, other, b: edited(x, other, b)),
    (nn.Identity, lambda f, x, other, b: x + pyg.global_mean_pool(other, b.batch)[b.batch]),
    (nn.Identity, lambda f, x, other, b: (x - x.mean(0)) / (other.std(0) + 1)),
    (nn.Identity, lambda f, x, other, b: x * other.softmax(0) * len(x)),
    (nn.Identity, lambda f, x, other, b: x @ (other.T @ x).tanh() / C),
    (nn.Identity, lambda f, x, other, b: torch.cat([x[1:], other[1:4]]).mean(0) + x.clone()),
    (nn.Identity, lambda f, x, other, b: utils.softmax(x, b.batch) + other.detach()),
]
LOSSES = [
    lambda x, b: F.mse_loss(pyg.global_add_pool(x, b.batch).mean(1), b.y),
    lambda x, b: F.cross_entropy(x, b.z),
    lambda x, b: F.smooth_l1_loss(x[b.edge_index[0]], b.edge_attr),
    lambda x, b: x.tanh().sum() / b.num_edges,
]


def random_model(rng):
    blocks, loss = rng.choices(BLOCKS, k=rng.randint(2, 7)), rng.choice(LOSSES)
    earlier = [rng.randint(0, depth) for depth in range(len(blocks))]

    def forward(net, b):
        states = [net.lin(b.x)]
        for module, (_, call), other in zip(net.blocks, blocks, earlier, strict=True):
            states.append(call(module, states[-1], states[other], b))
        return loss(states[-1].asinh(), b), states[-1]

    return Net(forward, blocks=nn.ModuleList(make() for make, _ in blocks))


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(20 * metafunc.config.getoption("draws")))


def test_a_random_model_follows_pyg(device, seed):
    rng = random.Random(seed)
    given = [
        *batches(4, device, rng.randint(2, 6), seed=seed),
        *batches(4, device, 4, nodes=(1, rng.randint(8, 25)), seed=seed),
    ]
    twins = Twins(random_model(rng), device, tolerance=1e-6)
    assert twins.run(given).replays >= 1
