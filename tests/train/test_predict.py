import csv
import io
import shutil
from pathlib import Path

import pytest
import torch

from gnnlayers.models import RGCNDistMult
from gnnlayers.train import KnowledgeGraphData
from gnnlayers.train.cli import run

QUIET = "--trainer.enable_progress_bar=false"
CKPT = "--ckpt_path=only.ckpt"


def train_and_keep_only_the_checkpoint(device, *args):
    run(["fit", *args, QUIET, f"--trainer.accelerator={device}"])
    shutil.copy(next(Path("runs").rglob("last.ckpt")), "only.ckpt")
    for path in Path().iterdir():
        if path.is_dir():
            shutil.rmtree(path)


def predicted(capsys, *args):
    capsys.readouterr()
    run(["predict", CKPT, *args])
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


@pytest.fixture
def links(write_kg, device):
    write_kg(train="007 r =1+1, =1+1 r Zürich, Zürich s a;=b, a;=b s 007", test="007 r Zürich")
    data = KnowledgeGraphData("tiny")
    options = "--data.name=tiny", "--model.network.channels=4", "--trainer.max_epochs=2"
    train_and_keep_only_the_checkpoint(device, "-c", "rgcn_umls", *options)
    return data


def test_answers_are_the_networks_under_their_names(links, capsys):
    saved = torch.load("only.ckpt", weights_only=True)
    record = saved["gnnlayers"]
    assert (record["format"], record["config"]["data"]["init_args"]["name"]) == (2, "tiny")
    task = torch.nn.ModuleDict({"network": RGCNDistMult(**record["network"]["init_args"])})
    task.load_state_dict(saved["state_dict"])
    (scores,) = task.eval().network(links.graph, torch.tensor([0]), torch.tensor([0])).tolist()
    expected = dict(zip(["007", "'=1+1", "Zürich", "a;=b"], scores, strict=True))

    rows = predicted(capsys, "--head=007", "--relation=r")
    assert [row["tail"] for row in rows] == sorted(expected, key=expected.get, reverse=True)
    assert {row["tail"]: float(row["score"]) for row in rows} == pytest.approx(expected, abs=1e-4)
    assert [row["tail"] for row in rows if row["known"] == "True"] == ["'=1+1"]
    new = predicted(capsys, "--head=007", "--relation=r", "--skip_known")
    assert [row["tail"] for row in new] == [row["tail"] for row in rows if row["known"] == "False"]

    Path("queries.csv").write_text("Relation;Head\nr;007\ns;=1+1", encoding="utf-16")
    run(["predict", CKPT, "--queries=queries.csv", "--top_k=2", "--output=out/answers.csv"])
    written = list(csv.DictReader(Path("out/answers.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["head"], row["rank"]) for row in written] == [
        (head, rank) for head in ("007", "'=1+1") for rank in "12"
    ]


@pytest.mark.usefixtures("links")
def test_errors(capsys):
    Path("q.txt").write_text("007 r\nzurich r")
    for args, message in [
        (
            ["--queries=q.txt"],
            "q.txt, line 2: the entity 'zurich' is unknown; the nearest are 'Zür",
        ),
        (["--head=007", "--relation=R"], "the relation 'R' is unknown; the nearest are 'r'"),
        (["--head=007"], "either --queries FILE, or --head and --relation"),
        (["--queries=none.txt"], "none.txt"),
        (["--queries=q.txt", "--output=q.txt"], "would overwrite"),
        (["--device=gpu"], "--device 'gpu' is not"),
        (["--top_k=0"], "--top_k must be"),
    ]:
        with pytest.raises(SystemExit):
            run(["predict", CKPT, *args])
        assert message in capsys.readouterr().err

    saved = torch.load("only.ckpt", weights_only=True)
    saved["gnnlayers"]["format"] = 3
    torch.save(saved, "only.ckpt")
    with pytest.raises(SystemExit):
        run(["predict", CKPT])
    assert "upgrade gnnlayers" in capsys.readouterr().err


@pytest.mark.usefixtures("two_rings")
@pytest.mark.parametrize(
    "options",
    [[], ["--data.num_neighbors=[2,2]", "--data.batch_size=9", "--data.keep_on_host=true"]],
)
def test_an_edge_list_trains_and_each_node_gets_its_class(device, capsys, options):
    config = "-c", "sage_edge_list", "--data.name=rings", "--trainer.max_epochs=15"
    train_and_keep_only_the_checkpoint(device, *config, *options)
    rows = predicted(capsys)
    assert [(row["node"], row["class"]) for row in rows] == [
        (f"n{i}", "'=odd" if i % 2 else "even") for i in range(40)
    ]
    assert all(0.5 < float(row["probability"]) <= 1 for row in rows)


@pytest.mark.parametrize(("config", "nodes"), [("hgt_imdb", 12), ("rgcn_aifb", 14)])
@pytest.mark.usefixtures("tiny_imdb", "tiny_aifb")
def test_pygs_data_sets_have_numbers_for_names(device, capsys, config, nodes):
    train_and_keep_only_the_checkpoint(device, "-c", config, "--trainer.max_epochs=1")
    assert [row["node"] for row in predicted(capsys)] == [str(node) for node in range(nodes)]


def test_a_query_for_heads_is_one_of_the_inverse_relation(links, capsys):
    rows = predicted(capsys, "--tail=Zürich", "--relation=r")
    assert {(row["relation"], row["tail"]) for row in rows} == {("r", "Zürich")}
    assert [row["head"] for row in rows if row["known"] == "True"] == ["'=1+1"]
    Path("queries.csv").write_text("head,relation,tail\n?,r,Zürich")
    assert predicted(capsys, "--queries=queries.csv") == rows


@pytest.mark.parametrize(("config", "takes_them"), [("nbfnet_umls", True), ("rgcn_umls", False)])
def test_new_entities(command, write_kg, config, takes_them):
    write_kg(train="a r b, b r c, c s a", test="a r c")
    command.fit(config, "--data.name=tiny")
    Path("more.csv").write_text("new,r,a")
    query = "--triples=more.csv", "--head=new", "--relation=r"
    if takes_them:
        rows = command.predict(*query)
        known = {row["tail"]: row["known"] == "True" for row in rows}
        assert known == {"a": True, "b": False, "c": False, "new": False}
    else:
        assert "line 1" in command.error("predict", "--ckpt_path", command.last, *query)
