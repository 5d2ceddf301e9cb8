"""Captured runs beside plain ones. On a CPU, `pad=True` stands in for the replay on a GPU."""

from functools import partial

import pytest
import torch
from lightning import Trainer
from torch_geometric.data import Data

import gnnlayers
from gnnlayers._capture.replay import Record
from gnnlayers.models import GCN
from gnnlayers.train import NodeClassification, NodeData
from gnnlayers.train.cli import run

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
SGD = "--model.optimizer=torch.optim.SGD", "--model.optimizer.lr=0.02"
SMALL = "--model.network.hidden_channels=8", "--model.network.dropout=0"
MOLECULES = *SMALL, "--model.network.num_layers=2", "--data.batch_size=4"
CLIPPED_SUMS = "--trainer.accumulate_grad_batches=2", "--trainer.gradient_clip_val=0.5"
RUNS = {
    "gine_zinc": ("tiny_zinc", *MOLECULES, *CLIPPED_SUMS),
    "pna_zinc": ("tiny_zinc", *MOLECULES),
    "gin_molhiv": ("tiny_molhiv", *MOLECULES),
    "gcn_cora": ("tiny_cora", *SMALL),
    "gat_cora": ("tiny_cora", *SMALL),
    "rgcn_aifb": ("tiny_aifb",),
    "hgt_imdb": ("tiny_imdb", *SMALL),
}


@pytest.fixture
def replays(monkeypatch):
    """Captures on a CPU too, and notes of each replay whether it trains."""
    found, replay = [], Record.replay

    def noted(*args):
        found.append(torch.is_grad_enabled())
        return replay(*args)

    monkeypatch.setattr("gnnlayers.train.tasks._captured._REPLAYING_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(gnnlayers, "capture", partial(gnnlayers.capture, pad=True))
    monkeypatch.setattr(Record, "replay", noted)
    return found


@pytest.mark.parametrize("name", RUNS)
def test_a_config_is_captured_and_trains_as_it_does_plainly(request, device, replays, name):
    data, *options = RUNS[name]
    request.getfixturevalue(data)
    options += [*SGD, "--trainer.max_epochs=5", f"--trainer.accelerator={device}"]
    plain = run(["fit", "-c", name, *options, "--model.capture=false"])
    assert not replays
    assert run(["fit", "-c", name, *options]) == pytest.approx(plain, rel=1e-3)
    assert set(replays) == {True, name == "rgcn_aifb"}  # which has no validation to repeat
    first, second = (
        torch.load(f"runs/{name}/version_{i}/checkpoints/last.ckpt", weights_only=True)
        for i in (0, 1)
    )
    torch.testing.assert_close(second["state_dict"], first["state_dict"], rtol=1e-3, atol=1e-4)


class Doubled(NodeClassification):
    def training_step(self, batch):
        return 2 * super().training_step(batch)


@pytest.mark.parametrize(
    ("task", "sampling", "captured"),
    [(NodeClassification, None, True), (NodeClassification, [2], False), (Doubled, None, False)],
)
def test_sampled_batches_and_an_overridden_step_run_plainly(replays, task, sampling, captured):
    everyone = torch.ones(3, dtype=torch.bool)
    graph = Data(torch.eye(3), torch.tensor([[0], [1]]), y=torch.arange(3))
    graph.train_mask = graph.test_mask = everyone
    network = GCN(3, 3, 3, num_layers=1)
    trainer = Trainer(devices=1, max_epochs=3, logger=False, enable_progress_bar=False)
    data = NodeData(lambda root: [graph], num_neighbors=sampling)
    trainer.fit(task(network, partial(torch.optim.SGD, lr=1)), data)
    assert bool(replays) == captured
    assert network.convs[0].bias.abs().sum() > 0  # which starts at 0
