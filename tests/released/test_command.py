"""The command still takes a release's flags, configs and checkpoints."""

import csv
import inspect
import re
import shutil
import sys
from pathlib import Path

import pytest
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import gnnlayers
from gnnlayers.__main__ import main

from released import each_entry, load

each_checkpoint = each_entry("commands.json")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `gnnlayers` in an empty folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gnnlayers", *map(str, arguments)])
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise
        return capsys.readouterr().out

    return run


def is_dropped_by_lightning(flag):
    group, _, argument = flag.partition(".")
    kind = {"--trainer": Trainer, "--checkpoint": ModelCheckpoint}.get(group)
    return kind and argument and argument.split(".")[0] not in inspect.signature(kind).parameters


@each_entry("api.json", "flags")
def test_flags(release, name, entry, command):
    # In the help, a flag's spellings begin a line and end at two spaces.
    spellings = " ".join(re.findall(r"^  (-.*?)(?:  |$)", command(name, "--help"), re.MULTILINE))
    offered = set(re.findall(r"(?:^| )(-[\w.-]+)", spellings))
    assert [f for f in entry if f not in offered and not is_dropped_by_lightning(f)] == []


@each_entry("api.json", "configs")
def test_a_bundled_config(release, name, entry, command):
    assert "class_path" in command("fit", "--config", name, "--print_config")


def test_info(command):
    assert gnnlayers.__version__ in command("info")


@each_checkpoint
def test_a_checkpoint_scores_the_same(release, name, entry, command):
    shutil.copytree(release, ".", dirs_exist_ok=True)
    command("test", "--ckpt_path", name)
    (log,) = Path().rglob("metrics.csv")
    (row,) = csv.DictReader(log.read_text().splitlines())
    assert {key: float(row[key]) for key in entry["test"]} == pytest.approx(entry["test"], abs=1e-4)


@each_checkpoint
def test_a_checkpoint_predicts_the_same_without_its_data(release, name, entry, command):
    shutil.copytree(release, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("data"))
    printed = command("predict", "--device", "cpu", "--ckpt_path", name, *entry["predict"])
    for row, recorded in zip(csv.DictReader(printed.splitlines()), entry["rows"], strict=True):
        assert list(row)[: len(recorded)] == list(recorded)
        for column, value in recorded.items():
            if column in ("score", "probability"):
                assert float(row[column]) == pytest.approx(float(value), rel=1e-3, abs=1e-4)
            else:
                assert row[column] == value


@each_checkpoint
def test_a_checkpoint_trains_on(release, name, entry, command):
    shutil.copytree(release, ".", dirs_exist_ok=True)
    saved = load(release / name)
    (best,) = (Path(state["best_model_path"]) for state in saved["callbacks"].values())
    best.parent.mkdir(parents=True)
    Path(name).rename(best)  # to where its run had it
    epochs = saved["gnnlayers"]["config"]["trainer"]["max_epochs"]
    command("fit", "--ckpt_path", best, "--trainer.max_epochs", epochs + 1)
    (last,) = Path().rglob("last.ckpt")
    assert load(last)["global_step"] > saved["global_step"]
