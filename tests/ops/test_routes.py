"""Every op on edges, under torch.compile and torch.func, on a side stream and in a CUDA graph."""

import pytest
import torch

import gnnlayers
from gnnlayers import Graph, nn, ops

from support import (
    assert_identical,
    assert_near,
    awkward_graph,
    leaf,
    needs_cuda,
    no_syncs,
    ptr_of,
    tracked,
)


class Inputs:
    def __init__(self, device, nodes=40, hub=300, width=8):
        self.edge_index, edge_type = awkward_graph(device, nodes, nodes, hub=hub)
        self.graph = Graph(self.edge_index, nodes, edge_type, 5).prepare().prepare("loops")
        self.source, self.target = self.edge_index.clone()
        self.ptr = ptr_of([3, 0, self.graph.num_edges - 3]).to(device)
        self.x, self.e = (leaf(n, width, device=device) for n in (nodes, self.graph.num_edges))
        self.gcn = nn.GCNConv(width, width).to(device)
        self.sage = nn.SAGEConv(width, width).to(device)
        self.bellman = nn.GeneralizedRelationalConv(width, 9, 5, width, layer_norm=True).to(device)
        self.gat = nn.GATConv(width, 4, heads=3, edge_dim=width).to(device)
        self.rgat = nn.RGATConv(width, 4, 5, heads=2).to(device)


def bellman_ford(i, x, e):
    state = torch.stack([x, -x, x.roll(1, 0)])
    masked = i.graph.masked(e[:, 1] > -1)
    return i.bellman(state, x[:3], state.flip(0), masked, edge_weight=e[:, 0].sigmoid())


CALLS = {
    "gspmm mean": lambda i, x, e: ops.gspmm(i.graph, "mul", "mean", x[:, :, None], e[:, None]),
    "gspmm max": lambda i, x, e: ops.gspmm(i.graph, "add", "max", x, e[:, :1]),
    "gsddmm": lambda i, x, e: ops.gsddmm(i.graph, "dot", x, e, "v", "e"),
    "edge_softmax": lambda i, x, e: ops.edge_softmax(i.graph, e),
    "softmax_csr": lambda i, x, e: ops.softmax_csr(e, i.ptr),
    "segment_reduce": lambda i, x, e: ops.segment_reduce("mean", e, i.ptr),
    "scatter_add": lambda i, x, e: ops.scatter_add(e, i.target, x.shape[0]),
    "sampled_mul": lambda i, x, e: ops.sampled_mul(x, x, i.source, i.target),
    "GCNConv": lambda i, x, e: i.gcn(x, i.graph, e[:, 0].exp()) + i.gcn(x, i.graph),
    "SAGEConv": lambda i, x, e: i.sage(x, i.graph),
    "rspmm": lambda i, x, e: ops.rspmm(i.graph, e[:5], x, e[:, 0], sum="min"),
    "GeneralizedRelationalConv": bellman_ford,
    "gatv2_attention": lambda i, x, e: ops.gatv2_attention(i.graph, x[:, None], -x[:, None], e[:1]),
    "dot_attention": lambda i, x, e: ops.dot_attention(
        i.graph, x[:, None], x[:, None].cos(), x[:, None].sin(), edge_attr=e[:, None]
    ),
    "GATConv": lambda i, x, e: i.gat(x, i.graph, e),
    "RGATConv": lambda i, x, e: i.rgat(x, i.graph),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def step(call, inputs):
    leaves = inputs.x, inputs.e
    out = call(inputs, *leaves)
    return out.detach(), *torch.autograd.grad(out.square().sum(), leaves, materialize_grads=True)


def assert_as_eager(actual, call, inputs):
    for ours, right in zip(actual, tracked(step, call, inputs), strict=True):
        assert_near(ours, right)


@each_call
@pytest.mark.usefixtures("fresh_compiler")
def test_compiles_whole(device, call):
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for inputs in (Inputs(device), Inputs(device, 57, 400)):
        assert_as_eager(step(compiled, inputs), call, inputs)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.filterwarnings("ignore:Sparse (CSR tensor support|invariant checks)")
def test_ops_that_cannot_be_traced_still_run_inside_a_compiled_function(device):
    inputs, matrix = Inputs(device), torch.eye(40, device=device).to_sparse_csr()

    def call(i, x, e):
        squared = ops.csrmm(i.graph, e[:, 0], i.graph, e[:, 1])[1]
        return ops.sparse_matmul(ops.masked_matmul(x, x.T, matrix), x * squared.mean())

    compiled = torch.compile(call, backend="aot_eager")
    torch.testing.assert_close(step(compiled, inputs), step(call, inputs))


@each_call
@pytest.mark.filterwarnings("ignore::gnnlayers.FallbackWarning")
def test_function_transforms(device, call):
    inputs = Inputs(device, 6, 2, 3)
    x, e = inputs.x.detach(), inputs.e.detach()
    with gnnlayers.strict(False):
        grads = torch.func.grad(lambda *v: call(inputs, *v).square().sum(), (0, 1))(x, e)
        batched = torch.func.vmap(lambda *v: call(inputs, *v))(x[None], e[None])
    assert_as_eager([batched[0], *grads], call, inputs)


@each_call
def test_training_follows_inference_and_repeats_bit_for_bit(device, call):
    inputs = Inputs(device, 300, 3000, 16)
    with torch.inference_mode():
        expected = call(inputs, inputs.x, inputs.e)
    first = step(call, inputs)
    torch.testing.assert_close(first[0], expected)
    for _ in range(20):
        assert_identical(step(call, inputs), first)


@needs_cuda
@each_call
def test_a_cuda_graph_replays_on_new_values(call):
    inputs = Inputs("cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(call, inputs)
        with no_syncs():
            step(call, inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        results = step(call, inputs)
    inputs.x.data.normal_()
    inputs.e.data.normal_()
    inputs.ptr[1] = 1
    inputs.target.copy_(inputs.target.flip(0))
    captured.replay()
    assert_as_eager(results, call, inputs)


def test_csrmm_repeats_bit_for_bit(device):
    inputs = Inputs(device, 600, 3000, 2)

    def call(i, x, e):
        return ops.csrmm(i.graph, e[:, 0], i.graph, e[:, 1])[1]

    first = step(call, inputs)
    for _ in range(20):
        assert_identical(step(call, inputs), first)
