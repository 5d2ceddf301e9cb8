"""DGL's algebra of weighted graphs, each a sparse matrix whose rows are its sources.

Parallel edges add up, and masked edges are left out. Results have sizes that depend on the data, so
`torch.compile` leaves these ops to eager mode.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import as_factor, check_factor, check_float, check_shape, modes
from gnnlayers._primitives import Matrix, csr_of, gather, scatter, spgemm
from gnnlayers.graph import (
    CSR,
    Graph,
    as_csr,
    find_pairs,
    graph_of,
    has_stray_ids,
    renumbered,
    restored,
    stated_size,
)

__all__ = ["csrmask", "csrmm", "csrsum"]


def _edges(name: str, graph: Any, device: torch.device, of: str) -> CSR:
    if modes.is_capturing(device):
        raise RuntimeError("csrmm, csrsum and csrmask cannot be captured: they read sizes back")
    return as_csr(name, graph, (None, None), device, of)


def _weighted_edges(names: tuple[str, str], graph: Any, weights: Tensor) -> CSR:
    adj = _edges(names[0], graph, weights.device, names[1])
    check_shape(names[1], weights, (adj.num_edges,))
    return adj


def _common_size(what: str, ends: Sequence[tuple[Any, CSR, int]]) -> int:
    """The size of some graphs' ends (0 or 1), which must agree where they were not inferred."""
    size = max(adj.sizes[("source", "target")[end]] for _, adj, end in ends)
    for graph, _, end in ends:
        if stated_size(graph)[end] not in (None, size):
            raise ValueError(
                f"{what} must be equally many, got {stated_size(graph)[end]} and {size}"
            )
    return size


def _compact(operands: list[CSR], sizes: list[int]) -> tuple[list[CSR], list[int], Tensor | None]:
    """The operands and their sizes; if most ids are unused, over the places among the others."""
    if not has_stray_ids(operands):
        return operands, sizes, None
    ids, operands = renumbered(operands)
    return operands, [len(ids)] * len(sizes), ids


def _live(adj: CSR, name: str) -> Tensor:
    return adj.indices[name] if adj.mask is None else adj.indices[name].masked_fill(~adj.mask, -1)


def _merge(rows: Tensor, columns: Tensor, height: int, width: int) -> tuple[Matrix, CSR]:
    """The distinct entries, and the edges to theirs."""
    pairs = find_pairs(columns, width, rows, height, exact=True)
    return Matrix(pairs.ptr, pairs.relation, pairs.node), pairs.edges


def _matrix(adj: CSR, weights: Tensor, height: int) -> Matrix:
    adj = adj if adj.sizes["source"] == height else adj.resized(height, adj.sizes["target"])
    rows, columns = _live(adj, "source"), adj.indices["target"]
    if adj.mask is None and adj.ordered == ("source", "target"):
        return Matrix(adj.T.rowptr, rows, columns, weights)

    def build() -> tuple[Matrix, CSR | None]:
        found, entries = _merge(rows, columns, height, adj.sizes["target"])
        if not modes.can_read(rows):
            return found, entries
        as_given = torch.equal(found.row, rows) and torch.equal(found.col, columns)
        return found, None if as_given else entries

    found, entries = adj.part("matrix", build) if adj.mask is None else build()
    return Matrix(
        found.rowptr,
        found.row,
        found.col,
        weights if entries is None else scatter(entries, weights),
    )


@torch.compiler.disable
def csrmm(
    a: Graph | Tensor, a_weights: Tensor, b: Graph | Tensor, b_weights: Tensor
) -> tuple[Graph, Tensor]:
    """The matrix product: an edge (i, j) for each path i -> k in `a`, k -> j in `b`.

    Its edges are sorted by source and then by target, and one whose terms cancel stays. Gradients
    keep each factor's pattern. No memory is taken for the paths.

    >>> a = torch.tensor([[0, 0, 1], [0, 1, 1]])
    >>> product, weights = csrmm(a, torch.tensor([1.0, 2, 3]), a, torch.tensor([1.0, 2, 3]))
    >>> product.edge_index.tolist(), weights.tolist()
    ([[0, 0, 1], [0, 1, 1]], [1.0, 8.0, 9.0])
    """
    a_weights = as_factor("a_weights", a_weights, (None,))
    b_weights = as_factor("b_weights", b_weights, (None,), a_weights)
    left = _weighted_edges(("a", "a_weights"), a, a_weights)
    right = _weighted_edges(("b", "b_weights"), b, b_weights)
    depth = _common_size("a's targets and b's sources", [(a, left, 1), (b, right, 0)])
    size = left.sizes["source"], right.sizes["target"]
    (left, right), (height, width, depth), ids = _compact([left, right], [*size, depth])
    factors = _matrix(left, a_weights, height), _matrix(right, b_weights, depth)
    product, weights = spgemm(*factors, width)
    product = product if ids is None else restored(product, ids, size)
    return _graph(product, a, b), weights


def _graph(adj: CSR, with_sources: Any, with_targets: Any) -> Graph:
    """A result whose sizes count as inferred where its operands' were."""
    inferred = stated_size(with_sources)[0] is None, stated_size(with_targets)[1] is None
    return graph_of(adj, inferred)


@torch.compiler.disable
def csrsum(graphs: Sequence[Graph | Tensor], weights: Sequence[Tensor]) -> tuple[Graph, Tensor]:
    """The sum of matrices of one size: the union of their edges, sorted as in `csrmm`.

    >>> graphs = [torch.tensor([[0, 1], [1, 0]]), torch.tensor([[0], [1]])]
    >>> csrsum(graphs, [torch.tensor([1.0, 2]), torch.tensor([10.0])])[1].tolist()
    [11.0, 2.0]
    """
    if len(graphs) == 0 or len(graphs) != len(weights):
        raise ValueError(
            f"graphs and weights must be equally long and not empty, got {len(graphs)} and "
            f"{len(weights)}"
        )
    terms = []
    for i, graph in enumerate(graphs):
        check_factor(f"weights[{i}]", weights[i], (None,), weights[0] if i else None)
        terms.append((graph, _weighted_edges((f"graphs[{i}]", f"weights[{i}]"), graph, weights[i])))
    size = (
        _common_size("the sources of graphs", [(*term, 0) for term in terms]),
        _common_size("the targets of graphs", [(*term, 1) for term in terms]),
    )
    operands, (height, width), ids = _compact([edges for _, edges in terms], [*size])
    rows, columns = (torch.cat([_live(e, end) for e in operands]) for end in ("source", "target"))
    pattern, entries = _merge(rows, columns, height, width)
    union = csr_of(pattern, width)
    total = _graph(union if ids is None else restored(union, ids, size), graphs[0], graphs[0])
    return total, scatter(entries, torch.cat(list(weights)))


@torch.compiler.disable
def csrmask(a: Graph | Tensor, a_weights: Tensor, b: Graph | Tensor) -> Tensor:
    """The weights of `a` at the edges of `b`, in their order, and 0 where `a` has none.

    >>> a, b = torch.tensor([[0, 1], [1, 0]]), torch.tensor([[1, 1], [0, 1]])
    >>> csrmask(a, torch.tensor([1.0, 2]), b).tolist()
    [2.0, 0.0]
    """
    check_float("a_weights", a_weights, (None,))
    known = _weighted_edges(("a", "a_weights"), a, a_weights)
    asked = _edges("b", b, a_weights.device, "a_weights")
    height = _common_size("the sources of a and b", [(a, known, 0), (b, asked, 0)])
    width = _common_size("the targets of a and b", [(a, known, 1), (b, asked, 1)])
    (known, asked), (height, width), _ = _compact([known, asked], [height, width])
    matrix = _matrix(known, a_weights, height)

    rows, columns = _live(asked, "source"), asked.indices["target"]
    wanted = torch.where((rows | columns) < 0, -1, rows.long() * width + columns)
    beyond = wanted.new_full((1,), height * width)
    keys = torch.cat([matrix.row.long() * width + matrix.col, beyond])
    places = torch.searchsorted(keys, wanted, out_int32=True)
    places = places.masked_fill(keys[places] != wanted, -1)
    return gather(CSR.of_index(places, matrix.values.shape[0]), matrix.values)
