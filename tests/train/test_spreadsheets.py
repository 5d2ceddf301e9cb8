"""From untidy spreadsheets to predictions for new rows, by the manual's commands."""

import random
import statistics
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

from gnnlayers.train.data._splits import TEST

SHOP = [
    *("--data.name=shop", "--data.nodes.file=customers.xlsx", "--data.nodes.id=Customer no"),
    *("--data.edges.file=referrals.csv", "--data.edges.source=Referrer"),
    "--data.edges.target=Referred",
]


def customers(numbers):
    """Those with odd numbers spend more, and churn. Only the spending tells."""
    draw = random.Random(numbers[0])
    spent = [round(draw.gauss(900 + 600 * (i % 2), 100), 2) for i in numbers]
    return pd.DataFrame(
        {
            "Customer no": [f"{i:04}" for i in numbers],
            "E-mail": [f"c{i}@example.org" for i in numbers],
            "Spent": [f"${amount:,.2f}" for amount in spent],
            "City": [draw.choice(["Oslo", "oslo ", "São Paulo", "n/a"]) for _ in numbers],
            "Joined": [pd.Timestamp("2024-01-01") + pd.Timedelta(days=i % 7) for i in numbers],
            "Churned": ["Yes" if i % 2 else "No" for i in numbers],
            "Visits": [round(amount / 10) for amount in spent],
            "Rich": ["yes" if amount > 1100 else "no" for amount in spent],
        }
    )


@pytest.fixture
def shop():
    Path("shop").mkdir()
    with pd.ExcelWriter("shop/customers.xlsx") as book:
        customers(range(120)).to_excel(book, startrow=2, index=False)
        book.sheets["Sheet1"]["A1"] = "Our customers"
    pairs = "".join(f"{i:04};{(i + 2) % 120:04}\r\n" for i in range(120))
    Path("shop/referrals.csv").write_text(f"Referrer;Referred\r\n{pairs};\r\n", "utf-8-sig")


def fit_shop(command, *args, label="Churned", epochs=25):
    columns = f"--data.nodes.label={label}", "--data.nodes.features=[Spent,City,Joined]"
    return command.fit("sage_edge_list", *SHOP, *columns, *args, epochs=epochs)


def test_customers(command, shop, write_table):
    assert fit_shop(command)["test_accuracy"] == 1
    assert "120 nodes" in command.out + command.said
    before = command.predict()

    # Other columns, in another order and another format, and a city that it has never seen.
    new = customers(range(200, 210)).drop(columns=["Churned", "Rich"]).iloc[:, ::-1]
    new.assign(City="Pune").to_csv("new.csv", sep=";", index=False)
    write_table("more.csv", {"Referred": ["0200", "0201"], "Referrer": ["0000", "0001"]})
    arguments = "--nodes=new.csv", "--edges=more.csv"
    after = command.predict(*arguments, "--embeddings=vectors.parquet")
    classes = {row["node"]: row["class"] for row in after}
    assert [classes[f"{i:04}"] for i in range(200, 210)] == ["No", "Yes"] * 5
    vectors = pd.read_parquet("vectors.parquet")
    assert list(vectors["node"]) == list(classes)
    assert vectors["embedding_63"].notna().all()

    command.predict("--output=out.tsv")
    assert pd.read_table("out.tsv", dtype=str).to_dict("records") == before
    command.predict("--output=out.xlsx")
    assert list(pd.read_excel("out.xlsx", dtype=str)["node"]) == [row["node"] for row in before]

    new.drop(columns="Spent").to_csv("new.csv", index=False)
    assert "Spent" in command.error("predict", "--ckpt_path", command.last, *arguments)


def test_known_nodes_given_again_get_the_same_predictions(command, shop):
    fit_shop(command, epochs=2)
    before = {row["node"]: float(row["probability"]) for row in command.predict()}
    customers(range(120)).iloc[:40:-1, ::-1].to_csv("again.csv", index=False)
    after = {row["node"]: float(row["probability"]) for row in command.predict("--nodes=again.csv")}
    assert len(after) >= 79
    assert after == pytest.approx({node: before[node] for node in after}, abs=1e-5)


def test_numbers_are_predicted_and_scored_in_their_own_units(command, shop):
    fit_shop(command, "--model=gnnlayers.train.NodeRegression", label="Visits")
    metrics = command("test", "--ckpt_path", command.last, "--trainer.accelerator=cpu")
    rows, truth = command.predict(), customers(range(120))["Visits"]
    parts = torch.load(command.last, weights_only=True)["gnnlayers"]["split"]["parts"]
    errors = [abs(float(rows[i]["value"]) - truth[i]) for i in range(120) if parts[i] == TEST]
    assert metrics["test_mae"] == pytest.approx(statistics.fmean(errors), rel=1e-3)
    assert metrics["test_rmse"] ** 2 == pytest.approx(statistics.fmean(e**2 for e in errors), 1e-3)
    assert metrics["test_mae"] < truth.std() / 2


def test_several_labels(command, shop):
    task = "--model=gnnlayers.train.MultilabelNodeClassification"
    assert fit_shop(command, task, label="[Churned,Rich]")["test_roc_auc"] > 0.9
    even, odd = command.predict()[:2]
    assert float(even["probability_Churned"]) < 0.5 < float(odd["probability_Churned"])


@pytest.mark.parametrize("network", ["GCN", "GAT", "GIN", "GraphSAGE"])
def test_a_network_of_pyg(command, shop, network):
    sizes = "--model.network.hidden_channels=16", "--model.network.num_layers=2"
    metrics = fit_shop(command, f"--model.network=torch_geometric.nn.{network}", *sizes)
    assert metrics["test_roc_auc"] > 0.9
    assert len(command.predict()) == 120


def test_scoring_goes_by_name_and_another_split_is_reported(command, shop):
    fit_shop(command, epochs=2)
    test = "test", "--ckpt_path", command.last, "--trainer.accelerator=cpu"
    before = command(*test)
    customers(range(120)).iloc[::-1, ::-1].to_excel("shop/customers.xlsx", index=False)
    assert command(*test) == pytest.approx(before)
    assert "too good" not in command.said
    command(*test, "--data.split_seed=1")
    assert "too good" in command.said


@pytest.mark.parametrize("monitor", ["val_loss", "val_accuracy"])
def test_early_stopping_and_the_best_epoch_follow_the_monitor(command, shop, monitor):
    stopping = "--early_stopping.patience=3", "--early_stopping.min_delta=0.05"
    fit_shop(command, f"--checkpoint.monitor={monitor}", *stopping, epochs=100)
    values = pd.read_csv(command.best.parents[1] / "metrics.csv")[monitor].dropna().to_numpy()
    assert 3 < len(values) < 50
    best = values.argmin() if monitor == "val_loss" else values.argmax()
    assert torch.load(command.best, weights_only=True)["epoch"] == best


@pytest.mark.parametrize(
    "flags",
    [[], ["--model.network=gnnlayers.models.HGT"], ["--data.num_neighbors=[4,4]"]],
    ids=["joined", "typed", "sampled"],
)
def test_a_table_for_each_type(command, write_table, flags):
    """Only the product that a customer bought tells the class."""
    people = [f"c{i}" for i in range(80)]
    write_table("shop/customers.csv", {"id": people, "churned": ["no", "yes"] * 40, "f": [1] * 80})
    write_table("shop/products.csv", {"id": ["c0", "p1"], "price": [5, 70]})
    write_table("shop/orders.csv", {"customer": people, "product": ["c0", "p1"] * 40})
    ends = {"source": "customer", "target": "product"}
    tables = {
        "node_tables": {
            "customer": {"file": "customers.csv", "label": "churned"},
            "product": {"file": "products.csv"},
        },
        "edge_tables": {
            "buys": {"file": "orders.csv", **ends, **{f"{k}_type": v for k, v in ends.items()}}
        },
    }
    Path("shop.yaml").write_text(yaml.dump({"data": {"init_args": {"name": "shop", **tables}}}))
    assert command.fit("sage_edge_list", "-c", "shop.yaml", *flags, epochs=30)["test_accuracy"] == 1

    write_table("new.csv", {"id": ["x", "y"], "f": [1, 1]})
    write_table("bought.csv", {"customer": ["x", "y"], "product": ["p1", "c0"]})
    rows = command.predict("--nodes=customer=new.csv", "--edges=buys=bought.csv")
    assert [(row["node"], row["class"]) for row in rows[-2:]] == [("x", "yes"), ("y", "no")]


RATINGS = [
    *("--data.name=ratings.csv", "--data.edges.source=User", "--data.edges.source_type=user"),
    *("--data.edges.target=Film", "--data.edges.target_type=film"),
]


def write_ratings(draws=8):
    """Users and films are both numbered, and a user rates films of the same parity."""
    draw = random.Random(0)
    rows = [
        f"{user}\t{film}\t{draw.randint(1, 4)},5\t{draw.randint(13, 28)}/{draw.randint(1, 12)}/2024"
        for user in range(60)
        for film in draw.sample(range(user % 2, 30, 2), draws)
    ]
    text = "\r\n".join(["Exported ratings", "", "User\tFilm\tStars\tDate", *rows, rows[0]])
    Path("ratings.csv").write_text(text, "utf-16")


@pytest.mark.parametrize(
    "flags", [[], ["--data.edges.time=Date"], ["--data.num_neighbors=[8,8]"]], ids=str
)
def test_ratings(command, write_table, flags):
    write_ratings()
    metrics = command.fit("sage_recommender", *RATINGS, *flags, epochs=30)
    assert metrics["test_roc_auc"] > 0.75
    assert metrics["test_recall@10"] > 0.9

    rows = command.predict("--head=3", "--top_k=3", "--skip_known")
    assert [(r["source"], r["rank"], int(r["target"]) % 2) for r in rows] == [
        ("3", rank, 1) for rank in "123"
    ]
    rows = command.predict("--tail=4", "--top_k=5")
    assert {(int(r["source"]) % 2, r["target"]) for r in rows} == {(0, "4")}

    write_table("new.csv", {"Film": [1, 3, 5, 7], "User": ["newcomer"] * 4})
    rows = command.predict("--edges=new.csv", "--head=newcomer", "--top_k=3", "--skip_known")
    assert {int(row["target"]) for row in rows} < set(range(9, 30, 2))


def chains(lengths, ends):
    return [("C" * length + end, length + 5 * (end == "O")) for length in lengths for end in ends]


def test_molecules(command, write_table):
    pytest.importorskip("rdkit")
    smiles, values = zip(*chains(range(1, 16), ["", "O", "N", "F"]), ("C1CC", 3), strict=True)
    columns = {"Name": range(61), " SMILES ": smiles, "logS": [f"{v},25" for v in values]}
    write_table("solubility.csv", columns, ";")
    data = "--data.name=solubility.csv", "--data.molecules.label=logS"
    assert command.fit("gine_molecules", *data, epochs=40)["test_mae"] < 1.5
    assert "line 62" in command.said

    write_table("new.csv", {"smiles": ["OCCCCC", "not one", "CCCCCO", "CC"]})
    first, broken, same, other = (row["value"] for row in command.predict("--molecules=new.csv"))
    assert broken == ""
    assert float(first) == pytest.approx(float(same), abs=1e-3)
    assert float(first) - float(other) == pytest.approx(8, abs=3)
