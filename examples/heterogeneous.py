"""Finds each paper's field from its authors, with PyG's `to_hetero` on our layers."""

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.nn import to_hetero
from torch_geometric.transforms import ToUndirected

from gnnlayers.nn import GATConv, SAGEConv

FIELDS = 3


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = SAGEConv((-1, -1), 16)
        self.second = GATConv((-1, -1), FIELDS, add_self_loops=False, residual=True)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.second(self.first(x, edge_index).relu(), edge_index)


def make_data(papers: int = 300, authors: int = 90) -> HeteroData:
    """Only authors have features that tell their field, and each paper has four of its own."""
    data, paper = HeteroData(), torch.arange(papers).repeat(4)
    data["author"].x = torch.eye(FIELDS).repeat(authors // FIELDS, 1)
    data["author"].x += 0.3 * torch.randn(authors, FIELDS)
    data["paper"].x, data["paper"].y = torch.ones(papers, 1), torch.arange(papers) % FIELDS
    author = FIELDS * torch.randint(authors // FIELDS, paper.shape) + paper % FIELDS
    data["author", "writes", "paper"].edge_index = torch.stack([author, paper])
    return ToUndirected()(data)


def main() -> None:
    torch.manual_seed(0)
    data = make_data()
    model, labels = to_hetero(Model(), data.metadata()), data["paper"].y
    model(data.x_dict, data.edge_index_dict)  # gives the lazy layers their widths
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(30):
        optimizer.zero_grad()
        logits = model(data.x_dict, data.edge_index_dict)["paper"]
        torch.nn.functional.cross_entropy(logits[:100], labels[:100]).backward()
        optimizer.step()
    print(f"test accuracy {(logits.argmax(1) == labels)[100:].float().mean():.3f}")


if __name__ == "__main__":
    main()
