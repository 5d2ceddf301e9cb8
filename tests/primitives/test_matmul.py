"""The segment matmul below the public checks: heads, repeated rows, and a `ptr` nobody has read."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gnnlayers._primitives.matmul import Factors, Rows, segment_matmul
from gnnlayers.graph import CSR

from support import assert_matches_formula, leaf, poison, ptr_of


@pytest.mark.parametrize(("heads", "k", "n"), [(3, 5, 2), (4, 32, 32), (2, 136, 72)])
def test_heads_with_gathered_and_summed_rows(device, dtype, heads, k, n):
    ptr = ptr_of([300, 0, 40, 1]).to(device)
    types = torch.arange(4, device=device).repeat_interleave(ptr.diff())
    source, target = torch.randint(30, (2, 341), device=device, dtype=torch.int32)
    gather, scatter = (Rows.of(CSR.of_index(index, 31)) for index in (source, target))

    def formula(x, weight, bias):
        terms = torch.einsum("ihk,ihkn->ihn", x[source].view(-1, heads, k), weight[types])
        return x.new_zeros(31, heads * n).index_add(0, target, (terms + bias[types]).flatten(1))

    shapes = (31, heads * k), (4, heads, k, n), (4, heads, n)
    assert_matches_formula(
        lambda *factors: segment_matmul(Factors(*factors), ptr, gather, scatter),
        formula,
        *(leaf(*shape, device=device, dtype=dtype) for shape in shapes),
    )


def ones_through(ptr, rows, width, device):
    shapes = (rows, width), (len(ptr) - 1, width, width), (len(ptr) - 1, width)
    inputs = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes]
    poison(device)
    out = segment_matmul(Factors(*inputs), torch.tensor(ptr, device=device))
    poison(device)
    return out, *torch.autograd.grad(out.sum(), inputs)


@pytest.mark.parametrize("width", [32, 128])
def test_rows_that_ptr_leaves_out_are_zero(device, width):
    out, grad_x, grad_weight, grad_bias = ones_through([1, 3, 6], 64, width, device)
    assert out.unique(dim=1).flatten().tolist() == [0] + [width + 1] * 5 + [0] * 58
    assert grad_x.unique(dim=1).flatten().tolist() == [0] + [width] * 5 + [0] * 58
    assert grad_weight.flatten(1).unique(dim=1).tolist() == [[2], [3]]
    assert grad_bias.unique(dim=1).tolist() == [[2], [3]]


@pytest.mark.parametrize("width", [32, 128])
@given(
    st.lists(st.integers(-50, 9000) | st.sampled_from([-(2**40), 2**40]), min_size=2, max_size=9)
)
def test_any_ptr_writes_every_element_and_stays_in_bounds(device, width, ptr):
    out, grad_x, *sums = ones_through(ptr, 8000, width, device)
    assert set(out.unique().tolist()) <= {0, width + 1}
    assert set(grad_x.unique().tolist()) <= {0, width}
    for grad in sums:
        assert ((grad >= 0) & (grad == grad.round())).all()
