"""NBFNet-PyG's and ULTRA's layer and op, with their direction, so that their checkpoints give their
numbers."""

from collections.abc import Callable

from torch import Tensor

from gnnlayers import nn
from gnnlayers._backend import as_factor, check_float
from gnnlayers._primitives import torchdrug_rspmm
from gnnlayers.graph import Graph, typed_csr

__all__ = ["GeneralizedRelationalConv", "generalized_rspmm"]


class GeneralizedRelationalConv(nn.GeneralizedRelationalConv):
    """`gnnlayers.nn.GeneralizedRelationalConv`, whose messages run from row 1 to row 0 as in the
    originals' kernel. They have none for RotatE, which therefore runs from row 0 to row 1."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        num_relation: int,
        query_input_dim: int,
        message_func: str = "distmult",
        aggregate_func: str = "pna",
        layer_norm: bool = False,
        activation: str | Callable[[Tensor], Tensor] | None = "relu",
        dependent: bool | None = None,
        project_relations: bool = False,
    ) -> None:
        sizes = input_dim, output_dim, num_relation, query_input_dim
        steps = message_func, aggregate_func, layer_norm, activation
        flow = "source_to_target" if message_func == "rotate" else "target_to_source"
        super().__init__(*sizes, *steps, dependent, project_relations, flow=flow)


def generalized_rspmm(
    edge_index: Tensor | Graph,
    edge_type: Tensor | None,
    edge_weight: Tensor | None,
    relation: Tensor,
    input: Tensor,
    sum: str = "add",
    mul: str = "mul",
) -> Tensor:
    """`out[i] = sum over the edges e = (i, j) of edge_weight[e] * mul(relation[type], input[j])`.

    Messages run from row 1 to row 0. Empty rows and ties are as in `ops.generalized_rspmm`, but
    parallel edges count apart.

    Args:
        edge_index: Integers [2, E], or a `Graph`.
        edge_type: Integers [E]; None for a `Graph` that has them.
        edge_weight: [E]; None for ones.
        relation: [R, D].
        input: [N, D].
        sum: add, min or max.
        mul: mul or add.

    >>> edges, types = torch.tensor([[0, 1], [1, 2]]), torch.tensor([0, 1])
    >>> relation, input = torch.tensor([[2.0], [3]]), torch.tensor([[1.0], [10], [100]])
    >>> generalized_rspmm(edges, types, torch.ones(2), relation, input).tolist()
    [[20.0], [300.0], [0.0]]
    """
    rows = as_factor("input", input, (None, None))
    relation = as_factor("relation", relation, (None, rows.shape[1]), input)
    given = edge_index, edge_type, (rows.shape[0], rows.shape[0]), relation.shape[0], rows.device
    adj = typed_csr("edge_index", *given, "input", reverse=True)
    if edge_weight is not None:
        check_float("edge_weight", edge_weight, (adj.num_edges,), rows.device)
    return torchdrug_rspmm(adj, relation, rows, edge_weight, sum, mul)
