"""The sampled ops."""

import pytest
import torch

from gnnlayers import ops

from support import assert_differentiable_twice, assert_matches_formula, leaf, native_calls, on_grid


@pytest.mark.parametrize("indexed", [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("op", ["add", "sub", "mul", "div"])
def test_values_and_gradients(device, dtype, op, indexed):
    indices = [torch.randint(2, (700,)).to(device) * 3 if given else None for given in indexed]

    def function(left, right):
        return getattr(ops, f"sampled_{op}")(left, right, *indices)

    def formula(*operands):
        picked = [x if i is None else x[i] for x, i in zip(operands, indices, strict=True)]
        return getattr(torch, op)(*picked)

    for widths in ((7, 7), (128, 128), (8, 1)):
        rows = [5 if given else 700 for given in indexed]
        inputs = [
            on_grid(*shape, device=device, dtype=dtype) for shape in zip(rows, widths, strict=True)
        ]
        assert_matches_formula(function, formula, *inputs)
    if dtype == torch.float64:
        assert_differentiable_twice(function, *inputs)


def test_a_divisor_that_no_index_names_may_be_zero(device):
    right = torch.tensor([[0.0], [2]], device=device, requires_grad=True)
    ops.sampled_div(
        torch.ones(1, 1, device=device), right, None, right.new_ones(1).long()
    ).backward()
    assert right.grad.tolist() == [[0], [-0.25]]


def test_the_rows_of_one_edge_index_are_sorted_once(device):
    edge_index, x = torch.randint(5, (2, 30), device=device), leaf(5, 3, device=device)
    ops.sampled_sub(x, x, edge_index[0], edge_index[1])
    with native_calls("build_csr") as sorts:
        ops.sampled_sub(x, x, edge_index[0], edge_index[1])
        assert not sorts
        ops.sampled_sub(x, x, edge_index[0].clone(), edge_index[1])
        assert sorts
    for _ in range(2):
        for a, b in ((0, 1), (1, 0), (1, 1)):
            out = ops.sampled_sub(x, 2 * x, edge_index[a], edge_index[b])
            torch.testing.assert_close(out, x[edge_index[a]] - 2 * x[edge_index[b]])
        edge_index[1] = edge_index[1].flip(0)


def test_autocast_promotes(device):
    x = leaf(3, 2, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = ops.sampled_mul(x.bfloat16(), x)
    torch.testing.assert_close(out, x.bfloat16() * x)


def test_an_empty_index(device):
    x, index = leaf(3, 2, device=device), torch.empty(0, dtype=torch.long, device=device)
    ops.sampled_mul(x, x, index, index).sum().backward()
    assert x.grad.tolist() == [[0, 0]] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"left_index": torch.tensor([0, 3, 1])}, r"left_index must lie in \[0, 3\)"),
        ({"right_index": torch.tensor([0, -1, 1])}, r"right_index must lie in \[0, 3\)"),
        ({"right_index": torch.tensor([0])}, "left and right_index must be equally long"),
        ({"left_index": torch.zeros(3)}, "left_index must hold integers"),
        ({"right": torch.ones(3, 3)}, "left and right must be equal or 1"),
        ({"right": torch.ones(3, 2).half()}, "right must be torch.float32"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        ops.sampled_add(**{"left": torch.ones(3, 2), "right": torch.ones(3, 2)} | arguments)
