import pytest
import torch

from gnnlayers._primitives import layer_norm

from support import assert_differentiable_twice, assert_matches_formula, leaf, opcheck_calls


def inputs(rows, width, device, dtype=torch.float32):
    return [leaf(*shape, device=device, dtype=dtype) for shape in [(rows, width), *[(width,)] * 2]]


def formula(x, scale, shift):
    centered = x - x.mean(1, keepdim=True)
    return centered / (centered.square().mean(1, keepdim=True) + 0.01).sqrt() * scale + shift


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(
    ("rows", "width"), [(700, 32), (0, 8), (3, 1), (70, 7), (65, 100), (9, 128)]
)
def test_matches_the_formula(device, dtype, rows, width, relu):
    assert_matches_formula(
        lambda *t: layer_norm(*t, 0.01, relu),
        lambda *t: formula(*t).relu() if relu else formula(*t),
        *inputs(rows, width, device, dtype),
    )


def test_takes_a_view_that_is_not_aligned(device):
    def shifted(x):
        return x.flatten()[1:-7].view(-1, 8)

    assert_matches_formula(
        lambda x, *t: layer_norm(shifted(x), *t, 0.01, False),
        lambda x, *t: formula(shifted(x), *t),
        *inputs(20, 8, device),
    )


def test_a_nan_stays_in_its_row(device):
    x, scale, shift = inputs(3, 8, device)
    x.data[1, 2] = torch.nan
    assert layer_norm(x, scale, shift, 0.01, True).isnan().sum(1).tolist() == [0, 8, 0]


def test_has_second_derivatives_and_passes_opcheck(device):
    values = inputs(5, 4, device, torch.float64)
    assert_differentiable_twice(lambda *t: layer_norm(*t, 0.01, True), *values)
    checked = opcheck_calls(lambda: layer_norm(*values, 0.01, True).sum().backward())
    assert checked == {"layer_norm", "layer_norm_backward"}
