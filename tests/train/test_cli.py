import csv
import sys
import warnings
from pathlib import Path

import pytest
import torch

from gnnlayers.train.cli import main, run

from support import run_python

UMLS_RUN = Path("runs/rgcn_umls/version_0")
AIFB_RUN = Path("runs/rgcn_aifb/version_0")
TINY = ["--config=rgcn_umls", "--data.name=tiny", "--model.network.channels=4"]


@pytest.fixture
def _tiny(write_kg):
    write_kg(train="a r b, b r c, c s d, d s a", valid="a r c, b s d", test="a r d, c s b")


def test_a_missing_extra_is_named(tmp_path):
    code = """
        import sys
        from gnnlayers.__main__ import main

        sys.modules["lightning"], sys.argv = None, ["gnnlayers", "fit"]
        try:
            main()
        except SystemExit as stop:
            print(stop)
    """
    assert run_python(code, tmp_path).startswith("error: training needs lightning: install the")


@pytest.mark.usefixtures("tiny_aifb")
def test_a_data_sets_missing_reader_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "rdflib", None)
    assert "needs rdflib: install the train extra" in error_of(["fit", "-c", "rgcn_aifb"], capsys)


def logged(folder, metric):
    with open(folder / "metrics.csv") as file:
        return [float(row[metric]) for row in csv.DictReader(file) if row[metric]]


def error_of(args, capsys):
    with pytest.raises(SystemExit) as stop:
        main(args)
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_umls_round_trip(device, capsys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        options = [f"--trainer.accelerator={device}", "--trainer.max_epochs=5"]
        fitted = run(["fit", "--config", "rgcn_umls", *options])
    # Choosing the CPU beside a GPU is worth Lightning's warning.
    noise = [str(w.message) for w in caught if issubclass(w.category, UserWarning)]
    assert [message for message in noise if "GPU available" not in message] == []
    assert fitted["test_mrr"] > 0.4  # Chance is below 0.1.
    assert str(fitted["test_mrr"]) in capsys.readouterr().out

    saved = ["-c", str(UMLS_RUN / "config.yaml"), f"--ckpt_path={UMLS_RUN}/checkpoints/best.ckpt"]
    assert run(["test", *saved]) == pytest.approx(fitted)
    assert run(["validate", *saved])["val_mrr"] == pytest.approx(max(logged(UMLS_RUN, "val_mrr")))


@pytest.mark.usefixtures("_tiny")
@pytest.mark.parametrize("name", ["umls", "fb237_v1", "wn18rr_v1", "fb15k237", "wn18rr"])
def test_the_nbfnet_configs_run(write_kg, device, name):
    options = ["--data.name=tiny", f"--trainer.accelerator={device}", "--trainer.max_epochs=2"]
    if inductive := name.endswith("v1"):
        write_kg("other", train="x r y, y s z", test="x r z")
        options.append("--data.test_name=other")
    metrics = run(["fit", f"--config=nbfnet_{name}", *options])
    assert 0.25 <= metrics["test_mrr"] <= 1
    assert ("test_hits@10_50" in metrics) == inductive


@pytest.mark.usefixtures("_tiny")
def test_fit_tests_the_best_checkpoint_rather_than_the_last(capsys):
    # Without learning no later epoch improves on the first.
    main(["fit", *TINY, "--trainer.max_epochs=3", "--model.optimizer.lr=0"])
    best, last = UMLS_RUN / "checkpoints/best.ckpt", UMLS_RUN / "checkpoints/last.ckpt"
    assert f"Testing {best}" in capsys.readouterr().out
    assert [torch.load(path, weights_only=True)["global_step"] for path in (best, last)] == [1, 3]


@pytest.mark.usefixtures("_tiny")
def test_fit_resumes():
    main(["fit", *TINY, "--trainer.max_epochs=2"])
    main(["fit", *TINY, "--trainer.max_epochs=5", f"--ckpt_path={UMLS_RUN}/checkpoints/last.ckpt"])
    assert len(logged(UMLS_RUN.with_name("version_1"), "train_loss")) == 3


@pytest.mark.usefixtures("tiny_aifb")
def test_entities_round_trip(device, capsys):
    config = ["-c", "rgcn_aifb", f"--trainer.accelerator={device}"]
    fitted = run(["fit", *config, "--trainer.max_epochs=25"])
    assert fitted["test_accuracy"] == 1

    last = AIFB_RUN / "checkpoints/last.ckpt"
    assert torch.load(last, weights_only=True)["global_step"] == 25
    assert run(["test", *config, f"--ckpt_path={last}"]) == pytest.approx(fitted)
    assert "no validation split" in error_of(["validate", *config, f"--ckpt_path={last}"], capsys)


@pytest.mark.usefixtures("tiny_aifb")
def test_the_mutag_config_trains():
    main(["fit", "-c", "rgcn_mutag", "--data.dataset.name=AIFB", "--trainer.max_epochs=2"])
    first, second = logged(Path("runs/rgcn_mutag/version_0"), "train_loss")
    assert second < first


@pytest.mark.usefixtures("tiny_cora")
@pytest.mark.parametrize("name", ["gcn_cora", "gat_cora", "gat_citeseer", "sage_cora_sampled"])
def test_the_citation_configs_learn(device, name):
    options = [f"--trainer.accelerator={device}", "--trainer.max_epochs=30"]
    assert run(["fit", "-c", name, "--data.dataset.name=Cora", *options])["test_accuracy"] == 1


@pytest.mark.usefixtures("tiny_imdb")
@pytest.mark.parametrize("name", ["hgt_dblp", "hgt_imdb"])
def test_the_hgt_configs_learn(device, name):
    data = ["--data.dataset=torch_geometric.datasets.IMDB", "--data.folder=IMDB"]
    options = [f"--trainer.accelerator={device}", "--trainer.max_epochs=30"]
    assert run(["fit", "-c", name, *data, *options])["test_accuracy"] == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["fit", "--config", "nope"], "rgcn_aifb, rgcn_mutag, rgcn_umls"),
        (["fit", "-c", "rgcn_umls", "--data.name=nope"], "error: name 'nope' is neither"),
        (["fit", "-c", "rgcn_umls", "--model.network.num_layers=0"], "error: num_layers must"),
        (["fit", "-c", "rgcn_umls", "--trainer.epochs=1"], "trainer.epochs"),
        (["fit", "-c", "rgcn_umls", "--model.network.chanels=1"], "chanels"),
        (["fit", "-c", "sage_edge_list"], "name"),
        (["fit", "-c", "sage_edge_list", "--data.name=nope"], "'nope' is no folder"),
        (["predict", "--ckpt_path", __file__], "is damaged or no checkpoint"),
        (["validate", "-c", "rgcn_umls"], "run `gnnlayers fit`"),
        (["test", "-c", "rgcn_umls"], "--ckpt_path"),
        (["test", "-c", "rgcn_umls", "--ckpt_path=nope"], "'nope' is not a file"),
    ],
)
def test_errors(args, message, capsys):
    printed = error_of(args, capsys)
    assert message in printed
    assert len(printed.splitlines()) <= 3
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("devices", "distributed"),
    [
        *[(devices, False) for devices in ("1", "[1]", "1,")],
        *[(devices, True) for devices in ("2", "[0,1]", "0,1")],
        *[(devices, torch.accelerator.device_count() > 1) for devices in ("auto", "-1")],
    ],
)
def test_one_chosen_device_is_no_distributed_run(command, monkeypatch, devices, distributed):
    def stop(cli):
        raise SystemExit(cli.config.fit.trainer.strategy)

    monkeypatch.setattr("gnnlayers.train.cli._CommandLine.instantiate_classes", stop)
    with pytest.raises(SystemExit, match="ddp" if distributed else "auto"):
        command("fit", "-c", "rgcn_umls", f"--trainer.devices={devices}")
