"""Whatever PyG's layer does with a feature, ours does too.

`pytest tests/differential --draws 50` runs fifty times as many cases.
"""

import dataclasses
import traceback
import warnings

import pytest
import torch
from torch.utils._pytree import tree_flatten

import gnnlayers

from differential.cases import draw, stock_class
from differential.features import FEATURES
from differential.trial import Trial
from forms import plain
from layers import DROP_INS


def assert_agree(actual, expected, tolerance):
    (actual, ours), (expected, theirs) = tree_flatten(actual), tree_flatten(expected)
    assert ours == theirs
    for found, right in zip(actual, expected, strict=True):
        if torch.is_tensor(right):
            torch.testing.assert_close(plain(found), plain(right), rtol=tolerance, atol=tolerance)
        else:
            assert found == right


def compare(feature, case, kind=None):
    """Whether PyG could run the case, so that there was something to compare."""
    stock = stock_class(case.name)
    try:
        if case.device != "cpu":  # there, an index that PyG gets wrong would end the process
            feature.run(Trial(dataclasses.replace(case, device="cpu"), stock))
        expected = feature.run(Trial(case, stock))
    except Exception:
        return False
    if any(torch.is_tensor(t) and plain(t).isnan().any() for t in tree_flatten(expected)[0]):
        return False
    accelerated = kind is None and case.seed % 3 == 0
    kind = kind or (stock if accelerated else getattr(gnnlayers.nn, case.name))
    with gnnlayers.strict(not feature.falls_back):
        actual = feature.run(Trial(case, kind, accelerated))
    assert_agree(actual, expected, feature.tolerance)
    return True


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@pytest.mark.parametrize("name", FEATURES)
def test_agrees_with_pyg(device, name, request, record_property):
    feature, compared, failures = FEATURES[name], 0, []
    for seed in range(feature.draws * request.config.getoption("draws")):
        case = draw(DROP_INS[seed % len(DROP_INS)], f"{name} {seed}", device)
        try:
            compared += compare(feature, case)
        except Exception:
            failures.append(f"draw {seed}: {case}\n{traceback.format_exc()}")
    record_property("compared", compared)
    assert not failures, "\n".join(failures)
    assert compared > feature.draws // 6


def test_a_planted_difference_is_found():
    class Off(gnnlayers.nn.GINConv):
        def forward(self, *args, **keywords):
            return super().forward(*args, **keywords) * (1 + 1e-6)

    with pytest.raises(AssertionError, match="not close"):
        compare(FEATURES["backward_twice"], draw("GINConv", 0, "cpu"), Off)
