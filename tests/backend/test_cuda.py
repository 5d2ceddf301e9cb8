"""Streams, syncs, capture, devices and repeatability."""

import pytest
import torch

from gnnlayers import Graph, nn
from gnnlayers._backend import core
from gnnlayers.ops import grouped_matmul, segment_matmul

from support import (
    assert_identical,
    assert_near,
    awkward_graph,
    cuda_graph_of,
    leaf,
    needs_cuda,
    no_syncs,
    ptr_of,
    run_python,
    tracked,
)


def step(layer, x, *args, **keywords):
    out = layer(x, *args, **keywords)
    return out.detach(), *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_twenty_runs_on_hubs_are_bitwise_equal(device, aggr):
    conv, x = nn.RGCNConv(64, 64, 5, aggr=aggr).to(device), leaf(2000, 64, device=device)
    edge_index, edge_type = awkward_graph(device, 2000, 2000, hub=10_000)
    first = step(conv, x, edge_index, edge_type)
    for _ in range(20):
        assert_identical(step(conv, x, edge_index.clone(), edge_type), first)


@needs_cuda
def test_float32_follows_the_tf32_setting_at_each_call():
    x = torch.full((64, 64), 1 + 2**-12, device="cuda")
    identity, matmul = torch.eye(64, device="cuda")[None], torch.backends.cuda.matmul
    before, rounded = matmul.allow_tf32, 1 if core.capability(0) >= 80 else 1 + 2**-12
    try:
        for allowed, expected in ((True, rounded), (False, 1 + 2**-12)):
            matmul.allow_tf32 = allowed
            assert segment_matmul(x, ptr_of([64]), identity).unique().tolist() == [expected]
    finally:
        matmul.allow_tf32 = before


@needs_cuda
def test_a_lower_capability_gets_a_plain_float32_product(tmp_path):
    code = """
        import torch
        from gnnlayers._backend import outruns_torchs_product
        from gnnlayers.ops import grouped_matmul

        x = torch.randn(300, 128, device="cuda")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as found:
            torch.testing.assert_close(grouped_matmul([x], [x[:128] / 99])[0], x @ x[:128] / 99)
        names = [event.name for event in found.events() if "product_kernel" in event.name]
        print(["Math)3" in name for name in names], outruns_torchs_product(x.device))
    """
    assert run_python(code, tmp_path, GNNLAYERS_CUDA_CAPABILITY="86") == "[True] False"


@needs_cuda
@pytest.mark.parametrize("width", [7, 32, 64, 101, 128, 136])
def test_tf32_values_and_gradients(width):
    layer, x = nn.HeteroLinear(width, width, 4).cuda(), leaf(9000, width, device="cuda")
    types = torch.randint(4, (9000,), device="cuda")
    expected = tracked(step, layer, x, types)
    torch.set_float32_matmul_precision("high")
    try:
        actual = step(layer, x, types)
    finally:
        torch.set_float32_matmul_precision("highest")
    for rough, right in zip(actual, expected, strict=True):
        assert_near(rough, right, torch.float16)  # which has as many digits


@needs_cuda
def test_an_rgcn_in_float32_runs_on_the_current_stream():
    conv, x, edges = (
        nn.RGCNConv(32, 32, 5).cuda(),
        leaf(40, 32, device="cuda"),
        awkward_graph("cuda"),
    )
    expected = step(conv, x, *edges)
    graph = Graph(edges[0], 40, edges[1]).prepare()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for given in (lambda: [e + 0 for e in edges], lambda: [graph]):
            torch.cuda._sleep(100_000_000)
            assert_identical(step(conv, x + 0, *given()), expected)


@needs_cuda
def test_a_prepared_graph_and_a_ptr_never_sync():
    edge_index, edge_type = awkward_graph("cuda")
    graph, x = Graph(edge_index, 40, edge_type).prepare(), leaf(40, 8, device="cuda")
    convs = [nn.RGCNConv(8, n, 5, aggr=aggr).cuda() for n in (2, 8) for aggr in ("mean", "max")]
    linear, ptr = nn.HeteroLinear(8, 8, 2).cuda(), ptr_of([15, 25])
    on_gpu = ptr.cuda()
    with no_syncs():
        outs = [
            step(conv, x, g)[0] for conv in convs for g in (graph.masked(edge_type >= 0), graph)
        ]
        by_ptr = [step(linear, x, ptr=p) for p in (ptr, on_gpu)]
    assert_identical(outs[::2], outs[1::2])
    assert_identical(*by_ptr)


@needs_cuda
@pytest.mark.parametrize("prepared", [False, True])
def test_a_captured_step_replays_on_new_values(prepared):
    conv, linear = nn.RGCNConv(32, 32, 5).cuda(), nn.HeteroLinear(32, 32, 2).cuda()
    x, ptr, edges = leaf(40, 32, device="cuda"), ptr_of([15, 25]).cuda(), awkward_graph("cuda")
    given = (Graph(edges[0], 40, edges[1]).prepare(),) if prepared else edges

    def run():
        products = grouped_matmul([x.detach()], [conv.root.detach()])
        return *step(conv, x, *given), *step(linear, x, ptr=ptr), *products

    captured, results = cuda_graph_of(run)
    x.data.normal_()
    ptr[1] = 3
    for old, new in zip(edges, awkward_graph("cuda"), strict=True):
        old.copy_(new)
    captured.replay()
    for actual, expected in zip(results, tracked(run), strict=True):
        assert_near(actual, expected)


@needs_cuda
def test_mixed_devices_raise():
    x, weight = torch.ones(2, 2), torch.ones(1, 2, 2)
    with pytest.raises(ValueError, match="other must be on cuda"):
        segment_matmul(x.cuda(), ptr_of([2]), weight)
    with pytest.raises(ValueError, match="ptr must be on cpu"):
        segment_matmul(x, ptr_of([2]).cuda(), weight)


@needs_cuda
def test_types_may_stay_on_the_host_as_in_pyg():
    x, (edge_index, edge_type) = leaf(40, 8, device="cuda"), awkward_graph("cuda")
    conv, linear = nn.RGCNConv(8, 8, 5).cuda(), nn.HeteroLinear(8, 8, 5).cuda()
    assert_identical(conv(x, edge_index, edge_type.cpu()), conv(x, edge_index, edge_type))
    assert_identical(linear(x, edge_type[:40].cpu()), linear(x, edge_type[:40]))


@needs_cuda
def test_the_callers_context_stays_current(tmp_path):
    """A green context owns only some of the processors, which a cooperative launch must heed."""
    pytest.importorskip("torch.cuda.green_contexts")
    code = """
        import ctypes, threading, torch
        from gnnlayers import nn

        def current():
            ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
            return context.value

        conv, x = nn.RGCNConv(128, 128, 2).cuda(), torch.randn(20_000, 128, device="cuda")
        edges = torch.randint(20_000, (2, 2_000_000), device="cuda")
        types, primary = edges[0] % 2, current()
        expected, outs = conv(x, edges, types), []
        thread = threading.Thread(target=lambda: outs.append(conv(x, edges, types)))
        thread.start(), thread.join(), torch.cuda.synchronize()

        green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
        green.set_context()
        own = current()
        outs.append(conv(x, edges.clone(), types))
        assert current() == own != primary
        torch.cuda.synchronize()
        green.pop_context()
        print([torch.equal(out, expected) for out in outs])
    """
    assert run_python(code, tmp_path) == "[True, True]"
