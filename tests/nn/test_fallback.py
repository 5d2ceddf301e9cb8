"""Leaving the compiled path for PyG's own code."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
import torch_geometric.typing
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import gnnlayers
from gnnlayers import Graph, nn

from support import awkward_graph, leaf

NAMES = ["RGCNConv", "FastRGCNConv"]


def hooked(layer):
    conv = layer(4, 4, 5)
    conv.register_message_forward_hook(lambda module, args, out: 2 * out)
    return conv


def overridden(layer):
    class Shifted(layer):
        def update(self, inputs):
            return inputs + 1

    Shifted.__name__ += layer.__name__  # PyG keeps its generated code by class name
    return Shifted(4, 4, 5)


def doubled_message(layer):
    class Doubled(layer):
        def message(self, x_j, edge_type_ptr):
            return 2 * x_j

    return Doubled(4, 4, 5)


CAUSES = [
    *[(name, "hook", hooked) for name in NAMES],
    *[(name, "update is overridden", overridden) for name in NAMES],
    ("RGCNConv", "message is overridden", doubled_message),
    ("RGCNConv", "aggr=std", lambda layer: layer(4, 4, 5, aggr="std")),
    ("RGCNConv", "decomposed_layers", lambda layer: layer(4, 4, 5, decomposed_layers=2)),
]


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize(("name", "reason", "make"), CAUSES[:-1])
def test_what_cannot_be_fused_has_pygs_behavior(device, name, reason, make):
    conv, stock = (make(getattr(family, name)).to(device) for family in (nn, pyg))
    stock.load_state_dict(conv.state_dict())
    x, (edge_index, edge_type) = leaf(40, 4, device=device), awkward_graph(device, hub=5)
    with pytest.warns(gnnlayers.FallbackWarning, match=reason) as warned:
        outs = [conv(x, edge_index, edge_type) for _ in range(2)]
    assert len(warned) == 1
    torch.testing.assert_close(outs[0], stock(x, edge_index, edge_type))

    keep = edge_type != 2
    graph = Graph(edge_index, 40, edge_type).masked(keep)
    torch.testing.assert_close(conv(x, graph), stock(x, edge_index[:, keep], edge_type[keep]))
    with pytest.raises(ValueError, match="edge_weight needs the compiled path"):
        conv(x, graph, edge_weight=keep.float())


@pytest.mark.parametrize(("name", "reason", "make"), CAUSES)
def test_strict_says_why(name, reason, make):
    with pytest.raises(gnnlayers.FallbackError, match=reason):
        make(getattr(nn, name))(torch.ones(40, 4), *awkward_graph("cpu", hub=5))


@pytest.mark.filterwarnings("ignore::gnnlayers.FallbackWarning")
@pytest.mark.usefixtures("lenient")
def test_the_mean_stays_for_each_relation_beside_pyg_lib(monkeypatch):
    conv, x, edges = nn.RGCNConv(4, 4, 5), torch.randn(40, 4), awkward_graph("cpu", hub=5)
    expected = conv(x, *edges)
    conv.register_message_forward_hook(lambda *_: None)
    monkeypatch.setattr(torch_geometric.typing, "WITH_SEGMM", True)
    monkeypatch.setattr(torch_geometric.backend, "use_segment_matmul", True)
    torch.testing.assert_close(conv(x, *edges), expected)


def test_a_renamed_private_name_is_a_fallback():
    conv = nn.RGCNConv(4, 4, 5)
    del conv._edge_update_forward_hooks
    with pytest.raises(gnnlayers.FallbackError, match="this PyG release has no"):
        conv(torch.ones(40, 4), *awkward_graph("cpu", hub=5))


@pytest.mark.parametrize("name", NAMES)
def test_an_explainers_mask_is_an_edge_weight(device, name):
    conv, x = getattr(nn, name)(4, 4, 5).to(device), torch.randn(40, 4, device=device)
    edges = awkward_graph(device, hub=5)
    mask = torch.nn.Parameter(torch.randn(len(edges[1]), device=device))
    expected = conv(x, *edges, edge_weight=mask.sigmoid())
    set_masks(conv, mask, edges[0])
    out = conv(x, *edges)
    clear_masks(conv)
    assert torch.equal(out, expected)
    assert torch.autograd.grad(out.sum(), mask)[0].any()
    assert not torch.equal(conv(x, *edges), expected)


def test_torchscript_takes_an_rgcn_of_blocks():
    layer, given = (
        nn.RGCNConv(4, 4, 5, num_blocks=2),
        (torch.randn(40, 4), *awkward_graph("cpu", hub=5)),
    )
    torch.testing.assert_close(torch.jit.script(copy.deepcopy(layer))(*given), layer(*given))
