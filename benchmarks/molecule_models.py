"""Networks for molecules as their users write them, on PyG alone."""

from collections.abc import Callable
from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn.functional import relu
from torch_geometric.utils import scatter, to_dense_batch

WIDTH, LAYERS, ATOMS, BONDS = 128, 5, 28, 4


def _each(make: Callable[[], nn.Module], count: int = LAYERS) -> nn.ModuleList:
    return nn.ModuleList(make() for _ in range(count))


def _norm() -> nn.Module:
    return nn.BatchNorm1d(WIDTH)


def _linear() -> nn.Module:
    return nn.Linear(WIDTH, WIDTH)


def _perceptron() -> nn.Module:
    return nn.Sequential(_linear(), _norm(), nn.ReLU(), _linear())


class _Network(nn.Module):
    def __init__(self, make_layer: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.atoms, self.bonds = nn.Embedding(ATOMS, WIDTH), nn.Embedding(BONDS, WIDTH)
        self.layers, self.norms, self.out = _each(make_layer), _each(_norm), nn.Linear(WIDTH, 1)


class GINE(_Network):
    def __init__(self) -> None:
        super().__init__(lambda: pyg.GINEConv(_perceptron()))

    def forward(self, batch: Any) -> Tensor:
        h, e = self.atoms(batch.x), self.bonds(batch.edge_attr)
        for depth in range(LAYERS):
            h = relu(self.norms[depth](self.layers[depth](h, batch.edge_index, e))) + h
        return self.out(pyg.global_add_pool(h, batch.batch))


class DenseReadout(GINE):
    """One layer, and a readout whose shape depends on the data. Only looking ahead replays it."""

    def forward(self, batch: Any) -> Tensor:
        h = self.layers[0](self.atoms(batch.x), batch.edge_index, self.bonds(batch.edge_attr))
        table, _ = to_dense_batch(h, batch.batch)
        return self.out(table.amax(1))


class VirtualNode(_Network):
    """GCN, with a state for each molecule that its atoms read and write."""

    def __init__(self) -> None:
        super().__init__(lambda: pyg.GCNConv(WIDTH, WIDTH))
        self.writers = _each(_perceptron, LAYERS - 1)

    def forward(self, batch: Any) -> Tensor:
        h = self.atoms(batch.x)
        state = h.new_zeros(batch.num_graphs, WIDTH)
        for depth in range(LAYERS):
            if depth:
                state = self.writers[depth - 1](pyg.global_add_pool(h, batch.batch) + state)
            h = relu(
                self.norms[depth](self.layers[depth](h + state[batch.batch], batch.edge_index))
            )
        return self.out(pyg.global_mean_pool(h, batch.batch))


class _GatedLayer(nn.Module):
    """Bresson and Laurent's, which gives new features to the edges too."""

    def __init__(self) -> None:
        super().__init__()
        self.maps = _each(_linear)

    def forward(self, h: Tensor, edge_index: Tensor, e: Tensor) -> tuple[Tensor, Tensor]:
        (source, target), (root, value, of_source, of_target, of_edge) = edge_index, self.maps
        e = of_edge(e) + of_source(h).index_select(0, source) + of_target(h).index_select(0, target)
        gate = e.sigmoid()
        total = scatter(gate * value(h).index_select(0, source), target, 0, len(h))
        return root(h) + total / (scatter(gate, target, 0, len(h)) + 1e-6), e


class Gated(_Network):
    def __init__(self) -> None:
        super().__init__(_GatedLayer)
        self.edge_norms = _each(_norm)

    def forward(self, batch: Any) -> Tensor:
        h, e = self.atoms(batch.x), self.bonds(batch.edge_attr)
        for depth in range(LAYERS):
            more_h, more_e = self.layers[depth](h, batch.edge_index, e)
            h, e = relu(self.norms[depth](more_h)) + h, relu(self.edge_norms[depth](more_e)) + e
        return self.out(pyg.global_max_pool(h, batch.batch))
