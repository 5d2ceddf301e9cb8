import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gnnlayers.ops import index_sort

from support import assert_identical, reference_route


def assert_stable(keys, max_value=None):
    values, permutation = index_sort(keys, max_value)
    expected = keys.sort(stable=True)
    assert_identical((values, permutation), tuple(expected))


def test_ties_keep_their_order(device):
    assert index_sort(torch.tensor([2, 0, 2, 0, 1], device=device))[1].tolist() == [1, 3, 4, 0, 2]


@pytest.mark.parametrize("count", [0, 1, 200, 100_000])
@pytest.mark.parametrize("bound", [1, 8, 2048, 300_000, 2**31, 2**45])
def test_against_a_stable_sort(device, count, bound):
    keys = torch.randint(bound, (count,), device=device)
    assert_stable(keys)
    assert_stable(keys[::2], max_value=bound)


@pytest.mark.parametrize("kind", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
@given(data=st.data())
def test_any_integers(device, kind, data):
    keys = data.draw(st.lists(st.integers(torch.iinfo(kind).min, torch.iinfo(kind).max)))
    assert_stable(torch.tensor(keys * 2, dtype=kind, device=device))


@pytest.mark.usefixtures("fresh_compiler")
def test_every_route_agrees(device):
    keys = torch.randint(-9, 9, (300,), device=device)
    compiled = torch.compile(index_sort, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(keys)[1], keys.argsort(stable=True))
    with reference_route():
        assert_stable(keys)
        assert_stable(keys.abs())


def test_bad_input_names_the_argument(device):
    keys = torch.tensor([5, 1], device=device)
    with pytest.raises(ValueError, match="max_value must be at least"):
        index_sort(keys, max_value=4)
    with pytest.raises(ValueError, match="inputs must hold integers"):
        index_sort(keys.float())
    with pytest.raises(ValueError, match="inputs must have shape"):
        index_sort(keys[None])
