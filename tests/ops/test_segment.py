"""`segment_reduce` and `scatter_add`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.utils import scatter, segment

from gnnlayers.ops import scatter_add, segment_reduce

from support import (
    assert_differentiable_twice,
    assert_matches_formula,
    leaf,
    needs_cuda,
    on_grid,
    poison,
    ptr_of,
    reduce_groups,
)

REDUCERS = ["sum", "mean", "min", "max"]


def pair(reducer, sizes, device, ptr_device):
    ptr = ptr_of(sizes).to(ptr_device)
    index = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(device)
    return (
        lambda x: segment_reduce(reducer, x, ptr),
        lambda x: reduce_groups(x, index, len(sizes), reducer),
    )


@pytest.mark.parametrize("reducer", REDUCERS)
@pytest.mark.parametrize("shape", [(), (7,), (2, 16)])
def test_segment_reduce_matches_the_formula(device, dtype, reducer, shape):
    x = on_grid(710, *shape, device=device, dtype=dtype)
    assert_matches_formula(*pair(reducer, [0, 3, 700, 0, 1, 6, 0], device, "cpu"), x)


@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 255, 256, 257, 600]), min_size=1, max_size=5),
    width=st.sampled_from([0, 1, 3, 8, 132]),
    reducer=st.sampled_from(REDUCERS),
)
def test_segments_of_any_length(device, sizes, width, reducer):
    x = on_grid(sum(sizes), width, device=device)
    assert_matches_formula(*pair(reducer, sizes, device, device), x)


@pytest.mark.parametrize("reducer", REDUCERS)
def test_segment_reduce_matches_pyg_and_has_second_gradients(device, reducer):
    ptr, x = ptr_of([2, 0, 5]).to(device), leaf(7, 3, device=device, dtype=torch.float64)
    assert_matches_formula(
        lambda x: segment_reduce(reducer, x, ptr), lambda x: segment(x, ptr, reducer), x
    )
    assert_differentiable_twice(lambda x: segment_reduce(reducer, x, ptr), x)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    ("reducer", "values", "grads"),
    [
        ("sum", [0, 3, 3, 0, 0], [2, 2, 3]),
        ("mean", [0, 1.5, 3, 0, 0], [1, 1, 3]),
        ("max", [0, 2, 3, 0, 0], [0, 2, 3]),
    ],
)
def test_empty_segments(device, dtype, reducer, values, grads):
    x = torch.tensor([1.0, 2, 3], device=device, dtype=dtype, requires_grad=True)
    poison(device)
    out = segment_reduce(reducer, x, torch.tensor([0, 0, 2, 3, 3, 3], device=device))
    out.backward(out.new_tensor([1, 2, 3, 4, 5]))
    assert (out.tolist(), x.grad.tolist()) == (values, grads)


def test_a_mean_of_more_than_float16_can_sum(device):
    x = torch.full((70_000,), 3.0, device=device, dtype=torch.float16)
    assert segment_reduce("mean", x, ptr_of([70_000])).tolist() == [3]


def test_a_tensor_of_more_than_2_to_the_31_elements(device):
    rows = 2**24 + 1
    x = torch.zeros(rows, 128, dtype=torch.float16, device=device)
    x[-1] = 7
    assert segment_reduce("max", x, ptr_of([rows])).unique().tolist() == [7]


@needs_cuda
@pytest.mark.parametrize(
    ("ptr", "sums", "covered"),
    [([0, 2, 4], [2, 2], 4), ([3, 5, 900], [2, 595], 597), ([-5, 2**40], [600], 600), ([7], [], 0)],
)
def test_rows_that_a_gpus_offsets_miss_count_for_nothing(ptr, sums, covered):
    x = torch.ones(600, device="cuda", requires_grad=True)
    poison("cuda")
    out = segment_reduce("sum", x, torch.tensor(ptr, device="cuda"))
    out.sum().backward()
    assert (out.tolist(), x.grad.sum().item()) == (sums, covered)


@needs_cuda
def test_a_gpus_decreasing_offsets_stay_in_bounds():
    offsets = torch.randint(-50, 700, (40,), device="cuda")
    assert 0 <= segment_reduce("sum", torch.ones(600, device="cuda"), offsets).sum() <= 600


@pytest.mark.parametrize("shape", [(), (33,), (2, 8)])
def test_scatter_add_matches_pyg(device, dtype, shape):
    index = torch.cat([torch.randint(6, (40,)), torch.ones(600).long()])[torch.randperm(640)]
    index = index.to(device)
    x = leaf(640, *shape, device=device, dtype=dtype)
    assert_matches_formula(lambda x: scatter_add(x, index, 8), lambda x: scatter(x, index, 0, 8), x)
    if dtype == torch.float64:
        assert_differentiable_twice(lambda x: scatter_add(x, index.int(), 8), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: segment_reduce("prod", x, ptr_of([4])), "op must be one of sum, mean, min, max"),
        (lambda x: segment_reduce("sum", x.int(), ptr_of([4])), "x must be float16"),
        (lambda x: segment_reduce("sum", x, ptr_of([3])), "offsets must run from 0 to 4"),
        (lambda x: segment_reduce("sum", x, ptr_of([5, -1])), "offsets must not decrease"),
        (lambda x: segment_reduce("sum", x, ptr_of([])[:0]), "offsets must not be empty"),
        (lambda x: scatter_add(x, torch.arange(4), 3), r"idx must lie in \[0, 3\)"),
        (lambda x: scatter_add(x, torch.arange(3), 3), r"idx must have shape \[4\]"),
        (lambda x: scatter_add(x[:, None], torch.arange(4), 1), "write dim=1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(4, 2))
