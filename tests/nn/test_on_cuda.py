"""Every layer on side streams, in CUDA graphs and without memory; and bit for bit on any device."""

import copy

import pytest
import torch

from gnnlayers import Graph, nn

from layers import LAYERS, Stack, each_layer, inputs, ours
from stock import assert_same, results
from support import assert_identical, cuda_graph_of, leaf, needs_cuda, no_syncs


def expected_when_prepared(name, model, given):
    """Preparing changes no bit, except in RGATConv, which takes another way on a small tensor."""
    return results(model, *(given.prepared() if name == "RGATConv" else given))


@each_layer
def test_twenty_runs_on_hubs_are_bitwise_equal(device, name):
    model, given = ours(name, device, torch.float32), inputs(device, 300, 3000, torch.float32)
    first = results(model, *given)
    for _ in range(20):
        assert_identical(results(model, *given._replace(edges=given.edges.clone())), first)


@each_layer
def test_a_prepared_graph_gives_the_same_bits(device, name):
    model, given = ours(name, device), inputs(device, hub=300)
    assert_identical(results(model, *given.prepared()), expected_when_prepared(name, model, given))


@needs_cuda
@each_layer
def test_runs_on_the_current_stream(name):
    model, given = ours(name, "cuda"), inputs("cuda", hub=300)
    for version, expected in (
        (given, results(model, *given)),
        (given.prepared(), expected_when_prepared(name, model, given)),
    ):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            late = [part + 0 if torch.is_tensor(part) else part for part in version]
            assert_identical(results(model, *late), expected)


@needs_cuda
@each_layer
def test_a_prepared_graph_never_syncs(name):
    model, given = ours(name, "cuda"), inputs("cuda")
    expected, prepared = expected_when_prepared(name, model, given), given.prepared()
    if name == "HGTConv":
        results(model, *prepared)  # its first call joins the relations' graphs
    with no_syncs():
        actual = results(model, *prepared)
    assert_identical(actual, expected)


@needs_cuda
@pytest.mark.parametrize(
    "call",
    [
        lambda model, given: model.hgt(*given),
        lambda model, given: model.gat.layer(given.x, given.edges, return_attention_weights=True),
        lambda model, given: model.rgcn.layer(given.node_type, given.edges),
    ],
    ids=["HGTConv", "a GAT's weights", "RGCNConv on ids"],
)
def test_what_the_manual_excepts_syncs_only_at_first(call):
    names = {"hgt": "HGTConv", "gat": "GATConv", "rgcn": "RGCNConv"}
    model = torch.nn.ModuleDict({key: ours(name, "cuda") for key, name in names.items()})
    given = inputs("cuda").prepared()
    with pytest.raises((RuntimeError, AssertionError), match="sync"), no_syncs():
        call(model, given)
    call(model, given)
    with no_syncs():
        call(model, given)


@needs_cuda
@pytest.mark.parametrize("prepared", [False, True])
def test_a_whole_training_step_is_captured(prepared):
    given, first = inputs("cuda", hub=300), Stack([ours(name, "cuda") for name in LAYERS])
    given, second = given.prepared() if prepared else given, copy.deepcopy(first)

    def trainer(model):
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-4, capturable=True)

        def step():
            optimizer.zero_grad()
            model(
                given.x.detach(), *given[1:3], given.edge_attr.detach(), given.node_type
            ).square().mean().backward()
            optimizer.step()

        return step

    (graph, _), eager = cuda_graph_of(trainer(first)), trainer(second)
    eager()
    for _ in range(3):
        given.x.data.normal_()
        graph.replay()
        eager()
    assert_same(first.parameters(), second.parameters())


@needs_cuda
@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv", "RGATConv"])
def test_dropout_draws_anew_at_each_replay(name):
    model, given = ours(name, "cuda", dropout=0.5), inputs("cuda").prepared()
    graph, (out, *_) = cuda_graph_of(lambda: [t.detach() for t in results(model, *given)[:2]])
    outs = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        outs.append(out.clone())
    assert [torch.equal(outs[0], other) for other in outs[1:]] == [False, True]


@needs_cuda
@pytest.mark.parametrize("spare_mib", [0, 40, 80])  # for outputs, and for a kernel's workspace
def test_out_of_memory_is_torchs_error_and_passes(spare_mib):
    conv, x = nn.GATConv(64, 64).cuda(), leaf(20_000, 64, device="cuda")
    edge_index = torch.randint(20_000, (2, 2_000_000), device="cuda")
    expected = conv(x, Graph(edge_index))
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + spare_mib * 2**20
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            [conv(x, Graph(edge_index)) for _ in range(100)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_identical(conv(x, Graph(edge_index)), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_layer
def test_tensors_on_a_device_that_is_not_current(name):
    given = inputs("cpu")
    expected = results(ours(name, "cpu"), *given)
    actual = results(ours(name, "cuda:1"), *[part.to("cuda:1") for part in given])
    assert torch.cuda.current_device() == 0
    assert_same([None if t is None else t.cpu() for t in actual], expected)
