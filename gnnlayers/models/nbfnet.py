"""Neural Bellman-Ford networks, for link prediction."""

from torch import Tensor, nn

from gnnlayers import Graph
from gnnlayers.models._bellman_ford import BellmanFord, Encoded, score_head
from gnnlayers.nn import GeneralizedRelationalConv

__all__ = ["NBFNet"]


class NBFNet(BellmanFord):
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
        prune: Whether to compute each layer only where it matters to the candidates, which leaves
            scores and gradients as they are. By default, if the graph and the batch are large.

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
        prune: bool | None = None,
    ) -> None:
        super().__init__()
        if num_layers < 1:
            raise ValueError(f"num_layers must be at least 1, got {num_layers}")
        self.residual, self.prune = residual, prune
        sizes, steps = (channels, channels, num_relations, channels), (message_func, aggregate_func)
        self.layers = nn.ModuleList(
            GeneralizedRelationalConv(*sizes, *steps, layer_norm, dependent=dependent)
            for _ in range(num_layers)
        )
        self.query = nn.Embedding(num_relations, channels)
        self.mlp = score_head(channels)

    def _entity_model(self) -> "NBFNet":
        return self

    def _num_relations(self, graph: Graph) -> int:
        return self.query.num_embeddings

    def _encode(self, graph: Graph, relation: Tensor) -> Encoded:
        return Encoded(self.query(relation))
