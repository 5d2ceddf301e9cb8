import contextlib
import zlib

import pytest
import torch
from hypothesis import HealthCheck, settings

import gnnlayers
from gnnlayers._primitives import matmul
from gnnlayers.nn._hetero import groups
from gnnlayers.nn.conv import _linears

from support import DEVICES, reference_route

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=1, help="multiplies the random cases")
    parser.addoption("--one-in", type=int, default=1, help="runs so small a sample of the tests")


def pytest_collection_modifyitems(config, items):
    count = config.getoption("one_in")
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % count == 0]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(params=["kernel", "reference"])
def route(request):
    with reference_route() if request.param == "reference" else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _seeded_and_strict():
    """No test passes on a fallback unless it asks for one."""
    torch.manual_seed(0)
    with gnnlayers.strict():
        yield


@pytest.fixture(autouse=True)
def _small_inputs_take_the_fast_paths(monkeypatch):
    monkeypatch.setattr(groups, "FEWEST_JOINED", 2)
    monkeypatch.setattr(_linears, "_FEWEST_GROUPED", {False: 2, True: 2})
    monkeypatch.setitem(matmul._LEAST_ELEMENTS, False, 0)


@pytest.fixture
def lenient(monkeypatch):
    """Allows fallbacks, and lets each be reported anew."""
    monkeypatch.setattr("gnnlayers._backend.fallback._reported", set())
    with gnnlayers.strict(False):
        yield


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
