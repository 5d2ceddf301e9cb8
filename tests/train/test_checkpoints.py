import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gnnlayers.train.cli import run

FOLDER = Path("runs/rgcn_umls/version_0/checkpoints")
FIT = ["fit", "-c", "rgcn_umls", "--data.name=tiny", "--model.network.channels=4"]
# Saves after each epoch, and dies halfway through writing the third `last.ckpt`.
KILLED_WHILE_SAVING = """
import os, sys, torch
from gnnlayers.train import _checkpoints, cli

def save(checkpoint, file, whole=torch.save):
    whole(checkpoint, file)
    if "last" in file.name and checkpoint["global_step"] == 3:
        file.truncate(100)
        os.kill(os.getpid(), 9)

torch.save, _checkpoints.SaveLast._due = save, property(lambda _: 0, lambda *_: None)
cli.main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def _tiny(write_kg):
    write_kg(train="a r b, b r c, c s d, d s a", valid="a r c, b s d", test="a r d, c s b")


def steps():
    return {p.name: torch.load(p, weights_only=True)["global_step"] for p in FOLDER.iterdir()}


def test_a_run_killed_while_saving_resumes_with_its_config_and_its_best():
    # Without learning no later epoch improves on the first.
    options = "--trainer.max_epochs=5", "--model.optimizer.lr=0", "--trainer.accelerator=cpu"
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *FIT, *options])
    assert killed.returncode == -signal.SIGKILL
    assert torch.load(FOLDER / "last.ckpt", weights_only=True)["global_step"] == 2
    run(["fit", "--ckpt_path", str(FOLDER / "last.ckpt")])
    assert steps() == {"best.ckpt": 1, "last.ckpt": 5}


def test_a_checkpoint_needs_no_config_and_refuses_what_does_not_fit_it(write_kg, capsys):
    fitted, best = run([*FIT, "--trainer.max_epochs=2"]), f"--ckpt_path={FOLDER}/best.ckpt"
    assert run(["test", best]) == pytest.approx(fitted)
    write_kg("other", train="a r b, b r c, c s e, e s a", test="a r e")
    for change, message in [
        ("--data.name=other", "trained on other entities"),
        ("--model.network.channels=8", "of another network"),
    ]:
        with pytest.raises(SystemExit):
            run(["test", best, change])
        assert message in capsys.readouterr().err
