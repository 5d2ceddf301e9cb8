"""For the tests of the message compiler: a layer beside its accelerated copy, on a small graph."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch_geometric.nn import MessagePassing

import gnnlayers
from gnnlayers._compiler import Route, codegen, noting, nvrtc

NODES, WIDTH = 40, 12


@pytest.fixture(autouse=True)
def _traced_at_any_size(monkeypatch, tmp_path_factory):
    """Also, a kernel that does not compile fails the test, where a user would lose only speed."""
    monkeypatch.setattr("gnnlayers.nn._propagate.LEAST_ELEMENTS", {False: 0, True: 0})
    monkeypatch.setenv("GNNLAYERS_CACHE", str(tmp_path_factory.getbasetemp() / "kernels"))
    run = codegen.run

    def run_or_fail(*args):
        try:
            run(*args)
        except nvrtc.CompileError as error:
            pytest.fail(str(error))

    monkeypatch.setattr(codegen, "run", run_or_fail)


def edges_with_a_hub(device, seed=0):
    """A GPU splits node 0's row at either end. The last three nodes have no edge."""
    edge_index = torch.randint(NODES - 3, (2, 700), generator=torch.Generator().manual_seed(seed))
    edge_index[0, :300] = edge_index[1, 400:] = 0
    return edge_index.to(device)


def leaf(*shape, device, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).to(device).requires_grad_()


def results(layer, arguments, order=1):
    """The outputs, and the derivatives of a fixed loss by all floats and parameters."""
    torch.manual_seed(1)
    outs = [out for out in tree_leaves(layer(*arguments)) if isinstance(out, torch.Tensor)]
    given = [t for t in tree_leaves(arguments) if getattr(t, "requires_grad", False)]
    wanting, found = [*given, *layer.parameters()], outs
    for left in reversed(range(order)):
        tracked = [out for out in found if out.requires_grad]
        if not tracked:
            break
        loss = sum((out + 0.3).sin().sum() for out in tracked)
        found = torch.autograd.grad(loss, wanting, create_graph=left > 0, materialize_grads=True)
        outs = [*outs, *found]
    return outs


def assert_follows_pyg(layer, arguments, order=1, tolerance=1e-8):
    """Gives the accelerated layer's route."""
    route, ours = Route(), gnnlayers.accelerate(copy.deepcopy(layer))
    expected = results(layer, arguments, order)
    with noting(route):
        found = results(ours, arguments, order)
    assert {type(tensor) for tensor in found} <= {torch.Tensor, torch.nn.Parameter}
    for own, plain in zip(found, expected, strict=True):
        scale = (
            plain.detach().abs().nan_to_num(0, 0).max().item()
            if plain.numel() and plain.is_floating_point() and plain.layout == torch.strided
            else 0
        )
        torch.testing.assert_close(own, plain, rtol=tolerance, atol=tolerance * max(scale, 1))
    return route


class Layer(MessagePassing):
    """Whose message is `function(self, x_i, x_j, e, index)`."""

    def __init__(self, function, aggr="sum", width=WIDTH, **options):
        super().__init__(aggr, node_dim=0, **options)
        self.function, self.lin = function, torch.nn.Linear(width, width)
        self.wide, self.gain = (
            torch.nn.Linear(3 * width, width),
            torch.nn.Parameter(torch.randn(width)),
        )
        self.double()

    def forward(self, x, edge_index, e):
        return self.propagate(edge_index, x=x, e=e)

    def message(self, x_i, x_j, e, index):
        return self.function(self, x_i, x_j, e, index)


class Difference(MessagePassing):
    def forward(self, x, edge_index):
        # propagate_type: (x: PairTensor)
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return x_j - x_i


def arguments(device, width=WIDTH, dtype=torch.float64):
    edge_index, like = edges_with_a_hub(device), {"device": device, "dtype": dtype}
    return leaf(NODES, width, **like), edge_index, leaf(edge_index.shape[1], width, **like)
