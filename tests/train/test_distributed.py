"""Two gloo processes beside one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gnnlayers.train.cli import run

SGD = [
    "--model.optimizer=torch.optim.SGD",
    "--model.optimizer.lr=0.1",
    "--trainer.accelerator=cpu",
    "--trainer.max_epochs=1",
    "--trainer.enable_progress_bar=false",
]
NO_DROPOUT = "--model.network.dropout=0"
TINY = "--data.name=tiny", "--model.network.channels=4"
SAMPLED = "--data.num_neighbors=[-1,-1]", "--data.batch_size=41"
# Each rank has batch statistics of its own.
UNNORMED = "--model.network.batch_norm=false", "--model.network.num_layers=1", NO_DROPOUT
# Each has one training batch, which the two ranks get unequal parts of.
RUNS = {
    "links": ["-c", "rgcn_umls", *TINY, NO_DROPOUT, "--data.batch_size=3"],
    "nodes": ["-c", "sage_edge_list", "--data.name=rings", NO_DROPOUT],
    "sampled": ["-c", "sage_edge_list", "--data.name=rings", NO_DROPOUT, *SAMPLED],
    "types": ["-c", "hgt_imdb", NO_DROPOUT],
    "gaps": ["-c", "gin_molhiv", *UNNORMED, "--data.batch_size=11"],
}
# A batch of one leaves a rank without any item, and the other with a single relation.
STARVED = ["-c", "nbfnet_wn18rr", *TINY, "--data.batch_size=1", "--model.optimizer.lr=0"]
# So does each split's last batch here.
STARVED_GRAPHS = ["-c", "pna_zinc", *UNNORMED, "--data.batch_size=2", "--model.optimizer.lr=0"]
RANKS = """
import json, sys
from pathlib import Path
from gnnlayers.train.cli import run

for name, args in json.loads(sys.argv[1]).items():
    metrics = run(["fit", *args, "--trainer.devices=2", "--trainer.strategy=ddp"])
    Path(f"{name}.json").write_text(json.dumps(metrics))
"""


def weights(folder):
    return torch.load(next(Path(folder).rglob("last.ckpt")), weights_only=True)["state_dict"]


@pytest.mark.usefixtures("two_rings", "tiny_imdb", "tiny_zinc", "tiny_molhiv")
def test_gradients_and_metrics_are_those_of_one_process(write_kg):
    write_kg(train="a r b, b r c, c s d", valid="a r c", test="a r d, c s b, d s a, b s d, c r a")
    with open("rings/nodes.csv", "a") as file:
        file.write("".join(f"\nextra{i},even,{i},1" for i in range(-5, 6)))
    runs = {name: [*args, *SGD] for name, args in RUNS.items()}
    runs["starved"] = [*STARVED, *SGD[2:]]
    runs["starved_graphs"] = [*STARVED_GRAPHS, *SGD[2:]]
    alone = {
        name: run(["fit", *args, f"--trainer.logger.save_dir=one/{name}"])
        for name, args in runs.items()
    }

    Path("ranks.py").write_text(RANKS)
    shared = {name: [*args, f"--trainer.logger.save_dir=two/{name}"] for name, args in runs.items()}
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "ranks.py", json.dumps(shared)]
    subprocess.run(command, env=environment, check=True, timeout=600)
    for name, metrics in alone.items():
        assert json.loads(Path(f"{name}.json").read_text()) == pytest.approx(metrics, abs=1e-5)
        torch.testing.assert_close(weights(f"two/{name}"), weights(f"one/{name}"))
