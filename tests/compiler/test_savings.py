"""Work that the compiler spares, with the same results."""

import pytest
import torch
from torch.nn import functional as F
from torch_geometric.utils import degree, scatter

import gnnlayers
from gnnlayers._compiler import primitive
from gnnlayers.ops import propagate

from support import native_calls
from tracing import NODES, Layer, arguments, assert_follows_pyg


def ops_of(layer, given, accelerated=True):
    layer = gnnlayers.accelerate(layer) if accelerated else layer
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(*given).sum().backward()
    return [event.name for event in profile.events()]


def test_several_aggregations_share_one_count_of_ties_and_one_backward(device, monkeypatch):
    def message(s, i, j, e, _):
        return (s.lin(i) * s.lin(j)).sin()  # which ties, since the hub has edges twice

    layer, given = Layer(message, ["mean", "min", "max", "std"]).to(device), arguments(device)
    assert_follows_pyg(layer, given, order=2, tolerance=1e-7)
    out, programs, run = gnnlayers.accelerate(layer)(*given), [], primitive.run
    monkeypatch.setattr(primitive, "run", lambda *args: programs.append(args) or run(*args))
    out.sum().backward()
    assert len(programs) == 2


def test_a_mean_takes_its_counts_from_the_sorted_graph(device):
    layer = Layer(lambda s, i, j, e, k: j * degree(k, NODES, j.dtype)[k, None], "mean").to(device)
    assert_follows_pyg(layer, given := arguments(device))
    with native_calls() as calls:
        gnnlayers.accelerate(layer)(*given)
    assert calls.count("spmm") == 1


@pytest.mark.parametrize("aggr", ["sum", "mean", "min", "max"])
def test_a_plain_aggregation_makes_no_zeros(device, aggr):
    layer, given = Layer(lambda s, i, j, e, _: j * e, aggr).to(device), arguments(device)
    assert_follows_pyg(layer, given, order=2)
    assert "aten::new_zeros" in ops_of(layer, given, accelerated=False)
    assert "aten::new_zeros" not in ops_of(layer, given)


def test_a_mean_counts_at_the_end_that_it_flows_to(device):
    given = arguments(device)
    for flow in ("source_to_target", "target_to_source"):
        assert_follows_pyg(Layer(lambda s, i, j, e, _: i * j, "mean", flow=flow).to(device), given)


@pytest.mark.parametrize(
    "edit", [lambda t: t.mul_(2), lambda t: t[:9].zero_(), lambda t: t.data.neg_()]
)
def test_ones_that_were_edited_are_no_count(device, edit):
    def message(s, i, j, e, index):
        total = j.new_zeros(NODES)
        edit(ones := j.new_ones(len(j)))
        return j * total.scatter_add_(0, index, ones)[index, None]

    assert_follows_pyg(Layer(message).to(device), arguments(device))


def test_towers_write_the_gradient_of_their_rows_once(device):
    def message(s, i, j, e, index):
        ends = j.view(-1, 3, 4)
        return torch.cat(
            [ends[:, k].sin() * scatter(e[:, 0], index)[index, None] for k in (0, -1)], 1
        )

    layer, given = Layer(message).to(device), arguments(device)
    assert_follows_pyg(layer, given, order=2)
    assert ops_of(layer, given).count("UnbindBackward0") == 1


@pytest.mark.parametrize("eps", [1e-12, 3.0])
def test_a_tall_normalize_has_torchs_derivatives(device, monkeypatch, eps):
    monkeypatch.setattr("gnnlayers._compiler.dense.MANY_ROWS", NODES)
    layer = Layer(lambda s, i, j, e, _: F.normalize(j, dim=-1, eps=eps) * e).to(device)
    assert_follows_pyg(layer, given := arguments(device), order=2)
    with torch.no_grad():
        given[0][5] = 0
    assert_follows_pyg(layer, given)
    assert "_NormalizeBackward" in ops_of(layer, given)


@pytest.mark.parametrize("function", [torch.exp, torch.sigmoid, F.softplus])
def test_a_quick_function_errs_like_a_rounding_of_its_argument(device, function):
    ends = torch.tensor([torch.inf, -torch.inf, torch.nan, 0, 200, -200, 1e-9, -1e-9])
    x = torch.cat([torch.linspace(-80, 80, 4088), ends]).view(-1, 16).to(device)
    loops = torch.arange(len(x), device=device).expand(2, -1).contiguous()
    found = propagate(lambda x_j, e: function(x_j + e), loops, None, x=x, e=torch.zeros_like(x))
    expected = function(x.double()).float()
    slack = (3 + 1.5 * x.abs().nan_to_num(0, 0)) * torch.finfo().eps * expected.abs()
    assert (
        found.isclose(expected, 0, 0, equal_nan=True) | ((found - expected).abs() <= slack)
    ).all()
