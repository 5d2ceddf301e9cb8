"""Neural Bellman-Ford networks, for link prediction."""

import torch
from torch import Tensor, nn

from gnnlayers import Graph
from gnnlayers._backend import check_tensor
from gnnlayers.graph import as_ids
from gnnlayers.nn import GeneralizedRelationalConv

__all__ = ["NBFNet"]


class NBFNet(nn.Module):
    """Scores an entity by the paths that lead to it from a query's source (Zhu et al., 2021).

    It has no parameters for entities, so it runs on any graph with the same relations.

    Args:
        num_relations: Number of edge types, inverses included.
        channels: Width of a node's state.
        num_layers: The longest path.
        message_func: distmult, transe or rotate.
        aggregate_func: pna, sum, mean, max or min.
        dependent: Whether the layers' relations depend on the query.
        layer_norm: Whether a layer normalizes its result.
        residual: Whether a layer's input is added to its result.

    >>> graph = Graph(torch.tensor([[0, 1], [1, 2]]), edge_type=torch.tensor([0, 1]))
    >>> NBFNet(2)(graph, source=torch.tensor([0, 1]), relation=torch.tensor([1, 1])).shape
    torch.Size([2, 3])
    """

    def __init__(
        self,
        num_relations: int,
        channels: int = 32,
        num_layers: int = 6,
        message_func: str = "distmult",
        aggregate_func: str = "pna",
        dependent: bool = True,
        layer_norm: bool = True,
        residual: bool = True,
    ) -> None:
        super().__init__()
        if num_layers < 1:
            raise ValueError(f"num_layers must be at least 1, got {num_layers}")
        self.residual = residual
        sizes, steps = (channels, channels, num_relations, channels), (message_func, aggregate_func)
        self.layers = nn.ModuleList(
            GeneralizedRelationalConv(*sizes, *steps, layer_norm, dependent=dependent)
            for _ in range(num_layers)
        )
        self.query = nn.Embedding(num_relations, channels)
        joined = 2 * channels
        self.mlp = nn.Sequential(nn.Linear(joined, joined), nn.ReLU(), nn.Linear(joined, 1))

    def forward(
        self,
        graph: Graph,
        source: Tensor,
        relation: Tensor,
        candidates: Tensor | None = None,
        *,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """Scores the answers to `B` queries `(source, relation, ?)`, as logits.

        Args:
            graph: The known triples.
            source: Integers [B].
            relation: Integers [B].
            candidates: Integers [B, K], the entities to score; by default, all N.
            edge_weight: [E], or [num_layers, E] for each layer apart. Its gradient says how much a
                score rests on an edge.

        Returns:
            [B, K] or [B, N].
        """
        if not isinstance(graph, Graph):
            raise TypeError(f"graph must be a Graph, got {type(graph).__name__}")
        nodes, device = graph.size[0], graph.device
        source = as_ids("source", source, (None,), nodes, device)
        relation = as_ids("relation", relation, source.shape, self.query.num_embeddings, device)
        query = self.query(relation)
        batch = torch.arange(source.shape[0], device=device)
        boundary = query.new_zeros(source.shape[0], nodes, query.shape[1])
        state = boundary.index_put_((batch, source), query)

        for layer, weight in zip(self.layers, self._weights(edge_weight), strict=True):
            update = layer(state, query, boundary, graph, edge_weight=weight)
            state = update + state if self.residual else update

        if candidates is not None:
            candidates = as_ids("candidates", candidates, (source.shape[0], None), nodes, device)
            state = state[batch[:, None], candidates]
        return self.mlp(torch.cat([state, query[:, None].expand_as(state)], 2)).squeeze(2)

    def _weights(self, edge_weight: Tensor | None) -> list[Tensor | None]:
        layers = len(self.layers)
        if edge_weight is not None:
            check_tensor("edge_weight", edge_weight)
        if edge_weight is None or edge_weight.dim() != 2:
            return [edge_weight] * layers
        if edge_weight.shape[0] != layers:
            raise ValueError(
                f"edge_weight must have shape [E] or [{layers}, E], got {list(edge_weight.shape)}"
            )
        return list(edge_weight)
