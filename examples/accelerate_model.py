"""Converts one of PyG's models in the middle of training, and compares it with one left alone."""

import logging

import torch
from torch import Tensor
from torch_geometric.nn import GAT

import gnnlayers


def train(accelerate_at: int | None) -> Tensor:
    torch.manual_seed(0)
    x, edge_index = torch.randn(500, 16), torch.randint(500, (2, 4000))
    labels = torch.randint(4, (500,))
    model = GAT(16, 32, num_layers=2, out_channels=4, heads=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(20):
        if step == accelerate_at:
            gnnlayers.accelerate(model)  # the Parameters stay, so the optimizer carries on
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x, edge_index), labels).backward()
        optimizer.step()
    return model(x, edge_index).detach()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    print(f"largest difference {(train(accelerate_at=5) - train(None)).abs().max():.1e}")
