"""Graphs in the forms that PyG's users hold them in."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data
from torch_geometric.utils import coalesce, to_torch_coo_tensor, to_torch_csr_tensor

from gnnlayers import accelerate, nn

from layers import CONVS, TYPED, Inputs, each_conv, inputs, ours, pygs
from stock import assert_same, both, double, results
from support import assert_near, awkward_graph

pytestmark = pytest.mark.filterwarnings("ignore:(Sparse|Converting sparse)")

each_layout = pytest.mark.parametrize("build", [to_torch_csr_tensor, to_torch_coo_tensor])
FORMS = {
    "int32": lambda edges: edges.int(),
    "columns first": lambda edges: edges.T.contiguous().T,
    "EdgeIndex": EdgeIndex,
    "sized EdgeIndex": lambda edges: EdgeIndex(edges.int(), sparse_size=(40, 40)),
}


def distinct_edges(device, sources=40, targets=40):
    """In the order of a matrix's entries."""
    return coalesce(awkward_graph(device, sources, targets, hub=9)[0], sort_by_row=False)


def adjacency(build, edge_index, values, size=(40, 40)):
    return build(edge_index.flip(0), values, size[::-1], is_coalesced=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", [*CONVS, "GeneralizedRelationalConv"])
def test_any_kind_of_edge_index(device, name, form):
    model, given = ours(name, device), inputs(device)
    changed = given._replace(edges=FORMS[form](given.edges), edge_type=given.edge_type.int())
    assert_same(results(model, *changed), results(model, *given))


@each_conv
def test_a_batch_of_small_graphs(device, name):
    parts = [inputs(device, nodes, 1) for nodes in [3, 9, 4] * 10]
    fields = ["x", "edge_index", "edge_type", "edge_attr", "node_type"]
    batch = Batch.from_data_list([Data(**dict(zip(fields, p, strict=True))) for p in parts])
    given = [batch[field] for field in fields]
    assert_same(results(ours(name, device), *given), results(pygs(name, device), *given))


@pytest.mark.parametrize("name", ["GCNConv", "GATConv", "GATv2Conv", "TransformerConv"])
def test_sparse_features(device, name):
    model, given = ours(name, device), inputs(device)
    x = given.x.detach().relu()
    assert_same(results(model, x.to_sparse(), *given[1:]), results(model, x, *given[1:]))


@pytest.mark.parametrize("wrap", [torch.clone, EdgeIndex])
@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GIN", "GAT"])
def test_trim_to_layer(device, name, wrap):
    hops = [
        torch.stack([torch.arange(n, 3 * n - 2), torch.arange(2 * n - 2) // 2]) for n in (2, 4, 10)
    ]
    trim = {"num_sampled_nodes_per_hop": [2, 2, 6, 18], "num_sampled_edges_per_hop": [2, 6, 18]}
    x, edge_index = double(28, 8, device=device), wrap(torch.cat(hops, 1).to(device))
    model = getattr(pyg, name)(8, 8, 3).to(device, torch.float64)
    expected = results(model, x, edge_index, **trim)
    assert len(expected[0]) == 4
    assert_same(results(accelerate(model), x, edge_index, **trim), expected)


@each_layout
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in CONVS if name not in TYPED],
        *[("GCNConv", {key: key != "normalize"}) for key in ("improved", "cached", "normalize")],
        ("GCNConv", {"add_self_loops": False}),
        *[(name, {"aggr": aggr}) for name in CONVS[:3] for aggr in ("mean", "sum")],
    ],
    ids=str,
)
def test_a_sparse_matrix_means_what_it_does_in_pyg(device, build, name, options):
    edge_index = distinct_edges(device)
    count = edge_index.shape[1]
    adj_t = adjacency(build, edge_index, torch.rand(count).to(device, torch.float64) + 0.5)
    given = Inputs(double(40, 8, device=device), adj_t, None, double(count, 8, device=device), None)
    model, stock = ours(name, device, **options), pygs(name, device, **options)
    for _ in range(2):
        assert_same(results(model, *given), results(stock, *given))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_a_bipartite_matrixs_values_are_edge_weights(device, layout, aggr):
    edge_index = distinct_edges(device, 40, 30)
    conv, x = both("SAGEConv", device, 8, 4, aggr)[0], double(40, 8, device=device)
    values, weight = (double(edge_index.shape[1], device=device) for _ in range(2))
    adj_t = adjacency(to_torch_coo_tensor, edge_index, values.detach(), (40, 30))
    adj_t = adj_t.to_sparse(layout=layout).requires_grad_(layout != torch.sparse_csc)
    out = conv((x, None), adj_t, edge_weight=weight)
    expected = conv((x, None), edge_index, (40, 30), edge_weight=values * weight)
    assert_near(out, expected)
    if adj_t.requires_grad:
        (grad,) = torch.autograd.grad(out.square().sum(), adj_t)
        assert_near(grad.values(), torch.autograd.grad(expected.square().sum(), values)[0])


@each_layout
@pytest.mark.parametrize(
    ("name", "options"),
    [("GATConv", {}), ("GATv2Conv", {"add_self_loops": False}), ("TransformerConv", {})],
)
def test_attention_on_a_matrix(device, build, name, options):
    edge_index, x, found = distinct_edges(device), double(40, 8, device=device), []
    values = double(edge_index.shape[1], 3, device=device).detach()
    features, plain = (adjacency(build, edge_index, v) for v in (values, values[:, 0].clone()))
    pair = both(name, device, 8, 4, heads=2, edge_dim=3, **options)
    assert_same(*(results(conv, x, features) for conv in pair))
    for conv in both(name, device, 8, 4, heads=2, **options):
        out, (matrix, weights) = conv(x, plain, return_attention_weights=True)
        assert matrix.layout == plain.layout
        found.append([out, matrix.detach().to_dense(), weights])
    assert_same(*found)


@pytest.mark.parametrize("name", TYPED)
def test_a_matrixs_integers_are_edge_types(device, name):
    edge_index = distinct_edges(device)
    types = torch.randint(5, edge_index.shape[1:]).to(device)
    given = Inputs(double(40, 8, device=device), edge_index, types, None, None)
    expected = results(pygs(name, device), *given)
    for values, edge_type in ((types, None), (types.double(), types)):
        adj_t = adjacency(to_torch_csr_tensor, edge_index, values)
        changed = given._replace(edges=adj_t, edge_type=edge_type)
        assert_same(results(ours(name, device), *changed), expected)


@pytest.mark.parametrize(
    ("options", "adj_t", "message"),
    [
        ({"flow": "target_to_source"}, torch.eye(3).to_sparse(), "cannot be sparse under flow"),
        ({}, torch.ones(3, 3, 2).to_sparse(2), "one weight an entry"),
        ({}, torch.ones(3, 3, 2).to_sparse(), "two sparse axes"),
        ({}, torch.eye(4).to_sparse(), "x has 3 nodes at end 0, but edge_index has 4"),
    ],
)
def test_bad_matrices(options, adj_t, message):
    with pytest.raises(ValueError, match=message):
        nn.SAGEConv(8, 4, **options)(torch.ones(3, 8), adj_t)
