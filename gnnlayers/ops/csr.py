"""DGL's algebra of weighted graphs, each a sparse matrix whose rows are its sources.

Parallel edges add up, and masked edges are left out. Results have sizes that depend on the data, so
`torch.compile` leaves these ops to eager mode.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers.graph import Graph
from gnnlayers.graph._arguments import plain_graph, stated_size
from gnnlayers.graph._checks import check_shape
from gnnlayers.graph._group import find_pairs
from gnnlayers.graph._groupings import Edges, Groupings
from gnnlayers.graph._stray import has_stray_ids, renumbered, restored
from gnnlayers.ops._checks import as_factor, check_factor, check_float
from gnnlayers.ops._edges import reduce_edges
from gnnlayers.ops._message import EDGE, Message, Operand
from gnnlayers.ops._sparse_product import Pattern, matrix_groupings, sparse_product

__all__ = ["csrmask", "csrmm", "csrsum"]

_Edges = tuple[Groupings, Tensor | None]  # with their mask


def _edges(name: str, graph: Any, device: torch.device, of: str) -> _Edges:
    if modes.is_capturing(device):
        raise RuntimeError("csrmm, csrsum and csrmask cannot be captured: they read sizes back")
    return plain_graph(name, graph, (None, None), device, of=of)


def _weighted_edges(names: tuple[str, str], graph: Any, weights: Tensor) -> _Edges:
    edges = _edges(names[0], graph, weights.device, names[1])
    check_shape(names[1], weights, edges[0].indices["source"].shape)
    return edges


def _common_size(what: str, sides: Sequence[tuple[Any, _Edges, int]]) -> int:
    """The size of some graphs' sides (0 or 1), which must agree where they were not inferred."""
    size = max(edges[0].sizes[("source", "target")[end]] for _, edges, end in sides)
    for graph, _, end in sides:
        if stated_size(graph)[end] not in (None, size):
            raise ValueError(
                f"{what} must be equally many, got {stated_size(graph)[end]} and {size}"
            )
    return size


def _compact(
    operands: list[_Edges], sizes: list[int]
) -> tuple[list[_Edges], list[int], Tensor | None]:
    """The operands and their sizes; if most ids are unused, over the places among the others."""
    graphs = [groupings for groupings, _ in operands]
    if not has_stray_ids(graphs):
        return operands, sizes, None
    ids, graphs = renumbered(graphs)
    masks = [mask for _, mask in operands]
    return list(zip(graphs, masks, strict=True)), [len(ids)] * len(sizes), ids


def _live(edges: _Edges, side: str) -> Tensor:
    index, mask = edges[0].indices[side], edges[1]
    return index if mask is None else index.masked_fill(~mask, -1)


def _merge(rows: Tensor, columns: Tensor, height: int, width: int) -> tuple[Pattern, Edges]:
    """The distinct entries, and the edges with each one's entry as their side 1."""
    pairs, keys, grouping = find_pairs(columns, width, rows, height, exact=True)
    entries = Edges.of_index(pairs.of_edge, keys, grouping)
    return Pattern(pairs.ptr, pairs.relation, pairs.node), entries


def _add_up(entries: Edges, weights: Tensor) -> Tensor:
    return reduce_edges(entries, Message("copy", Operand(weights[:, None], EDGE)), 1).squeeze(1)


def _matrix(edges: _Edges, weights: Tensor, height: int) -> tuple[Pattern, Tensor]:
    groupings, mask = edges
    if groupings.sizes["source"] != height:
        groupings = groupings.resized(height, groupings.sizes["target"])
    indices = groupings.indices
    if mask is None and groupings.ordered == ("source", "target"):
        offsets = groupings.grouped("source")[1].offsets
        return Pattern(offsets, indices["source"], indices["target"]), weights

    def build() -> tuple[Pattern, Edges | None]:
        rows, columns = _live(edges, "source"), indices["target"]
        pattern, entries = _merge(rows, columns, height, groupings.sizes["target"])
        if not modes.can_read(rows):
            return pattern, entries
        as_given = torch.equal(pattern.rows, rows) and torch.equal(pattern.columns, columns)
        return pattern, None if as_given else entries

    pattern, entries = groupings.part("matrix", build) if mask is None else build()
    return pattern, weights if entries is None else _add_up(entries, weights)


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
    size = left[0].sizes["source"], right[0].sizes["target"]
    (left, right), (height, width, depth), ids = _compact([left, right], [*size, depth])
    product, weights = sparse_product(
        *_matrix(left, a_weights, height), *_matrix(right, b_weights, depth), width
    )
    product = product if ids is None else restored(product, ids, size)
    return _graph(product, a, b), weights


def _graph(groupings: Groupings, with_sources: Any, with_targets: Any) -> Graph:
    """A result whose sizes count as inferred where its operands' were."""
    graph = Graph._of(groupings)
    graph._inferred = stated_size(with_sources)[0] is None, stated_size(with_targets)[1] is None
    return graph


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
    rows, columns = (torch.cat([_live(e, side) for e in operands]) for side in ("source", "target"))
    pattern, entries = _merge(rows, columns, height, width)
    union = matrix_groupings(pattern, width)
    total = _graph(union if ids is None else restored(union, ids, size), graphs[0], graphs[0])
    return total, _add_up(entries, torch.cat(list(weights)))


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
    pattern, values = _matrix(known, a_weights, height)

    rows, columns = _live(asked, "source"), asked[0].indices["target"]
    wanted = torch.where((rows | columns) < 0, -1, rows.long() * width + columns)
    beyond = wanted.new_full((1,), height * width)
    keys = torch.cat([pattern.rows.long() * width + pattern.columns, beyond])
    places = torch.searchsorted(keys, wanted, out_int32=True)
    edges = Edges.ungrouped(places.masked_fill(keys[places] != wanted, -1), values.shape[0])
    return reduce_edges(edges, Message("copy", Operand(values[:, None], 1)), EDGE).squeeze(1)
