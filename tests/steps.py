"""For the tests of `capture`: small graphs, and a model that trains beside its uncaptured twin."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data

import gnnlayers

WIDTH = 6


def graph(nodes, generator, dtype=torch.float64):
    edges = 2 * nodes + int(torch.randint(3, (), generator=generator)) if nodes > 1 else 0
    source = torch.randint(max(nodes, 1), (edges,), generator=generator)
    target = (source + torch.randint(1, max(nodes, 2), (edges,), generator=generator)) % max(
        nodes, 1
    )

    def floats(*shape):
        return torch.randn(*shape, generator=generator, dtype=dtype)

    return Data(
        x=floats(nodes, WIDTH),
        pos=floats(nodes, 3),
        z=torch.randint(5, (nodes,), generator=generator),
        edge_index=torch.stack([source, target]),
        edge_attr=floats(edges, WIDTH),
        edge_type=torch.randint(3, (edges,), generator=generator),
        y=floats(1),
    )


def batches(count, device, graphs=5, nodes=(7, 12), seed=1, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randint(*nodes, (count, graphs), generator=generator).tolist()
    made = [[graph(size, generator, dtype) for size in row] for row in sizes]
    return [Batch.from_data_list(row).to(device) for row in made]


def replays(step):
    return sum(record.replays for record in step._records)


def training_step(model, optimizer):
    """Of a model that gives its loss, or a tuple that begins with it."""

    def step(batch):
        optimizer.zero_grad()
        out = model(batch)
        (out[0] if isinstance(out, tuple) else out).backward()
        optimizer.step()
        return out

    return step


def with_loss(outs):
    outs = outs if isinstance(outs, tuple) else (outs,)
    tracked = [out for out in outs if getattr(out, "requires_grad", False)]
    return sum((out + 0.3).sin().sum() for out in tracked) / 50, *outs


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.003, momentum=0.5)


class Side:
    def __init__(self, model, make_step, make_optimizer):
        self.model, self.optimizer = model, make_optimizer(model.parameters())
        self.step = make_step(model, self.optimizer)


class Twins:
    """A call steps a model on PyG's layers and an accelerated, captured copy, and compares them."""

    def __init__(
        self,
        model,
        device,
        make_step=training_step,
        optimizer=sgd,
        tolerance=1e-8,
        ours=True,
        **options,
    ):
        model = model.to(device)
        self.plain = Side(copy.deepcopy(model), make_step, optimizer)
        self.ours = Side(gnnlayers.accelerate(model) if ours else model, make_step, optimizer)
        self.ours.step = gnnlayers.capture(model, self.ours.optimizer, pad=True, **options)(
            self.ours.step
        )
        self.close = {"rtol": tolerance, "atol": tolerance}

    def __iter__(self):
        return iter((self.plain, self.ours))

    def __call__(self, *arguments):
        expected = self.plain.step(*copy.deepcopy(arguments))
        found = self.ours.step(*arguments)
        torch.testing.assert_close(found, expected, **self.close)
        states = [side.model.state_dict() for side in self]
        torch.testing.assert_close(states[1], states[0], **self.close)
        grads = [{name: p.grad for name, p in side.model.named_parameters()} for side in self]
        torch.testing.assert_close(grads[1], grads[0], **self.close)
        return found

    def run(self, given):
        for batch in given:
            self(batch)
        return self

    @property
    def replays(self):
        return replays(self.ours.step)


class Net(torch.nn.Module):
    """`function(self, batch)` with these children, in float64."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in {"lin": torch.nn.Linear(WIDTH, WIDTH), **children}.items():
            setattr(self, name, child)
        self.double()

    def forward(self, batch):
        return self.function(self, batch)


SCALE = 1.0


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.conv, self.norm = pyg.GCNConv(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.head, self.dropout, self.gain = nn.Linear(WIDTH, 1), dropout, 1.0
        self.double()

    def predict(self, batch):
        x = batch.x + self.norm(self.conv(batch.x, batch.edge_index)).relu()
        x = F.dropout(x, self.dropout, self.training) * self.gain * SCALE
        return self.head(pyg.global_mean_pool(x, batch.batch)).flatten()

    def forward(self, batch):
        return F.mse_loss(self.predict(batch), batch.y)
