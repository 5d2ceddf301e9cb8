"""Predicts which items a user buys, from sampled neighborhoods of (user, item) pairs."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch_geometric.data import HeteroData
from torch_geometric.nn import SAGEConv, to_hetero
from torch_geometric.transforms import ToUndirected

import gnnlayers
from gnnlayers.loader import LinkNeighborLoader

BUYS = "user", "buys", "item"
USERS, ITEMS, TASTES, WIDTH = 400, 600, 12, 32


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = SAGEConv(WIDTH, WIDTH), SAGEConv(WIDTH, WIDTH)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.second(self.first(x, edge_index).relu(), edge_index)


class Recommender(nn.Module):
    """Items have learned vectors. A user is known only by what they have bought."""

    def __init__(self, data: HeteroData) -> None:
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        nn.init.normal_(self.items.weight, std=0.1)
        self.encoder = to_hetero(Encoder(), data.metadata())

    def forward(self, batch: HeteroData) -> Tensor:
        items = self.items(batch["item"].n_id)
        x = {"user": items.new_zeros(batch["user"].num_nodes, WIDTH), "item": items}
        x = self.encoder(x, batch.edge_index_dict)
        user, item = batch[BUYS].edge_label_index
        return (x["user"][user] * x["item"][item]).sum(1)


def make_data() -> tuple[HeteroData, Tensor]:
    """A graph of purchases, and some that it lacks. Each user buys items of one taste."""
    user = torch.arange(USERS).repeat(12)
    item = TASTES * torch.randint(ITEMS // TASTES, user.shape) + user % TASTES
    pairs = torch.stack([user, item]).unique(dim=1)
    pairs = pairs[:, torch.randperm(pairs.shape[1])]
    data = HeteroData(user={"num_nodes": USERS}, item={"num_nodes": ITEMS})
    data[BUYS].edge_index = pairs[:, 500:]
    return ToUndirected()(data), pairs[:, :500]


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data, held_out = make_data()
    # The training pairs are edges of the graph too. Left in a batch, they would be its answers.
    train = LinkNeighborLoader(
        data,
        [10, 5],
        BUYS,
        neg_sampling="binary",
        hide_supervised_edges=True,
        batch_size=256,
        shuffle=True,
        device=device,
    )
    test = LinkNeighborLoader(
        data, [10, 5], (BUYS, held_out), neg_sampling="binary", batch_size=500, device=device
    )

    model = gnnlayers.accelerate(Recommender(data).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(10):
        for batch in train:
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(model(batch), batch[BUYS].edge_label).backward()
            optimizer.step()

    (batch,) = test
    with torch.no_grad():
        bought, random = model(batch).chunk(2)
    print(f"test ROC-AUC {(bought[:, None] > random).float().mean():.3f}")


if __name__ == "__main__":
    main()
