import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import leaky_relu

from gnnlayers import Graph
from gnnlayers.ops import dot_attention, gat_attention, gatv2_attention

from forms import FORMS
from support import (
    assert_differentiable_twice,
    assert_matches_formula,
    assert_near,
    awkward_graph,
    leaf,
    opcheck_calls,
    peak_bytes,
    poison,
    tracked,
)

SCORES = ["gat", "gatv2", "dot"]
each_score = pytest.mark.parametrize("score", SCORES)
with_and_without_edges = pytest.mark.parametrize("edge", [False, True])
each_shape = pytest.mark.parametrize("shape", [(3, 8), (3, 5), (1, 1)], ids=str)  # heads and width


def operands(score, size, heads, width, edges=None, **options):
    """The op's positional arguments, and then those of the edges if their number is given."""
    source, target = ((count, heads, width) for count in size)
    shapes = {
        "gat": [source, source[:2], target[:2], (edges, heads)],
        "gatv2": [source, target, (heads, width), (edges, heads, width)],
        "dot": [target, source, source, (edges, heads, width)],
    }[score]
    tensors = [leaf(*shape, **options) for shape in shapes[: 3 if edges is None else 4]]
    if score == "gatv2":
        tensors[2].data /= max(width, 1) ** 0.5
    return tensors


def call(score, graph, a, b, c, edge=None, **options):
    if score == "gat":
        return gat_attention(graph, a, b, c, score_edge=edge, **options)
    function = gatv2_attention if score == "gatv2" else dot_attention
    return function(graph, a, b, c, edge_attr=edge, **options)


def formula(score, edge_index, a, b, c, edge=0, kept=1):
    """The result and the weights."""
    source, target = edge_index
    if score == "gat":
        scores, values, targets = leaky_relu(b[source] + c[target] + edge, 0.2), a[source], len(c)
    elif score == "gatv2":
        scores = (c * leaky_relu(a[source] + b[target] + edge, 0.2)).sum(-1)
        values, targets = a[source], len(b)
    else:
        scores = (a[target] * (b[source] + edge)).sum(-1) / a.shape[-1] ** 0.5
        values, targets = c[source] + edge, len(a)
    terms = scores.exp()
    totals = terms.new_zeros(targets, terms.shape[1]).index_add(0, target, terms)
    weights = terms / totals[target] * kept
    out = values.new_zeros(targets, *values.shape[1:])
    return out.index_add(0, target, weights[..., None] * values), weights


def assert_follows_formula(score, edge_index, size, inputs):
    graph = Graph(edge_index, size)
    assert_matches_formula(
        lambda *t: call(score, graph, *t), lambda *t: formula(score, edge_index, *t)[0], *inputs
    )


@each_score
@with_and_without_edges
@pytest.mark.parametrize(("heads", "width"), [(8, 8), (1, 1), (1, 7), (1, 256), (5, 36), (2, 260)])
def test_matches_the_formula(device, dtype, score, edge, heads, width):
    edge_index, _ = awkward_graph(device, 40, 30, hub=600 if width < 100 else 270)
    edges = edge_index.shape[1] if edge else None
    inputs = operands(score, (40, 30), heads, width, edges, device=device, dtype=dtype)
    assert_follows_formula(score, edge_index, (40, 30), inputs)


@each_score
@with_and_without_edges
@pytest.mark.parametrize(("heads", "width"), [(8, 3), (11, 25), (2, 127)])
def test_ragged_heads_match_the_formula(device, dtype, score, edge, heads, width):
    """A GPU reads them without padding."""
    edge_index, _ = awkward_graph(device, 90, 70, hub=300)
    edges = edge_index.shape[1] if edge else None
    inputs = operands(score, (90, 70), heads, width, edges, device=device, dtype=dtype)
    assert_follows_formula(score, edge_index, (90, 70), inputs)


@given(
    st.sampled_from(SCORES),
    st.integers(2, 12),
    st.integers(30, 700),
    st.sampled_from([1, 2, 3, 9, 40]),
    st.sampled_from([2, 4, 12, 16, 33, 64, 100, 130]),
    st.booleans(),
)
def test_any_sizes(device, score, nodes, count, heads, width, edge):
    torch.manual_seed(count)
    edge_index, size = torch.randint(nodes, (2, count)).to(device), (nodes, nodes)
    inputs = operands(score, size, heads, width, count if edge else None, device=device)
    graph = Graph(edge_index, size)
    # Without the means a target's gradient may be exactly 0, which would leave no tolerance.
    assert_matches_formula(
        lambda *t: call(score, graph, *t) + sum(map(torch.mean, t)),
        lambda *t: formula(score, edge_index, *t)[0] + sum(map(torch.mean, t)),
        *inputs,
    )


@each_score
@pytest.mark.parametrize(("heads", "width"), [(3, 8), (8, 32), (11, 20)])
def test_few_nodes_of_many_edges_match_the_formula(device, score, heads, width):
    """On a GPU, the tiles of heads then take turns."""
    edge_index, size = torch.randint(7, (2, 4000)).to(device), (9, 8)
    inputs = operands(score, size, heads, width, device=device, dtype=torch.float64)
    assert_follows_formula(score, edge_index, size, inputs)


@each_score
def test_many_nodes_of_few_edges_match_the_formula(device, dtype, score):
    edge_index = torch.randint(5000, (2, 30_000)).to(device)
    inputs = operands(score, (5000, 5000), 4, 32, device=device, dtype=dtype)
    assert_follows_formula(score, edge_index, (5000, 5000), inputs)


@each_score
@pytest.mark.parametrize("heads", [3, 4])
def test_heads_that_are_gathered_a_narrow_slab_at_a_time(device, score, heads):
    """On a GPU, their rows are too many for its cache at the full width."""
    edge_index, size = torch.randint(2**17, (2, 2**19 + 77)).to(device), (2**17, 2**17)
    assert_follows_formula(score, edge_index, size, operands(score, size, heads, 12, device=device))


@each_score
@pytest.mark.parametrize("layout", ["heads first", "sliced", "shifted", "columns first", "shared"])
@each_shape
def test_any_strides(device, score, layout, shape):
    edge_index, _ = awkward_graph(device, hub=20)
    view = {
        "heads first": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
        "sliced": lambda t: t.tile(3)[..., t.shape[-1] : -t.shape[-1]],
        "shifted": FORMS["shifted"],
        "columns first": lambda t: t.mT.contiguous().mT,
        "shared": lambda t: t[:, :1].expand_as(t),
    }[layout]
    assert_matches_formula(
        lambda *t: view(call(score, edge_index, *map(view, t))),
        lambda *t: view(formula(score, edge_index, *map(view, t))[0]),
        *operands(score, (40, 40), *shape, edge_index.shape[1], device=device),
    )


@pytest.mark.parametrize(("keys", "values"), [(8, 3), (5, 16)])
def test_values_may_have_another_width_than_keys(device, keys, values):
    edge_index, _ = awkward_graph(device, hub=20)
    inputs = [leaf(40, 2, width, device=device) for width in (keys, keys, values)]
    assert_follows_formula("dot", edge_index, (40, 40), inputs)


def test_the_slope_the_scale_and_a_missing_target_score(device):
    edge_index, _ = awkward_graph(device, hub=20)
    value, source, target = operands("gat", (40, 40), 2, 4, device=device)
    assert_near(  # with a slope of 1, a target's own score cancels
        gat_attention(edge_index, value, source, target, negative_slope=1),
        tracked(gat_attention, edge_index, value, source, None, negative_slope=1),
    )
    assert_near(
        dot_attention(edge_index, value, value, value, scale=1.5),
        tracked(dot_attention, edge_index, 3 * value, value, value),
    )


@each_score
@each_shape
def test_a_masked_edge_counts_for_nothing(device, route, score, shape):
    edge_index, _ = awkward_graph(device)
    keep = (torch.rand(edge_index.shape[1], device=device) < 0.7) & (edge_index[1] != 3)
    graph = Graph(edge_index, 40).masked(keep)
    assert_matches_formula(
        lambda *t: call(score, graph, *t),
        lambda *t: formula(score, edge_index[:, keep], *t[:3], t[3][keep])[0],
        *operands(score, (40, 40), *shape, len(keep), device=device),
        # Of one channel, the gradient of `att` is one sum, which cancels.
        slacks=[1, 1, 10 if (score, shape) == ("gatv2", (1, 1)) else 1, 1],
    )


@each_score
@with_and_without_edges
def test_the_weights_are_differentiable(device, score, edge):
    edge_index, _ = awkward_graph(device, hub=300)
    inputs = operands(score, (40, 40), 2, 6, edge_index.shape[1] if edge else None, device=device)

    def joined(results):
        return torch.cat([result.flatten() for result in results])

    assert_matches_formula(
        lambda *t: joined(call(score, edge_index, *t, return_weights=True)),
        lambda *t: joined(formula(score, edge_index, *t)),
        *inputs,
    )


@each_score
@with_and_without_edges
@each_shape
def test_dropout_uses_one_mask_forward_and_backward(device, dtype, score, edge, shape):
    edge_index, _ = awkward_graph(device, hub=300)
    edges = edge_index.shape[1] if edge else None
    inputs = operands(score, (40, 40), *shape, edges, device=device, dtype=dtype)

    def dropped(*t, **options):
        torch.manual_seed(5)
        return call(score, edge_index, *t, dropout=0.4, **options)

    kept = (dropped(*[t.double() for t in inputs], return_weights=True)[1] != 0).double() / 0.6
    assert_matches_formula(
        dropped, lambda *t: formula(score, edge_index, *t, kept=kept)[0], *inputs
    )


def kept_by_the_kernel(device, rate, nodes=4000, heads=8):
    """Each node has one edge, so its result is that edge's mask."""
    loops, zeros = (
        torch.arange(nodes, device=device).expand(2, -1),
        torch.zeros(nodes, heads).to(device),
    )
    return gat_attention(loops, 1 + zeros[..., None], zeros, zeros, dropout=rate)[..., 0]


@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_dropout_has_its_rate_and_no_pattern(device, rate):
    first, second = (kept_by_the_kernel(device, rate) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert (first == 0).float().mean().item() == pytest.approx(rate, abs=0.01)
    others = second, first.roll(1, 0), first.roll(1, 1), first.roll((1, 1), (0, 1))
    correlations = torch.stack([first, *others]).flatten(1).corrcoef()[0, 1:]
    assert correlations.abs().max() < 0.025


def test_dropout_follows_the_seed(device):
    masks = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        masks.append(kept_by_the_kernel(device, 0.5))
    assert torch.equal(masks[0], masks[1])
    assert not torch.equal(masks[0], masks[2])
    assert not kept_by_the_kernel(device, 1).any()


@each_score
@with_and_without_edges
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_has_second_derivatives(device, score, edge, dropout):
    edge_index, _ = awkward_graph(device, 6, 6, hub=2)
    edges, graph = edge_index.shape[1] if edge else None, Graph(edge_index, 6)
    inputs = operands(score, (6, 6), 2, 3, edges, device=device, dtype=torch.float64)

    def function(*t):
        with torch.random.fork_rng([0] if device == "cuda" else []):
            torch.manual_seed(0)
            return call(score, graph, *t, dropout=dropout)

    assert_differentiable_twice(function, *inputs)
    out = function(*inputs).square().sum()
    composed = torch.autograd.grad(out, inputs, create_graph=True)
    torch.testing.assert_close(composed, torch.autograd.grad(out, inputs))


@each_score
def test_any_subset_may_want_gradients(device, score):
    edge_index, _ = awkward_graph(device, hub=300)
    inputs = operands(score, (40, 40), 2, 8, edge_index.shape[1], device=device)
    expected = tracked(lambda: torch.autograd.grad(call(score, edge_index, *inputs).sum(), inputs))
    for wanted in range(4):
        own = [t if i == wanted else t.detach() for i, t in enumerate(inputs)]
        (grad,) = torch.autograd.grad(call(score, edge_index, *own).sum(), inputs[wanted])
        assert_near(grad, expected[wanted])


@each_score
@pytest.mark.parametrize("empty", ["edges", "sources", "targets", "heads", "width"])
def test_empty_inputs(device, route, score, empty):
    sizes = {"sources": 4, "targets": 4, "heads": 2, "width": 4, "edges": 3} | {empty: 0}
    count = sizes["edges"] if sizes["sources"] and sizes["targets"] else 0
    size = sizes["sources"], sizes["targets"]
    inputs = operands(score, size, sizes["heads"], sizes["width"], count, device=device)
    poison(device)
    out = call(score, torch.zeros(2, count, dtype=torch.long, device=device), *inputs)
    assert out.shape == (size[1], sizes["heads"], sizes["width"])
    poison(device)
    for result in (out, *torch.autograd.grad(out.sum(), inputs)):
        assert not result.any()


def pairs(score, scores, device, dtype=torch.float32):
    """Two edges for each target, with these scores. Its result is their two weights."""
    scores = torch.tensor(scores, device=device, dtype=dtype)[:, None].requires_grad_()
    sources = torch.arange(len(scores), device=device)
    graph = Graph(torch.stack([sources, sources // 2]), (len(scores), len(scores) // 2))
    value = torch.eye(2, device=device, dtype=dtype).repeat(len(scores) // 2, 1)[:, None]
    if score == "gat":
        return scores, gat_attention(graph, value, scores, None, negative_slope=1)
    query = value.new_ones(len(scores) // 2, 1, 1)
    return scores, dot_attention(graph, query, scores[..., None], value)


@pytest.mark.parametrize("score", ["gat", "dot"])
def test_the_softmax_at_its_limits(device, dtype, score):
    scores, out = pairs(score, [-torch.inf] * 2 + [0, -torch.inf, 1000, 1000], device, dtype)
    assert out.flatten().tolist() == [0, 0, 1, 0, 0.5, 0.5]
    (grad,) = torch.autograd.grad(out, scores, torch.arange(6).to(out).view_as(out))
    assert grad.flatten().tolist() == [0, 0, 0, 0, -0.25, 0.25]


@pytest.mark.parametrize("score", ["gat", "dot"])
def test_large_scores_keep_their_weights_and_a_nan_its_group(device, score):
    scores, out = pairs(score, [-1e4, -1e4, 9e4, 9e4, torch.nan, 0, 1, torch.inf], device)
    assert out[:2].flatten().tolist() == [0.5] * 4
    assert out[2:].isnan().all()
    (grad,) = torch.autograd.grad(out, scores, torch.arange(8).to(out).view_as(out))
    assert grad[:4].flatten().tolist() == [-0.25, 0.25] * 2


@pytest.mark.parametrize("score", ["gat", "dot"])
@each_shape
def test_the_gradient_finds_the_very_same_huge_scores(device, score, shape):
    """One unit in their last place would change a weight by orders of magnitude."""
    edge_index, _ = awkward_graph(device, hub=20)
    inputs = operands(score, (40, 40), *shape, device=device)
    value = inputs[2 if score == "dot" else 0]
    inputs = [t if t is value else 1e9 * t.detach() for t in inputs]
    options = {"scale": 0.3} if score == "dot" else {}
    (grad,) = torch.autograd.grad(call(score, edge_index, *inputs, **options).sum(), value)
    assert grad.sum().item() == pytest.approx(edge_index[1].unique().numel() * grad[0].numel())


def test_a_hub_may_have_whole_chunks_of_no_weight(device):
    sources = torch.arange(1000, device=device)
    scores = torch.where((sources == 600) | (sources == 900), 0, -torch.inf)[:, None]
    graph = Graph(torch.stack([sources, 0 * sources]), (1000, 1))
    assert gat_attention(graph, sources.float()[:, None, None], scores, None).item() == 750


@each_score
@pytest.mark.parametrize("options", [{}, {"dropout": 0.5}, {"return_weights": True}])
def test_builds_no_message_for_each_edge(device, score, options):
    graph = Graph(torch.randint(50, (2, 5000), device=device), 50).prepare()
    inputs = operands(score, (50, 50), 4, 16, device=device)

    def step():
        out = call(score, graph, *inputs, **options)
        (out[0] if "return_weights" in options else out).sum().backward()

    assert peak_bytes(step, device) < 5000 * inputs[0][0].nbytes / (
        2 if "return_weights" in options else 4
    )


@each_score
def test_autocast_takes_mixed_operands(device, score):
    edge_index, _ = awkward_graph(device, hub=20)
    first, *rest = operands(score, (40, 40), 2, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = call(score, edge_index, first.bfloat16(), *rest)
    assert out.dtype == torch.bfloat16
    assert_near(out, tracked(call, score, edge_index, first, *rest))
    assert {g.dtype for g in torch.autograd.grad(out.sum(), rest)} == {torch.float32}


@each_score
def test_passes_opcheck(device, score):
    graph = Graph(awkward_graph(device, 6, 6, hub=2)[0], 6).prepare()
    inputs = operands(score, (6, 6), 2, 8, graph.num_edges, device=device)
    checked = opcheck_calls(lambda: call(score, graph, *inputs, dropout=0.5).sum().backward())
    assert checked == {"attention", "attention_backward"}


@pytest.mark.parametrize(
    ("score", "place", "value", "message"),
    [
        ("gat", 0, torch.ones(3, 8), r"value must have shape \[\*, \*, \*\]"),
        ("gat", 1, torch.ones(2, 2), r"score_src must have shape \[3, 2\]"),
        ("gat", 2, torch.ones(3, 1), r"score_dst must have shape \[\*, 2\]"),
        ("gat", 2, torch.ones(2, 2), r"score_dst\) has rows for \(3, 2\) nodes"),
        ("gat", 3, torch.ones(5, 2), r"score_edge must have shape \[2, 2\]"),
        ("gatv2", 1, torch.ones(3, 2, 4).double(), "x_dst must be torch.float32"),
        ("gatv2", 2, torch.ones(8), r"att must have shape \[2, 4\]"),
        ("gatv2", 3, torch.ones(3, 2, 4), r"edge_attr must have shape \[2, 2, 4\]"),
        ("dot", 1, torch.ones(3, 2, 5), r"key must have shape \[\*, 2, 4\]"),
        ("dot", 2, torch.ones(3, 2, 5), r"value must have shape \[3, 2, 4\]"),
        ("dot", 0, None, "query must be a tensor"),
        ("dot", "dropout", 1.5, "dropout must be a number in"),
        ("dot", "scale", "1", "scale must be a number"),
        ("gat", "negative_slope", None, "negative_slope must be a number"),
    ],
)
def test_bad_input(score, place, value, message):
    inputs, options = operands(score, (3, 3), 2, 4, 2, device="cpu"), {}
    (options if isinstance(place, str) else inputs)[place] = value
    with pytest.raises((ValueError, TypeError), match=message):
        call(score, Graph(torch.tensor([[0, 1], [1, 2]]), 3), *inputs, **options)
