"""PyG's explainers and message hooks."""

import pytest
import torch
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer
from torch_geometric.nn import MessagePassing

from layers import CONVS, each_conv, inputs, ours, pygs
from stock import assert_same, results
from support import assert_near, run_python

pytestmark = [
    pytest.mark.usefixtures("lenient"),
    pytest.mark.filterwarnings("ignore::gnnlayers.FallbackWarning"),
]
CONFIG = {"mode": "regression", "task_level": "node", "return_type": "raw"}


def edge_mask(model, algorithm, given):
    torch.manual_seed(0)
    explainer = Explainer(model, algorithm, "model", CONFIG, edge_mask_type="object")
    rest = {"edge_type": given.edge_type, "edge_attr": given.edge_attr.detach(), "node_type": None}
    return explainer(given.x.detach(), given.edges, **rest).edge_mask


@each_conv
def test_gnn_explainer_finds_pygs_mask(device, name, monkeypatch):
    # PyG cannot explain its RGCNConv, and needs luck in the order of construction for the other.
    model, stock = ours(name, device), pygs("FastRGCNConv" if "RGCN" in name else name, device)
    monkeypatch.setattr(type(stock.layer), "_orig_propagate", MessagePassing.propagate)
    given = inputs(device)
    masks = [edge_mask(version, GNNExplainer(epochs=3), given) for version in (model, stock)]
    assert masks[0].any()
    assert_near(*masks)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv", "RGATConv"])
def test_attention_explainer_finds_pygs_weights(device, name):
    given = inputs(device)
    assert_near(*(edge_mask(m(name, device), AttentionExplainer(), given) for m in (ours, pygs)))


@each_conv
@pytest.mark.parametrize("step", ["message", "aggregate", "propagate"])
def test_a_hook_acts_until_it_is_removed(device, name, step):
    (model, stock), given = (make(name, device) for make in (ours, pygs)), inputs(device)
    plain = results(model, *given)
    handle, _ = (
        getattr(version.layer, f"register_{step}_forward_hook")(lambda module, args, out: 2 * out)
        for version in (model, stock)
    )
    assert_same(results(model, *given), results(stock, *given))
    handle.remove()
    assert torch.equal(model(*given), plain[0])


@pytest.mark.parametrize("order", ["pygs, ours", "ours, pygs"])
def test_whichever_class_was_built_first(tmp_path, order, request):
    code = f"""
        import sys, torch
        sys.path.append({str(request.path.parents[1])!r})
        from torch_geometric.explain.algorithm.utils import set_masks
        from layers import CONVS, inputs, ours, pygs

        for name in CONVS:
            model, given = {{make: make(name, "cpu") for make in ({order})}}[ours], inputs("cpu")
            if name != "RGCNConv":  # the others then run PyG's code
                model.layer.register_message_forward_hook(lambda *_: None)
            model(*given)
            mask = torch.nn.Parameter(torch.zeros(len(given.edge_type)))
            set_masks(model, mask, given.edges)
            model(*given).sum().backward()
            print(name if mask.grad.any() else "")
    """
    assert run_python(code, tmp_path).split() == CONVS
