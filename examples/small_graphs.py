"""A PyG script on batches of small graphs, before and after. Three lines differ."""

import copy
import time

import torch
import torch_geometric
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GINConv, global_add_pool

import gnnlayers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EPOCHS = 30 if DEVICE == "cuda" else 2


class Net(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.atoms, self.head = nn.Embedding(8, width), nn.Linear(width, 1)
        self.convs = nn.ModuleList(GINConv(nn.Linear(width, width)) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(3))

    def forward(self, batch: Batch) -> Tensor:
        x = self.atoms(batch.x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + norm(conv(x, batch.edge_index)).tanh()
        return self.head(global_add_pool(x, batch.batch)).flatten()


def ring(atoms: int) -> Data:
    """Whose target is the share of its atoms that are of kind 0."""
    x, place = torch.randint(8, (atoms,)), torch.arange(atoms)
    bonds = torch.stack([place, place.roll(1)])
    return Data(x, torch.cat([bonds, bonds.flip(0)], 1), y=(x == 0).float().mean().view(1))


def before(model: nn.Module, dataset: list[Data]) -> Tensor:
    loader = torch_geometric.loader.DataLoader(dataset, batch_size=64, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, fused=True)

    def step(batch: Batch) -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch.y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return torch.stack([step(batch.to(DEVICE)) for _ in range(EPOCHS) for batch in loader])


def after(model: nn.Module, dataset: list[Data]) -> Tensor:
    model = gnnlayers.accelerate(model)  # 1
    loader = gnnlayers.loader.DataLoader(dataset, batch_size=64, shuffle=True, device=DEVICE)  # 2
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, fused=True)

    @gnnlayers.capture(model, optimizer)  # 3
    def step(batch: Batch) -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch.y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return torch.stack([step(batch) for _ in range(EPOCHS) for batch in loader])


if __name__ == "__main__":
    dataset = [ring(atoms) for atoms in torch.randint(10, 40, (1280,)).tolist()]
    model, losses = Net().to(DEVICE), []
    for train in (before, after):
        torch.manual_seed(0)
        start = time.perf_counter()
        losses.append(train(copy.deepcopy(model), dataset).cpu())
        print(
            f"{train.__name__}: {time.perf_counter() - start:.1f} s, last loss {losses[-1][-1]:.4f}"
        )
    print(f"largest relative difference of a loss: {(losses[1] / losses[0] - 1).abs().max():.1e}")
