"""The true and the wrong answers to `(source, relation, ?)` queries, and filtered ranking."""

import math

import torch
from torch import Tensor
from torch.special import xlog1py

__all__ = ["TripleSet", "filtered_ranks", "ranking_metrics"]

_HITS_AT = (1, 3, 10)


class TripleSet:
    """A set of triples that tells, on its device, which entities answer a query.

    Args:
        triples: `[T, 3]` rows of (source, relation, target) ids, at least one.
        num_entities: Number of entities.
        num_relations: Number of relations.
    """

    def __init__(self, triples: Tensor, num_entities: int, num_relations: int) -> None:
        if triples.dim() != 2 or triples.size(1) != 3 or len(triples) == 0:
            raise ValueError(f"triples must have shape [T, 3], T > 0, got {list(triples.shape)}")
        if num_entities**2 * num_relations >= 2**63:
            raise ValueError("num_entities ** 2 * num_relations must be below 2 ** 63")
        bounds = torch.tensor([num_entities, num_relations, num_entities], device=triples.device)
        if ((triples < 0) | (triples >= bounds)).any():
            raise ValueError(
                f"triples has an id outside {num_entities} entities and {num_relations} relations"
            )
        self._num_entities = num_entities
        self._num_relations = num_relations
        self._sorted_keys = self._key(*triples.unbind(1)).unique()

    def answers(self, source: Tensor, relation: Tensor) -> Tensor:
        """Marks, in a `[B, num_entities]` mask, the targets that the set has for `B` queries."""
        targets = torch.arange(self._num_entities, device=source.device)
        keys = self._key(source[:, None], relation[:, None], targets)
        # A search has a fixed output size, so unlike a list of answers it never waits for the GPU.
        position = torch.searchsorted(self._sorted_keys, keys)
        return self._sorted_keys[position.clamp_(max=len(self._sorted_keys) - 1)] == keys

    def _key(self, source: Tensor, relation: Tensor, target: Tensor) -> Tensor:
        return (source.long() * self._num_relations + relation) * self._num_entities + target


class EdgeSet:
    """A set of edges that tells which targets some sources have.

    Args:
        edges: `[2, E]`.
        size: The numbers of sources and of targets.
        loops: Whether every node also counts as its own target.
    """

    def __init__(self, edges: Tensor, size: tuple[int, int], loops: bool = False) -> None:
        self._targets = edges[1, edges[0].argsort()]
        self._degree = edges[0].bincount(minlength=size[0])
        self._start = self._degree.cumsum(0) - self._degree
        self._size, self._loops = size, loops

    def targets_of(self, sources: Tensor) -> Tensor:
        """A `[len(sources), targets]` mask."""
        degree = self._degree[sources]
        row = torch.repeat_interleave(degree)
        shift = self._start[sources] - (degree.cumsum(0) - degree)
        mask = torch.zeros(len(sources), self._size[1], dtype=torch.bool, device=sources.device)
        mask[row, self._targets[torch.arange(len(row), device=row.device) + shift[row]]] = True
        return mask.scatter_(1, sources[:, None], True) if self._loops else mask


def filtered_ranks(scores: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """Ranks each query's answer among the entities that are not known answers.

    A tie or a NaN rival counts against the answer, and a NaN answer has infinite rank, so that a
    collapsed or diverged model scores badly.

    Args:
        scores: `[B, N]`, higher is better.
        target: `[B]`, the answers to rank.
        known: `[B, N]` mask of true answers, with or without `target`.

    Returns:
        `[B]` float32 ranks, from 1.
    """
    if scores.dim() != 2:
        raise ValueError(f"scores must have shape [B, N], got {list(scores.shape)}")
    if target.shape != scores.shape[:1]:
        raise ValueError(f"target must have shape [{len(scores)}], got {list(target.shape)}")
    if known.shape != scores.shape or known.dtype != torch.bool:
        raise ValueError(
            f"known must be a bool mask of shape {list(scores.shape)}, "
            f"got {known.dtype} of shape {list(known.shape)}"
        )
    column = target[:, None]
    answer = scores.gather(1, column)
    harmless = (known | (scores < answer)).scatter_(1, column, True)
    ranks = 1 + (~harmless).sum(1).float()
    return ranks.masked_fill(answer[:, 0].isnan(), torch.inf)


def ranking_metrics(ranks: Tensor) -> dict[str, Tensor]:
    """Returns the means "mrr", "hits@1", "hits@3" and "hits@10" of `ranks`."""
    hits = {f"hits@{k}": (ranks <= k).float().mean() for k in _HITS_AT}
    return {"mrr": ranks.reciprocal().mean(), **hits}


def sampled_hits(ranks: Tensor, wrong: Tensor, k: int, samples: int) -> Tensor:
    """The chance that fewer than `k` of `samples` random wrong entities outrank each answer.

    Args:
        ranks: `[B]`, from `filtered_ranks`.
        wrong: `[B]`, the number of wrong entities that each answer was ranked against.
    """
    above = ((ranks - 1) / wrong.clamp(min=1)).clamp(max=1)
    chances = [
        (math.log(math.comb(samples, i)) + torch.xlogy(i, above) + xlog1py(samples - i, -above))
        for i in range(min(k, samples + 1))
    ]
    return torch.stack(chances).exp().sum(0).masked_fill(ranks.isinf(), 0)


def sample_negatives(known: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Draws `count` entities for each row of a `[B, N]` mask, uniformly and with replacement from
    those that it does not mark. Also says which rows have any; the others get an arbitrary entity.
    """
    passed = (~known).cumsum(1)
    total = passed[:, -1:]
    draws = torch.randint(2**62, (len(known), count), device=known.device) % total.clamp(min=1)
    negatives = torch.searchsorted(passed, draws, right=True)
    return negatives.clamp_(max=known.shape[1] - 1), total[:, 0] > 0
