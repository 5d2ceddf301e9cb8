"""Every convolution of PyG's, before and after `accelerate`."""

import sys
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as pyg

import gnnlayers

from tracing import NODES, assert_follows_pyg

sys.path.append(str(Path(__file__).parents[2]))
from benchmarks.pyg_convs import LEFT_OUT, RECIPES, arguments_of

UNTRACED = {"WLConv"}  # which passes no message along an `edge_index`


def test_every_convolution_has_a_recipe_or_a_reason():
    classes = {getattr(pyg.conv, name) for name in pyg.conv.__all__} - {pyg.MessagePassing}
    assert {kind.__name__ for kind in classes} == {*RECIPES, *LEFT_OUT}


@pytest.mark.parametrize("name", RECIPES)
def test_a_convolution_agrees_and_leaves_pygs_scatter(device, name):
    if name == "PPFConv" and torch.__version__ < "2.9":
        pytest.skip("PyG's own gradient is NaN there")
    recipe, pairs = RECIPES[name], torch.randperm(NODES * NODES)[:300]
    edge_index = torch.stack([pairs // NODES, pairs % NODES]).to(device)
    layer = recipe.make(16).double().to(device).eval()
    route = assert_follows_pyg(
        layer, arguments_of(recipe, edge_index, NODES, 16, torch.float64), tolerance=1e-6
    )
    own = [m for m in layer.modules() if type(m).__name__ in gnnlayers.nn.conv.__all__]
    assert bool(route.names or own) == (name not in UNTRACED)
