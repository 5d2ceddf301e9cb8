"""torch-scatter's family, against its rules written out for each element."""

import itertools
import math
import random

import pytest
import torch

from gnnlayers import ops

from support import native_calls

GROUPS = 4


def members(src, index, dim, groups):
    """Each result's place, with the positions and the places of its elements."""
    shape = [*src.shape[:dim], groups, *src.shape[dim + 1 :]]
    found = {place: [] for place in itertools.product(*map(range, shape))}
    for place in itertools.product(*map(range, src.shape)):
        if (group := int(index[place])) >= 0:
            found[(*place[:dim], group, *place[dim + 1 :])].append(place)
    return shape, found


def by_rule(src, index, dim, groups, reduce, start=None, rounding="floor"):
    """`index` has the shape of `src`. Gives the values and the winners' positions."""
    (shape, found), values, positions = members(src, index, dim, groups), [], []
    for place, own in found.items():
        terms = [*([] if start is None else [start[place]]), *[src[each] for each in own]]
        value, position = src.sum() * 0 + (reduce == "mul"), src.shape[dim]
        if reduce in ("min", "max") and terms:
            best = {"min": min, "max": max}[reduce](range(len(terms)), key=terms.__getitem__)
            value, best = value + terms[best], best - (start is not None)
            position = own[best][dim] if best >= 0 else position
        elif terms:
            value = value * math.prod(terms) if reduce == "mul" else value + sum(terms)
        if reduce == "mean":
            count = max(len(own), 1)
            value = value.div(count, rounding_mode=None if src.is_floating_point() else rounding)
        values.append(value)
        positions.append(position)
    values = torch.stack(values) if values else src.flatten()[:0]
    return values.view(shape), torch.tensor(positions, device=src.device).long().view(shape)


def drawn(rng, device, dtype):
    """Small numbers, so that many tie; an index in any form; and that index spread out."""
    shape = [rng.choice([0, 1, 2, 2, 3, 3, 5, 5]) for _ in range(rng.randint(1, 3))]
    dim, src = rng.randrange(len(shape)), torch.randint(-2, 4, shape).to(device, dtype)
    if rng.random() < 0.4:
        sizes, spread = [shape[dim]], [-1 if axis == dim else 1 for axis in range(len(shape))]
    else:
        axes = rng.randint(dim + 1, len(shape))
        sizes = [rng.choice([size, size, 1]) for size in shape[:axes]]
        spread = sizes + [1] * (len(shape) - axes)
    index = torch.randint(GROUPS - 1, sizes).to(device, rng.choice([torch.int64, torch.int32]))
    whole = index.view([index.numel() if size < 0 else size for size in spread]).expand(shape)
    src = src.mT.contiguous().mT if src.dim() > 1 and rng.random() < 0.3 else src
    return src, whole if rng.random() < 0.2 else index, whole, dim


def assert_same(found, expected, inputs, order=2):
    torch.testing.assert_close(found, expected)
    outs = [found], [expected]
    for _ in range(order if found.requires_grad else 0):
        losses = [sum((t + 0.3).sin().sum() for t in each) + 0 * inputs[0].sum() for each in outs]
        if not all(loss.requires_grad for loss in losses):
            break
        options = {"create_graph": True, "materialize_grads": True}
        outs = [torch.autograd.grad(loss, inputs, **options) for loss in losses]
        torch.testing.assert_close(*outs)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(4 * metafunc.config.getoption("draws")))


def cases(seed, device, dtypes=(torch.float64, torch.float64, torch.int64, torch.int16)):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(10):
        src, index, whole, dim = drawn(rng, device, rng.choice(dtypes))
        yield rng, src.requires_grad_(src.is_floating_point()), index, whole, dim


def start_for(rng, src, dim):
    if rng.random() < 0.6:
        return None
    shape = [*src.shape[:dim], GROUPS, *src.shape[dim + 1 :]]
    return torch.randint(-1, 3, shape).to(src).requires_grad_(src.requires_grad)


@pytest.mark.parametrize("reduce", ["sum", "mul", "mean", "min", "max"])
def test_scatter_follows_the_rules(device, reduce, seed):
    for rng, src, index, whole, dim in cases(seed, device):
        start = start_for(rng, src, dim)
        expected, positions = by_rule(src, whole, dim, GROUPS, reduce, start)
        out, axis = None if start is None else start.clone(), dim - rng.choice([0, src.dim()])
        found = getattr(ops, f"scatter_{reduce}")(src, index, axis, out, GROUPS)
        if reduce in ("min", "max"):
            assert torch.equal(found[1], positions)
            found = found[0]
        assert out is None or found is out
        assert found.is_contiguous()
        inputs = [src] if start is None else [src, start]
        assert_same(found, expected.to(src.dtype), inputs, 1 if reduce == "mul" else 2)


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_segments_and_their_gathers_follow_the_rules(device, reduce, seed):
    for rng, src, _, _, dim in cases(seed, device):
        length, lead = src.shape[dim], [rng.choice([size, 1]) for size in src.shape[:dim]]
        indptr = torch.randint(length + 1, (*lead, GROUPS + 1)).sort()[0].to(device)
        index = (torch.arange(length, device=device)[:, None] >= indptr[..., None, :]).sum(-1) - 1
        index = index.masked_fill(index == GROUPS, -1)
        tail = (..., *[None] * (src.dim() - 1 - dim))
        for kind, given, own in (("csr", indptr, index), ("coo", *[index.clamp(min=0)] * 2)):
            whole = own[tail].expand(src.shape)
            expected, positions = by_rule(src, whole, dim, GROUPS, reduce, None, "trunc")
            options = (
                {"dim_size": GROUPS}
                if kind == "coo"
                else {"out": torch.ones_like(expected).to(src)}
            )
            found = getattr(ops, f"segment_{reduce}_{kind}")(src, given, **options)
            if reduce in ("min", "max"):
                assert torch.equal(found[1], positions)
                found = found[0]
            assert_same(found, expected.to(src.dtype), [src])
            spread = getattr(ops, f"gather_{kind}")(found, given, torch.ones_like(src))
            plain = expected.gather(dim, whole.clamp(min=0)) * (whole >= 0)
            assert_same(spread, plain.to(src.dtype), [src])


def test_composites_follow_their_formulas(device, seed):
    for rng, src, index, whole, dim in cases(seed, device, [torch.float64]):
        src = (src.detach() + torch.rand_like(src)).requires_grad_()

        def total(values, whole=whole, dim=dim):
            return by_rule(values, whole, dim, GROUPS, "sum")[0]

        def spread(values, whole=whole, dim=dim):
            return values.gather(dim, whole.long())

        counts, sums = total(torch.ones_like(src)), total(src.exp())
        weights, unbiased = src.exp() / spread(sums), rng.random() < 0.5
        assert_same(ops.scatter_softmax(src, index, dim), weights, [src])
        assert_same(ops.scatter_log_softmax(src, index, dim), weights.log(), [src])
        expected = sums.masked_fill(counts == 0, 1).log()
        assert_same(ops.scatter_logsumexp(src, index, dim, dim_size=GROUPS), expected, [src])
        if (start := start_for(rng, src, dim)) is not None:
            found = ops.scatter_logsumexp(src, index, dim, start.clone())
            assert_same(found, (sums + start.exp()).log(), [src, start])
        squares = total((src - spread(total(src) / counts.clamp(min=1))).square())
        variance = squares / ((counts - int(unbiased)).clamp(min=1) + 1e-6)
        expected = variance.masked_fill(counts < 2, 1).sqrt() * (counts > 1)
        assert_same(ops.scatter_std(src, index, dim, None, GROUPS, unbiased), expected, [src])


def test_worked_examples(device):
    def on(*values):
        return torch.tensor(values, device=device)

    for src in (on(-3, -1, -2, -1), on(-3.0, -1, -2, -1)):
        found = ops.scatter_max(src, on(0, 0, 2, 0), dim_size=4)
        assert [each.tolist() for each in found] == [[-1, 0, -2, 0], [1, 4, 2, 4]]
    src, index = torch.arange(1.0, 10, device=device).view(3, 3), on(0, 0, 1)
    by_columns, by_rows = [[3, 3], [9, 6], [15, 9]], [[5, 7, 9], [7, 8, 9]]
    assert ops.scatter(src, index).tolist() == ops.scatter_add(src, index).tolist() == by_columns
    assert ops.scatter_add(src, index[None], dim=1).tolist() == by_columns
    assert ops.scatter_add(src, index, 0).tolist() == ops.scatter_add(src, index, 2).tolist()
    assert ops.scatter_add(src=src, index=index, dim=0).tolist() == by_rows
    assert ops.scatter_sum(on(2**62, 1, 5), index).tolist() == [2**62 + 1, 5]
    assert ops.gather_csr(on(7, 8), on(0, 2, 3)).tolist() == [7, 7, 8]
    assert ops.scatter_std(on(1, 3, 5), index).tolist() == pytest.approx([2**0.5, 0], abs=1e-5)


def test_infinities_stay_and_a_nan_wins(device):
    inf, index = math.inf, torch.tensor([0, 0, 1, 1, 2, 2], device=device)
    src = torch.tensor([-inf, -inf, 1, math.nan, inf, 1], device=device)
    values, positions = ops.scatter_max(src, index)
    assert (str(values.tolist()), positions.tolist()) == ("[-inf, nan, inf]", [0, 3, 4])
    assert str(ops.scatter_logsumexp(src, index).tolist()) == "[0.0, nan, inf]"
    assert ops.scatter_log_softmax(src, index)[:2].tolist() == [-inf, -inf]


@pytest.mark.parametrize("reduce", ["sum", "mul", "mean", "max"])
def test_long_groups_repeat_and_round_once(device, dtype, reduce):
    src = (1 + torch.randn(3000, 9, device=device) / 50).to(dtype).requires_grad_()
    index = torch.randint(2, (3000,), device=device)
    with native_calls() as calls:
        runs = [ops.scatter(src, index, 0, reduce=reduce) for _ in range(2)]
    assert (calls.count("build_csr"), calls.count("spmm")) == (1, 0 if reduce == "mul" else 2)
    assert torch.equal(*runs)
    assert torch.equal(*[torch.autograd.grad(out.sum(), src)[0] for out in runs])
    name = {"mul": "prod", "max": "amax"}.get(reduce, reduce)
    exact = torch.stack([getattr(src.double()[index == k], name)(0) for k in (0, 1)])
    tolerance = max(torch.finfo(dtype).eps, 1e-13 if dtype == torch.float64 else 1e-5)
    torch.testing.assert_close(runs[0].double(), exact, rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x, i: ops.scatter(x, i, 2), r"dim must be an integer in \[-2, 2\)"),
        (lambda x, i: ops.scatter(x, i, 0), r"index must broadcast to \[2, 3\] for dim 0"),
        (lambda x, i: ops.scatter(x, i, dim_size=2), r"index must lie in \[0, 2\)"),
        (lambda x, i: ops.scatter(x, torch.stack([i, i]), dim_size=2), r"index must lie in"),
        (lambda x, i: ops.scatter(x, i - 1), r"index must lie in"),
        (lambda x, i: ops.scatter(x, i * 10**9), "give dim_size"),
        (lambda x, i: ops.scatter(x, i.float()), "index must hold integers"),
        (lambda x, i: ops.scatter(x, i, reduce="any"), "reduce must be"),
        (lambda x, i: ops.scatter(x, i, out=x[:1]), "out must have shape"),
        (lambda x, i: ops.scatter(x, i, out=x.half()), "out must be torch.float32"),
        (lambda x, i: ops.scatter_softmax(x.long(), i), "src must be floating-point"),
        (lambda x, i: ops.segment_csr(x, i.flip(0)), "indptr must not decrease"),
        (lambda x, i: ops.segment_csr(x, i * 2), r"indptr must lie in \[0, 3\)"),
        (lambda x, i: ops.segment_coo(x, i[None, None]), "index must have from 1 to 2 axes"),
        (lambda x, i: ops.gather_csr(x, i[:2]), "indptr must have 3 offsets"),
    ],
)
def test_bad_arguments_are_named(call, error):
    with pytest.raises(ValueError, match=error):
        call(torch.ones(2, 3), torch.arange(3))
