"""Seeded data for the whole models. `scale` shrinks what would be too large for a CPU."""

import math

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import FaceToEdge, ToUndirected

from benchmarks import inputs

# A shop's tables with their rows, and the table that each foreign key names.
_ROWS = {
    "customer": 100_000,
    "article": 20_000,
    "brand": 500,
    "store": 200,
    "order": 500_000,
    "item": 1_500_000,
    "review": 200_000,
}
_KEYS = {
    "article": ["brand"],
    "order": ["customer", "store"],
    "item": ["order", "article"],
    "review": ["customer", "article"],
}


def labeled(name: str, features: int, classes: int, scale: float, device: torch.device) -> Data:
    """A graph of `inputs`, with half of its nodes to train on."""
    edges = inputs.graph(name, device, scale)
    x = torch.randn(edges.nodes, features, device=device)
    data = Data(x, edges.edge_index, y=x[:, :classes].argmax(1))
    data.train_mask = torch.rand(edges.nodes, device=device) < 0.5
    return data


def described_molecules(count: int) -> list[Data]:
    """With 39 numbers for an atom and 10 for a bond."""
    return [
        Data(torch.rand(m.num_nodes, 39), m.edge_index, torch.rand(m.num_edges, 10), m.y)
        for m in inputs.molecules(count)
    ]


def conformers(count: int) -> list[Data]:
    """Molecules of QM9's 18 atoms on average, each of which sees all the others."""
    return [
        Data(
            z=torch.randint(1, 10, (size,)),
            pos=2 * torch.randn(size, 3),
            edge_index=(1 - torch.eye(size)).nonzero().T.contiguous(),
            y=torch.randn(1),
        )
        for size in torch.randint(9, 28, (count,)).tolist()
    ]


def point_clouds(count: int, points: int, classes: int, device: torch.device) -> list[Data]:
    """Points on ellipsoids, each with an edge from its 16 nearest."""

    def cloud() -> Data:
        pos = torch.nn.functional.normalize(torch.randn(points, 3)) * (0.5 + torch.rand(3))
        there = pos.to(device)
        nearest = torch.cdist(there, there).topk(16, largest=False).indices.cpu()
        edge_index = torch.stack([nearest.flatten(), torch.arange(points).repeat_interleave(16)])
        return Data(pos=pos, edge_index=edge_index, y=torch.randint(classes, (1,)))

    return [cloud() for _ in range(count)]


def meshes(count: int, vertices: int, classes: int) -> list[Data]:
    """Dented tori of triangles, whose vertices are labeled by their sector."""
    side = math.isqrt(vertices)
    grid = torch.arange(side**2).view(side, side)
    right, below, across = grid.roll(1, 1), grid.roll(1, 0), grid.roll((1, 1), (0, 1))
    face = torch.cat([torch.stack([grid, corner, across]) for corner in (right, below)], 1)
    edge_index = FaceToEdge()(Data(face=face.flatten(1), num_nodes=side**2)).edge_index
    around, through = (2 * math.pi / side * k.flatten() for k in (grid // side, grid % side))
    radius = 2 + through.cos()
    pos = torch.stack([radius * around.cos(), radius * around.sin(), through.sin()], 1)
    y = grid.flatten() * classes // side**2
    return [
        Data(pos=pos + 0.05 * torch.randn_like(pos), edge_index=edge_index, y=y)
        for _ in range(count)
    ]


def purchases(users: int, items: int, count: int, device: torch.device) -> Tensor:
    """[2, count] of a user and an item, whose numbers follow the users'. Few items sell most."""
    item = (torch.rand(count, device=device) ** 2 * items).long()
    return torch.stack([torch.randint(users, (count,), device=device), users + item])


def shop(features: int, scale: float, device: torch.device) -> HeteroData:
    """Orders, items and reviews have times, and each customer has a number to predict."""
    data = HeteroData()
    for table, rows in _ROWS.items():
        data[table].x = torch.randn(math.ceil(rows * scale), features, device=device)
    for table, parents in _KEYS.items():
        rows = data[table].num_nodes
        for parent in parents:
            keys = torch.randint(data[parent].num_nodes, (rows,), device=device)
            own = torch.arange(rows, device=device)
            data[table, f"of_{parent}", parent].edge_index = torch.stack([own, keys])
    for table in ("order", "item", "review"):
        data[table].time = torch.randint(1000, (data[table].num_nodes,), device=device)
    data["customer"].y = data["customer"].x[:, :1].clone()
    return ToUndirected()(data)
