"""Models as PyG's users write them, with no thought of gnnlayers.

They have no dropout, so that two runs give the same losses.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric.nn.models.schnet import GaussianSmearing, InteractionBlock
from torch_geometric.utils import softmax


def _perceptron(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width))


class GCNII(nn.Module):
    """Chen et al., 2020, on edges that are normalized beforehand."""

    def __init__(self, features: int, classes: int, width: int = 64, layers: int = 16) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(features, width), nn.Linear(width, classes)
        self.convs = nn.ModuleList(
            pyg.GCN2Conv(width, 0.1, 0.5, depth + 1, normalize=False) for depth in range(layers)
        )

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor) -> Tensor:
        x = initial = self.first(x).relu()
        for conv in self.convs:
            x = conv(x, initial, edge_index, edge_weight).relu()
        return self.last(x)


class UniMP(nn.Module):
    """Shi et al., 2021: a graph transformer with gated skip connections."""

    def __init__(self, features: int, classes: int, width: int = 96, heads: int = 2) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            pyg.TransformerConv(inputs, width // heads, heads, beta=True)
            for inputs in (features, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.convs)
        self.last = pyg.TransformerConv(width, classes, heads, concat=False, beta=True)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x, edge_index)).relu()
        return self.last(x, edge_index)


class SkipGATv2(nn.Module):
    """Brody et al., 2022, with a linear skip connection around each layer."""

    def __init__(self, features: int, classes: int, width: int = 192, heads: int = 4) -> None:
        super().__init__()
        sizes = [(features, width), (width, width)]
        self.convs = nn.ModuleList(pyg.GATv2Conv(a, b // heads, heads) for a, b in sizes)
        self.convs.append(pyg.GATv2Conv(width, classes, heads, concat=False))
        self.skips = nn.ModuleList(nn.Linear(a, b) for a, b in [*sizes, (width, classes)])

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for depth, (conv, skip) in enumerate(zip(self.convs, self.skips, strict=True)):
            x = functional.elu(x) if depth else x
            x = conv(x, edge_index) + skip(x)
        return x


class SchNet(nn.Module):
    """Schütt et al., 2017, of PyG's own blocks, on pairs of atoms that are found beforehand."""

    def __init__(self, width: int = 128, layers: int = 6, gaussians: int = 50) -> None:
        super().__init__()
        self.atoms, self.expand = nn.Embedding(100, width), GaussianSmearing(0, 10, gaussians)
        self.blocks = nn.ModuleList(
            InteractionBlock(width, gaussians, width, 10) for _ in range(layers)
        )
        self.energy = nn.Sequential(nn.Linear(width, 64), nn.Softplus(), nn.Linear(64, 1))

    def forward(self, z: Tensor, pos: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        row, col = edge_index
        distance = (pos[row] - pos[col]).norm(dim=-1)
        h, expanded = self.atoms(z), self.expand(distance)
        for block in self.blocks:
            h = h + block(h, edge_index, distance, expanded)
        return pyg.global_add_pool(self.energy(h), batch)


class GPS(nn.Module):
    """Rampášek et al., 2022: messages along the bonds, and attention among all atoms."""

    def __init__(self, width: int = 64, layers: int = 6) -> None:
        super().__init__()
        self.atoms, self.bonds = nn.Embedding(28, width), nn.Embedding(4, width)
        self.convs = nn.ModuleList(
            pyg.GPSConv(width, pyg.GINEConv(_perceptron(width, width)), heads=4)
            for _ in range(layers)
        )
        self.out = nn.Linear(width, 1)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor) -> Tensor:
        x, edge_attr = self.atoms(x), self.bonds(edge_attr)
        for conv in self.convs:
            x = conv(x, edge_index, batch, edge_attr=edge_attr)
        return self.out(pyg.global_add_pool(x, batch))


class PointNet(nn.Module):
    """The layers of PointNet++ (Qi et al., 2017), on neighbors that are found beforehand."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            pyg.PointNetConv(_perceptron(inputs + 3, width), add_self_loops=False)
            for inputs, width in ((3, 64), (64, 64), (64, 128))
        )
        self.out = nn.Linear(128, classes)

    def forward(self, pos: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        h = pos
        for conv in self.convs:
            h = conv(h, pos, edge_index).relu()
        return self.out(pyg.global_max_pool(h, batch))


class FeaStNet(nn.Module):
    """Verma et al., 2018, which labels each vertex of a mesh."""

    def __init__(self, classes: int, heads: int = 8) -> None:
        super().__init__()
        self.first = nn.Linear(3, 16)
        self.convs = nn.ModuleList(pyg.FeaStConv(w, 2 * w, heads) for w in (16, 32, 64))
        self.out = nn.Sequential(nn.Linear(128, 256), nn.ELU(), nn.Linear(256, classes))

    def forward(self, pos: Tensor, edge_index: Tensor) -> Tensor:
        x = functional.elu(self.first(pos))
        for conv in self.convs:
            x = functional.elu(conv(x, edge_index))
        return self.out(x)


class RowEncoder(nn.Module):
    """For `to_hetero` to copy for each table and each foreign key."""

    def __init__(self, features: int, width: int = 96) -> None:
        super().__init__()
        self.first, self.out = nn.Linear(features, width), nn.Linear(width, 1)
        self.convs = nn.ModuleList(pyg.GraphConv(width, width, "mean") for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.convs)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.first(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x, edge_index)).relu()
        return self.out(x)


class _TripleAttention(pyg.MessagePassing):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.triple, self.score = nn.Linear(3 * width, width), nn.Linear(width, 1, bias=False)

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor, relations: Any) -> Tensor:
        return self.propagate(edge_index, x=x, edge_type=edge_type, relations=relations)

    def message(
        self,
        x_i: Tensor,
        x_j: Tensor,
        edge_type: Tensor,
        relations: Any,
        index: Tensor,
        size_i: int,
    ) -> Tensor:
        triple = self.triple(torch.cat([x_i, x_j, relations(edge_type)], dim=-1))
        return softmax(functional.leaky_relu(self.score(triple), 0.2), index, None, size_i) * triple


class KBGAT(nn.Module):
    """Nathani et al., 2019: attention over whole triples. DistMult scores the result."""

    def __init__(self, entities: int, relations: int, width: int = 200) -> None:
        super().__init__()
        self.entities = nn.Parameter(torch.randn(entities, width) / width**0.5)
        self.relations = nn.Embedding(relations, width)
        self.convs = nn.ModuleList(_TripleAttention(width) for _ in range(2))

    def forward(self, edge_index: Tensor, edge_type: Tensor, triples: Tensor) -> Tensor:
        x: Tensor = self.entities
        for conv in self.convs:
            x = x + functional.elu(conv(x, edge_index, edge_type, self.relations))
        head, relation, tail = triples
        return (x[head] * self.relations(relation) * x[tail]).sum(-1)
