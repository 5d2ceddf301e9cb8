"""The manual's `gnnlayers` commands run, page by page, on small stand-ins for their files."""

import re
import shutil
from itertools import pairwise
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest
import torch

from gnnlayers.models import ULTRA

from manual import PAGES, blocks, commands

PEOPLE = ["ann", *(f"p{i}" for i in range(39))]
LOOPS = "train", "val", "test"
QUICK = ["--trainer.accelerator=cpu", *(f"--trainer.limit_{loop}_batches=1" for loop in LOOPS)]
RATINGS = "--data.edges.source=User", "--data.edges.target=Film"
CUSTOMERS = (
    *("--data.nodes.file=customers.xlsx", "--data.nodes.id=Customer no"),
    *("--data.nodes.label=Churned", "--data.edges.file=referrals.csv"),
    *("--data.edges.source=Referrer", "--data.edges.target=Referred"),
)
# What trains each checkpoint that a page only names.
CHECKPOINTS = {
    "customers.ckpt": ("sage_edge_list", "--data.name=shop", *CUSTOMERS),
    "films.ckpt": ("sage_recommender", "--data.name=ratings.csv", *RATINGS),
    "solubility.ckpt": (
        "gine_molecules",
        "--data.name=solubility.xlsx",
        "--data.molecules.label=logS",
    ),
    "umls.ckpt": ("rgcn_umls",),
}


def write(path, **columns):
    table, path = pd.DataFrame(columns), Path(path)
    path.parent.mkdir(exist_ok=True)
    (table.to_excel if path.suffix == ".xlsx" else table.to_csv)(path, index=False)


@pytest.fixture
def tables():
    numbers, churned = range(len(PEOPLE)), ["yes", "no"] * 20
    ages, things = [20 + i % 7 for i in numbers], [f"t{i}" for i in range(12)]
    write("shop/customers.xlsx", **{"Customer no": PEOPLE}, Age=ages, Churned=churned)
    write("shop/referrals.csv", Referrer=PEOPLE[2:], Referred=PEOPLE[:-2])
    write("new_customers.xlsx", **{"Customer no": ["zoe"]}, Age=[33])
    write("new_referrals.csv", Referrer=["ann"], Referred=["zoe"])
    write("shop/customers.csv", id=PEOPLE, age=ages, churned=churned)
    write("shop/products.csv", id=things, price=[1 + i % 5 for i in range(12)])
    buyers = PEOPLE * 4
    bought = [things[(i + 5 * (i // 40)) % 12] for i in range(len(buyers))]
    write("shop/orders.csv", customer=buyers, product=bought)
    dates = pd.date_range("2024-01-01", periods=len(buyers))
    write("ratings.csv", User=buyers, Film=bought, Date=dates)
    write(
        "solubility.xlsx", smiles=[f"{'C' * i}O" for i in numbers], logS=[-i / 7 for i in numbers]
    )
    write("candidates.csv", smiles=["CCN"])


@pytest.fixture
def downloads(tiny_cora, tiny_molhiv, write_kg, monkeypatch):
    for name in ("FB15k-237", "WN18RR"):
        ring = ", ".join(f"{a} knows {b}" for a, b in pairwise(PEOPLE))
        write_kg(name, train=ring, valid="ann knows p2", test="ann knows p3")

    (raw := Path("data/ogbg-moltox21/raw")).mkdir(parents=True)
    with ZipFile(tiny_molhiv) as hiv, ZipFile(raw / "tox21.zip", "w") as archive:
        for name in hiv.namelist():
            archive.writestr(name.replace("hiv", "tox21"), hiv.read(name))

    (raw := Path("data/PROTEINS/raw")).mkdir(parents=True)
    pairs = {
        "A": [f"{i + 1}, {(i ^ 1) + 1}" for i in range(60)],
        "graph_indicator": [i // 2 + 1 for i in range(60)],
        "graph_labels": [i % 2 for i in range(30)],
    }
    for name, rows in pairs.items():
        (raw / f"PROTEINS_{name}.txt").write_text("".join(f"{row}\n" for row in rows))

    torch.save({"model": ULTRA().state_dict()}, "ultra.pth")
    monkeypatch.setattr("gnnlayers.models.ultra._find_weights", lambda _: Path("ultra.pth"))


def with_commands(page):
    return [words[1:] for words in commands(page) if words[0] == "gnnlayers" and words[1] != "info"]


@pytest.mark.parametrize("page", [*filter(with_commands, PAGES)], ids=lambda page: page.name)
def test_a_pages_commands_run(page, command, tables, downloads):
    for kind, name in {"yaml": "shop.yaml", "csv": "facts.csv"}.items():
        for text in blocks(page, kind)[:1]:
            Path(name).write_text(text)
    for name in {*re.findall(r"\w+\.ckpt", page.read_text())} & {*CHECKPOINTS}:
        if name == "solubility.ckpt":
            pytest.importorskip("rdkit")
        command.fit(*CHECKPOINTS[name], *QUICK)
        shutil.copy(command.last, name)

    for words in with_commands(page):
        if "gine_molecules" in words:
            pytest.importorskip("rdkit")
        if "--trainer.devices" in words:
            with pytest.raises(SystemExit, match="0"):
                command(*words, "--print_config")
        elif words[0] == "predict":
            command(*words, "--device=cpu")
            output = dict(pairwise(words)).get("--output")
            assert len(pd.read_excel(output) if output else command.out.splitlines()[1:])
        else:
            metrics = command(*words, *QUICK, "--trainer.max_epochs=1")
            assert any(name.startswith("test_") for name in metrics)
