"""Building a CSR, and the ops on edges and on sparse matrices."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch_geometric.utils import softmax

from benchmarks import inputs
from benchmarks.harness import OURS, Case, Contest, forward_step, training_step
from benchmarks.machine import work_of
from gnnlayers import Graph, ops


def _build_csr(name: str, device: torch.device) -> Contest:
    """Ours also checks and copies the edges, and builds the work list and the sorted sources."""
    edges = inputs.graph(name, device)
    bounds = torch.arange(edges.nodes + 1, device=device)

    def ours() -> tuple[Tensor, ...]:
        graph = Graph(edges.edge_index, edges.nodes).prepare("target")
        return graph._csr.perm, graph._csr.rowptr

    def by_torch() -> tuple[Tensor, ...]:
        targets, order = edges.edge_index[1].sort(stable=True)
        return order, torch.searchsorted(targets, bounds)

    return Contest({OURS: ours, "torch sort": by_torch}, work_of(edges.edge_index))


def _adjacency(name: str, device: torch.device) -> Tensor:
    """CSR with a row for each target, and an entry for each edge, parallel ones too."""
    edges = inputs.graph(name, device)
    offsets, sources = inputs.by_target(edges)
    values, size = torch.rand(len(sources), device=device), (edges.nodes, edges.nodes)
    return torch.sparse_csr_tensor(offsets, sources, values, size, check_invariants=False)


def _sparse_matmul(name: str, width: int, device: torch.device) -> Contest:
    matrix = _adjacency(name, device)
    x = torch.randn(matrix.shape[1], width, device=device)
    forwards = {OURS: lambda: ops.sparse_matmul(matrix, x), "torch CSR": lambda: matrix @ x}
    work = work_of(x, matrix.values(), edges=matrix._nnz(), gathers=1, row=width)
    return Contest({name: forward_step(forward) for name, forward in forwards.items()}, work)


def _masked_matmul(name: str, width: int, device: torch.device) -> Contest:
    mask = _adjacency(name, device)
    x, y = torch.randn(2, mask.shape[1], width, device=device)
    forwards = {
        OURS: lambda: ops.masked_matmul(x, y.T, mask).values(),
        "torch CSR": lambda: torch.sparse.sampled_addmm(mask, x, y.T, beta=0).values(),
    }
    work = work_of(x, y, edges=mask._nnz(), gathers=1, row=width)
    return Contest({name: forward_step(forward) for name, forward in forwards.items()}, work)


def _trained(
    forwards: dict[str, Callable[[], Tensor]], graph: Graph, gathers: int, *leaves: Tensor
) -> Contest:
    upstream = torch.randn_like(forwards[OURS]())
    work = work_of(
        *leaves, upstream, edges=graph.num_edges, gathers=gathers, row=leaves[0][0].numel()
    )
    return Contest({name: training_step(f, leaves, upstream) for name, f in forwards.items()}, work)


def _prepared(name: str, device: torch.device) -> tuple[Graph, Tensor, Tensor]:
    edges = inputs.graph(name, device)
    return (
        Graph(edges.edge_index, edges.nodes).prepare("target", "source"),
        edges.edge_index[0],
        edges.edge_index[1],
    )


def _largest_neighbor(name: str, width: int, device: torch.device) -> Contest:
    graph, source, target = _prepared(name, device)
    x, spread = inputs.leaf(graph.size[0], width, device=device), target[:, None].expand(-1, width)

    def by_torch() -> Tensor:
        return torch.zeros_like(x).scatter_reduce(0, spread, x[source], "amax", include_self=False)

    return _trained(
        {OURS: lambda: ops.gspmm(graph, "copy_lhs", "max", x, None), "torch": by_torch}, graph, 3, x
    )


def _weighted_heads(name: str, heads: int, width: int, device: torch.device) -> Contest:
    graph, source, target = _prepared(name, device)
    x = inputs.leaf(graph.size[0], heads, width, device=device)
    weight = inputs.leaf(graph.num_edges, heads, 1, device=device)
    forwards = {
        OURS: lambda: ops.gspmm(graph, "mul", "sum", x, weight),
        "torch": lambda: torch.zeros_like(x).index_add(
            0, target, x.index_select(0, source) * weight
        ),
    }
    return _trained(forwards, graph, 3, x, weight)


def _edge_softmax(name: str, heads: int, device: torch.device) -> Contest:
    graph, _, target = _prepared(name, device)
    logits = inputs.leaf(graph.num_edges, heads, device=device)
    forwards = {
        OURS: lambda: ops.edge_softmax(graph, logits),
        "PyG": lambda: softmax(logits, target, num_nodes=graph.size[1]),
    }
    return _trained(forwards, graph, 3, logits)


def _sampled_mul(name: str, width: int, device: torch.device) -> Contest:
    graph, source, target = _prepared(name, device)
    left, right = (inputs.leaf(graph.size[0], width, device=device) for _ in range(2))
    forwards = {
        OURS: lambda: ops.sampled_mul(left, right, source, target),
        "torch": lambda: left.index_select(0, source) * right.index_select(0, target),
    }
    return _trained(forwards, graph, 6, left, right)


def _square(name: str, device: torch.device) -> Contest:
    """A @ A. Torch need not sort its columns, so the results are compared by their row sums."""
    edges = inputs.graph(name, device)
    weights, size = torch.rand(edges.edge_index.shape[1], device=device), (edges.nodes, edges.nodes)
    coo = torch.sparse_coo_tensor(
        edges.edge_index, weights, size, check_invariants=False
    ).coalesce()
    graph, weights, csr = Graph(coo.indices(), size), coo.values(), coo.to_sparse_csr()

    def ours() -> tuple[Tensor, Tensor]:
        product, values = ops.csrmm(graph, weights, graph, weights)
        return product._csr.T.rowptr, values

    def by_torch() -> tuple[Tensor, Tensor]:
        product = csr @ csr
        return product.crow_indices(), product.values()

    def row_sums(offsets: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return offsets, ops.segment_reduce("sum", values, offsets)

    work = work_of(weights, edges=len(weights))
    return Contest({OURS: ours, "torch CSR": by_torch}, work, compared=row_sums)


CASES = [
    Case("build_csr arxiv", partial(_build_csr, "arxiv"), on_cpu=True),
    Case("build_csr reddit", partial(_build_csr, "reddit")),
    *[
        Case(
            f"sparse_matmul {name} {width} forward",
            partial(_sparse_matmul, name, width),
            on_cpu=name == "arxiv",
        )
        for name in ("arxiv", "reddit", "products")
        for width in (32, 128)
    ],
    Case("masked_matmul arxiv 128 forward", partial(_masked_matmul, "arxiv", 128), on_cpu=True),
    Case("masked_matmul reddit 128 forward", partial(_masked_matmul, "reddit", 128)),
    Case("gspmm max arxiv 128", partial(_largest_neighbor, "arxiv", 128), on_cpu=True),
    Case("gspmm weighted arxiv 8 x 16", partial(_weighted_heads, "arxiv", 8, 16), on_cpu=True),
    Case("edge_softmax arxiv 8", partial(_edge_softmax, "arxiv", 8), on_cpu=True),
    Case("sampled_mul arxiv 128", partial(_sampled_mul, "arxiv", 128), on_cpu=True),
    *[
        Case(f"csrmm {name} forward", partial(_square, name), on_cpu=True)
        for name in ("cora", "wn18rr", "fb15k237")
    ],
]
