"""Layers from papers, as their users write them on `MessagePassing`. gnnlayers has none of them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import MLP, MessagePassing
from torch_geometric.utils import degree, scatter, softmax


class BondGCN(MessagePassing):
    """GCN with edge features (Hu et al., 2020)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lin = nn.Linear(width, width)

    def forward(self, x: Tensor, edge_index: Tensor, bonds: Tensor) -> Tensor:
        roots = (1 + degree(edge_index[0], len(x), x.dtype)).rsqrt()
        weight = roots[edge_index].prod(0)
        return self.propagate(edge_index, h=self.lin(x), bonds=bonds, weight=weight)

    def message(self, h_j: Tensor, bonds: Tensor, weight: Tensor) -> Tensor:
        return (h_j + bonds).relu() * weight[:, None]


class GatedGCN(MessagePassing):
    """Bresson and Laurent, 2017. It also gives the edges' new state."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lins = nn.ModuleList(nn.Linear(width, width) for _ in range(5))

    def forward(self, x: Tensor, edge_index: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        root, value, into, out_of = (lin(x) for lin in self.lins[:4])
        given = {"value": value, "into": into, "out_of": out_of, "state": self.lins[4](state)}
        mixed, state = self.propagate(edge_index, **given)
        return root + mixed, state

    def message(self, into_i: Tensor, out_of_j: Tensor, state: Tensor) -> Tensor:
        return into_i + out_of_j + state

    def aggregate(self, state: Tensor, value_j: Tensor, index: Tensor, dim_size: int) -> Any:
        gate = state.sigmoid()
        weighted, total = (scatter(rows, index, 0, dim_size) for rows in (gate * value_j, gate))
        return weighted / (total + 1e-6), state


class CompGCN(MessagePassing):
    """Vashishth et al., 2020, with products for compositions."""

    RELATIONS = 24

    def __init__(self, width: int) -> None:
        super().__init__("mean")
        self.relations, self.lin = (
            nn.Embedding(self.RELATIONS, width),
            nn.Linear(width, width, False),
        )

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x, edge_type=edge_type).tanh()

    def message(self, x_j: Tensor, edge_type: Tensor) -> Tensor:
        return self.lin(self.relations(edge_type) * x_j)


class CosineAttention(MessagePassing):
    """Four heads, each with a temperature."""

    def __init__(self, width: int) -> None:
        super().__init__(node_dim=0)
        self.lin, self.temperature = nn.Linear(width, 3 * width), nn.Parameter(torch.ones(4))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        query, key, value = self.lin(x).unflatten(1, (3, 4, -1)).unbind(1)
        return self.propagate(edge_index, query=query, key=key, value=value).flatten(1)

    def message(
        self, query_i: Tensor, key_j: Tensor, value_j: Tensor, index: Tensor, size_i: int
    ) -> Tensor:
        units = functional.normalize(query_i, dim=2) * functional.normalize(key_j, dim=2)
        scores = (self.temperature * units.sum(2)).clamp(-5, 5)
        return softmax(scores, index, num_nodes=size_i)[..., None] * value_j


class EGNN(MessagePassing):
    """Satorras et al., 2021. It also moves the nodes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        options: Any = {"act": "silu", "norm": None}
        self.of_edge = MLP([2 * width + 1, width, width], plain_last=False, **options)
        self.of_node, self.pull = MLP([2 * width, width, width], **options), nn.Linear(width, 1)

    def forward(self, x: Tensor, edge_index: Tensor, pos: Tensor) -> tuple[Tensor, Tensor]:
        total, step = self.propagate(edge_index, x=x, pos=pos)
        return x + self.of_node(torch.cat([x, total], 1)), pos + step

    def message(self, x_i: Tensor, x_j: Tensor, pos_i: Tensor, pos_j: Tensor) -> Any:
        gap = pos_i - pos_j
        found = self.of_edge(torch.cat([x_i, x_j, gap.square().sum(1, keepdim=True)], 1))
        return found, self.pull(found) * gap

    def aggregate(self, inputs: Any, index: Tensor, dim_size: int) -> Any:
        pairs = zip(inputs, ("sum", "mean"), strict=True)
        return [scatter(rows, index, 0, dim_size, reduce) for rows, reduce in pairs]


class MeshBlock(MessagePassing):
    """A processor block of MeshGraphNets (Pfaff et al., 2021)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.of_edge, self.of_node = (
            nn.Sequential(MLP([parts * width, width, width], norm=None), nn.LayerNorm(width))
            for parts in (3, 2)
        )

    def forward(self, x: Tensor, edge_index: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state = state + self.edge_updater(edge_index, x=x, state=state)
        total = self.propagate(edge_index, state=state, size=(len(x), len(x)))
        return x + self.of_node(torch.cat([x, total], 1)), state

    def edge_update(self, x_i: Tensor, x_j: Tensor, state: Tensor) -> Tensor:
        return self.of_edge(torch.cat([x_i, x_j, state], 1))

    def message(self, state: Tensor) -> Tensor:
        return state
