"""ULTRA from the command: scores, answers and reasons with no training, and fine-tuning."""

import re
from pathlib import Path

import pandas as pd
import pytest
import torch

from gnnlayers import Graph
from gnnlayers.models import ULTRA
from gnnlayers.train.cli import run

PEOPLE = [f"p{i}" for i in range(20)]
FACTS = [(person, "works at", f"firm{i % 4}") for i, person in enumerate(PEOPLE)]
FACTS += [(a, "knows", b) for a, b in zip(PEOPLE, PEOPLE[4:], strict=False)]
ULTRA_OF_FILE = "-c", "ultra", "--model.network.weights", "weights.pth"


def columns(facts):
    return dict(zip(["head", "relation", "tail"], zip(*facts, strict=True), strict=True))


@pytest.fixture
def model(write_table):
    write_table("facts.csv", columns(FACTS))
    model = ULTRA()
    torch.save({"model": model.state_dict()}, "weights.pth")
    return model


def predict(*options):
    run(["predict", *options, "--output=answers.csv"])
    return pd.read_csv("answers.csv")


def scores_by_name(model, facts, source, relation, inverse=False):
    entities = sorted({name for head, _, tail in facts for name in (head, tail)})
    relations = sorted({kind for _, kind, _ in facts})
    ids = [(entities.index(h), entities.index(t), relations.index(r)) for h, r, t in facts]
    edges = torch.tensor(ids + [(t, h, r + len(relations)) for h, t, r in ids]).T
    query = [entities.index(source)], [relations.index(relation) + inverse * len(relations)]
    (scores,) = model(Graph(edges[:2], edge_type=edges[2]), *map(torch.tensor, query))
    return dict(zip(entities, scores.tolist(), strict=True))


@pytest.mark.parametrize(("given", "found"), [("head", "tail"), ("tail", "head")])
def test_answers_and_their_paths_need_no_training(device, model, given, found):
    query = f"--{given}=p5", "--relation=knows", f"--device={device}"
    answers = predict(*ULTRA_OF_FILE, "--triples=facts.csv", *query, "--top_k=24", "--paths=2")
    expected = scores_by_name(model, FACTS, "p5", "knows", inverse=given == "tail")
    assert dict(answers[[found, "score"]].values) == pytest.approx(expected, abs=1e-4)

    # Only p5's firm and its people are within reach.
    explained = answers.dropna(subset="path_1")
    assert set(explained[found]) == {"firm1", "p1", "p9", "p13", "p17"}
    assert not (explained.weight_1 < explained.weight_2).any()
    for answer, path in explained[[found, "path_1"]].values:
        assert (path.split()[0], path.split()[-1]) == ("p5", answer)
        steps = re.findall(r"(\w+) (<?)-\[(.+?)\]->? (?=(\w+))", path)
        assert len(steps) == path.count("[")
        assert all(((b, r, a) if back else (a, r, b)) in FACTS for a, back, r, b in steps)


def test_fine_tuning_starts_from_the_weights_and_outlives_them(device, model, write_table):
    options = *ULTRA_OF_FILE, "--data.name=facts.csv", f"--trainer.accelerator={device}"
    before = run(["test", *options])
    still = "--trainer.max_epochs=1", "--model.optimizer.lr=0"
    assert run(["fit", *options, *still]) == pytest.approx(before)
    Path("weights.pth").unlink()
    (best,) = map(str, Path("runs").rglob("best.ckpt"))
    assert run(["test", "--ckpt_path", best]) == pytest.approx(before)
    torch.testing.assert_close(ULTRA(best).state_dict(), model.state_dict())

    # With all the facts that training held out, and a relation that it never saw.
    more = [*FACTS, ("firm0", "owns", "firm1"), ("firm1", "owns", "a shop")]
    write_table("more.csv", columns(more))
    query = "--tail=firm1", "--relation=owns", "--top_k=25"
    answers = predict("--ckpt_path", best, "--triples=more.csv", *query)
    expected = scores_by_name(model, more, "firm1", "owns", inverse=True)
    assert dict(answers[["head", "score"]].values) == pytest.approx(expected, abs=1e-4)


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["predict"], "needs --ckpt_path"),
        (["predict", "-c", "nbfnet_umls"], "needs --ckpt_path"),
        (["predict", "-c", "facts.csv"], "names no model"),
        (["predict", *ULTRA_OF_FILE], "needs --triples"),
        (["predict", *ULTRA_OF_FILE, "--output=weights.pth"], "would overwrite"),
        (["predict", *ULTRA_OF_FILE, "--ckpt_path=x"], "weights of its own"),
        (["predict", *ULTRA_OF_FILE, "--paths=-1"], "--paths must"),
        (["test", *ULTRA_OF_FILE[:3], "facts.csv", "--data.name=facts.csv"], "damaged"),
    ],
)
def test_a_mistake_is_named(args, message, capsys):
    with pytest.raises(SystemExit) as stop:
        run(args)
    assert message in capsys.readouterr().err + str(stop.value)
