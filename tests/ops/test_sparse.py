"""The ops on torch's sparse matrices."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from gnnlayers._primitives import values_of, with_values
from gnnlayers.ops import generalized_spmm, masked_matmul, sparse_matmul

from support import (
    assert_differentiable_twice,
    assert_matches_formula,
    assert_near,
    leaf,
    native_calls,
    on_grid,
    peak_bytes,
    reduce_groups,
    tracked,
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR tensor support|invariant checks)")


@pytest.fixture(params=["csr", "coo"])
def sparse(request):
    return torch.Tensor.to_sparse_csr if request.param == "csr" else torch.Tensor.to_sparse


def pattern(device, width=300):
    """Entries with an empty row and column, and a full row."""
    dense = torch.rand(6, width) < 0.3
    dense[1], dense[3], dense[:, 2] = True, False, False
    return dense.to(device), *dense.to(device).nonzero(as_tuple=True)


@pytest.mark.parametrize("shape", [(), (7,), (2, 16)])
def test_sparse_matmul_matches_the_dense_product(device, dtype, sparse, shape):
    mask, rows, columns = pattern(device)

    def formula(values, x):
        return torch.tensordot(
            values.new_zeros(mask.shape).index_put((rows, columns), values), x, 1
        )

    def function(values, x):
        return sparse_matmul(with_values(sparse(mask.float()), values), x)

    inputs = (
        leaf(len(rows), device=device, dtype=dtype),
        leaf(300, *shape, device=device, dtype=dtype),
    )
    assert_matches_formula(function, formula, *inputs)
    if dtype == torch.float64:
        assert_differentiable_twice(function, *inputs)


def test_a_product_without_gradients_is_the_same(device, sparse):
    matrix = sparse(pattern(device)[0] * torch.randn(6, 300, device=device))
    for x in (torch.randn(300, 32, device=device), torch.randn(7, 300, device=device).T):
        for _ in range(2):
            matrix.values().mul_(2)
            assert_near(
                sparse_matmul(matrix, x), tracked(torch.mm, matrix.to_dense().double(), x.double())
            )
    with pytest.raises(ValueError, match=r"dense must have shape \[300, 7\]"):
        sparse_matmul(matrix, x[1:])


def test_a_sparse_gradient_keeps_the_layout_and_the_pattern(device, sparse):
    matrix = sparse(torch.tensor([[1.0, 2], [0, 3]], device=device)).requires_grad_()
    out = sparse_matmul(matrix, torch.tensor([[1.0, 10], [100, 1000]], device=device).T)
    assert out.tolist() == [[21, 2100], [30, 3000]]
    for calls in (1, 2):
        out.sum().backward(retain_graph=True)
        assert matrix.grad.layout == matrix.layout
        assert (matrix.grad.to_dense() / calls).tolist() == [[101, 1010], [0, 1010]]


@pytest.mark.parametrize("mul", ["mul", "add"])
@pytest.mark.parametrize("reducer", ["add", "min", "max"])
def test_the_six_semirings(device, dtype, sparse, reducer, mul):
    mask, rows, columns = pattern(device)
    filled = mask.any(1)

    def function(values, x):
        return generalized_spmm(with_values(sparse(mask.float()), values), x, reducer, mul)

    def formula(values, x):
        terms = getattr(torch, mul)(values[:, None], x[columns])
        return reduce_groups(terms, rows, 6, reducer.replace("add", "sum"), split_ties=False)[
            filled
        ]

    for width in (5, 16):
        inputs = [
            on_grid(*shape, device=device, dtype=dtype) for shape in (rows.shape, (300, width))
        ]
        assert_matches_formula(lambda *v: function(*v)[filled], formula, *inputs)
    empty = {"add": 0, "min": torch.finfo(dtype).max, "max": torch.finfo(dtype).min}[reducer]
    assert function(*inputs)[3].unique().tolist() == [empty]
    if dtype == torch.float64:
        untied = [leaf(*value.shape, device=device, dtype=dtype) for value in inputs]
        assert_differentiable_twice(lambda *v: function(*v)[filled], *untied)


def test_duplicate_entries_add_up_first(device):
    values = torch.tensor([2.0, 1, 3], device=device, requires_grad=True)
    matrix = torch.sparse_coo_tensor([[0, 0, 0], [1, 0, 1]], values, (1, 2), device=device)
    out = generalized_spmm(matrix, torch.tensor([[4.5], [1.0]], device=device), sum="max")
    out.backward()
    assert (out.item(), values.grad.tolist()) == (5, [1, 0, 1])


@pytest.mark.parametrize("depth", [1, 7, 128])
def test_masked_matmul_matches_the_dense_product(device, dtype, sparse, depth):
    mask, _, _ = pattern(device)
    inputs = [leaf(*shape, device=device, dtype=dtype) for shape in ((6, depth), (depth, 300))]

    def function(x, y):
        return values_of(masked_matmul(x, y, sparse(mask)))

    assert masked_matmul(*inputs, sparse(mask)).layout == sparse(mask).layout
    assert_matches_formula(function, lambda x, y: (x @ y)[mask], *inputs)
    if dtype == torch.float64:
        assert_differentiable_twice(function, *inputs)


@pytest.mark.parametrize("upstream", ["values", "to_dense", "dense", "other pattern"])
def test_masked_matmul_takes_any_upstream_gradient(device, sparse, upstream):
    mask, _, _ = pattern(device, 9)
    x, y, weights = (leaf(*shape, device=device) for shape in ((6, 4), (4, 9), (6, 9)))
    weights = weights.detach().relu()
    out = masked_matmul(x, y, sparse(mask))
    root, grad = {
        "values": lambda: (out.values(), weights[mask]),
        "to_dense": lambda: (out.to_dense(), weights),
        "dense": lambda: (out, weights),
        "other pattern": lambda: (out, sparse(weights)),
    }[upstream]()
    expected = tracked(lambda: torch.autograd.grad(x @ y, (x, y), weights * mask))
    for actual, right in zip(torch.autograd.grad(root, (x, y), grad), expected, strict=True):
        assert_near(actual, right)


@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_no_dense_product_is_built(device, layout):
    size, x = 100_000, leaf(100_000, 4, device=device)
    indices = torch.stack([torch.arange(size), torch.randperm(size)]).to(device)
    mask = torch.sparse_coo_tensor(indices, x.new_ones(size), (size, size)).coalesce()
    mask = mask.to_sparse_csr() if layout == "csr" else mask

    def step():
        scores = masked_matmul(x, x.T, mask)
        scores.values().sum().backward(retain_graph=True)
        sparse_matmul(scores, x).sum().backward()

    assert peak_bytes(step, device) < 200 * size  # of 4 * size**2


def test_a_pattern_is_checked_once_and_again_when_it_changes(device):
    offsets, columns = torch.tensor([0, 1, 2], device=device), torch.tensor([0, 1], device=device)
    x = torch.tensor([1.0, 10], device=device)

    def product(scale):
        matrix = torch.sparse_csr_tensor(offsets, columns, x.new_full((2,), scale), (2, 2))
        return sparse_matmul(matrix, x).tolist()

    assert product(1) == [1, 10]
    with native_calls("build_csr") as sorts:
        assert product(2) == [2, 20]
    assert not sorts
    columns[0] = 1
    assert product(1) == [10, 10]
    offsets[1] = 0
    assert product(1) == [0, 20]


def test_a_matrix_that_is_overwritten_in_place(device, sparse):
    eye, x = torch.eye(2, device=device), torch.tensor([1.0, 10], device=device)
    matrix = sparse(eye)
    assert sparse_matmul(matrix, x).tolist() == [1, 10]
    assert sparse_matmul(matrix.copy_(sparse(eye.flip(0))), x).tolist() == [10, 1]


def test_a_dispatch_mode_changes_nothing(device, sparse):
    matrix, x = sparse(pattern(device, 9)[0].float()), leaf(9, 4, device=device)
    with FlopCounterMode(display=False):
        assert_matches_formula(
            lambda x: sparse_matmul(masked_matmul(x[:6], x.T, matrix), x),
            lambda x: (x[:6] @ x.T * matrix.to_dense()) @ x,
            x,
        )


def test_no_entries(device, sparse):
    matrix, x = sparse(torch.zeros(2, 3, device=device)), leaf(3, 4, device=device)
    out = sparse_matmul(matrix, x)
    (out.sum() + masked_matmul(x[:2], x.T, matrix).values().sum()).backward()
    assert (out.tolist(), x.grad.tolist()) == ([[0] * 4] * 2, [[0] * 4] * 3)


def test_autocast(device, sparse):
    matrix = sparse(torch.randn(4, 3, device=device)).requires_grad_()
    x = leaf(3, 8, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        out = sparse_matmul(matrix, x)
    out.sum().backward()
    assert (out.dtype, matrix.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_near(out, tracked(torch.mm, matrix.detach().to_dense(), x.float()))


def csr(offsets, columns):
    values = torch.ones(len(columns))
    return torch.sparse_csr_tensor(offsets, columns, values, (2, 2), check_invariants=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, x: sparse_matmul(x, x), "sparse must be a sparse CSR or COO tensor"),
        (lambda a, x: sparse_matmul(x.to_sparse_csc(), x), "sparse must be a sparse CSR or COO"),
        (lambda a, x: sparse_matmul(x.to_sparse(1), x), "sparse must have two sparse axes"),
        (lambda a, x: sparse_matmul(a, x[:1]), r"dense must have shape \[2, 2\]"),
        (lambda a, x: sparse_matmul(a, x.double()), "sparse must be torch.float64"),
        (lambda a, x: sparse_matmul(a.long(), x), "sparse must be float16"),
        (lambda a, x: sparse_matmul(csr([0, 1, 2], [0, 2]), x), "sparse's columns must lie in"),
        (lambda a, x: sparse_matmul(csr([0, 3, 2], [0, 1]), x), "crow_indices must not decrease"),
        (lambda a, x: generalized_spmm(a, x, sum="mean"), "sum must be one of add, min, max"),
        (lambda a, x: generalized_spmm(a, x, mul="div"), "mul must be one of mul, add"),
        (lambda a, x: masked_matmul(x, x[:, :1], a), r"y must have shape \[2, 2\]"),
        (lambda a, x: masked_matmul(x[:1], x, a), r"x must have shape \[2, \*\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.eye(2).to_sparse(), torch.ones(2, 2))
