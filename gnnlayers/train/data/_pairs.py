"""The distinct pairs of nodes that the edges of one type join."""

import numpy as np
import torch
from torch import Tensor

from gnnlayers.train.data._splits import covering_parts
from gnnlayers.train.data._typed_graph import EdgeType, TypedGraph

_TRIES = 20  # to draw a pair that is no edge


class Pairs:
    """Within one node type a pair has no direction, so that its mirror cannot give it away.

    Attributes:
        index: `[2, pairs]`, in the order of `keys`.
        of_edges: The pair of each edge that was given.
    """

    def __init__(self, index: Tensor, edge_type: EdgeType, counts: dict[str, int]) -> None:
        self.edge_type, self.undirected = edge_type, edge_type[0] == edge_type[2]
        self.size = counts[edge_type[0]], counts[edge_type[2]]
        self.keys, self.of_edges = self._keys(index.cpu()).unique(return_inverse=True)
        self.index = torch.stack([self.keys // self.size[1], self.keys % self.size[1]])

    def __len__(self) -> int:
        return len(self.keys)

    def _keys(self, index: Tensor) -> Tensor:
        source, target = index.aminmax(dim=0) if self.undirected else index
        return source * self.size[1] + target

    def both_ways(self, index: Tensor) -> Tensor:
        return torch.cat([index, index.flip(0)], 1) if self.undirected else index

    def drawn(self, seed: int, subject: str) -> np.ndarray:
        """Each pair's part of a split."""
        source, target = self.index.numpy()
        target = target if self.undirected else target + self.size[0]
        return covering_parts(source, target, None, seed, subject)

    def carriers(self, graph: TypedGraph) -> dict[EdgeType, Tensor]:
        """For the own edge type and those that only reverse it, the pair of each of their edges."""
        found = {}
        for key, edges in graph.edges.items():
            if key == self.edge_type:
                found[key] = torch.searchsorted(self.keys, self._keys(edges.index))
            elif key[::-2] == self.edge_type[::2]:
                keys, own = self._keys(edges.index.flip(0)), graph.edges[self.edge_type].index
                if torch.equal(keys.unique(), self._keys(own).unique()):
                    found[key] = torch.searchsorted(self.keys, keys)
        return found

    def non_edges(self, sources: Tensor, generator: torch.Generator) -> Tensor:
        """A random target for each source, but for those that have an edge to nearly all."""
        found = []
        for _ in range(_TRIES):
            targets = torch.randint(self.size[1], sources.shape, generator=generator)
            index = torch.stack([sources, targets])
            keys = self._keys(index)
            place = torch.searchsorted(self.keys, keys).clamp(max=len(self) - 1)
            taken = (self.keys[place] == keys) | ((sources == targets) & self.undirected)
            found.append(index[:, ~taken])
            sources = sources[taken]
        return torch.cat(found, 1)
