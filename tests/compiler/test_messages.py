"""Messages on every rung, against PyG in float64."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import scatter, softmax

from tracing import NODES, WIDTH, Layer, arguments, assert_follows_pyg


def heads(x):
    return x.view(-1, 3, WIDTH // 3)


def attention(self, i, j, e, index):
    alpha = softmax((heads(i) * heads(j + e)).sum(-1).tanh(), index, num_nodes=NODES)
    return (heads(j) * alpha.unsqueeze(-1)).view(-1, WIDTH)


def towers(self, i, j, e, index):
    joined = torch.cat([heads(i), heads(j)], -1)
    return torch.stack([F.linear(joined[:, k], self.lin.weight[:, k : k + 8]) for k in range(3)], 1)


def halves(self, i, j, e, index):
    gate, value = (i + j * self.gain).chunk(2, dim=-1)
    return torch.cat([gate.sigmoid() * value, e[:, :5], j[..., 1:]], 1)


def edited(self, i, j, e, index):
    out = i + j
    out *= e
    return F.relu(out.add_(self.gain), inplace=True)


def edited_view(self, i, j, e, index):
    out = i * j
    out[:, :3].mul_(2)
    out[:, 5] = 1
    return out


def edited_operand(self, i, j, e, index):
    own = e * 1
    out = j + own
    own.zero_()
    return out


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def without_autograd(self, i, j, e, index):
    with torch.no_grad():
        scale = (i * j).sigmoid()
    return scale * (j + e).detach() * j


# Each one's message, and its rungs.
MESSAGES = {
    "copy": (lambda s, i, j, e, _: j, "match"),
    "weighted": (lambda s, i, j, e, _: e[:, :1] * (j + e).relu(), "match"),
    "one end": (lambda s, i, j, e, _: F.normalize(s.lin(j).tanh() * s.gain), "rewrite match"),
    "difference": (lambda s, i, j, e, _: s.lin(j - i), "rewrite match"),
    "joined": (lambda s, i, j, e, _: F.silu(s.wide(torch.cat([i, j, e], 1))), "rewrite generate"),
    "map past the sum": (lambda s, i, j, e, _: s.lin(i * j), "rewrite match"),
    "gate": (lambda s, i, j, e, _: (i + j + e).sigmoid() * j * s.gain, "generate"),
    "score": (lambda s, i, j, e, _: j * F.linear((i * j).tanh(), s.gain[None]), "generate match"),
    "attention": (attention, "generate match"),
    "over heads": (
        lambda s, i, j, e, _: (heads(j) * e[:, :3, None]).sum(1),
        "rewrite match",
    ),
    "over heads, and on": (lambda s, i, j, e, _: (heads(i * j).sum(-2) * e[:, :4]).sin(), None),
    "towers": (towers, "rewrite match"),
    "halves": (halves, "rewrite match"),
    "edited": (edited, "generate"),
    "perceptron": (lambda s, i, j, e, _: s.lin((i - j + e).tanh()).tanh(), "generate split"),
    "table": (
        lambda s, i, j, e, _: j * torch.index_select(s.lin.weight, 0, (e[:, 0] > 0).long()).tanh(),
        "rewrite match",
    ),
    "unknown op": (lambda s, i, j, e, _: (i + j).cumsum(1), "match store"),
    "across edges": (lambda s, i, j, e, _: j - (i * j).mean(0), "rewrite match store"),
    "edited view": (edited_view, None),
    "edited operand": (edited_operand, None),
    "custom function": (lambda s, i, j, e, _: Doubled.apply(i * s.lin(j)) * j, None),
    "checkpoint": (
        lambda s, i, j, e, _: checkpoint(s.lin, (i * j).sin(), use_reentrant=False) * j,
        None,
    ),
    "joined comparison": (lambda s, i, j, e, _: torch.cat([j, j > i, (i * e).float()], -1), None),
    "joined floats": (lambda s, i, j, e, _: torch.cat([j, (i * e).float() * 2], -1), None),
    "joined nothing": (lambda s, i, j, e, _: s.lin(torch.cat([j, e[:, :0]], -1)), None),
    "edited detached": (lambda s, i, j, e, _: (i.detach().mul_(2) + i) * j, None),
    "edited copy": (lambda s, i, j, e, _: i.to(copy=True).mul_(2) + i, None),
    "bounds": (lambda s, i, j, e, _: torch.clamp(e, min=i, max=j), None),
    "NumPy's numbers": (
        lambda s, i, j, e, _: np.sqrt(2) / (1 + F.elu(i - j, np.float64(0.2)) ** 2),
        "generate",
    ),
    "no autograd": (without_autograd, None),
    "dropout": (lambda s, i, j, e, _: F.dropout(i + j, 0.5) * e, "match store"),
    "masks": (
        lambda s, i, j, e, _: torch.where(i > j, i, 0.3).masked_fill(e > 0, 2) * (j != 0),
        "generate",
    ),
    "its own degree": (lambda s, i, j, e, k: j / scatter(e.exp() + i * i, k, 0, NODES)[k], None),
}


@pytest.mark.parametrize("name", MESSAGES)
def test_a_message_and_its_second_derivatives(device, name):
    message, rungs = MESSAGES[name]
    route = assert_follows_pyg(Layer(message).to(device), arguments(device), order=2)
    # A GPU generates some kernels that a CPU finds among its own.
    unsure = {"match", "generate"} if device == "cuda" else set()
    assert route.rungs | unsure == set(rungs.split()) | unsure if rungs else route.names


@pytest.mark.parametrize(
    "aggr", ["mean", "min", "max", ["sum", "std", "max"], "softmax", "mul", "median"]
)
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_aggregations_and_flows(device, aggr, flow):
    layer = Layer(lambda s, i, j, e, _: (i * j + e).sin() + 1.01, aggr, flow=flow)
    assert "generate" in assert_follows_pyg(layer.to(device), arguments(device)).rungs


@pytest.mark.parametrize("width", [9, 33, 131, 260])
def test_widths_that_fill_no_lanes(device, width):
    def message(s, i, j, e, _):
        return (i + j).tanh() * e[:, :1] * s.gain + (i * j * e).sum(-1, keepdim=True)

    assert_follows_pyg(Layer(message, width=width).to(device), arguments(device, width))


@pytest.mark.parametrize(("count", "channels"), [(12, 1), (4, 3), (3, 11)])
def test_heads_that_fill_no_lanes(device, count, channels):
    def message(s, i, j, e, _):
        i, j, e = (rows.view(-1, count, channels) for rows in (i, j, e))
        return ((i + j).exp() * (i * j + e).cos().sum(-1, keepdim=True)).flatten(1)

    layer = Layer(message, ["sum", "max"], count * channels).to(device)
    assert "generate" in assert_follows_pyg(layer, arguments(device, count * channels)).rungs


UNARY = [
    *(
        torch.sin,
        torch.cos,
        torch.tanh,
        torch.sigmoid,
        torch.erf,
        torch.abs,
        torch.neg,
        torch.square,
    ),
    *(F.relu, F.silu, F.gelu, F.elu, F.softplus, F.leaky_relu, F.hardtanh, F.normalize),
    lambda x: x.tanh().exp(),
    lambda x: (x.abs() + 0.5).log(),
    lambda x: (1 + x * x).sqrt() + (2 + x.cos()).rsqrt(),
    lambda x: (x.abs() + 1) ** 1.3 - 2 / (1 + x**2),
    lambda x: x.clamp(-0.7, 0.9),
    lambda x: 0.7 - x * x.tanh().mean(-1, keepdim=True),
    lambda x: heads(x).softmax(-1).flatten(1),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum),
    lambda a, b: a / (1 + b.square()),
    lambda a, b: torch.where(a > b + 0.01, a, b * 2),
    lambda a, b: torch.add(a, b, alpha=0.3),
    lambda a, b: (heads(a) * heads(b)[..., :1]).reshape(-1, WIDTH),
]


def random_message(rng, depth):
    """A function of the layer and its tensors."""
    kind = rng.choice(["unary"] * 3 + ["binary"] * 4 + ["linear", "joined"]) if depth else "leaf"
    if kind == "leaf":
        k = rng.randrange(5)
        return lambda s, i, j, e: (i, j, j, e, j * s.gain)[k]
    parts = [
        random_message(rng, rng.randrange(depth))
        for _ in range({"binary": 2, "joined": 3}.get(kind, 1))
    ]
    parts[0] = random_message(rng, depth - 1)
    apply = rng.choice(UNARY if kind == "unary" else BINARY)

    def message(s, *tensors):
        values = [part(s, *tensors) for part in parts]
        if kind in ("unary", "binary"):
            return apply(*values)
        return s.lin(*values) if kind == "linear" else s.wide(torch.cat(values, -1))

    return message


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(40 * metafunc.config.getoption("draws")))


def test_a_random_message(device, seed):
    rng = random.Random(seed)
    message, aggr = (
        random_message(rng, rng.randint(2, 4)),
        rng.choice(["sum", "mean", "max", "softmax"]),
    )
    # With the edge's own term no two messages tie, where rounding would pick the winner.
    layer = Layer(lambda s, i, j, e, _: message(s, i, j, e) + e * 0.1, aggr)
    assert assert_follows_pyg(layer.to(device), arguments(device), tolerance=1e-7).rungs


@pytest.mark.parametrize("function", UNARY[:21], ids=range(21))
def test_each_function_has_torchs_derivatives(device, function):
    layer = Layer(lambda s, i, j, e, _: function(i + j) * e)
    assert_follows_pyg(layer.to(device), arguments(device), order=1 if device == "cuda" else 2)
