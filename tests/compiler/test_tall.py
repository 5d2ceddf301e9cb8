"""A layer's linear maps and norms of many rows take our kernels, where that pays."""

import copy

import pytest
import torch
from torch_geometric import nn as pyg

import gnnlayers
from gnnlayers._backend import outruns_torchs_product

from support import native_calls
from tracing import NODES, Difference, Layer, arguments, assert_follows_pyg, edges_with_a_hub, leaf


def test_tall_linear_maps_and_norms_agree(device):
    class Dense(Difference):
        def forward(self, x, edge_index):
            return self.norm(self.lin(super().forward(x, edge_index)))

    layer = Dense()
    layer.lin, layer.norm = torch.nn.Linear(16, 16), torch.nn.LayerNorm(16)
    given = (
        leaf(1 << 14, 16, device=device, dtype=torch.float32),
        torch.randint(1 << 14, (2, 50_000)),
    )
    out = gnnlayers.accelerate(copy.deepcopy(layer).to(device))(given[0], given[1].to(device))
    assert [type(out.grad_fn).__name__, type(out.grad_fn.next_functions[0][0]).__name__] == [
        "LayerNormBackward",
        "SegmentMatmulBackward" if outruns_torchs_product(out.device) else "AddmmBackward0",
    ]
    assert_follows_pyg(layer.to(device), (given[0], given[1].to(device)), tolerance=1e-4)


def test_a_tall_maps_input_is_computed_again(device):
    # The hub's sum would be so large that its rounding moved the loss's gradient.
    layer = Layer(lambda s, i, j, e, _: s.lin((i - j).tanh()).sin(), "mean", 16).float().to(device)
    x, edge_index, e = arguments(device, 16, torch.float32)
    with native_calls() as calls:
        assert_follows_pyg(layer, (x, edge_index.repeat(1, 24), e), tolerance=1e-4)
    assert ("weight_gradient" in calls) == outruns_torchs_product(x.device)


@pytest.mark.parametrize(("least", "is_ours"), [(1 << 18, True), (1 << 19, False)])
def test_a_linear_map_is_left_to_torch_where_ours_would_not_pay(
    device, monkeypatch, least, is_ours
):
    monkeypatch.setattr("gnnlayers.nn._propagate.LEAST_ELEMENTS", {False: least, True: least})
    monkeypatch.setattr("gnnlayers.nn._propagate._DENSE_SHARE", 1)
    layer = gnnlayers.accelerate(pyg.GraphConv(16, 16).to(device))
    x = torch.randn(1 << 14, 16, device=device)
    with native_calls() as calls:
        layer(x, edges_with_a_hub(device))
    assert ("segment_matmul" in calls) == (is_ours and outruns_torchs_product(x.device))


@pytest.mark.parametrize(("edges", "is_ours_on"), [(700, ["cpu"]), (1 << 14, ["cpu", "cuda"])])
def test_a_gpu_takes_middling_rows_over_only_on_a_large_graph(
    device, monkeypatch, edges, is_ours_on
):
    monkeypatch.setattr("gnnlayers.nn._propagate.LEAST_ELEMENTS", {False: 1 << 19, True: 1 << 19})
    layer = gnnlayers.accelerate(pyg.GraphConv(16, 16).to(device))
    x = torch.randn(1 << 14, 16, device=device)
    with native_calls() as calls:
        layer(x, torch.randint(len(x), (2, edges), device=device))
    assert ("segment_matmul" in calls) == (
        device in is_ours_on and outruns_torchs_product(x.device)
    )


class Towers(Difference):
    def __init__(self, edits):
        super().__init__(node_dim=0)
        self.lin, self.edits = torch.nn.Linear(4, 2).double(), edits

    def forward(self, x, edge_index):
        out, found = super().forward(x, edge_index), []
        for k in (0, 1, 2, 1):
            part = out[:, k]
            if self.edits:
                part *= 2
            found.append(self.lin(part.clone() if self.edits else part))
        return torch.cat([*found, self.lin(out[..., -1, :]), self.lin(out[:, 0].sin())], 1)


class WholeTowers(Towers):
    def forward(self, x, edge_index):
        out = Difference.forward(self, x, edge_index)
        return torch.cat([self.lin(out[:, k]) for k in (2, 0, 1)], 1)


def test_towers_in_any_order_get_their_own_gradients(device, monkeypatch):
    monkeypatch.setattr("gnnlayers._compiler.tall.MANY_ROWS", NODES)
    given = leaf(NODES, 3, 4, device=device), edges_with_a_hub(device)
    assert_follows_pyg(WholeTowers(False).to(device), given, order=2)


@pytest.mark.parametrize("edits", [False, True])
def test_slices_share_the_gradient_of_their_whole(device, monkeypatch, edits):
    monkeypatch.setattr("gnnlayers._compiler.tall.MANY_ROWS", NODES)
    layer = Towers(edits).to(device)
    given = leaf(NODES, 3, 4, device=device), edges_with_a_hub(device)
    assert_follows_pyg(layer, given, order=2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gnnlayers.accelerate(layer)(*given).sum().backward()
    whole_gradients = [event.name for event in profile.events()].count("SelectBackward0")
    assert edits or whole_gradients == 1
