"""Predicts on a given day whether a customer orders in the next month, from a shop's tables.

Each table is a node type and each foreign key an edge type. A seed is a customer and a day, and its
neighborhood has only the rows that existed on that day.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv
from torch_geometric.transforms import ToUndirected

import gnnlayers
from gnnlayers.loader import NeighborLoader

CUSTOMERS, PRODUCTS, DAYS, MONTH, WIDTH = 500, 40, 360, 30, 32
PLACED_BY, OF = ("order", "placed_by", "customer"), ("order", "of", "product")


class Model(nn.Module):
    def __init__(self, data: HeteroData) -> None:
        super().__init__()
        self.embed = nn.ModuleDict({key: nn.Linear(1, WIDTH) for key in data.node_types})
        self.convs = nn.ModuleList(
            HeteroConv({key: SAGEConv(WIDTH, WIDTH, "max") for key in data.edge_types})
            for _ in range(2)
        )
        self.predict = nn.Linear(WIDTH, 1)

    def forward(self, batch: HeteroData) -> Tensor:
        customers, orders = batch["customer"], batch["order"]
        age = customers.seed_time[orders.batch] - orders.time  # `batch` names each row's seed
        x = batch.x_dict | {"order": (-age[:, None] / MONTH).exp()}
        x = {key: self.embed[key](rows) for key, rows in x.items()}
        for conv in self.convs:
            x = {key: rows.relu() for key, rows in conv(x, batch.edge_index_dict).items()}
        return self.predict(x["customer"][: customers.batch_size])[:, 0]


def make_data() -> HeteroData:
    """Customers order about every ten days, until one day they get a faulty product."""
    is_faulty = torch.arange(PRODUCTS) == 0
    customer, day = (torch.rand(CUSTOMERS, DAYS) < 0.1).nonzero().unbind(1)
    product = torch.randint(PRODUCTS, day.shape)
    faults = torch.where(is_faulty[product], day, DAYS)
    last_day = torch.full((CUSTOMERS,), DAYS).scatter_reduce(0, customer, faults, "amin")
    customer, day, product = (
        column[day <= last_day[customer]] for column in (customer, day, product)
    )

    data, order = HeteroData(), torch.arange(len(day))
    data["customer"].x, data["product"].x = torch.ones(CUSTOMERS, 1), is_faulty[:, None].float()
    data["order"].time, data["order"].num_nodes = day, len(day)
    data[PLACED_BY].edge_index = torch.stack([order, customer])
    data[OF].edge_index = torch.stack([order, product])
    return ToUndirected()(data)


def make_loader(data: HeteroData, days: list[int], device: str) -> NeighborLoader:
    """Of every customer on each of these days. A batch's `y` has its seeds' labels."""
    customer, day = torch.cartesian_prod(torch.arange(CUSTOMERS), torch.tensor(days)).unbind(1)
    ordered = torch.zeros(CUSTOMERS, DAYS)
    ordered[data[PLACED_BY].edge_index[1], data["order"].time] = 1
    so_far = ordered.cumsum(1)
    labels = (so_far[customer, day + MONTH] > so_far[customer, day]).float().to(device)

    def with_labels(batch: HeteroData) -> HeteroData:
        batch["customer"].y = labels[batch["customer"].input_id]
        return batch

    return NeighborLoader(
        data,
        [4, 4],
        input_nodes=("customer", customer),
        input_time=day,
        time_attr="time",
        temporal_strategy="last",
        transform=with_labels,
        batch_size=128,
        shuffle=True,
        device=device,
    )


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = make_data()
    train, test = make_loader(data, [90, 150, 210, 270], device), make_loader(data, [320], device)
    model = gnnlayers.accelerate(Model(data).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(3):
        for batch in train:
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(model(batch), batch["customer"].y).backward()
            optimizer.step()

    with torch.no_grad():
        right = torch.cat([(model(batch) > 0) == batch["customer"].y for batch in test])
    print(f"test accuracy {right.float().mean():.3f}")


if __name__ == "__main__":
    main()
