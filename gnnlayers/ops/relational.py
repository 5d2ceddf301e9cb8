"""Relational spmm: a node's features meet those of each edge's relation."""

from typing import Any

from torch import Tensor

from gnnlayers import _primitives
from gnnlayers._backend import as_choice, as_factor, autocast, check_factor, check_float
from gnnlayers.graph import Graph, as_matrix, pattern_of, stated_size, typed_csr

__all__ = ["generalized_rspmm", "rspmm"]

_AGGREGATES = {"add": "sum", "min": "min", "max": "max"}


def _batched(name: str, value: Any, like: Tensor | None = None) -> Tensor:
    check_factor(name, value, None, like)
    if value.dim() not in (2, 3):
        raise ValueError(
            f"{name} must have shape [rows, D] or [B, rows, D], got {list(value.shape)}"
        )
    return autocast(value)


def rspmm(
    graph: Graph | Tensor,
    relation: Tensor,
    input: Tensor,
    edge_weight: Tensor | None = None,
    *,
    sum: str = "add",
    mul: str = "mul",
    edge_type: Tensor | None = None,
) -> Tensor:
    """`out[i] = sum over the edges e = (j, r, i) of edge_weight[e] * mul(relation[r], input[j])`.

    A node without edges gets 0, and each of several tied extremes gets the whole gradient.

    Args:
        graph: A `Graph` with edge types, or an `edge_index`.
        relation: [R, D], or [B, R, D].
        input: [N, D], or [B, N, D]. The result has a batch axis if either operand has one.
        edge_weight: [E], by default ones.
        sum: add, min or max.
        mul: mul, add, or rotate: the complex product, with the real parts in the first half of D.
        edge_type: Integers [E], for a graph that has none.

    >>> graph = Graph(torch.tensor([[0, 1], [1, 2]]), edge_type=torch.tensor([0, 1]))
    >>> rspmm(graph, torch.tensor([[2.0], [3]]), torch.tensor([[1.0], [10], [100]])).tolist()
    [[0.0], [2.0], [30.0]]
    """
    sum = as_choice("sum", sum, _AGGREGATES)
    mul = as_choice("mul", mul, ("mul", "add", "rotate"))
    input, relation = _batched("input", input), _batched("relation", relation, input)
    width, batches = input.shape[-1], [t.shape[0] for t in (input, relation) if t.dim() == 3]
    if relation.shape[-1] != width or (batches and batches[0] != batches[-1]):
        raise ValueError(
            f"relation must have the width and the batch of input {list(input.shape)}, "
            f"got {list(relation.shape)}"
        )
    if mul == "rotate" and width % 2:
        raise ValueError(f"input must have an even width for mul='rotate', got {width}")

    sources, targets = input.shape[-2], stated_size(graph)[1]
    size = sources, sources if targets is None else targets
    adj = typed_csr("graph", graph, edge_type, size, relation.shape[-2], input.device, "input")
    if edge_weight is not None:
        check_float("edge_weight", edge_weight, (adj.num_edges,), input.device)
    batch = batches[0] if batches else 1
    input, relation = [t if t.dim() == 3 else t.expand(batch, -1, -1) for t in (input, relation)]
    out = _primitives.rspmm(adj, input, relation, edge_weight, mul, _AGGREGATES[sum])
    return out if batches else out.squeeze(0)


def generalized_rspmm(
    sparse: Tensor, relation: Tensor, input: Tensor, sum: str = "add", mul: str = "mul"
) -> Tensor:
    """`out[i] = sum over the entries (i, j, r) of sparse[i, j, r] * mul(relation[r], input[j])`.

    As in TorchDrug, an empty row's min is the dtype's largest finite number and its max the most
    negative one, and each of several tied extremes gets the whole gradient.

    Args:
        sparse: COO, [M, N, R]. Duplicate entries are added up first.
        relation: [R, D].
        input: [N, D].
        sum: add, min or max.
        mul: mul or add.

    >>> sparse = torch.tensor([[[1.0, 0], [0, 2]]]).to_sparse()
    >>> generalized_rspmm(sparse, torch.tensor([[2.0], [3]]), torch.tensor([[1.0], [10]])).tolist()
    [[62.0]]
    """
    sparse = as_matrix("sparse", sparse, axes=3)
    rows, values = as_factor("input", input, (sparse.shape[1], None)), _primitives.values_of(sparse)
    relation = as_factor("relation", relation, (sparse.shape[2], rows.shape[1]), input)
    check_float("sparse", values, None, rows.device)
    adj = pattern_of("sparse", sparse).view(("target", "source", "relation"), None)
    return _primitives.torchdrug_rspmm(adj, relation, rows, values, sum, mul)
