"""Every op with tensors in any form, edited in place, and under PyTorch's tracers and transforms.

Each is held to its own result on plain tensors, which the op's file holds to a formula.
"""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import gnnlayers
from gnnlayers import Graph, nn, ops
from gnnlayers.compat import nbfnet

from forms import FALL_BACK, FORMS, plain
from support import ptr_of, through_onnx

pytestmark = pytest.mark.filterwarnings(
    "ignore::gnnlayers.FallbackWarning",
    "ignore::torch.jit.TracerWarning",
    "ignore::DeprecationWarning",
    "ignore:(Sparse|There is a performance|Using a non-tuple|You are using the legacy)",
)


def heads(rows):
    return rows.unflatten(1, (2, 2))


def types(edges):
    return (edges[0] + edges[1]) % 3


def matrices(e):
    return e[:12].reshape(3, 4, 4)


def three_runs(edges):
    return torch.cat(
        [edges.new_zeros(1), edges[0, :2].cumsum(0), torch.ones_like(edges[0]).sum()[None]]
    )


def bellman_ford(like):
    torch.manual_seed(0)
    conv = nn.GeneralizedRelationalConv(4, 4, 3, 4, layer_norm=True).to(like)
    conv.requires_grad_(False)
    return lambda x, e, edges: conv(x[None], e[:1], x[None].cos(), edges, types(edges))


# Of x [nodes, 4], e [edges, 4] and `edge_index`.
CALLS = {
    "gspmm mean": lambda x, e, g: ops.gspmm(g, "add", "mean", x, e),
    "gspmm max": lambda x, e, g: ops.gspmm(g, "add", "max", x, e),
    "gspmm min": lambda x, e, g: ops.gspmm(g, "copy_rhs", "min", None, e),
    "segment_reduce": lambda x, e, g: ops.segment_reduce("max", e, three_runs(g)),
    "scatter_add": lambda x, e, g: ops.scatter_add(e, g[1], x.shape[0]),
    "scatter max": lambda x, e, g: ops.scatter_max(e.T, g[1], dim_size=x.shape[0])[0],
    "scatter_logsumexp": lambda x, e, g: ops.scatter_logsumexp(e, g[1], 0, None, x.shape[0]),
    "segment_csr": lambda x, e, g: ops.segment_csr(e, three_runs(g), reduce="mean"),
    "edge_softmax": lambda x, e, g: ops.edge_softmax(g, e),
    "softmax_csr": lambda x, e, g: ops.softmax_csr(e, three_runs(g)),
    "sampled_sub": lambda x, e, g: ops.sampled_sub(x, e, g[0]),
    # These save their factors, as torch's own products do.
    "gspmm mul": lambda x, e, g: ops.gspmm(g, "mul", "sum", x, e),
    "gsddmm": lambda x, e, g: ops.gsddmm(g, "dot", x, e, "v", "e"),
    "sampled_mul": lambda x, e, g: ops.sampled_mul(x, x, g[0], g[1]),
    "rspmm": lambda x, e, g: ops.rspmm(g, e[:3], x, e[:, 0], sum="max", edge_type=types(g)),
    "gat_attention": lambda x, e, g: ops.gat_attention(g, heads(x), x[:, :2], x[:, 2:]),
    "gatv2_attention": lambda x, e, g: ops.gatv2_attention(g, heads(x), heads(x), heads(e)[0]),
    "dot_attention": lambda x, e, g: ops.dot_attention(g, *[heads(x)] * 3, edge_attr=heads(e)),
    "segment_matmul": lambda x, e, g: ops.segment_matmul(e, three_runs(g), matrices(e)),
    "gather_mm": lambda x, e, g: ops.gather_mm(e, matrices(e), idx_b=types(g)),
    "grouped_matmul": lambda x, e, g: ops.grouped_matmul([x], [e[:4]], [e[5]])[0],
    "GeneralizedRelationalConv": None,
}
EDITABLE = list(CALLS)[: list(CALLS).index("gspmm mul")]
# Their results' sizes depend on the values.
DYNAMIC = {
    "csrmm": lambda x, e, g: ops.csrmm(g, e[:, 0], g, e[:, 1])[1],
    "csrsum": lambda x, e, g: ops.csrsum([g, g.flip(0)], [e[:, 0], e[:, 1]])[1],
    "csrmask": lambda x, e, g: ops.csrmask(g, e[:, 0], g.flip(0)),
}
each_call = pytest.mark.parametrize("name", CALLS)
each_op = pytest.mark.parametrize("name", [*CALLS, *DYNAMIC])


def inputs(device, seed=0, nodes=7, dtype=torch.float64):
    torch.manual_seed(seed)
    edges = torch.randint(nodes, (2, 4 * nodes))
    edges[:, -1] = nodes - 1
    return [torch.randn(rows, 4, dtype=dtype).to(device) for rows in (nodes, 4 * nodes)] + [
        edges.to(device)
    ]


def call_of(name, like):
    return (CALLS | DYNAMIC)[name] or bellman_ford(like)


def upstream(out):
    return torch.arange(out.numel(), dtype=out.dtype, device=out.device).sin().view(out.shape)


def results(call, x, e, edges, form="plain"):
    leaves = x.detach().requires_grad_(), e.detach().requires_grad_()
    out = call(*leaves, edges)
    grads = torch.autograd.grad(out, leaves, FORMS[form](upstream(out)), materialize_grads=True)
    return [plain(tensor) for tensor in (out, *grads)]


@each_op
@pytest.mark.parametrize("form", [form for form in FORMS if form != "plain"])
def test_any_form_of_an_operand_a_gradient_and_an_index(device, name, form):
    x, e, edges = given = inputs(device)
    call, change = call_of(name, given[0]), FORMS[form]
    ends_in_kernel = {*EDITABLE, "segment_matmul"} - {"scatter max", "scatter_logsumexp"}
    if form == "sparse" and name not in ends_in_kernel:
        pytest.skip("it may end in an op of torch's that takes no sparse gradient")
    with gnnlayers.strict(form not in FALL_BACK):
        out = call(x.requires_grad_(), e.requires_grad_(), edges)
        right = torch.autograd.grad(
            out, [x, e], plain(change(upstream(out))), materialize_grads=True
        )
        torch.testing.assert_close(results(call, *given, form)[1:], list(right))
        if form == "sparse":
            return  # an op says that an operand must be dense
        changed = [change(x.detach()), change(e.detach())]
        expected = results(call, *map(plain, changed), edges)
        torch.testing.assert_close(results(call, *changed, edges), expected)
    if form not in ("conjugated", "expanded"):
        changed = change(edges)
        torch.testing.assert_close(
            results(call, x, e, changed), results(call, x, e, plain(changed))
        )


@pytest.mark.parametrize("form", ["negated", "zero"])
def test_any_form_beside_a_sparse_matrix(device, form):
    matrix = torch.randn(7, 7, device=device).relu()
    x = FORMS[form](torch.randn(7, 4, device=device))
    torch.testing.assert_close(ops.sparse_matmul(matrix.to_sparse_csr(), x), matrix @ plain(x))


def test_freed_memory_is_an_error(device):
    x, _, edges = inputs(device)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        ops.gspmm(edges, "copy_lhs", "sum", x, None)


@each_op
@pytest.mark.parametrize("twice", [False, True])
def test_a_result_and_what_is_no_factor_may_be_edited(device, name, twice):
    given, found = inputs(device), []
    call, leaves = call_of(name, given[0]), [t.requires_grad_() for t in given[:2]]
    for in_place in (False, True):
        copies = [tensor.clone() for tensor in given]
        out = call(*copies)
        out = out.mul_(-3) if in_place else out * -3
        for tensor in copies if name in EDITABLE else copies[2:]:
            tensor.mul_(0) if in_place else None
        grads = torch.autograd.grad(
            out.sin().sum(), leaves, create_graph=twice, materialize_grads=True
        )
        if twice:
            total = sum(grad.square().sum() for grad in grads)
            grads = torch.autograd.grad(total, leaves, materialize_grads=True)
        found.append(grads)
    torch.testing.assert_close(*found)


@each_op
def test_batched_gradients(device, name):
    x, e, edges = inputs(device)
    call, jacobian = call_of(name, x), torch.autograd.functional.jacobian
    expected = jacobian(lambda *t: call(*t, edges), (x, e))
    with gnnlayers.strict(False):
        actual = jacobian(lambda *t: call(*t, edges), (x, e), vectorize=True)
    torch.testing.assert_close(actual, expected)


@each_call
def test_vmap_over_graphs(device, name):
    samples = inputs(device), inputs(device, 1)
    call = call_of(name, samples[0][0])
    expected = torch.stack([call(*sample) for sample in samples])
    with gnnlayers.strict(False):
        actual = torch.vmap(call)(*map(torch.stack, zip(*samples, strict=True)))
    torch.testing.assert_close(actual, expected)


@pytest.mark.usefixtures("lenient")
def test_vmap_checks_every_graph(device):
    x, _, edges = inputs(device)
    with pytest.raises(IndexError, match=r"edge_index\[0\] must lie in \[0, 7\), got 7"):
        torch.vmap(lambda g: ops.gspmm(g, "copy_lhs", "sum", x, None))(
            torch.stack([edges, edges + 1])
        )


@each_call
def test_a_jit_trace_holds_only_torchs_ops_and_takes_a_larger_graph(device, name):
    given, other = inputs(device), inputs(device, 1, 10)
    call = call_of(name, given[0])
    with gnnlayers.strict(False):
        traced = torch.jit.trace(call, given, check_trace=False)
    assert "gnnlayers::" not in str(traced.graph)
    torch.testing.assert_close(results(traced, *other), results(call, *other))


class Calling(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x, e, edges):
        return self.call(x, e, edges)


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [*[(name, False) for name in CALLS], ("gspmm max", True), ("segment_matmul", True)],
)
def test_an_onnx_export_takes_another_graph(name, dynamo):
    if name == "scatter max" and torch.__version__ < "2.9":
        pytest.skip("that exporter infers a wrong shape for scatter_reduce")
    given, other = (inputs("cpu", seed, dtype=torch.float32) for seed in (0, 1))
    model = Calling(call_of(name, given[0])).eval()
    with gnnlayers.strict(False):
        (out,) = through_onnx(model, ["x", "e", "edges"], given, other, dynamo)
    torch.testing.assert_close(out, model(*other))


@pytest.mark.parametrize("name", DYNAMIC)
@pytest.mark.parametrize("prepared", [False, True])
def test_products_of_graphs_export(device, name, prepared):
    x, e, edges = inputs(device)
    a, b = (Graph(ends, 7) for ends in (edges, edges.flip(0)))
    a, b = (a.prepare(), b.prepare()) if prepared else (a, b)
    call = {
        "csrmm": lambda x, e, _: ops.csrmm(a, e[:, 0], b, e[:, 1])[1],
        "csrsum": lambda x, e, _: ops.csrsum([a, b], [e[:, 0], e[:, 1]])[1],
        "csrmask": lambda x, e, _: ops.csrmask(a, e[:, 0], b),
    }[name]
    program = torch.export.export(Calling(call), (x, e, edges)).module()
    torch.testing.assert_close(program(x, e.cos(), edges), call(x, e.cos(), edges))


def flops(call, *given):
    with FlopCounterMode(display=False) as counter:
        found = results(call, *given)
    return counter.get_total_flops(), found


@each_op
def test_counting_flops_changes_nothing(device, name):
    given = inputs(device)
    call = call_of(name, given[0])
    torch.testing.assert_close(flops(call, *given)[1], results(call, *given))


@pytest.mark.parametrize("name", ["segment_matmul", "gather_mm", "grouped_matmul"])
def test_a_typed_product_counts_as_a_plain_one(device, name):
    def plainly(x, e, _):
        return (x if name == "grouped_matmul" else e) @ e[:4]

    assert flops(CALLS[name], *inputs(device))[0] == flops(plainly, *inputs(device))[0] > 0


def test_sum_and_add_mean_the_same(device):
    x, e, edges = inputs(device)
    matrix, cube = x[:, :1].expand(7, 7).to_sparse(), x[:, :1, None].expand(7, 7, 3).to_sparse()

    def layer(word):
        torch.manual_seed(0)
        conv = nn.GeneralizedRelationalConv(4, 4, 3, 4, aggregate_func=word).to(device, x.dtype)
        return conv(x[None], x[:1], x[None], edges, types(edges))

    for call in (
        lambda word: ops.gspmm(edges, word, word, x, e),
        lambda word: ops.gsddmm(edges, word, x, x),
        lambda word: ops.segment_reduce(word, x, ptr_of([3, 4])),
        lambda word: ops.rspmm(edges, e[:3], x, sum=word, mul=word, edge_type=types(edges)),
        lambda word: ops.generalized_spmm(matrix, x, word, word),
        lambda word: ops.generalized_rspmm(cube, e[:3], x, word, word),
        lambda word: nbfnet.generalized_rspmm(edges, types(edges), None, e[:3], x, word, word),
        layer,
    ):
        assert torch.equal(call("sum"), call("add"))
