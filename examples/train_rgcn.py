"""Trains an R-GCN to name the relation by which each node of a random graph is most often reached.

It is a PyG model but for its import and the `Graph`, which is optional and saves the cache lookups.
"""

import torch
from torch import Tensor

from gnnlayers import Graph
from gnnlayers.nn import RGCNConv

NODES, EDGES, RELATIONS = 2_000, 20_000, 4


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = RGCNConv(1, 16, RELATIONS, aggr="sum")
        self.second = RGCNConv(16, RELATIONS, RELATIONS, num_bases=2)

    def forward(self, x: Tensor, graph: Graph) -> Tensor:
        return self.second(self.first(x, graph).relu(), graph)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    edge_index = torch.randint(NODES, (2, EDGES), device=device)
    edge_type = torch.randint(RELATIONS, (EDGES,), device=device)
    arrivals = (edge_index[1] * RELATIONS + edge_type).bincount(minlength=NODES * RELATIONS)
    labels = arrivals.view(NODES, RELATIONS).argmax(1)

    graph = Graph(edge_index, NODES, edge_type, RELATIONS).prepare()
    x, model = torch.ones(NODES, 1, device=device), Model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    train, test = torch.arange(NODES, device=device).chunk(2)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x, graph)[train], labels[train]).backward()
        optimizer.step()
    right = model(x, graph)[test].argmax(1) == labels[test]
    print(f"test accuracy {right.float().mean():.3f}")


if __name__ == "__main__":
    main()
