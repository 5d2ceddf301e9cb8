"""The sampler in plain torch. It makes the draws of csrc/common/sample_draws.h."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import MOST_ROWS
from gnnlayers.graph.incoming import Relation, expand_spans

if TYPE_CHECKING:
    from gnnlayers.graph.sampling import Sampling

_FEW_DRAWS = 64  # which cost less to make than a sync to learn that they are not needed


class Sampled(NamedTuple):
    """The tensors are int64."""

    nodes: Sequence[Tensor]  # of each type: ids among that type's, the seeds first
    trees: Sequence[Tensor] | None
    sources: Sequence[Tensor]  # of each relation: places in `nodes`
    targets: Sequence[Tensor]  # each lies right behind its `sources`, in one storage
    edges: Sequence[Tensor]  # ids among the relation's
    node_counts: list[list[int]]  # of each type: the seeds, and then those that each hop adds
    edge_counts: list[list[int]]  # of each relation and hop


def _shifted(words: Tensor, bits: int) -> Tensor:
    """To the right, as if they had no sign."""
    return (words >> bits) & (2 ** (64 - bits) - 1)


def _scrambled(words: Tensor) -> Tensor:
    words = words * (0xBF58476D1CE4E5B9 - 2**64)
    words = (words ^ _shifted(words, 32)) * (0x94D049BB133111EB - 2**64)
    return words ^ _shifted(words, 29)


class _Random(NamedTuple):
    """A number for each task of one relation and each of its turns."""

    key: int
    first_task: int

    def bits(self, task: Tensor, turn: Tensor) -> Tensor:
        counter = ((task + self.first_task) << 32) | turn
        return _scrambled(_scrambled(counter * (0x9E3779B97F4A7C15 - 2**64) + self.key))

    def below(self, bound: Tensor, task: Tensor, turn: Tensor) -> Tensor:
        return (self.bits(task, turn) & (2**63 - 1)) % bound

    def exponential(self, task: Tensor, turn: Tensor) -> Tensor:
        return -((_shifted(self.bits(task, turn), 12).double() + 0.5) * 2.0**-52).log()


# Each way to draw gets the sizes of the tasks' spans, and returns each draw's task and its place.


def _uniform(sizes: Tensor, count: int, random: _Random) -> tuple[Tensor, Tensor]:
    if count > _FEW_DRAWS and count >= sizes.max():
        return expand_spans(sizes)
    turns = torch.arange(count, device=sizes.device)[:, None]
    last = (sizes - count).clamp(min=0) + turns
    places = random.below(last + 1, torch.arange(len(sizes), device=sizes.device), turns)
    for turn in range(1, count):
        taken = (places[:turn] == places[turn]).any(0)
        torch.where(taken, last[turn], places[turn], out=places[turn])
    task, turns = (turns < sizes).T.nonzero().unbind(1)
    return task, places[turns, task]


def _uniform_with_replacement(sizes: Tensor, count: int, random: _Random) -> tuple[Tensor, Tensor]:
    task, turn = expand_spans(count * (sizes > 0))
    return task, random.below(sizes[task], task, turn)


def _weighted(sizes: Tensor, count: int, random: _Random, weight: Tensor) -> tuple[Tensor, Tensor]:
    task, place = expand_spans(sizes)
    waits = (random.exponential(task, place) / weight).clamp(max=torch.finfo(weight.dtype).max)
    order = waits.masked_fill(weight == 0, torch.inf).argsort(stable=True)
    order = order[task[order].argsort(stable=True)]
    order = order[(place < count) & (weight[order] > 0)]
    return task[order], place[order]


def _weighted_with_replacement(
    sizes: Tensor, count: int, random: _Random, weight: Tensor
) -> tuple[Tensor, Tensor]:
    task, place, weight = (values[weight > 0] for values in (*expand_spans(sizes), weight))
    tasks, inverse, sizes = task.unique_consecutive(return_inverse=True, return_counts=True)
    totals = weight.new_zeros(len(tasks)).index_add_(0, inverse, weight)
    shares = (weight / totals[inverse]).cumsum(0)  # the k-th task's run from k to k + 1
    turns = torch.arange(count, device=task.device)
    exponents = (random.exponential(tasks[:, None], turns) / (count - turns)).cumsum(1)
    goals = torch.arange(len(tasks), device=task.device)[:, None] - (-exponents).expm1()
    past = sizes.cumsum(0)[:, None]
    drawn = torch.searchsorted(shares, goals, right=True).clamp(past - sizes[:, None], past - 1)
    return task[drawn].flatten(), place[drawn].flatten()


def _past_limit(time: Tensor, first: Tensor, past: Tensor, limit: Tensor) -> Tensor:
    """A binary search in each span."""
    while (is_open := first < past).any():
        middle = (first + past) // 2
        passes = is_open & (time[middle * is_open] <= limit)
        first, past = torch.where(passes, middle + 1, first), torch.where(passes, past, middle)
    return first


def _drawn(
    call: "Sampling", relation: Relation, words: Tensor, count: int, random: _Random
) -> tuple[Tensor, Tensor]:
    """For each edge that these nodes draw, the node's place among them, and the position."""
    edges, hidden, limits = call.edges, call.hidden, call.seeds.limits
    if count == 0 or len(words) == 0:
        return words[:0], words[:0]
    stride = edges.node_ptr[-1]
    rows = (words if call.seeds.trees is None else words % stride) + relation.row_shift
    first, past = edges.rowptr[rows].long(), edges.rowptr[1:][rows].long()
    if relation.is_timed and edges.time is not None and limits is not None:
        past = _past_limit(edges.time, first, past, limits[words // stride])
    if hidden is not None:  # from here on, ranks among the positions that are not hidden
        first, past = (end - torch.searchsorted(hidden, end) for end in (first, past))
    if call.latest and relation.is_timed and count > 0:
        first = first.maximum(past - count)
    sizes = past - first
    if call.replace and count * len(words) > MOST_ROWS:
        raise ValueError(f"num_neighbors gives a batch more than {MOST_ROWS} nodes and edges")

    def positions(task: Tensor, place: Tensor) -> Tensor:
        ranks = first[task] + place
        if hidden is None:
            return ranks
        ranks_before = hidden - torch.arange(len(hidden), device=hidden.device)
        return ranks + torch.searchsorted(ranks_before, ranks, right=True)

    if count < 0:
        task, place = expand_spans(sizes)
    elif edges.weight is None:
        uniform = _uniform_with_replacement if call.replace else _uniform
        task, place = uniform(sizes, count, random)
    else:
        weighted = _weighted_with_replacement if call.replace else _weighted
        task, place = weighted(sizes, count, random, edges.weight[positions(*expand_spans(sizes))])
    return task, positions(task, place)


def _joined(known: Tensor, reached: Tensor) -> tuple[Tensor, Tensor]:
    """`known` followed by those that are new, and the places of `reached` among them."""
    visits = torch.cat([known, reached])
    distinct, inverse = visits.unique(return_inverse=True)
    numbers = torch.arange(len(visits), device=visits.device)
    first = torch.full_like(distinct, len(visits)).scatter_reduce_(0, inverse, numbers, "amin")
    first = first[inverse]
    is_first = (first == numbers) | (numbers < len(known))
    return visits[is_first], (is_first.cumsum(0) - 1)[first[len(known) :]]


def sample_in_torch(call: "Sampling") -> Sampled:
    """A node of a tree is one word here: `tree * stride + id`."""
    edges, seeds, stride = call.edges, call.seeds, call.edges.node_ptr[-1]
    words = seeds.ids if seeds.trees is None else seeds.trees * stride + seeds.ids
    nodes, node_counts = [*words.split(seeds.counts)], [[count] for count in seeds.counts]
    drawn = [[words.new_empty(3, 0)] for _ in edges.relations]
    for hop in call.hops:
        known, first_task = [*map(len, nodes)], 0
        for relation, count, own in zip(edges.relations, hop.fan_outs, drawn, strict=True):
            source_type, target_type = relation.source_type, relation.target_type
            count = min(count, MOST_ROWS)
            done = known[target_type] - node_counts[target_type][-1]
            frontier = nodes[target_type][done : known[target_type]]
            task, at = _drawn(call, relation, frontier, count, _Random(hop.key, first_task))
            first_task += len(frontier) if count else 0
            reached = edges.col[at].long()
            if seeds.trees is not None:
                reached += frontier[task] // stride * stride
            nodes[source_type], source = _joined(nodes[source_type], reached)
            ids = at if edges.perm is None else edges.perm[at].long()
            own.append(torch.stack([source, task + done, ids]))
        for counts, now, before in zip(node_counts, nodes, known, strict=True):
            counts.append(len(now) - before)

    trees = None if seeds.trees is None else [own // max(stride, 1) for own in nodes]
    starts = zip(nodes, edges.node_ptr[:-1], strict=True)
    joined = [torch.cat(own, 1) for own in drawn]
    return Sampled(
        [own % max(stride, 1) - start for own, start in starts],
        trees,
        sources=[own[0] for own in joined],
        targets=[own[1] for own in joined],
        edges=[own[2] for own in joined],
        node_counts=node_counts,
        edge_counts=[[hop.shape[1] for hop in own[1:]] for own in drawn],
    )
