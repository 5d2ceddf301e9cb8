"""The layers under torch.compile, export and torch.func."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import gnnlayers
from gnnlayers import Graph, nn

from support import assert_near, awkward_graph, leaf, ptr_of, tracked

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def assert_same(layer, other, *args, **keywords):
    inputs = [*layer.parameters(), *(a for a in args if getattr(a, "requires_grad", False))]

    def results(module):
        out = module(*args, **keywords)
        out = torch.cat(list(out.values())) if isinstance(out, dict) else out
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    for actual, expected in zip(results(other), tracked(results, layer), strict=True):
        assert_near(actual, expected)


def as_given(form, edge_index, edge_type, nodes):
    if form == "tensors":
        return edge_index, edge_type
    graph = Graph(edge_index, nodes, edge_type, 5)
    return (graph if form == "fresh graph" else graph.prepare().masked(edge_type != 3),)


@pytest.mark.parametrize("form", ["tensors", "fresh graph", "prepared, masked graph"])
@pytest.mark.parametrize(
    "options", [{}, {"num_blocks": 2, "aggr": "max"}, {"num_bases": 2, "out_channels": 3}]
)
def test_rgcn_compiles_whole_and_once(device, form, options):
    conv = nn.RGCNConv(**{"in_channels": 8, "out_channels": 6, "num_relations": 5, **options})
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(conv.to(device), fullgraph=True, dynamic=True, backend=counter)
    for nodes, hub in ((40, 300), (57, 400)):
        edges = as_given(form, *awkward_graph(device, nodes, nodes, hub=hub), nodes)
        assert_same(conv, compiled, leaf(nodes, 8, device=device), *edges)
    assert counter.frame_count == 1


@pytest.mark.parametrize("options", [{}, {"num_bases": 2, "aggr": "max"}])
def test_rgcn_on_ids_compiles(device, options):
    conv = nn.FastRGCNConv(40, 6, 5, **options).to(device)
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    for x, hub in ((None, 5), (torch.randint(9, (40,), device=device), 20)):
        assert_same(conv, compiled, x, *awkward_graph(device, hub=hub))


def test_inductor_leaves_a_graph_intact(device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.RGCNConv(8, 8, 5), nn.RGCNConv(8, 3, 5)

        def forward(self, x, graph, edge_index, edge_type, edge_weight):
            x = self.first(x, graph, edge_weight=edge_weight).relu()
            return self.second(x, edge_index, edge_type)

    model, edges = Model().to(device), awkward_graph(device)
    graph = Graph(edges[0], 40, edges[1]).prepare()
    compiled = torch.compile(model, fullgraph=True)
    for _ in range(2):
        weight = leaf(graph.num_edges, device=device)
        assert_same(model, compiled, leaf(40, 8, device=device), graph, *edges, weight)


def test_a_bad_index_raises_on_the_cpu_and_is_dropped_on_a_gpu(device):
    conv, x = nn.RGCNConv(8, 8, 5, aggr="sum").to(device), leaf(40, 8, device=device)
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    edge_index, edge_type = awkward_graph(device)
    edge_index[0, 0], edge_index[1, 1], edge_type[2] = 2**32, -7, 5
    if device == "cpu":
        with pytest.raises(IndexError, match=r"edge_index\[0\] must lie in"):
            compiled(x, edge_index, edge_type)
    else:
        assert_same(
            conv,
            lambda x, *_: compiled(x, edge_index, edge_type),
            x,
            edge_index[:, 3:],
            edge_type[3:],
        )


def test_the_linear_layers_compile(device):
    typed, keyed = (
        nn.HeteroLinear(8, 6, 4).to(device),
        nn.HeteroDictLinear(8, 6, ["a", "b"]).to(device),
    )
    compiled = [torch.compile(m, fullgraph=True, backend="aot_eager") for m in (typed, keyed)]
    for rows in (20, 33):
        x = leaf(rows, 8, device=device)
        assert_same(typed, compiled[0], x, torch.randint(4, (rows,), device=device))
        assert_same(typed, compiled[0], x, ptr=ptr_of([3, 0, rows - 4, 1]))
        assert_same(keyed, compiled[1], {"b": x, "a": x[2:]})


def test_an_exported_layer_trains_on_more_than_it_was_traced_for(device):
    conv, edges = nn.RGCNConv(8, 6, 5).to(device), awkward_graph(device)
    exported = torch.export.export(conv, (torch.randn(40, 8, device=device), *edges)).module()
    x = leaf(40, 8, device=device)

    def gradient(module):
        return torch.autograd.grad(module(x, *edges).square().sum(), x)[0]

    assert_near(gradient(exported), tracked(gradient, conv))


@pytest.mark.filterwarnings("ignore::gnnlayers.FallbackWarning")
@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_function_transforms_agree_with_autograd(device, aggr):
    conv, edges = nn.RGCNConv(3, 2, 5, aggr=aggr).to(device), awkward_graph(device, 6, 6, hub=2)
    x = torch.randn(6, 3, device=device)

    def function(x):
        return conv(x, *edges)

    with gnnlayers.strict(False):
        jacobians = [transform(function)(x) for transform in (torch.func.jacrev, torch.func.jacfwd)]
        jacobians.append(torch.autograd.functional.jacobian(function, x, vectorize=True))
        batched = torch.func.vmap(function)(torch.stack([x, -x]))
    for jacobian in jacobians:
        assert_near(jacobian, tracked(torch.autograd.functional.jacobian, function, x))
    assert_near(batched, tracked(lambda: torch.stack([function(x), function(-x)])))
