"""What the sampler draws: against brute force, against its reference, and by chi-squared."""

import itertools
import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData

from gnnlayers._backend.modules import module_for
from gnnlayers.loader import LinkNeighborLoader, NeighborLoader

from support import native_calls, needs_cuda, num_threads, reference_route

NODES = {"a": 9, "b": 14, "c": 3, "lone": 2, "none": 0}
# Not in the order of their sources, and with a hub, parallel edges and an empty type.
EDGES = {
    ("b", "likes", "a"): 60,
    ("a", "rev_likes", "b"): 50,
    ("c", "has", "b"): 9,
    ("a", "knows", "a"): 30,
    ("b", "in", "c"): 120,
    ("none", "to", "a"): 0,
}


def typed_graph(seed, times=None):
    generator, data = torch.Generator().manual_seed(seed), HeteroData()

    def below(bound, count):
        return torch.randint(max(bound, 1), (count,), generator=generator)

    for key, count in NODES.items():
        data[key].num_nodes = count
        if times == "nodes" and key != "c":
            data[key].time = below(9, count) - 4
    for key, count in EDGES.items():
        data[key].edge_index = torch.stack([below(NODES[end], count) for end in key[::2]])
        if key[1] != "has":
            data[key].weight = below(4, count) * torch.rand(count, generator=generator)
            if times == "edges":
                data[key].time = (below(9, count) - 4) / 2
    return data


def columns(batch):
    return {
        (store._key, name): value.tolist() if isinstance(value, torch.Tensor) else value
        for store in batch.stores
        for name, value in store.items()
    }


def time_of(data, key, edge):
    if "time" in data[key]:
        return data[key].time[edge].item()
    if "time" in data[key[0]]:
        return data[key[0]].time[data[key].edge_index[0, edge]].item()
    return None


def check_by_brute_force(data, batch, fan_outs, options, limits, is_hidden):
    """`limits` has the time of each seed, by its type and place."""
    batch, replace = batch.cpu(), options["replace"]
    ids = {key: batch[key].n_id.tolist() for key in NODES}
    ends = {key: [0, *itertools.accumulate(batch[key].num_sampled_nodes)] for key in NODES}
    is_disjoint = options["disjoint"] or options["time_attr"]
    trees = {(key, i): (key, i) if is_disjoint else 0 for key in NODES for i in range(ends[key][1])}
    for hop, (key, counts) in itertools.product(range(2), fan_outs.items()):
        (source_type, _, target_type), count = key, counts[hop]
        whole = data[key].edge_index.T.tolist()
        own = slice(*[sum(batch[key].num_sampled_edges[:k]) for k in (hop, hop + 1)])
        edges, pairs = batch[key].e_id[own].tolist(), batch[key].edge_index.T[own].tolist()
        frontier = range(*ends[target_type][hop : hop + 2])
        assert all(target in frontier for _, target in pairs)
        for edge, (source, target) in zip(edges, pairs, strict=True):
            assert whole[edge] == [ids[source_type][source], ids[target_type][target]]
            assert source < ends[source_type][hop + 2]
            tree = trees[target_type, target]
            assert trees.setdefault((source_type, source), tree) == tree

        for target in frontier:
            node = ids[target_type][target]
            allowed = [e for e, p in enumerate(whole) if p[1] == node and not is_hidden(key, *p)]
            if options["time_attr"] and allowed and time_of(data, key, allowed[0]) is not None:
                limit = limits[trees[target_type, target]]
                timed = sorted((time_of(data, key, edge), edge) for edge in allowed)
                allowed = [edge for time, edge in timed if time <= limit]
                if options["temporal_strategy"] == "last" and count > 0:
                    allowed = allowed[-count:]
            if options["weight_attr"] and "weight" in data[key] and count >= 0:
                allowed = [edge for edge in allowed if data[key].weight[edge] > 0]
            drawn = [edge for edge, pair in zip(edges, pairs, strict=True) if pair[1] == target]
            assert set(drawn) <= set(allowed)
            if replace and count >= 0:
                assert len(drawn) == (count if allowed else 0)
            else:
                expected = len(allowed) if count < 0 else min(count, len(allowed))
                assert len(drawn) == len(set(drawn)) == expected

    for key in NODES:  # each node was reached, and only a seed may come twice
        named = [(trees[key, place], node) for place, node in enumerate(ids[key])]
        assert len(set(named)) == len(set(named[: ends[key][1]])) + len(named) - ends[key][1]
        assert len(named) == ends[key][-1]
    return trees


@settings(max_examples=100)
@given(
    seed=st.integers(0, 999),
    counts=st.lists(st.sampled_from([2, -1, 0, 1, 3, 70]), min_size=12, max_size=12),
    times=st.sampled_from([None, "nodes", "edges"]),
    choice=st.sampled_from(["uniform", "weights", "last"]),
    replace=st.booleans(),
    disjoint=st.booleans(),
    pairs=st.booleans(),
)
def test_all_options_by_brute_force_and_by_the_reference(
    device, seed, counts, times, choice, replace, disjoint, pairs
):
    data, fan_outs = typed_graph(seed, times), {k: counts[i::6] for i, k in enumerate(EDGES)}
    options = {
        "replace": replace,
        "disjoint": disjoint,
        "time_attr": times and "time",
        "temporal_strategy": "last" if times and choice == "last" else "uniform",
        "weight_attr": "weight" if choice == "weights" else None,
    }
    when, shared = times and torch.tensor([-1.5, 0, 2.5]), {"batch_size": 3, "device": device}
    shared |= options
    supervised = data["likes"].edge_index[:, :3] if pairs else torch.empty(2, 0)
    if pairs:
        given = ("b", "likes", "a"), supervised
        loader = LinkNeighborLoader(
            data, fan_outs, given, edge_label_time=when, hide_supervised_edges=True, **shared
        )
    else:
        loader = NeighborLoader(data, fan_outs, ("a", torch.tensor([4, 0, 4])), when, **shared)

    torch.manual_seed(seed)
    with native_calls("sample_neighbors") as calls:
        (batch,) = loader
        torch.manual_seed(seed)
        with reference_route():
            (expected,) = loader
    assert calls == ["sample_neighbors"]
    assert columns(batch) == columns(expected)

    def is_hidden(key, source, target):
        pair = {"likes": [source, target], "rev_likes": [target, source]}.get(key[1])
        return pair in supervised.T.tolist()

    limits = times and {(key, i): when[i].item() for key in "ab" for i in range(3)}
    trees = check_by_brute_force(data, batch, fan_outs, options, limits, is_hidden)
    if disjoint or times:
        assert all(batch[key].batch[place] == tree[1] for (key, place), tree in trees.items())


@pytest.mark.parametrize("disjoint", [False, True])
def test_threads_that_race_give_the_references_sample(device, disjoint):
    data = Data(edge_index=torch.randint(3000, (2, 60_000)), num_nodes=3000)
    loader = NeighborLoader(data, [9, 8], disjoint=disjoint, batch_size=700, device=device)
    with num_threads(3):
        torch.manual_seed(1)
        batch = loader(range(700))
    torch.manual_seed(1)
    with reference_route():
        assert columns(batch) == columns(loader(range(700)))


def chances(weights, count, replace):
    """Of each multiset of edges, when they are drawn one after another."""
    found = Counter()
    for order in itertools.product(range(len(weights)), repeat=count):
        left, chance = list(weights), 1.0
        for edge in order:
            chance *= left[edge] / sum(left)
            left[edge] *= replace
        if chance:
            found[tuple(sorted(order))] += chance
    return found


def fits(counts, chances):
    """By Pearson's test, which a right sampler fails once in 10,000 seeds."""
    total = sum(counts.values())
    statistic = sum((counts[key] - total * p) ** 2 / (total * p) for key, p in chances.items())
    halves = torch.tensor([len(chances) - 1, statistic], dtype=torch.float64) / 2
    return counts.keys() <= chances.keys() and torch.special.gammaincc(*halves) > 1e-4


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("weights", [None, [1, 5, 0, 2, 3, 2, 9, 9]])
def test_the_draws_by_chi_squared(device, weights, replace):
    """Of a star's eight edges, the fifth is hidden and the last two are in the future."""
    star = Data(edge_index=torch.stack([torch.arange(1, 9), torch.zeros(8).long()]), num_nodes=9)
    star.time, star.weight, seeds = torch.arange(8), torch.tensor(weights or [1] * 8), 30_000
    (batch,) = LinkNeighborLoader(
        star,
        [3],
        torch.tensor([[5], [0]]).expand(2, seeds),
        edge_label_time=torch.full([seeds], 5),
        replace=replace,
        time_attr="time",
        weight_attr=weights and "weight",
        hide_supervised_edges=True,
        batch_size=seeds,
        device=device,
    )
    draws = [tuple(sorted(row)) for row in batch.e_id.view(seeds, 3).tolist()]
    allowed = [weight * (edge != 4) for edge, weight in enumerate(star.weight[:6].tolist())]
    right = chances(allowed, 3, replace)
    assert fits(Counter(draws), right)
    assert not fits(Counter(draws), chances([allowed[0] * 1.2, *allowed[1:]], 3, replace))
    # Neighboring seeds draw independently.
    both = Counter(zip(draws[::2], draws[1::2], strict=True))
    common = {key: p for key, p in right.items() if p > 0.03}
    both = Counter({pair: n for pair, n in both.items() if {*pair} <= common.keys()})
    scale = sum(common.values()) ** 2
    assert fits(both, {(a, b): common[a] * common[b] / scale for a in common for b in common})


def test_weights_of_any_scale_keep_their_ratios(device):
    star = Data(edge_index=torch.tensor([[1, 2, 3], [0, 0, 0]]), num_nodes=4)
    star.weight = torch.tensor([1e30, 3e-30, 1e-30])
    seeds = torch.zeros(4000).long()
    (batch,) = NeighborLoader(
        star, [2], seeds, weight_attr="weight", batch_size=4000, device=device
    )
    draws = Counter(map(tuple, batch.e_id.view(-1, 2).tolist()))
    assert fits(draws, {(0, 1): 0.75, (0, 2): 0.25})


def test_hops_and_batches_draw_anew_and_the_seed_decides(device):
    # Nodes 0 and 1 have 50 edges each, and all of the first's come from the second.
    edge_index = torch.tensor([[1, 2], [0, 1]]).repeat_interleave(50, 1)
    loader = NeighborLoader(Data(edge_index=edge_index, num_nodes=3), [9, 9], device=device)
    draws = []
    for seed in (1, 1, None):
        seed and torch.manual_seed(seed)
        draws.append(loader([0]).e_id.tolist())
    assert draws[0] == draws[1] != draws[2]
    assert draws[0][:9] != [edge - 50 for edge in draws[0][9:]]


def test_no_edge_from_the_future(device):
    data = Data(edge_index=torch.tensor([[1, 2, 3, 4], [0, 0, 0, 1]]), num_nodes=5)
    data.time = torch.tensor([1, 5, 9, 7])
    seeds, times = torch.tensor([0, 0]), torch.tensor([5, 1])
    (batch,) = NeighborLoader(
        data, [-1, -1], seeds, times, time_attr="time", batch_size=2, device=device
    )
    assert batch.n_id[batch.edge_index].T.tolist() == [[1, 0], [2, 0], [1, 0]]
    assert (batch.n_id.tolist(), batch.batch.tolist()) == ([0, 0, 1, 2, 1], [0, 1, 0, 0, 1])
    assert batch.seed_time.tolist() == [5, 1]


@pytest.mark.parametrize(
    ("times", "limit", "edges"),
    [
        ([2**60, 2**60 + 1, -(2**60)], 2**60, [2, 0]),  # which no float tells apart
        ([-1, 0, 1], -0.5, [0]),
        ([-1, 0, 1], math.inf, [0, 1, 2]),
        ([0.0, -math.inf, 1e-40], -0.0, [1, 0]),
        ([-2.5, -1.5, -3.5], -2, [2, 0]),
    ],
)
def test_times_compare_exactly(device, times, limit, edges):
    data = Data(edge_index=torch.tensor([[1, 2, 3], [0, 0, 0]]), num_nodes=4)
    data.time = torch.tensor(times)
    (batch,) = NeighborLoader(
        data, [-1], [0], torch.tensor([limit]), time_attr="time", device=device
    )
    assert batch.e_id.tolist() == edges


def test_a_seed_has_its_nodes_time_unless_it_is_given_one(device):
    data = Data(edge_index=torch.tensor([[1, 2, 3], [0, 0, 1]]), num_nodes=4)
    data.time = torch.tensor([5, 2, 6, 5])
    (batch,) = NeighborLoader(data, [-1, -1], [0], time_attr="time", device=device)
    assert batch.n_id.tolist() == [0, 1, 3]
    (batch,) = NeighborLoader(data, [-1], [0], torch.tensor([6]), time_attr="time", device=device)
    assert batch.n_id.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("kind", "hide", "edges"),
    [
        ("directional", False, {(0, 1), (2, 1), (1, 2), (3, 2)}),
        ("directional", True, {(0, 1), (3, 2)}),
        ("bidirectional", True, {(0, 1), (1, 0), (3, 2), (2, 3)}),
        ("induced", True, {(0, 1), (1, 0), (3, 2), (2, 3)}),
    ],
)
def test_a_supervised_edge_among_the_messages(device, kind, hide, edges):
    path = Data(torch.eye(4), torch.tensor([[0, 1, 2, 1, 2, 3], [1, 2, 3, 0, 1, 2]]))
    pair = torch.tensor([[1], [2]])
    (batch,) = LinkNeighborLoader(
        path, [-1], pair, subgraph_type=kind, hide_supervised_edges=hide, device=device
    )
    assert torch.equal(batch.n_id[batch.edge_label_index].cpu(), pair)
    assert sorted(map(tuple, batch.n_id[batch.edge_index].T.tolist())) == sorted(edges)


@pytest.mark.parametrize(
    ("supervised", "others", "left"),
    [
        ("u buys v", ["v rev_buys u", "u views v", "v rev_views u"], ["views", "rev_views"]),
        ("v rev_buys u", ["u buys v", "u views v"], ["views"]),
        ("u buys v", ["v sold_to u", "v shown_to u", "u views v"], ["views"]),
        ("u cites u", ["u rev_cites u", "u likes u"], ["likes"]),
        ("u cites u", ["u cited_by u"], []),
    ],
)
def test_which_types_hide_a_pair(supervised, others, left):
    data, both_ways = HeteroData(), torch.tensor([[0, 1], [1, 0]])
    data["u"].num_nodes = data["v"].num_nodes = 2
    key = tuple(supervised.split())
    for name in (supervised, *others):
        source, _, target = edge_type = tuple(name.split())
        own = both_ways[:, :1] if source == key[0] else both_ways[:, 1:]
        data[edge_type].edge_index = both_ways if source == target else own
    (batch,) = LinkNeighborLoader(data, [-1], (key, both_ways[:, :1]), hide_supervised_edges=True)
    assert [name for (_, name, _), store in batch.edge_items() if store.num_edges] == left


def test_an_induced_subgraph_has_all_edges_among_its_nodes(device):
    data = typed_graph(0)
    loader = NeighborLoader(data, [1, 2], "a", subgraph_type="induced", batch_size=2, device=device)
    for batch in loader:
        batch = batch.cpu()
        for key, store in batch.edge_items():
            whole, ids = data[key].edge_index, [batch[end].n_id for end in key[::2]]
            inside = torch.isin(whole[0], ids[0]) & torch.isin(whole[1], ids[1])
            assert sorted(store.e_id.tolist()) == inside.nonzero()[:, 0].tolist()
            assert all(ids[k][store.edge_index[k]].equal(whole[k, store.e_id]) for k in (0, 1))
            assert "num_sampled_edges" not in store
        assert len(batch["b"].n_id) < NODES["b"]


@needs_cuda
def test_a_gpu_is_waited_for_twice_a_hop_whatever_the_types():
    loader = NeighborLoader(typed_graph(0), [2, 2, 2], "a", device="cuda")
    before = module_for("cuda").syncs()
    loader([0, 1])
    assert module_for("cuda").syncs() - before == 6
