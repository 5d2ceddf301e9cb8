"""Each model with its data and its loss."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, l1_loss, mse_loss
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.transforms import GCNNorm

import gnnlayers
from benchmarks import inputs
from benchmarks.epochs import datasets, models

BATCHES = 20  # of an epoch. On a full graph those are 20 steps.

Batches = Callable[[bool], Iterable[Any]]  # by whether our loader makes them


@dataclass(frozen=True)
class Training:
    data: str  # what it stands for
    model: torch.nn.Module
    loss: Callable[[Any, Any], Tensor]  # of the model and a batch
    batches: Batches
    is_dynamic: bool = False  # whether the batches' sizes differ


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _collated(graphs: list[Data], device: torch.device) -> Batches:
    def batches(is_ours: bool) -> Iterable[Any]:
        options: Any = {"batch_size": len(graphs) // BATCHES, "shuffle": True}
        if is_ours:
            return gnnlayers.loader.DataLoader(
                graphs, **options, generator=_seeded(), device=device
            )
        return torch_geometric.loader.DataLoader(graphs, **options, generator=_seeded())

    return batches


def _graphs(batch_size: int, scale: float) -> int:
    return BATCHES * math.ceil(batch_size * scale)


def _on_train_mask(out: Tensor, data: Data) -> Tensor:
    return cross_entropy(out[data.train_mask], data.y[data.train_mask])


def _gcnii(device: torch.device, scale: float) -> Training:
    data = GCNNorm()(datasets.labeled("cora", 1433, 7, scale, device))

    def loss(model: Any, data: Data) -> Tensor:
        return _on_train_mask(model(data.x, data.edge_index, data.edge_weight), data)

    return Training("Citations, Cora", models.GCNII(1433, 7), loss, lambda _: [data] * BATCHES)


def _unimp(device: torch.device, scale: float) -> Training:
    data = datasets.labeled("arxiv", 128, 40, scale, device)

    def loss(model: Any, data: Data) -> Tensor:
        return _on_train_mask(model(data.x, data.edge_index), data)

    return Training("Citations, arxiv", models.UniMP(128, 40), loss, lambda _: [data] * BATCHES)


def _gatv2(device: torch.device, scale: float) -> Training:
    data, size = datasets.labeled("products", 100, 47, scale, device), math.ceil(512 * scale)
    seeds = torch.arange(BATCHES * size)
    loader = gnnlayers.loader.NeighborLoader(data, [10] * 3, seeds, batch_size=size, device=device)

    def loss(model: Any, batch: Data) -> Tensor:
        out = model(batch.x, batch.edge_index)
        return cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size])

    return Training("Sampled, products", models.SkipGATv2(100, 47), loss, lambda _: loader, True)


def _attentive_fp(device: torch.device, scale: float) -> Training:
    model = pyg.AttentiveFP(39, 200, 1, edge_dim=10, num_layers=2, num_timesteps=2)
    batches = _collated(datasets.described_molecules(_graphs(200, scale)), device)

    def loss(model: Any, b: Data) -> Tensor:
        return mse_loss(model(b.x, b.edge_index, b.edge_attr, b.batch).flatten(), b.y)

    return Training("Molecules, ESOL", model, loss, batches, True)


def _schnet(device: torch.device, scale: float) -> Training:
    batches = _collated(datasets.conformers(_graphs(64, scale)), device)

    def loss(model: Any, b: Data) -> Tensor:
        return l1_loss(model(b.z, b.pos, b.edge_index, b.batch).flatten(), b.y)

    return Training("Molecules, QM9", models.SchNet(), loss, batches, True)


def _gps(device: torch.device, scale: float) -> Training:
    batches = _collated(inputs.molecules(_graphs(64, scale)), device)

    def loss(model: Any, b: Data) -> Tensor:
        return l1_loss(model(b.x, b.edge_index, b.edge_attr, b.batch).flatten(), b.y)

    return Training("Molecules, ZINC", models.GPS(), loss, batches, True)


def _pointnet(device: torch.device, scale: float) -> Training:
    batches = _collated(datasets.point_clouds(_graphs(32, scale), 1024, 40, device), device)

    def loss(model: Any, b: Data) -> Tensor:
        return cross_entropy(model(b.pos, b.edge_index, b.batch), b.y)

    return Training("Point clouds, ModelNet", models.PointNet(40), loss, batches)


def _feastnet(device: torch.device, scale: float) -> Training:
    batches = _collated(datasets.meshes(BATCHES * 4, math.ceil(6890 * scale), 8), device)

    def loss(model: Any, b: Data) -> Tensor:
        return cross_entropy(model(b.pos, b.edge_index), b.y)

    return Training("Meshes, FAUST", models.FeaStNet(8), loss, batches)


def _lightgcn(device: torch.device, scale: float) -> Training:
    users, items, count, size = (math.ceil(n * scale) for n in (52_643, 91_599, 2_380_730, 8192))
    bought = datasets.purchases(users, items, count, device)
    edge_index = torch.cat([bought, bought.flip(0)], 1)

    def pairs() -> Tensor:
        """Purchases, and then the same users with random items."""
        true = bought[:, torch.randint(count, (size,), device=device)]
        false = torch.stack([true[0], users + torch.randint(items, (size,), device=device)])
        return torch.cat([true, false], 1)

    def loss(model: Any, pairs: Tensor) -> Tensor:
        true, false = model(edge_index, pairs).chunk(2)
        return model.recommendation_loss(true, false, node_id=pairs.unique())

    batches = [pairs() for _ in range(BATCHES)]
    model = pyg.LightGCN(users + items, embedding_dim=64, num_layers=3)
    return Training("Recommender, Amazon books", model, loss, lambda _: batches)


def _tables(device: torch.device, scale: float) -> Training:
    data, size = datasets.shop(32, scale, device), math.ceil(512 * scale)
    seeds, times = torch.arange(BATCHES * size), torch.randint(500, 1000, (BATCHES * size,))
    loader = gnnlayers.loader.NeighborLoader(
        data, [32, 16], ("customer", seeds), times, time_attr="time", batch_size=size, device=device
    )

    def loss(model: Any, batch: Any) -> Tensor:
        out, own = model(batch.x_dict, batch.edge_index_dict)["customer"], batch["customer"]
        return l1_loss(out[: own.batch_size], own.y[: own.batch_size])

    model = pyg.to_hetero(models.RowEncoder(32), data.metadata())
    return Training("Tables, a shop", model, loss, lambda _: loader, True)


def _kbgat(device: torch.device, scale: float) -> Training:
    graph, size = inputs.graph("fb15k237", device, scale), math.ceil(8192 * scale)
    known = torch.stack([graph.edge_index[0], graph.edge_type, graph.edge_index[1]])
    labels = (torch.arange(2 * size, device=device) < size).float()

    def triples() -> Tensor:
        """True ones, and then the same with random tails."""
        drawn = known[:, torch.randint(known.shape[1], (size,), device=device)].repeat(1, 2)
        drawn[2, size:].random_(graph.nodes)
        return drawn

    def loss(model: Any, triples: Tensor) -> Tensor:
        scores = model(graph.edge_index, graph.edge_type, triples)
        return binary_cross_entropy_with_logits(scores, labels)

    batches = [triples() for _ in range(BATCHES)]
    model = models.KBGAT(graph.nodes, graph.relations)
    return Training("Knowledge graph, FB15k-237", model, loss, lambda _: batches)


TRAININGS: dict[str, Callable[[torch.device, float], Training]] = {
    "GCNII": _gcnii,
    "UniMP": _unimp,
    "GATv2": _gatv2,
    "AttentiveFP": _attentive_fp,
    "SchNet": _schnet,
    "GPS": _gps,
    "PointNet": _pointnet,
    "FeaStNet": _feastnet,
    "LightGCN": _lightgcn,
    "GraphConv": _tables,
    "KBGAT": _kbgat,
}
