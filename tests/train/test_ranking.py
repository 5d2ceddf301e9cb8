import itertools
import math

import pytest
import torch
from scipy.stats import binom

from gnnlayers.train import TripleSet, filtered_ranks, ranking_metrics
from gnnlayers.train.tasks.ranking import sample_negatives, sampled_hits


def rank_by_sorting(scores, target, known):
    kept = [entity for entity in range(len(scores)) if entity == target or not known[entity]]
    return sorted(kept, key=lambda entity: (-scores[entity], entity == target)).index(target) + 1


def test_ranks_match_sorting(device):
    torch.manual_seed(0)
    scores = torch.randint(5, (200, 20), device=device).float()  # Few values, so many ties.
    target = torch.randint(20, (200,), device=device)
    known = torch.rand(200, 20, device=device) < 0.3
    before = known.clone()

    expected = list(map(rank_by_sorting, scores.tolist(), target.tolist(), known.tolist()))
    assert filtered_ranks(scores, target, known).tolist() == expected
    assert torch.equal(known, before)


@pytest.mark.parametrize(
    ("scores", "known", "rank"),
    [
        pytest.param([3.0, 2.0, 1.0], [1, 0, 0], 1, id="best"),
        pytest.param([0.0, 0.0, 0.0], [1, 0, 0], 3, id="ties"),
        pytest.param([1.0, 2.0, 3.0], [1, 0, 1], 2, id="filtered"),
        pytest.param([math.inf] * 3, [1, 0, 0], 3, id="infinite ties"),
        pytest.param([-math.inf, 0.0, 0.0], [1, 1, 0], 2, id="filtered above minus infinity"),
        pytest.param([1.0, math.nan, 0.0], [1, 0, 0], 2, id="NaN rival"),
        pytest.param([math.nan, 0.0, 0.0], [1, 1, 1], math.inf, id="NaN answer"),
    ],
)
def test_rank_of_the_first_entity(device, scores, known, rank):
    scores, known = torch.tensor([scores], device=device), torch.tensor([known], device=device)
    assert filtered_ranks(scores, torch.tensor([0], device=device), known.bool()).item() == rank


def test_metrics(device):
    metrics = ranking_metrics(torch.tensor([1, 3, 10, 11, math.inf], device=device))
    mrr = (1 + 1 / 3 + 1 / 10 + 1 / 11) / 5
    assert {name: value.item() for name, value in metrics.items()} == pytest.approx(
        {"mrr": mrr, "hits@1": 0.2, "hits@3": 0.4, "hits@10": 0.6}
    )


def test_triple_set_matches_a_python_set(device):
    torch.manual_seed(0)
    # The last entity is in no triple, so some queries lie beyond the largest key.
    triples = torch.stack([torch.randint(high, (40,)) for high in (5, 3, 5)], dim=1)
    members = set(map(tuple, triples.tolist()))
    queries = list(itertools.product(range(6), range(3)))

    answers = TripleSet(triples.to(device), 6, 3).answers(*torch.tensor(queries, device=device).T)
    assert answers.tolist() == [[(*query, t) in members for t in range(6)] for query in queries]


@pytest.mark.parametrize(
    ("triples", "num_entities", "message"),
    [
        ([[0, 0]], 2, "triples must have shape"),
        ([[0, 1, 0]], 2, "triples has an id outside"),
        ([[0, 0, -1]], 2, "triples has an id outside"),
        ([[0, 0, 0]], 2**32, "num_entities"),
    ],
)
def test_bad_triple_set(triples, num_entities, message):
    with pytest.raises(ValueError, match=message):
        TripleSet(torch.tensor(triples), num_entities, 1)


@pytest.mark.parametrize("argument", ["scores", "target", "known"])
def test_a_wrong_shape_names_the_argument(argument):
    arguments = {
        "scores": torch.zeros(2, 3),
        "target": torch.zeros(2, dtype=torch.long),
        "known": torch.zeros(2, 3, dtype=torch.bool),
    }
    arguments[argument] = arguments[argument][0]
    with pytest.raises(ValueError, match=f"^{argument} must"):
        filtered_ranks(**arguments)


def test_negatives_are_uniform_over_the_wrong_entities(device):
    known = torch.tensor([[1, 0, 1, 0, 0, 1], [0, 1, 1, 1, 1, 1], [1] * 6], device=device).bool()
    negatives, exist = sample_negatives(known, 6000)
    assert exist.tolist() == [True, True, False]
    counts = [row.bincount(minlength=6).tolist() for row in negatives]
    assert counts[0] == pytest.approx([0, 2000, 0, 2000, 2000, 0], rel=0.08)
    assert counts[1] == [6000, 0, 0, 0, 0, 0]
    assert len(counts[2]) == 6


def test_sampled_hits_are_the_binomial_tail(device):
    ranks = torch.tensor([1, 2, 21, 60, 101, torch.inf, 1], device=device)
    wrong = torch.tensor([100] * 6 + [0], device=device)
    expected = [binom.cdf(9, 50, (rank - 1) / 100) for rank in (1, 2, 21, 60, 101)] + [0, 1]
    assert sampled_hits(ranks, wrong, 10, 50).tolist() == pytest.approx(expected, abs=1e-5)
    assert sampled_hits(ranks, wrong, 10, 5).tolist() == pytest.approx([1] * 5 + [0, 1], abs=1e-5)
