"""What a call costs on a small graph, in counts, which are stable where times are not."""

import sys
from unittest import mock

import pytest
import torch

from gnnlayers import nn
from gnnlayers._backend import core
from gnnlayers._backend.modules import module_for

from support import awkward_graph, leaf, native_calls, needs_cuda

LAYERS = {
    "GCNConv": lambda: nn.GCNConv(16, 16),
    "SAGEConv": lambda: nn.SAGEConv(16, 16),
    "GINConv": lambda: nn.GINConv(torch.nn.Linear(16, 16)),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


def costs(name, device, count, hub=0):
    """`count` of a forward call on a new `edge_index`, and of the next one on the same."""
    conv, x = LAYERS[name]().to(device), leaf(200, 16, device=device)
    edge_index = awkward_graph(device, 200, 200, hub=hub)[0]
    conv(x, edge_index.clone()).sum().backward()
    return [count(lambda: conv(x, edge_index)) for _ in range(2)]


def python_calls(function):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call") - 1


@each_layer
def test_python_calls(device, name):
    new, cached = costs(name, device, python_calls)
    assert 20 < cached <= 45 < new <= 90


@each_layer
def test_one_native_call_builds_both_directions_and_the_check_waits_behind_the_launch(device, name):
    def calls_of(forward):
        def waits(*arguments):
            calls.append("wait")
            return is_in_range(*arguments)

        is_in_range = core.is_in_range
        with native_calls("build_csr", "sort", "spmm", "sddmm") as calls:
            with mock.patch.object(core, "is_in_range", waits):
                forward().sum().backward()
            return calls

    new, cached = costs(name, device, calls_of)
    assert (new, cached) == (["build_csr", "spmm", "wait", "spmm"], ["spmm", "spmm"])


def allocations(function, device):
    if device == "cuda":
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        function()
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    events = profile.kineto_results.events()
    return sum(event.name() == "[memory]" and event.nbytes() > 0 for event in events)


def test_a_new_graph_takes_one_buffer(device):
    new, cached = costs("GINConv", device, lambda function: allocations(function, device))
    # The sum and the linear map's result; then the buffer, and on a GPU the sort's workspace.
    assert 2 <= cached <= (3 if device == "cuda" else 2)
    assert 1 <= new - cached <= (3 if device == "cuda" else 1)


def launches(function):
    torch.cuda.synchronize()  # after which the last build has said if it split a row
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return sum("gnnlayers" in event.name for event in profile.events())


@needs_cuda
@each_layer
def test_launches(name):
    new, cached = costs(name, "cuda", launches)
    assert new in (3, 4)  # copy, sort and sum; and a merge if the sort was still to finish
    assert (cached, costs(name, "cuda", launches, hub=600)[1]) == (1, 2)


@needs_cuda
@each_layer
def test_syncs(name):
    def syncs(function):
        before = module_for("cuda").syncs()
        torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return module_for("cuda").syncs() - before

    assert costs(name, "cuda", syncs) == [1, 0]
