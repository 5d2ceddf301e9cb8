"""An R-GCN encoder with a DistMult decoder, for link prediction."""

import torch
from torch import Tensor, nn

from gnnlayers import Graph
from gnnlayers.models.rgcn import RGCN

__all__ = ["RGCNDistMult"]


class RGCNDistMult(nn.Module):
    """Scores a triple by `sum(z[source] * w[relation] * z[target])`, with `z` from an R-GCN.

    Args:
        num_entities: Number of nodes. Each has a learned input vector.
        num_relations: Number of edge types, inverses included.
        channels: Width of all vectors.
        num_layers: Number of R-GCN layers.
        num_bases: If given, a layer's relations mix this many shared matrices.
        dropout: Probability of zeroing a hidden or encoded value in training.
    """

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        channels: int = 64,
        num_layers: int = 2,
        num_bases: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.entity = nn.Parameter(nn.init.xavier_uniform_(torch.empty(num_entities, channels)))
        self.relation = nn.Parameter(nn.init.xavier_uniform_(torch.empty(num_relations, channels)))
        self.encoder = RGCN(
            channels, channels, channels, num_relations, num_layers, num_bases, dropout
        )
        self.dropout = nn.Dropout(dropout)

    def embed(self, graph: Graph) -> Tensor:
        """The entities' vectors `z`."""
        return self.encoder(self.entity, graph)

    def forward(
        self, graph: Graph, source: Tensor, relation: Tensor, candidates: Tensor | None = None
    ) -> Tensor:
        """Scores the answers to `B` queries `(source, relation, ?)`: all entities, as `[B, N]`, or
        the `[B, K]` `candidates`."""
        z = self.dropout(self.embed(graph))
        scores = (z[source] * self.relation[relation]) @ z.T
        return scores if candidates is None else scores.gather(1, candidates)
