"""Each shared check fails on a planted fault."""

import re
from pathlib import Path

import pytest
import torch

from gnnlayers import Graph, nn, ops
from gnnlayers._primitives.spmm import SpMM

from support import (
    assert_matches_formula,
    assert_near,
    awkward_graph,
    graph_building_ops,
    leaf,
    needs_cuda,
    no_syncs,
    peak_bytes,
    tracked,
)


@pytest.mark.usefixtures("fresh_compiler")
def test_an_unprepared_graph_is_seen_to_be_sorted(device):
    conv, x = nn.SAGEConv(4, 4).to(device), leaf(40, 4, device=device)
    edge_index, _ = awkward_graph(device)
    assert graph_building_ops(conv, x, Graph(edge_index, 40)) == {"build_csr"}
    assert graph_building_ops(conv, x, edge_index) == {"build_csr"}


@needs_cuda
def test_the_cores_own_sync_is_seen():
    conv, x = nn.SAGEConv(4, 4).cuda(), leaf(40, 4, device="cuda")
    edge_index, _ = awkward_graph("cuda")
    with pytest.raises(AssertionError, match="the core has synced"), no_syncs():
        conv(x, edge_index)
    with no_syncs():
        conv(x, edge_index)


def test_the_core_syncs_only_where_it_counts():
    sources = (Path(__file__).parents[1] / "csrc").rglob("*.*")
    waits = r"cuda\w*(Synchronize|Memcpy|Free|Malloc)"
    assert [path.name for path in sources if re.search(waits, path.read_text())] == ["device.cu"]


def test_a_temporary_inside_an_op_is_seen(device, monkeypatch):
    graph, x = Graph(awkward_graph(device)[0], 40), leaf(40, 64, device=device)
    messages, kernel = graph.num_edges * x[0].nbytes, SpMM.kernel

    def wasteful(self):
        x.new_zeros(graph.num_edges, 64)
        return kernel(self)

    def step():
        ops.gspmm(graph, "copy_lhs", "sum", x, None)

    assert peak_bytes(step, device) < messages / 2
    monkeypatch.setattr(SpMM, "kernel", wasteful)
    assert peak_bytes(step, device) >= messages


@pytest.mark.parametrize(
    ("dtype", "large"),
    [(torch.bfloat16, 100), (torch.float32, 1e6), (torch.float64, 1e13)],
    ids=str,
)
def test_a_wrong_element_beside_a_large_one_is_seen(dtype, large):
    def sums(*rows):
        return tracked(torch.sum, torch.tensor(rows, dtype=torch.float64), 1)

    wrong = torch.tensor([large, -0.5], dtype=dtype)
    for expected in (torch.tensor([large, 1], dtype=torch.float64), sums([large, 0], [3, -2])):
        with pytest.raises(AssertionError, match=r"element \[1\] is -0.5"):
            assert_near(wrong, expected)
    assert_near(wrong, sums([large, 0], [large, 1 - large]))  # where rounding does explain it


def test_a_nan_is_seen():
    with pytest.raises(AssertionError, match=r"element \[0\] is nan"):
        assert_near(torch.tensor([torch.nan, 1]), torch.ones(2))


def test_one_gradients_slack_leaves_the_others_strict():
    a, b = leaf(50, device="cpu"), leaf(50, device="cpu")

    def with_wrong_gradient_of_b(a, b):
        return a * b + 1e-4 * a.detach() * (b - b.detach())

    assert_matches_formula(with_wrong_gradient_of_b, torch.mul, a, b, slacks=[1, 20])
    with pytest.raises(AssertionError, match="not within"):
        assert_matches_formula(with_wrong_gradient_of_b, torch.mul, a, b, slacks=[20, 1])
