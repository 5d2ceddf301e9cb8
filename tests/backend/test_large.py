"""Kernels on tensors of more than 2^31 elements, whose offsets need 64 bits.

A small problem lies in the last rows, and must give what it gives alone.
"""

import pytest
import torch

from gnnlayers import Graph, nn, ops

from support import awkward_graph, needs_cuda, ptr_of

WIDTH, BEFORE = 128, 2**24  # so the small problem starts at element 2^31
NODES, NEEDED_BYTES = 40, 64 << 30


def over_nodes(skipped, edges, types, layers):
    """Calls of x [skipped + NODES, WIDTH]."""
    graph = Graph(edges + skipped, skipped + NODES, types, 5)
    table = torch.linspace(-1, 1, 5 * WIDTH).view(5, WIDTH).to("cuda", torch.float16)
    rgcn, bellman = layers

    def heads(x):
        return x.unflatten(1, (4, -1))

    return {
        "sum": lambda x: ops.gspmm(graph, "copy_lhs", "sum", x, None),
        "max": lambda x: ops.gspmm(graph, "copy_lhs", "max", x, None),
        "rspmm": lambda x: ops.rspmm(graph, table, x),
        "dot": lambda x: ops.dot_attention(graph, *[heads(x)] * 3).flatten(1),
        "gat": lambda x: ops.gat_attention(graph, heads(x), x[:, :4], x[:, 4:8]).flatten(1),
        "typed": lambda x: ops.segment_matmul(x, ptr_of([skipped + 9, 31]), rgcn.weight[:2]),
        "RGCNConv": lambda x: rgcn(x, graph),
        "norm": lambda x: bellman(x[None], None, x[None], graph)[0],
    }


def over_edges(skipped, edges):
    """Calls of e [skipped + NODES, WIDTH], whose first edges are loops at further nodes."""
    loops = NODES + torch.arange(skipped, device="cuda") // 1000
    graph = Graph(torch.cat([loops.expand(2, -1), edges[:, :NODES]], 1))
    return {
        "map": lambda e: ops.gsddmm(graph, "mul", e, e, "e", "e"),
        "softmax": lambda e: ops.edge_softmax(graph, e),
    }


def last_rows(call, small, skipped):
    rows = small.new_zeros(skipped + NODES, WIDTH)
    rows[skipped:] = small
    out = call(rows.requires_grad_())[skipped:]
    return out.detach().clone(), torch.autograd.grad(out, rows, small.cos())[0][skipped:].clone()


@needs_cuda
def test_values_and_gradients():
    if torch.cuda.mem_get_info()[1] < NEEDED_BYTES:
        pytest.skip("needs a GPU of 64 GiB")
    edges, types = awkward_graph("cuda", hub=20)
    bellman = nn.GeneralizedRelationalConv(WIDTH, WIDTH, 5, 1, "transe", "sum", True, None, False)
    layers = [layer.to("cuda", torch.float16) for layer in (nn.RGCNConv(WIDTH, WIDTH, 5), bellman)]
    small = torch.randn(NODES, WIDTH, device="cuda", dtype=torch.float16)
    alone, large = (over_nodes(n, edges, types, layers) | over_edges(n, edges) for n in (0, BEFORE))
    for name in alone:  # in one test, so that parallel workers do not run out of memory
        actual, expected = last_rows(large[name], small, BEFORE), last_rows(alone[name], small, 0)
        torch.cuda.empty_cache()
        assert all(tensor.any() for tensor in expected)
        torch.testing.assert_close(
            actual, expected, rtol=4e-3, atol=4e-3, msg=lambda m, n=name: f"{n}: {m}"
        )
