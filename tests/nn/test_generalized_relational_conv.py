import copy
import pickle

import pytest
import torch

import gnnlayers
from gnnlayers import Graph
from gnnlayers.compat import nbfnet
from gnnlayers.nn import GeneralizedRelationalConv

import relational
from support import (
    assert_differentiable_twice,
    assert_near,
    awkward_graph,
    leaf,
    on_grid,
    peak_bytes,
    poison,
    tracked,
)

each_message = pytest.mark.parametrize("message", ["distmult", "transe", "rotate"])
each_aggregate = pytest.mark.parametrize("aggregate", ["sum", "mean", "max", "min", "pna"])


def make(device, *args, width=8, kind=GeneralizedRelationalConv, dtype=torch.float32, **options):
    """A layer whose plain relations, like `on_grid`, give exact messages."""
    layer = kind(width, 6, 5, 3, *args, **{"dependent": False, **options}).to(device, dtype)
    if isinstance(getattr(layer, "relation", None), torch.nn.Embedding):
        layer.relation.weight = torch.nn.Parameter(on_grid(5, width, device=device, dtype=dtype))
    return layer


def features(layer, edges, batch=2, nodes=40, values=on_grid):
    """Input, query, boundary and edge weights."""
    like, state = layer.linear.weight, (batch, nodes, layer.input_dim)
    shapes = state, (batch, 3), state, (edges,)
    return [values(*shape, device=like.device, dtype=like.dtype) for shape in shapes]


def results(call, layer, inputs, upstream):
    poison(upstream.device)
    out = call(layer, *inputs)
    leaves = [*inputs, *layer.parameters()]
    poison(upstream.device)
    return out, *torch.autograd.grad(out, leaves, upstream.to(out), materialize_grads=True)


def assert_follows_formula(layer, call, edges, inputs, keep=slice(None), slack=4):
    def formula(layer, input, query, boundary, weight):
        kept = edges[0][:, keep], edges[1][keep], weight[keep]
        return relational.conv(layer, input, query, boundary, *kept)

    dtype, exact = inputs[0].dtype, [t.detach().double().requires_grad_() for t in inputs]
    upstream = torch.randn(*inputs[0].shape[:2], layer.output_dim).to(inputs[0])
    twin = copy.deepcopy(layer).double()
    if torch.is_tensor(getattr(layer, "relation", None)):
        twin.relation = layer.relation.double()
    expected = tracked(results, formula, twin, exact, upstream)
    for actual, right in zip(results(call, layer, inputs, upstream), expected, strict=True):
        assert actual.dtype == dtype
        assert_near(actual, right, slack=slack)


def on(*graph):
    return lambda layer, *t: layer(*t[:3], *graph, edge_weight=t[3])


@each_message
@each_aggregate
@pytest.mark.parametrize(("batch", "width"), [(2, 6), (7, 32)])  # PNA's two ways to its product
def test_matches_the_formula(device, dtype, message, aggregate, batch, width):
    layer = make(device, message, aggregate, activation=None, width=width, dtype=dtype)
    edges = awkward_graph(device, hub=300)
    inputs = features(layer, len(edges[1]), batch)
    inputs[3].data.abs_()  # or many variances would be negative
    assert_follows_formula(layer, on(*edges, (40, 40)), edges, inputs)


@each_message
@each_aggregate
def test_a_masked_graph_is_the_graph_without_those_edges(device, route, message, aggregate):
    layer, edges = make(device, message, aggregate, True), awkward_graph(device, hub=300)
    keep = (torch.rand(len(edges[1]), device=device) < 0.7) & (edges[0][1] != 3)
    graph, inputs = Graph(edges[0], 40, edges[1], 5), features(layer, len(keep), 7)
    layer(*inputs[:3], graph)  # what it keeps for the whole graph must not serve the masked one
    assert_follows_formula(layer, on(graph.masked(keep)), edges, inputs, keep)


@pytest.mark.parametrize("aggregate", ["sum", "pna"])
@pytest.mark.parametrize("relations", ["dependent", "projected", "both"])
@pytest.mark.parametrize("activation", ["relu", "gelu", torch.nn.Tanh()])
def test_relations_norm_and_activation(device, aggregate, relations, activation):
    options = {"dependent": relations != "projected", "project_relations": relations != "dependent"}
    layer = make(device, "distmult", aggregate, True, activation, dtype=torch.float64, **options)
    torch.nn.init.normal_(layer.layer_norm.weight)
    torch.nn.init.normal_(layer.layer_norm.bias)
    for count in (5, 9) if relations == "projected" else (5,):
        if relations == "projected":
            layer.relation = torch.randn(2, count, 8, device=device, dtype=torch.float64)
        edges = awkward_graph(device, relations=count, hub=20)
        inputs = features(layer, len(edges[1]), values=leaf)
        assert_follows_formula(layer, on(*edges), edges, inputs, slack=1000)


@each_message
@pytest.mark.parametrize("aggregate", ["mean", "pna"])
def test_directions(device, message, aggregate):
    edge_index, edge_type = awkward_graph(device, hub=20)
    ours = make(device, message, aggregate, flow="target_to_source")
    theirs = make(device, message, aggregate, kind=nbfnet.GeneralizedRelationalConv)
    for layer, reverse in ((ours, True), (theirs, message != "rotate")):
        inputs = features(layer, len(edge_type))
        edges = edge_index.flip(0) if reverse else edge_index, edge_type
        assert_follows_formula(layer, on(edge_index, edge_type), edges, inputs)
        with torch.no_grad():
            unweighted = layer(*inputs[:3], edge_index, edge_type, (40, 40))
        ones = torch.ones_like(inputs[3]).requires_grad_()
        assert torch.equal(unweighted, layer(*inputs[:3], edge_index, edge_type, (40, 40), ones))


@pytest.mark.parametrize("kind", [GeneralizedRelationalConv, nbfnet.GeneralizedRelationalConv])
def test_the_state_dict_is_the_originals(kind):
    def shapes(**options):
        state = kind(4, 6, 5, 3, **options).state_dict()
        return [(name, *value.shape) for name, value in state.items() if "bias" not in name]

    assert shapes(layer_norm=True) == [
        ("layer_norm.weight", 6),
        ("linear.weight", 6, 52),
        ("relation_linear.weight", 20, 3),
    ]
    assert shapes(aggregate_func="sum", dependent=False) == [
        ("linear.weight", 6, 8),
        ("relation.weight", 5, 4),
    ]
    assert shapes(project_relations=True)[1:] == [
        ("relation_projection.0.weight", 4, 4),
        ("relation_projection.2.weight", 4, 4),
    ]


@each_message
@each_aggregate
def test_has_second_derivatives(device, message, aggregate):
    layer = make(device, message, aggregate, True, width=2, dtype=torch.float64, dependent=True)
    edges = awkward_graph(device, 6, 6, hub=2)
    inputs = features(layer, len(edges[1]), 6, 6, leaf)
    inputs[3].data.uniform_(0.5, 1)
    assert_differentiable_twice(lambda *t: on(*edges)(layer, *t), *inputs)


@each_aggregate
def test_the_input_may_be_the_boundary_and_lie_nodes_first(device, aggregate):
    layer, edges = make(device, "distmult", aggregate), awkward_graph(device, hub=20)
    state = on_grid(40, 3, 8, device=device)
    given = state.transpose(0, 1), None, state.transpose(0, 1), *edges
    (expected,) = tracked(lambda: torch.autograd.grad(relational.conv(layer, *given).sum(), state))
    for create_graph in (False, True):
        (grad,) = torch.autograd.grad(layer(*given).sum(), state, create_graph=create_graph)
        assert_near(grad, expected, slack=20)


@each_aggregate
@pytest.mark.parametrize(("batch", "nodes"), [(2, 3), (20, 3), (0, 3), (2, 0)])
def test_a_graph_without_edges_gives_finite_values(device, aggregate, batch, nodes):
    layer = make(device, "distmult", aggregate, True, dependent=True)
    none = torch.zeros(2, 0, dtype=torch.long, device=device)
    upstream = torch.ones(batch, nodes, 6, device=device)
    for result in results(on(none, none[0]), layer, features(layer, 0, batch, nodes), upstream):
        assert result.isfinite().all()


@each_message
def test_pna_builds_neither_messages_nor_the_wide_input(device, message):
    layer = make(device, message, "pna", True, width=16)
    edges = awkward_graph(device, 200, 200, hub=5000)
    graph, inputs = Graph(edges[0], 200, edges[1], 5), features(layer, len(edges[1]), 8, 200)
    graph.prepare()
    sizes = [0]

    def step():
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t.detach(), lambda t: t
        ):
            on(graph)(layer, *inputs).sum().backward()

    assert peak_bytes(step, device) < graph.num_edges * inputs[0][:, 0].nbytes / 2
    assert max(sizes) == 5 * inputs[0].numel()


@pytest.mark.parametrize("aggregate", ["sum", "pna"])
@pytest.mark.parametrize("batch", [2, 7])
def test_autocast(device, aggregate, batch):
    layer, edges = make(device, "distmult", aggregate, dependent=True), awkward_graph(device, hub=9)
    inputs = features(layer, len(edges[1]), batch)
    with torch.autocast(device, torch.bfloat16):
        out = on(*edges)(layer, *inputs)
    assert_near(out, tracked(on(*edges), layer, *inputs), torch.bfloat16)
    grads = torch.autograd.grad(out.sum(), [*inputs, *layer.parameters()])
    assert {tensor.dtype for tensor in (out, *grads)} == {torch.float32}


@pytest.mark.parametrize("aggregate", ["sum", "pna"])
@pytest.mark.filterwarnings("ignore::gnnlayers.FallbackWarning")
def test_hooked_children_are_called(device, aggregate):
    layer, edges = make(device, "distmult", aggregate, True), awkward_graph(device, hub=20)
    layer.layer_norm.register_forward_hook(lambda module, args, out: 2 * out)
    assert_follows_formula(layer, on(*edges), edges, features(layer, len(edges[1])))
    layer.linear.register_forward_pre_hook(lambda module, args: args[0].flip(-1))
    with gnnlayers.strict(aggregate == "sum"):
        assert_follows_formula(layer, on(*edges), edges, features(layer, len(edges[1])))


def test_a_wide_output_goes_to_torchs_norm(device):
    layer = GeneralizedRelationalConv(4, 130, 5, 3, "transe", "mean", True).to(device)
    edges = awkward_graph(device, hub=20)
    assert_follows_formula(layer, on(*edges), edges, features(layer, len(edges[1])))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("aggregate", ["mean", "pna"])
@pytest.mark.parametrize("prepared", [False, True])
def test_compiles_whole(device, aggregate, prepared):
    layer = make(device, "distmult", aggregate, True)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for nodes in (40, 57):
        edges = awkward_graph(device, nodes, nodes, hub=nodes)
        graph = [Graph(edges[0], nodes, edges[1], 5).prepare()] if prepared else edges
        inputs = features(layer, len(edges[1]), 7, nodes)
        assert_follows_formula(layer, lambda _, *t, g=graph: on(*g)(compiled, *t), edges, inputs)


def test_copies_after_a_call(device):
    layer, edges = make(device, layer_norm=True), awkward_graph(device, hub=5)
    inputs = features(layer, len(edges[1]))
    expected = on(*edges)(layer, *inputs)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(on(*edges)(twin, *inputs), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"message_func": "complex"},
        {"aggregate_func": "std"},
        {"activation": "nothing"},
        {"flow": "both"},
        {"input_dim": 3, "message_func": "rotate"},
    ],
)
def test_bad_options(options):
    sizes = {"input_dim": 4, "output_dim": 4, "num_relation": 2, "query_input_dim": 4}
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        GeneralizedRelationalConv(**sizes | options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(3, 4)}, r"input must have shape \[\*, \*, 4\]"),
        ({"input": torch.ones(2, 3, 4).double()}, "input must be torch.float32"),
        ({"query": torch.ones(1, 5)}, r"query must have shape \[2, 5\]"),
        ({"boundary": torch.ones(2, 2, 4)}, r"boundary must have shape \[2, 3, 4\]"),
        ({"edge_index": torch.tensor([[0], [3]])}, r"edge_index\[1\] must lie in \[0, 3\)"),
        ({"edge_type": torch.tensor([2])}, r"edge_type must lie in \[0, 2\)"),
        ({"edge_type": None}, "edge_type is missing"),
        ({"size": (3, 4)}, r"size must be \(3, 3\)"),
        ({"edge_weight": torch.ones(2)}, r"edge_weight must have shape \[1\]"),
    ],
)
def test_bad_input(change, message):
    state = torch.ones(2, 3, 4)
    given = {"input": state, "query": torch.ones(2, 5), "boundary": state}
    given |= {"edge_index": torch.tensor([[0], [1]]), "edge_type": torch.tensor([1])}
    with pytest.raises(ValueError, match=message):
        GeneralizedRelationalConv(4, 4, 2, 5)(**given | change)


def test_projected_relations_must_be_set():
    layer, state = (
        GeneralizedRelationalConv(4, 4, 2, 5, project_relations=True),
        torch.ones(2, 3, 4),
    )
    with pytest.raises(ValueError, match="relation is missing"):
        layer(state, torch.ones(2, 5), state, torch.tensor([[0], [1]]), torch.tensor([1]))
