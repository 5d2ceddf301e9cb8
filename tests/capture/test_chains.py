"""What a record merges into one call: chains of elementwise ops, and a bias's gradient."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gnnlayers._capture.chains import Fused
from gnnlayers._compiler import elementwise, nvrtc

from steps import WIDTH, Net, Twins, batches, with_loss
from support import needs_nvrtc

UNARY = [
    *(
        F.relu,
        F.gelu,
        F.silu,
        F.elu,
        F.leaky_relu,
        F.softplus,
        torch.tanh,
        torch.sigmoid,
        torch.sin,
    ),
    lambda x: 0.3 - x,
    lambda x: x.clamp(-0.7, 0.4),
    lambda x: F.elu(x * 1.5, 0.6, inplace=True),
    lambda x: (x.square() + 1).rsqrt(),
    lambda x: x.clone().mul_(0.9).add_(x),
    lambda x: x.view(-1, 2, 3).cos().flatten(1),
    lambda x: x.masked_fill(x > 0.2, -1.5),
    lambda x: x - x.mean(0),
]
BINARY = [
    torch.mul,
    torch.maximum,
    lambda x, y: x.add(y, alpha=0.25),
    lambda x, y: x * y[:, 2:3],
    lambda x, y: x / (y[0].abs() + 2),
    lambda x, y: torch.where(x < y, x, y * 0.1),
    lambda x, y: x.lerp(y, y.sigmoid()),
    lambda x, y: x + y.T.contiguous().T,
    lambda x, y: torch.zeros_like(x).copy_(y).sub_(x),
]


def names(twins):
    (record,) = twins.ours.step._records
    return [call.op.__name__.split(".")[0] for call in record.program.tape.calls]


def random_program(seed):
    draw = random.Random(seed)
    plan = [
        (draw.choice(UNARY + BINARY), draw.randint(1, 3), draw.randint(1, 3)) for _ in range(14)
    ]

    def run(net, b):
        values = [b.x, net.lin(b.x), net.lin(b.x.flip(1))]
        for function, *back in plan:
            values.append(function(*[values[-k] for k in back][: 1 + (function in BINARY)]))
        return with_loss((values[1], *values[-3:]))

    return Net(run)


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_give_what_their_ops_give(device, seed):
    twins = Twins(random_program(seed), device).run(batches(4, device))
    assert twins.replays == 2
    assert "elementwise" in names(twins)


def test_chains_in_float32(device):
    given = batches(4, device, dtype=torch.float32)
    assert Twins(random_program(1).float(), device, tolerance=1e-5).run(given).replays == 2


def shifted(x):
    y = x * 2
    y[1:].add_(y[:-1].clone())
    return y.sin()


def read_then_edited(x):
    y = x * 2
    before = (y + 1).cos()
    y.add_(3)
    return before * y


def edited_by_its_own_column(x):
    y = x + 1
    return y.mul_(y[:, :1] * 0.5 + 1).cos() + y


@pytest.mark.parametrize("function", [shifted, read_then_edited, edited_by_its_own_column])
def test_edits_keep_their_order(device, function):
    net = Net(lambda net, b: with_loss(net.lin(function(b.x))))
    assert Twins(net, device).run(batches(4, device)).replays == 2


def test_a_gate_is_one_call_each_way(device):
    def gated(net, b):
        x = net.lin(b.x)
        return net.out(F.silu(x) * torch.sigmoid(0.3 * x + b.x)).sum()

    found = names(Twins(Net(gated, out=nn.Linear(WIDTH, 1)), device).run(batches(3, device)))
    assert found.count("elementwise") == 2
    assert not {"silu", "sigmoid", "silu_backward", "sigmoid_backward"} & {*found}


@pytest.mark.parametrize("transposed", [True, False])
def test_a_bias_gets_its_gradient_with_its_weight(device, transposed):
    def linear(net, b):
        weight, bias = net.out.weight, net.out.bias
        out = F.linear(b.x, weight, bias) if transposed else b.x[:, :3] @ weight + net.lin.bias
        return out.sin().sum()

    twins = Twins(Net(linear, out=nn.Linear(WIDTH, 3)), device).run(batches(4, device))
    assert twins.replays == 2
    assert "live_sum" not in names(twins)


def test_a_narrow_layer_norm_runs_on_our_kernel(device):
    net = Net(lambda net, b: with_loss(net.norm(net.lin(b.x))), norm=nn.LayerNorm(WIDTH, eps=0.3))
    found = names(Twins(net, device).run(batches(4, device)))
    assert [name for name in found if "norm" in name] == ["layer_norm", "layer_norm_backward"]


@needs_nvrtc
def test_a_chains_kernel_compiles(monkeypatch, tmp_path):
    sources, run = set(), elementwise.run_chain

    def noting(chain, operands, outs):
        sources.update(elementwise.source_of(chain, operands, outs, width) for width in (1, 4))
        run(chain, operands, outs)

    monkeypatch.setattr("gnnlayers._capture.chains.run_chain", noting)
    monkeypatch.setenv("GNNLAYERS_CACHE", str(tmp_path))
    twins = Twins(random_program(3), "cpu").run(batches(3, "cpu"))
    (record,) = twins.ours.step._records
    assert len(sources) > sum(isinstance(c.op, Fused) for c in record.program.tape.calls) > 0
    assert all(nvrtc.binary(source, 90).startswith(b"\x7fELF") for source in sources)
