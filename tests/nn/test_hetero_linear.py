import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg

import gnnlayers
from gnnlayers import nn

from support import (
    assert_differentiable_twice,
    assert_identical,
    assert_matches_formula,
    assert_near,
    leaf,
    ptr_of,
    tracked,
)


def twins(name, device, *args, **options):
    layers = []
    for family in (nn, pyg):
        torch.manual_seed(1)
        layers.append(getattr(family, name)(*args, **options).to(device))
    return layers


def assert_like_stock(ours, stock, call, inputs):
    results = []
    for layer in (ours, stock):
        torch.manual_seed(2)  # a lazy layer draws its weights now
        out = call(layer)
        loss = sum(o.square().sum() for o in (out.values() if isinstance(out, dict) else [out]))
        grads = torch.autograd.grad(loss, [*inputs, *layer.parameters()], allow_unused=True)
        results.append((out, grads, layer.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert repr(ours) == repr(stock)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_identical(call(twin), results[0][0])


@pytest.mark.parametrize("in_channels", [33, -1])
@pytest.mark.parametrize("bias", [True, False])
def test_hetero_linear_matches_pyg(device, in_channels, bias):
    layers = twins("HeteroLinear", device, in_channels, 7, 6, bias=bias)
    x, types = leaf(300, 33, device=device), torch.randint(5, (300,), device=device)
    assert_like_stock(*layers, lambda layer: layer(x, types), [x])


@pytest.mark.parametrize("given", ["shuffled", "ptr", "batched"])
def test_hetero_linear_matches_the_formula(device, dtype, given):
    layer = nn.HeteroLinear(16, 40, 4, is_sorted=True)  # which the shuffled types belie
    ptr = ptr_of([100, 0, 170, 30])
    types = torch.arange(4).repeat_interleave(ptr.diff())
    types = (types if given == "ptr" else types[torch.randperm(300)]).to(device)
    types = types.view(3, 100) if given == "batched" else types
    keywords = {"ptr": ptr} if given == "ptr" else {"type_vec": types}
    assert_matches_formula(
        lambda x, w, b: torch.func.functional_call(layer, {"weight": w, "bias": b}, x, keywords),
        lambda x, w, b: torch.einsum("...k,...kn->...n", x, w[types]) + b[types],
        *(leaf(*s, device=device, dtype=dtype) for s in ((*types.shape, 16), (4, 16, 40), (4, 40))),
    )


def test_second_gradients(device):
    x = leaf(6, 3, device=device, dtype=torch.float64)
    typed = nn.HeteroLinear(3, 2, 3).to(x)
    types = torch.tensor([2, 0, 0, 2, 2, 0], device=device)
    assert_differentiable_twice(lambda *_: typed(x, types), x, *typed.parameters())
    keyed = nn.HeteroDictLinear(3, 2, ["a", "b"]).to(x)
    assert_differentiable_twice(
        lambda *_: tuple(keyed({"a": x, "b": x[:2]}).values()), x, *keyed.parameters()
    )


@pytest.mark.parametrize("input_type", [torch.float32, torch.bfloat16])
def test_autocast_gives_pygs_dtypes(device, input_type):
    x, types = leaf(9, 8, device=device, dtype=input_type), torch.randint(3, (9,), device=device)
    typed, keyed = (
        twins("HeteroLinear", device, 8, 4, 3),
        twins("HeteroDictLinear", device, {"a": 8}, 4),
    )
    with torch.autocast(device, torch.bfloat16):
        results = [layer(x, types) for layer in typed], [layer({"a": x})["a"] for layer in keyed]
    exact = tracked(lambda: (typed[1](x.float(), types), keyed[1]({"a": x.float()})["a"]))
    for (ours, stock), expected in zip(results, exact, strict=True):
        assert ours.dtype == stock.dtype
        assert_near(ours, expected, torch.bfloat16)


def test_bad_input_names_the_argument(device):
    layer, x = nn.HeteroLinear(4, 2, 3, bias=False).to(device), torch.ones(2, 4, device=device)
    keyed, types = nn.HeteroDictLinear({"a": 3}, 2).to(device), torch.tensor([0, 3], device=device)
    for message, call in {
        r"type_vec must lie in \[0, 3\), got 3": lambda: layer(x, types),
        "type_vec must have shape": lambda: layer(x, types[:1]),
        "type_vec is missing": lambda: layer(x),
        "ptr must not decrease": lambda: layer(x, ptr=torch.tensor([0, 2, 1, 2])),
        "x must have shape": lambda: layer(x[:, :3], types * 0),
        "x must be torch.float32": lambda: layer(x.half(), types * 0),
        r"x_dict\['a'\] must have shape": lambda: keyed({"a": x}),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("bias", [True, False])
def test_hetero_dict_linear_matches_pyg(device, lazy, bias):
    widths = {f"type{i}": 3 + 5 * i for i in range(12)}
    layers = twins(
        "HeteroDictLinear", device, dict.fromkeys(widths, -1) if lazy else widths, 8, bias=bias
    )
    x_dict = {key: leaf(k - 3 + lazy, k, device=device) for key, k in reversed(widths.items())}
    x_dict["type1"] = leaf(2, 3, 8, device=device)
    assert_like_stock(*layers, lambda layer: layer(x_dict), x_dict.values())
    some = {"type7": x_dict["type7"], "other": x_dict["type1"], "type2": x_dict["type2"]}
    assert list(layers[0](some)) == ["type2", "type7"]


def test_a_lazy_child_waits_for_its_first_input(device):
    layer = nn.HeteroDictLinear(-1, 4, ["a", "b"]).to(device)
    layer({"a": torch.ones(2, 3, device=device)})
    assert layer({"b": torch.ones(2, 5, device=device)})["b"].shape == (2, 4)
    assert layer.lins["b"].weight.shape == (4, 5)


@pytest.mark.usefixtures("lenient")
def test_a_childs_hook_runs(device):
    layer, x = nn.HeteroDictLinear(3, 4, ["a", "b"]).to(device), torch.ones(2, 3, device=device)
    before = layer({"a": x, "b": x})
    layer.lins["a"].register_forward_hook(lambda module, args, out: -out)
    with pytest.warns(gnnlayers.FallbackWarning, match="hooked"):
        after = layer({"a": x, "b": x})
    torch.testing.assert_close(after, {"a": -before["a"], "b": before["b"]})
