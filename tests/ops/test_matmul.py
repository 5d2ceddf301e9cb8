import itertools
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gnnlayers.ops import gather_mm, grouped_matmul, segment_matmul

from forms import FORMS
from support import (
    assert_differentiable_twice,
    assert_matches_formula,
    assert_near,
    leaf,
    no_collector,
    opcheck_calls,
    poison,
    ptr_of,
    reference_route,
    tracked,
)


def by_segment(ptr):
    def formula(x, weight, bias=None):
        parts = x.split(ptr.diff().tolist())
        outs = [part @ weight[t] + (0 if bias is None else bias[t]) for t, part in enumerate(parts)]
        return torch.cat(outs)

    return formula


def check_segments(sizes, k, n, device, dtype, ptr_device="cpu"):
    ptr, types = ptr_of(sizes), len(sizes)
    shapes = (sum(sizes), k), (types, k, n), (types, n)
    assert_matches_formula(
        lambda x, w, b: segment_matmul(x, ptr.to(ptr_device), w, b),
        by_segment(ptr),
        *(leaf(*shape, device=device, dtype=dtype) for shape in shapes),
    )


@pytest.mark.parametrize(
    ("k", "n"),
    [
        *[(1, 1), (3, 7), (16, 16), (32, 32), (33, 65), (64, 64), (100, 40), (128, 128)],
        *[(101, 103), (128, 384), (256, 256), (264, 136)],
    ],
)
def test_segment_matmul_matches_the_formula(device, dtype, k, n):
    check_segments([0, 1, 700, 0, 0, 31, 64, 129, 5, 0], k, n, device, dtype, ptr_device=device)


@pytest.mark.parametrize("width", [32, 64, 128])
def test_segments_that_many_workers_share(device, dtype, width):
    check_segments([40_000, 0, 3, *range(150), 9_000], width, width, device, dtype)


@pytest.mark.parametrize(("k", "n"), [(3, 7), (32, 32), (160, 32), (64, 64), (60, 50), (128, 128)])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_gradients_are_the_same_together_and_apart(device, dtype, k, n, transposed):
    """Together, a GPU takes them in one kernel."""
    ptr, options = ptr_of([9_000, 0, 1, 33, 700]), {"device": device, "dtype": dtype}
    x = leaf(9_734, k, **options)
    weight = leaf(5, n, k, **options).mT if transposed else leaf(5, k, n, **options)
    formula, exact = by_segment(ptr), [value.detach().double() for value in (x, weight)]
    assert_matches_formula(lambda x, w: segment_matmul(x, ptr, w), formula, x, weight)
    assert_matches_formula(
        lambda x: segment_matmul(x, ptr, weight.detach()), lambda x: formula(x, exact[1]), x
    )
    assert_matches_formula(
        lambda w: segment_matmul(x.detach(), ptr, w), lambda w: formula(exact[0], w), weight
    )


@given(
    sizes=st.lists(st.sampled_from([0, 0, 1, 2, 17, 64, 130, 400]), min_size=1, max_size=12),
    k=st.integers(0, 140),
    n=st.integers(0, 140),
)
def test_any_segments_and_widths(device, sizes, k, n):
    check_segments(sizes, k, n, device, torch.float32)


def test_an_empty_segment_has_a_zero_gradient(device):
    weight = leaf(3, 8, 8, device=device)
    poison(device)
    segment_matmul(torch.ones(5, 8, device=device), ptr_of([2, 0, 3]), weight).sum().backward()
    assert weight.grad.flatten(1).unique(dim=1).tolist() == [[2], [0], [3]]


@pytest.mark.parametrize(("sizes", "k", "n"), [([2, 3], 0, 8), ([0, 0], 4, 8), ([2, 3], 4, 0)])
def test_zero_rows_or_widths(device, dtype, sizes, k, n):
    check_segments(sizes, k, n, device, dtype)


def test_no_segments(device):
    x, weight = leaf(0, 4, device=device), leaf(0, 4, 3, device=device)
    out = segment_matmul(x, ptr_of([]), weight)
    out.sum().backward()
    assert (out.shape, weight.grad.shape) == ((0, 3), (0, 4, 3))


LAYOUTS = {
    "transposed": lambda t: t.mT.contiguous().mT,
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "padded": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    "offset": FORMS["shifted"],
    "expanded": FORMS["expanded"],
    "expanded columns": lambda t: t[..., :1].expand(t.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("k", "n"), [(3, 7), (1, 8), (8, 1), (64, 40), (96, 100)])
def test_any_strides(device, dtype, layout, k, n):
    ptr, lay = ptr_of([70, 0, 33]), LAYOUTS[layout]
    strided_ptr = torch.stack([ptr, ptr], 1).to(device, torch.int32)[:, 0]
    inputs = [lay(leaf(*s, device=device, dtype=dtype)) for s in ((103, k), (3, k, n), (3, n))]
    upstream = lay(torch.randn(103, n).to(device, dtype))
    out = segment_matmul(inputs[0], strided_ptr, *inputs[1:])
    exact = [t.detach().double().requires_grad_() for t in inputs]
    expected = tracked(by_segment(ptr), *exact)
    assert_near(out, expected)
    wanted = tracked(torch.autograd.grad, expected, exact, upstream.double())
    for grad, right in zip(torch.autograd.grad(out, inputs, upstream), wanted, strict=True):
        assert_near(grad, right)


@pytest.mark.parametrize(("half", "total"), [(torch.float16, 5000), (torch.bfloat16, 4992)])
def test_half_types_accumulate_in_float32(device, half, total):
    ones = torch.ones(5000, 1, device=device, dtype=half)
    assert segment_matmul(ones.T, ptr_of([1]), ones[None]).item() == total
    weight, bias = leaf(1, 1, 1, device=device, dtype=half), leaf(1, 1, device=device, dtype=half)
    segment_matmul(ones, ptr_of([5000]), weight, bias).sum().backward()
    assert weight.grad.item() == bias.grad.item() == total


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_half_value_survives_and_rounds_as_torch_does(device, half):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half).to(device)[:, None]
    for factor in (1, 0.3, 3):
        weight = torch.full((1, 1, 1), factor, dtype=half, device=device)
        expected = (values.float() * weight.item()).to(half)
        actual = segment_matmul(values, ptr_of([2**16]), weight)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_autocast(device, half):
    x = leaf(9, 8, device=device, dtype=half)
    weight, bias, ptr = leaf(2, 8, 4, device=device), leaf(2, 4, device=device), ptr_of([4, 5])
    with torch.autocast(device, half):
        out = segment_matmul(x, ptr, weight, bias)
        assert grouped_matmul([x], [weight[0]])[0].dtype == half
        assert segment_matmul(x.double(), ptr, weight.double()).dtype == torch.float64
    out.sum().backward()
    assert (out.dtype, x.grad.dtype, weight.grad.dtype) == (half, half, torch.float32)
    assert_near(out, tracked(by_segment(ptr), x.double(), weight.double(), bias.double()))


@pytest.mark.parametrize("width", [8, 32, 64, 100, 128, 256])
def test_float32_is_as_accurate_as_torchs(device, width):
    almost_one = torch.full((70, width), 1 + 2**-12, device=device)
    identity = torch.eye(width, device=device)[None]
    assert torch.equal(segment_matmul(almost_one, ptr_of([70]), identity), almost_one)

    ptr = ptr_of([3000, 40, 5000])
    inputs = leaf(8040, width, device=device), leaf(3, width, width, device=device)
    upstream = torch.randn(8040, width, device=device)

    def results(function, dtype):
        args = [t.to(dtype) for t in inputs]
        out = function(*args)
        return out, *torch.autograd.grad(out, args, upstream.to(dtype))

    ours = results(lambda x, w: segment_matmul(x, ptr, w), torch.float32)
    plain, exact = (results(by_segment(ptr), kind) for kind in (torch.float32, torch.float64))
    for mine, torchs, right in zip(ours, plain, exact, strict=True):
        assert (mine - right).norm() <= 2 * (torchs - right).norm()


@pytest.mark.parametrize("special", [torch.inf, -torch.inf, torch.nan, 3.4028e38])
@pytest.mark.parametrize("k", [32, 64, 128])
def test_values_that_are_not_finite_survive(device, special, k):
    ptr = ptr_of([300, 4000])
    x, weight = torch.rand(4300, k, device=device), torch.rand(2, k, k, device=device) / 128
    x[7, 3] = x[4000, 30] = special
    upstream = torch.rand(4300, k, device=device) / 2
    weight.requires_grad_()
    out, expected = segment_matmul(x, ptr, weight), by_segment(ptr)(x, weight)
    torch.testing.assert_close(out, expected, equal_nan=True)
    grads = [torch.autograd.grad(o, weight, upstream)[0] for o in (out, expected)]
    torch.testing.assert_close(*grads, equal_nan=True, rtol=1e-4, atol=0)

    x, upstream = upstream.requires_grad_(), x
    outs = segment_matmul(x, ptr, weight), by_segment(ptr)(x, weight)
    grads = [torch.autograd.grad(o, (x, weight), upstream) for o in outs]
    torch.testing.assert_close(*grads, equal_nan=True, rtol=1e-4, atol=0)


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3))[1:])
def test_first_and_second_gradients_of_any_inputs(device, needs):
    ptr, types = ptr_of([2, 0, 3]), torch.tensor([2, 0, 2, 2, 0], device=device)
    inputs = [
        leaf(*shape, device=device, dtype=torch.float64).requires_grad_(need)
        for shape, need in zip(((5, 3), (3, 3, 2), (3, 2)), needs, strict=True)
    ]
    assert_differentiable_twice(lambda x, w, b: segment_matmul(x, ptr, w, b), *inputs)
    assert_differentiable_twice(lambda x, w, b: gather_mm(x, w, idx_b=types, bias=b), *inputs)
    assert_differentiable_twice(
        lambda x, w, b: tuple(grouped_matmul([x, x[:2, :1]], [w[0], w[1, :1]], [b[0], b[1]])),
        *inputs,
    )


def test_backward_twice_doubles_and_forward_alone_leaks_nothing(device):
    x, weight = leaf(5, 3, device=device), leaf(2, 3, 4, device=device)
    with no_collector():
        out = segment_matmul(x, ptr_of([2, 3]), weight)
        out.sum().backward(retain_graph=True)
        once = weight.grad.clone()
        out.sum().backward(retain_graph=True)
        assert torch.equal(weight.grad, 2 * once)
        alive = weakref.ref(out)
        del out
        assert alive() is None


@pytest.mark.parametrize(("k", "n"), [(3, 7), (64, 128), (128, 128)])
@pytest.mark.parametrize("index_type", [torch.int64, torch.int32, torch.uint8])
def test_gather_mm(device, dtype, k, n, index_type):
    types = torch.randint(5, (900,), device=device) * 2
    assert_matches_formula(
        lambda a, b, bias: gather_mm(a, b, idx_b=types.to(index_type), bias=bias),
        lambda a, b, bias: torch.einsum("ik,ikn->in", a, b[types]) + bias[types],
        *(leaf(*shape, device=device, dtype=dtype) for shape in ((900, k), (10, k, n), (10, n))),
    )


def test_grouped_matmul_of_many_shapes_and_layouts(device, dtype):
    shapes = [((i * 37) % 300, (i * 11) % 70, (i * 7) % 90) for i in range(49)] + [(3000, 64, 8)]
    inputs = [
        leaf(*s, device=device, dtype=dtype) for m, k, n in shapes for s in ((m, k), (n, k), (n,))
    ]

    def with_each(multiply):
        def function(*tensors):
            others = [w.T if i % 4 else w.T.contiguous() for i, w in enumerate(tensors[1::3])]
            return torch.cat([o.flatten() for o in multiply(tensors[0::3], others, tensors[2::3])])

        return function

    def loop(*lists):
        return [x @ w + b for x, w, b in zip(*lists, strict=True)]

    assert_matches_formula(with_each(grouped_matmul), with_each(loop), *inputs)


def test_grouped_matmul_gives_no_gradient_for_an_unused_product(device):
    weights, x = [leaf(3, 2, device=device) for _ in range(2)], torch.ones(4, 3, device=device)
    grouped_matmul([x, x], weights, [None, leaf(2, device=device)])[0].sum().backward()
    assert weights[0].grad.unique().tolist() == [4]
    assert weights[1].grad is None
    assert grouped_matmul([], []) == []


BAD_CALLS = {
    "ptr must not decrease": lambda x, w, i: segment_matmul(x, torch.tensor([0, 70, 64]), w),
    "ptr must run from 0 to 64": lambda x, w, i: segment_matmul(x, torch.tensor([0, 2, 4]), w),
    "ptr must run from 0": lambda x, w, i: segment_matmul(x, torch.tensor([1, 2, 64]), w),
    "ptr must have 3 entries": lambda x, w, i: segment_matmul(x, ptr_of([64]), w),
    "ptr must hold integers": lambda x, w, i: segment_matmul(x, ptr_of([4, 60]).float(), w),
    "ptr must be a tensor": lambda x, w, i: segment_matmul(x, [0, 4, 64], w),
    "inputs must be float16": lambda x, w, i: segment_matmul(x.long(), ptr_of([4, 60]), w),
    "inputs must have shape": lambda x, w, i: segment_matmul(x[0], ptr_of([4, 60]), w),
    "inputs must be a dense": lambda x, w, i: segment_matmul(x.to_sparse(), ptr_of([4, 60]), w),
    "other must have shape": lambda x, w, i: segment_matmul(x, ptr_of([4, 60]), w.mT),
    "other must be torch.float32": lambda x, w, i: segment_matmul(x, ptr_of([4, 60]), w.double()),
    "other must be on": lambda x, w, i: segment_matmul(x, ptr_of([4, 60]), w.to("meta")),
    "bias must have shape": lambda x, w, i: segment_matmul(x, ptr_of([4, 60]), w, w[0, 0]),
    r"idx_b must lie in \[0, 2\), got 2": lambda x, w, i: gather_mm(x, w, idx_b=i + 2),
    "idx_b must lie in .* got -1": lambda x, w, i: gather_mm(x, w, idx_b=i - 1),
    "idx_b must lie in .* got 4294967296": lambda x, w, i: gather_mm(x, w, idx_b=i + 2**32),
    "idx_b must have shape": lambda x, w, i: gather_mm(x, w, idx_b=i[1:]),
    "others must have 1 items": lambda x, w, i: grouped_matmul([x], list(w)),
    r"others\[1\] must have shape": lambda x, w, i: grouped_matmul([x, x], [w[0], w[1].T]),
    r"biases\[0\] must have shape": lambda x, w, i: grouped_matmul([x], [w[0]], [x[0]]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_names_the_argument(device, message):
    x, weight = torch.ones(64, 4, device=device), torch.ones(2, 4, 3, device=device)
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message](x, weight, torch.zeros(64, dtype=torch.long, device=device))


def test_more_rows_than_int32_counts_raise_before_a_launch(device):
    x = torch.ones(1, 1, device=device).expand(2**31, 1)
    with pytest.raises(ValueError, match="at most"):
        segment_matmul(x, ptr_of([2**31]), torch.ones(1, 1, 0, device=device))


def test_the_reference_agrees(device, dtype):
    with reference_route():
        check_segments([0, 1, 70, 0, 31, 0], 5, 3, device, dtype)
        check_segments([0, 0], 5, 3, device, dtype)


def test_opcheck(device):
    x, weight, bias = (leaf(*shape, device=device) for shape in ((5, 3), (3, 3, 2), (3, 2)))

    def calls():
        segment_matmul(x, ptr_of([2, 0, 3]), weight, bias).sum().backward()
        gather_mm(x, weight, idx_b=torch.tensor([2, 0, 2, 2, 0], device=device))

    names = {"check_ptr", "build_csr", "segment_matmul", "segment_matmul_weight_gradient"}
    assert opcheck_calls(calls) == names
    lists = opcheck_calls(lambda: grouped_matmul([x, x], list(weight[:2]))[1].sum().backward())
    assert lists == {"segment_matmul", "segment_matmul_weight_gradient"}


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_ops_equal_eager_and_still_check_ptr(device):
    def function(x, ptr, types, weight):
        typed = segment_matmul(x, ptr, weight) + gather_mm(x, weight, idx_b=types)
        return typed + sum(grouped_matmul([x, x], [weight[0], weight[1]]))

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes in ([4, 0, 7], [20, 9, 1]):
        ptr, types = ptr_of(sizes), torch.randint(3, (sum(sizes),), device=device)
        x, weight = leaf(sum(sizes), 5, device=device), leaf(3, 5, 6, device=device)
        assert_matches_formula(
            lambda x, w, ptr=ptr, types=types: compiled(x, ptr, types, w),
            lambda x, w, ptr=ptr, types=types: (
                by_segment(ptr)(x, w) + (x[:, None] @ w[types])[:, 0] + x @ w[0] + x @ w[1]
            ),
            x,
            weight,
        )
    with pytest.raises(ValueError, match="ptr must not decrease"):
        compiled(x, torch.tensor([0, 9, 3, 30]), types, weight)
