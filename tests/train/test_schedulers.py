import math
from functools import partial

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch_geometric.data import Data

from gnnlayers.models import GIN
from gnnlayers.train import GraphRegression, GraphSetData, WarmupCosine
from gnnlayers.train.cli import run

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def rates(scheduler, interval, ckpt_path=None, **options):
    """Of each batch, two to an epoch, in units of a rate so low that nothing is learned."""
    graphs = [Data(edge_index=torch.tensor([[0], [1]]), y=torch.ones(1), num_nodes=2)] * 2
    found, optimizer = [], partial(torch.optim.SGD, lr=1e-20)

    def note(trainer, *_):
        found.append(trainer.optimizers[0].param_groups[0]["lr"] * 1e20)

    trainer = Trainer(
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
        callbacks=LambdaCallback(on_train_batch_start=note),
        **{"max_epochs": 3} | options,
    )
    task = GraphRegression(GIN(0, 2, 1, 1, batch_norm=False), optimizer, scheduler, interval)
    trainer.fit(task, GraphSetData(lambda root, split: graphs, batch_size=1), ckpt_path=ckpt_path)
    trainer.save_checkpoint("end.ckpt")
    return pytest.approx(found)


def cosine(steps):
    return [(1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


def test_a_scheduler_steps_by_epoch_or_by_step():
    halving = partial(StepLR, step_size=1, gamma=0.5)
    assert rates(halving, "epoch") == [1, 1, 0.5, 0.5, 0.25, 0.25]
    assert rates(halving, "step") == [0.5**step for step in range(6)]


def test_a_plateau_lowers_the_rate():
    plateau = partial(ReduceLROnPlateau, factor=0.5, patience=0, eps=0)
    assert rates(plateau, "epoch") == [1, 1, 1, 1, 0.5, 0.5]
    assert rates(plateau, "epoch", max_epochs=5, check_val_every_n_epoch=2) == [1] * 8 + [0.5] * 2


def test_warmup_cosine_spans_the_run_and_a_longer_resumed_one():
    assert rates(partial(WarmupCosine, warmup=0.34), "step") == [1 / 3, 2 / 3, *cosine(4)]
    twice = [rate for rate in cosine(3) for _ in range(2)]
    assert rates(WarmupCosine, "epoch") == twice
    assert rates(WarmupCosine, "step", accumulate_grad_batches=2) == twice
    assert rates(WarmupCosine, "step") == cosine(6)
    assert rates(WarmupCosine, "step", "end.ckpt", max_epochs=5) == [0, *cosine(10)[7:]]


@pytest.mark.parametrize(
    ("scheduler", "interval", "options", "message"),
    [
        (ReduceLROnPlateau, "step", {}, "scheduler_interval must be epoch"),
        (partial(ReduceLROnPlateau, mode="max"), "epoch", {}, "val_mae: set its mode to min"),
        (WarmupCosine, "step", {"max_epochs": -1}, "set trainer.max_epochs"),
        (partial(WarmupCosine, warmup=1), "step", {}, "warmup must"),
        (None, "batch", {}, "scheduler_interval"),
    ],
)
def test_bad_schedules(scheduler, interval, options, message):
    with pytest.raises(ValueError, match=message):
        rates(scheduler, interval, **options)


def test_a_config_gives_link_prediction_a_scheduler_that_resumes(write_kg):
    write_kg(train="a r b, b r c", valid="a r c", test="c r a")
    plateau = ["--model.scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau"]
    plateau += [f"--model.scheduler.{key}" for key in ("mode=max", "patience=0", "eps=0")]
    still = "--model.optimizer.lr=1e-20", "--trainer.max_epochs=2"
    run(["fit", "-c", "rgcn_umls", "--data.name=tiny", *plateau, *still])
    last = "runs/rgcn_umls/version_0/checkpoints/last.ckpt"
    run(["fit", "--ckpt_path", last, "--trainer.max_epochs=3"])
    (group,) = torch.load(last, weights_only=True)["optimizer_states"][0]["param_groups"]
    assert group["lr"] * 1e20 == pytest.approx(0.01)
