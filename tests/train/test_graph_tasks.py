"""The tasks on whole graphs, against formulas and through the command."""

import csv
import io
import math
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from torch_geometric.data import Data
from torch_geometric.datasets import ZINC

from gnnlayers.train import (
    GraphClassification,
    GraphRegression,
    GraphSetData,
    MultilabelGraphClassification,
)
from gnnlayers.train.cli import run

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
SMALL = "--model.network.hidden_channels=8", "--model.network.num_layers=1"
NAN = math.nan


class Told(torch.nn.Module):
    """Gives each graph the outputs that it carries."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return self.scale * batch.out


def data_of(out, y, **options):
    edgeless = {"edge_index": torch.zeros(2, 0, dtype=torch.long), "num_nodes": 1}
    rows = zip(torch.tensor(out).split(1), torch.tensor(y).split(1), strict=True)
    graphs = [Data(out=own, y=target, **edgeless) for own, target in rows]
    return GraphSetData(lambda root, split: graphs, **{"batch_size": 2} | options)


def scores(task, data, device="cpu"):
    trainer = Trainer(accelerator=device, devices=1, logger=False, enable_progress_bar=False)
    return trainer.test(task(Told()), data, verbose=False)[0]


def test_the_mean_error_weighs_every_target_alike(device):
    out, y = (
        [[1.0, 2], [3, 4], [5, 6], [7, 8], [9, 0]],
        [[0, 4], [NAN, 7], *[[NAN] * 2] * 2, [1, 0]],
    )
    error = (1 + 2 + 3 + 8 + 0) / 5
    root = math.sqrt((1 + 4 + 9 + 64) / 5)
    found = scores(GraphRegression, data_of(out, y), device)
    assert found == pytest.approx({"test_mae": error, "test_loss": error, "test_rmse": root})


def test_gaps_reach_no_gradient():
    for task, slope in (GraphRegression, 1), (MultilabelGraphClassification, -1 / (1 + math.e**2)):
        (batch,) = data_of([[2.0, 5]], [[1, NAN]]).train_dataloader()
        model = task(Told())
        model.training_step(batch).backward()
        assert model.network.scale.grad.item() == pytest.approx(2 * slope)


def test_accuracy_weighs_every_graph_alike(device):
    found = scores(GraphClassification, data_of([[1.0, 0]] * 5, [0, 0, 0, 1, 0]), device)
    loss = math.log(1 + math.e) - 4 / 5
    assert found == pytest.approx(
        {"test_accuracy": 4 / 5, "test_loss": loss, "test_f1": (8 / 9 + 0) / 2, "test_roc_auc": 0.5}
    )


def test_roc_auc_averages_the_labels_that_have_both_classes(device):
    # With ties, and with logits whose sigmoids are all 1.
    out = torch.randint(6, (40, 4)) * torch.tensor([0.1, 100, 1, 1])
    y = torch.randint(2, (40, 4)).float().where(torch.rand(40, 4) < 0.7, NAN)
    y[:, 2], y[:, 3] = y[:, 2] * 0, NAN
    areas = []
    for column in 0, 1:
        above = out[y[:, column] == 1, column, None] - out[y[:, column] == 0, column]
        areas.append((above.sign().mean().item() + 1) / 2)
    loss = torch.nn.functional.softplus((1 - 2 * y.double()) * out).nanmean().item()
    data = data_of(out.tolist(), y.tolist(), batch_size=7)
    found = scores(MultilabelGraphClassification, data, device)
    said, true = ((out > 0) & ~y.isnan())[:, :2], y[:, :2] == 1
    f1 = (2 * (said & true).sum(0) / (said.sum(0) + true.sum(0))).mean().item()
    expected = {"test_roc_auc": sum(areas) / 2, "test_f1": f1, "test_loss": loss}
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_nan_output_is_no_score():
    data = data_of([[NAN], [0.0], [1.0]], [1, 0, 1], float_targets=True)
    assert math.isnan(scores(MultilabelGraphClassification, data)["test_roc_auc"])


@pytest.mark.parametrize(
    ("task", "out", "y", "message"),
    [
        (GraphRegression, [[1.0]], [1], "set data.float_targets"),
        (GraphRegression, [[1.0, 2]], [1.0], "network must give 1 outputs"),
        (GraphRegression, [[[1.0]]], [1.0], "network must give a row for each"),
        (GraphClassification, [[1.0]], [1.0], "needs an integer y"),
        (MultilabelGraphClassification, [[1.0]] * 2, [0, 0.5], "only 0, 1 and NaN"),
        (MultilabelGraphClassification, [[1.0]] * 2, [1, NAN], "no label with both"),
    ],
)
def test_a_task_that_does_not_fit(task, out, y, message):
    with pytest.raises(ValueError, match=message):
        scores(task, data_of(out, y))


def predicted(capsys, *args):
    capsys.readouterr()
    run(["predict", *args])
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def error_of(capsys, *args):
    with pytest.raises(SystemExit):
        run([*args])
    return capsys.readouterr().err


@pytest.mark.usefixtures("tiny_zinc")
@pytest.mark.parametrize("name", ["gine_zinc", "pna_zinc"])
def test_zinc_round_trip_keeps_the_lowest_error(device, name, capsys):
    options = f"--trainer.accelerator={device}", "--trainer.max_epochs=8", "--data.batch_size=4"
    fitted = run(["fit", "-c", name, *SMALL, *options, "--model.optimizer.lr=0.02"])
    with open(f"runs/{name}/version_0/metrics.csv") as file:
        errors = [float(row["val_mae"]) for row in csv.DictReader(file) if row["val_mae"]]
    best = f"--ckpt_path=runs/{name}/version_0/checkpoints/best.ckpt"
    assert min(errors) < errors[0]
    assert run(["validate", best])["val_mae"] == pytest.approx(min(errors), abs=1e-5)

    rows = predicted(capsys, best, f"--device={device}")
    molecules = list(ZINC("data/ZINC", subset=True, split="test"))
    found = [abs(float(row["value"]) - molecules[int(row["graph"])].y.item()) for row in rows]
    assert sum(found) / 7 == pytest.approx(fitted["test_mae"], abs=1e-4)

    new = [Data(molecule.x, molecule.edge_index, molecule.edge_attr) for molecule in molecules[2:]]
    torch.save(new, "new.pt")
    values = [float(row["value"]) for row in predicted(capsys, best, "--graphs=new.pt")]
    assert values == pytest.approx([float(row["value"]) for row in rows[2:]], abs=1e-4)


@pytest.mark.usefixtures("tiny_molhiv")
def test_molhiv_round_trip(device, capsys):
    options = f"--trainer.accelerator={device}", "--trainer.max_epochs=8", "--data.batch_size=4"
    learning = "--model.optimizer.lr=0.05", "--model.network.dropout=0"
    assert run(["fit", "-c", "gin_molhiv", *SMALL, *options, *learning])["test_roc_auc"] == 1
    last = "--ckpt_path=runs/gin_molhiv/version_0/checkpoints/last.ckpt"
    rows = predicted(capsys, last, "--split=val")
    found = [(int(row["graph"]), float(row["probability"]) > 0.5) for row in rows]
    assert found == [(i, i % 2 == 1) for i in range(11, 16)]

    edges = torch.tensor([[0], [1]]), torch.zeros(1, 2, dtype=torch.long)
    for content, message in [
        ([Data(torch.tensor([[0, 0], [2, 0]]), *edges)], "category 2 in column 0 of x"),
        ([Data(torch.ones(2, 2), *edges)], "x with 2 integer columns"),
        ({"x": 1}, "no list of graphs"),
        ([Path("a")], "is damaged or holds more"),
    ]:
        torch.save(content, "new.pt")
        assert message in error_of(capsys, "predict", last, "--graphs=new.pt")
    assert "takes no --head" in error_of(capsys, "predict", last, "--head=a")
    assert "overwrite" in error_of(capsys, "predict", last, "--graphs=new.pt", "--output=new.pt")


def test_classes_of_graphs_without_features(device, capsys):
    """In the TU format: pairs of nodes, which only class 1 joins twice."""
    (raw := Path("data/PAIRS/raw")).mkdir(parents=True)
    files = {
        "A": [f"{2 * i + 1}, {2 * i + 2}" for i in range(20)]
        + [f"{2 * i + 2}, {2 * i + 1}" for i in range(1, 20, 2)],
        "graph_indicator": [i // 2 + 1 for i in range(40)],
        "graph_labels": [i % 2 for i in range(20)],
    }
    for name, rows in files.items():
        (raw / f"PAIRS_{name}.txt").write_text("".join(f"{row}\n" for row in rows))
    data = "--data.dataset=torch_geometric.datasets.TUDataset", "--data.dataset.name=PAIRS"
    task = "--model=gnnlayers.train.GraphClassification", "--model.network.batch_norm=false"
    learning = "--model.network.dropout=0", "--data.batch_size=4", "--trainer.max_epochs=10"
    run(["fit", "-c", "gin_molhiv", *data, *task, *learning, "--trainer.accelerator", device])
    last = "--ckpt_path=runs/gin_molhiv/version_0/checkpoints/last.ckpt"
    rows = predicted(capsys, last, "--split=train")
    assert [int(row["class"]) - int(row["graph"]) % 2 for row in rows] == [0] * 16


@pytest.mark.usefixtures("tiny_zinc")
@pytest.mark.parametrize("name", ["gine_zinc", "pna_zinc"])
def test_the_zinc_configs_keep_to_the_benchmarks_budget(name):
    run(["fit", "-c", name, "--trainer.max_epochs=1"])
    saved = torch.load(f"runs/{name}/version_0/checkpoints/last.ckpt", weights_only=True)
    atoms_left_out = 28 * 128  # at most, by the tiny data
    assert sum(map(torch.numel, saved["state_dict"].values())) + atoms_left_out <= 500_000
