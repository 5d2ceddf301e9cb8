"""The kernels that leave padded rows out. The padding is NaN, so that no leak can hide."""

import pytest
import torch
from torch.nn import functional

from gnnlayers._primitives import BatchNorm, BatchNormBackward, LiveIndex, table_sum

TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 2e-5, torch.float64: 1e-11}


def padded(rows, mask, device):
    out = rows.new_full((len(mask), *rows.shape[1:]), torch.nan)
    out[mask] = rows
    return out.to(device)


def assert_close(found, expected, dtype):
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(found.cpu().double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(9, 1), (300, 37), (700, 132), (20_000, 8)])
def test_batch_norm_follows_its_formula(device, dtype, rows, width, fused):
    mask, wide = torch.arange(rows) % 5 != 2, torch.promote_types(dtype, torch.float32)
    x, residual, grad = (torch.randn(int(mask.sum()), width).to(dtype) for _ in range(3))
    weight, bias = torch.randn(2, width, dtype=wide)
    vectors, running = [weight.to(device), bias.to(device)], torch.ones(2, width, dtype=wide)
    given = [padded(x, mask, device), mask.to(device)]
    extras = (True, padded(residual, mask, device)) if fused else ()
    out, *saved = BatchNorm(
        *given, *vectors, *(running := running.to(device)), 0.1, 1e-5, *extras
    ).run()
    upstream = padded(grad, mask, device)
    found = BatchNormBackward(upstream, *given, vectors[0], *saved, fused, vectors[1]).run()

    leaves = x, weight, bias = [t.double().requires_grad_() for t in (x, weight, bias)]
    normed = (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt() * weight + bias
    expected = normed.relu() + residual if fused else normed
    assert_close(out[mask], expected.detach(), dtype)
    assert_close(running, 0.9 + 0.1 * torch.stack([x.mean(0), x.var(0)]).detach(), wide)
    d_x, *d_vectors = torch.autograd.grad(expected, leaves, grad.double())
    assert_close(found[0][mask], d_x, dtype)
    assert_close(torch.stack(found[1:]) / rows**0.5, torch.stack(d_vectors) / rows**0.5, wide)
    assert not out[~mask].any()
    assert not found[0][~mask].any()


def test_batch_norm_keeps_its_digits_far_from_zero(device):
    x = 1000 + torch.randn(5000, 4)
    out = BatchNorm(x.to(device), None, None, None, None, None, 0.1, 1e-5).run()[0]
    expected = functional.batch_norm(x.double(), None, None, training=True)
    torch.testing.assert_close(out.cpu().double(), expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize(("rows", "width", "entries"), [(1, 1, 1), (999, 70, 4), (20_000, 3, 119)])
def test_table_sum_follows_its_formula(device, dtype, rows, width, entries):
    index, x = torch.randint(-1, entries, (rows,)), torch.randn(rows, width).to(dtype)
    kept = index >= 0
    found = table_sum(padded(x[kept], kept, device), index.int().to(device), entries)
    expected = functional.one_hot(index[kept], entries).double().T @ x[kept].double()
    assert_close(found, expected, found.dtype)


def test_live_index_fills_the_other_rows(device):
    index = torch.tensor([[4, -1], [1 << 40, -9], [0, -5]], device=device)
    mask, bound = torch.tensor([True, False, True], device=device), torch.tensor(5, device=device)
    assert LiveIndex(index, mask, bound, wraps=True).run()[0].tolist() == [[4, 4], [0, 0], [0, 0]]
    assert LiveIndex(index[:, :1], mask, bound, drops=True).run()[0].tolist() == [[4], [-1], [0]]


@pytest.mark.parametrize("value", [-1, 5])
def test_live_index_refuses_a_value_out_of_range(value):
    with pytest.raises(IndexError, match="out of range"):
        LiveIndex(torch.tensor([[value]]), None, torch.tensor(5)).run()
