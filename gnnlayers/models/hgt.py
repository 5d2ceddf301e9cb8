"""The heterogeneous graph transformer."""

from itertools import zip_longest
from typing import Any

from torch import Tensor, nn
from torch_geometric.nn.module_dict import ModuleDict

from gnnlayers import Graph
from gnnlayers.nn import HeteroDictLinear, HGTConv

__all__ = ["HGT"]


class HGT(nn.Module):
    """A linear map for each node type, `HGTConv` layers, and a classifier (Hu et al., WWW 2020).

    Args:
        in_channels: Width of each node type's features.
        hidden_channels: Width between the layers, over all heads.
        out_channels: Width of the output.
        edge_types: The (source type, relation, target type) triples.
        target_type: The node type to classify.
        num_layers: Number of `HGTConv` layers.
        heads: Number of heads.
        dropout: Probability of zeroing a hidden value in training.
        num_embeddings: The number of nodes of each type that has no features. Such a type gets a
            learned vector for each node, in place of the linear map.
        norm: Whether each layer ends with a layer norm for each node type, as in the paper.
    """

    def __init__(
        self,
        in_channels: dict[str, int],
        hidden_channels: int,
        out_channels: int,
        edge_types: list[tuple[str, str, str]],
        target_type: str,
        num_layers: int = 2,
        heads: int = 1,
        dropout: float = 0.0,
        *,
        num_embeddings: dict[str, int] | None = None,
        norm: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(in_channels, dict) or target_type not in in_channels:
            raise ValueError("in_channels must give each node type's width, target_type's too")
        counts = num_embeddings or {}
        if unknown := [key for key in counts if key not in in_channels]:
            raise ValueError(f"num_embeddings has {unknown}, but the types are {[*in_channels]}")
        self.target_type, metadata = target_type, (list(in_channels), edge_types)
        widths = {key: width for key, width in in_channels.items() if key not in counts}
        self.embed = HeteroDictLinear(widths, hidden_channels)
        self.tables = ModuleDict({k: nn.Embedding(n, hidden_channels) for k, n in counts.items()})
        self.convs = nn.ModuleList(
            HGTConv(hidden_channels, hidden_channels, metadata, heads) for _ in range(num_layers)
        )
        self.norms: Any = nn.ModuleList(
            ModuleDict({key: nn.LayerNorm(hidden_channels) for key in in_channels})
            for _ in range(num_layers if norm else 0)
        )
        self.classify = nn.Linear(hidden_channels, out_channels)
        self.dropout = nn.Dropout(dropout)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "tables" not in self._modules:  # pickled by a release that had neither
            self.tables, self.norms = ModuleDict(), nn.ModuleList()

    def forward(
        self, x: dict[str, Tensor], graph: dict[tuple[str, str, str], Tensor | Graph]
    ) -> Tensor:
        """Maps each type's features to the target type's `[nodes, out_channels]`.

        For a type with embeddings, `x` has the nodes' ids, or else any row for each of all nodes.
        """
        x = self._embedded(x)
        for conv, norms in zip_longest(self.convs, self.norms):
            out = conv({key: self.dropout(rows) for key, rows in x.items()}, graph)
            if norms is not None:
                out = {key: norms[key](rows) for key, rows in out.items()}
            x = x | out  # a type that no relation reaches keeps its features
        return self.classify(self.dropout(x[self.target_type]))

    def _embedded(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        features = {key: rows for key, rows in x.items() if key not in self.tables}
        out = {key: rows.relu() for key, rows in self.embed(features).items()}
        for key, table in self.tables.items():
            if key not in x:
                continue
            if not x[key].is_floating_point():
                out[key] = table(x[key])
            elif len(x[key]) == table.num_embeddings:
                out[key] = table.weight
            else:
                raise ValueError(
                    f"x[{key!r}] must hold node ids, or a row for each of the "
                    f"{table.num_embeddings} nodes of num_embeddings, got {len(x[key])} rows"
                )
        return out
