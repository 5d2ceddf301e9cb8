"""GIN, GINE and PNA beside the same networks of stock PyG layers, in float64."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.data import Batch, Data
from torch_geometric.utils import degree

from gnnlayers.models import GIN, GINE, PNA

from support import needs_cuda, no_syncs

WIDTH = 6
KINDS = {"integers": [3, 2], "many integers": [40, 40], "floats": 4, "none": 0}


def features(kind, rows):
    if isinstance(kind, list):
        return torch.stack([torch.randint(count, (rows,)) for count in kind], 1)
    return torch.randn(rows, kind) if kind else None


def batch_of(kind, device):
    """With repeated edges and categories, which tie; an edgeless graph; and an empty one last."""
    graphs = []
    for nodes, edges in (9, 30), (1, 0), (5, 7), (0, 0):
        index, attributes = torch.randint(nodes or 1, (2, edges)), features(kind, edges)
        graphs.append(Data(features(kind, nodes), index, attributes, num_nodes=nodes))
    return Batch.from_data_list(graphs).to(device)


def encoded(encoder, kind, values, rows):
    if isinstance(kind, list):
        tables = encoder.table.weight.split(kind)
        return sum(table[column] for table, column in zip(tables, values.T, strict=True))
    return encoder.linear(values.double()) if kind else encoder.weight.repeat(rows, 1)


def stock_gin(conv, x, edge_index, edge_attr):
    stock = (pyg.GINConv if edge_attr is None else pyg.GINEConv)(copy.deepcopy(conv.nn))
    arguments = (x, edge_index) if edge_attr is None else (x, edge_index, edge_attr)
    return functional_call(stock, dict(conv.named_parameters()), arguments)


def stock_pna(conv, x, edge_index, edge_attr):
    """Ours has no two linear maps in a row, so two of PyG's are identities."""
    stock = pyg.PNAConv(
        WIDTH,
        WIDTH,
        ["mean", "min", "max", "std"],
        ["identity", "amplification", "attenuation"],
        degree(edge_index[1], len(x), torch.long).bincount(),
        None if edge_attr is None else WIDTH,
    ).to(x)
    before = [conv.own, conv.neighbor] + ([] if edge_attr is None else [conv.edge])
    weights = {
        "pre_nns.0.0.weight": torch.cat([linear.weight for linear in before], 1),
        "pre_nns.0.0.bias": conv.own.bias,
        "post_nns.0.0.weight": torch.cat([conv.root.weight, *conv.update.weight.chunk(3)], 1),
        "post_nns.0.0.bias": conv.root.bias,
    }
    for name in ["lin"] + ([] if edge_attr is None else ["edge_encoder"]):
        weights[f"{name}.weight"] = torch.eye(WIDTH).to(x)
        weights[f"{name}.bias"] = x.new_zeros(WIDTH)
    return functional_call(stock, weights, (x, edge_index, edge_attr))


def by_pyg(model, kind, batch):
    x, edge_attr = encoded(model.node_encoder, kind, batch.x, batch.num_nodes), None
    if getattr(model, "edge_encoder", None) is not None:
        edge_attr = encoded(model.edge_encoder, kind, batch.edge_attr, batch.num_edges)
    layer = stock_pna if isinstance(model, PNA) else stock_gin
    for conv, norm in zip(model.convs, model.norms, strict=True):
        x = x + norm(layer(conv, x, batch.edge_index, edge_attr)).relu()
    pool = getattr(pyg, f"global_{model.pooling.replace('sum', 'add')}_pool")
    return model.head(pool(x, batch.batch, batch.num_graphs))


def build(name, kind, batch, **options):
    if name == "GIN":
        return GIN(kind, WIDTH, 3, num_layers=2, **options)
    if name == "GINE":
        return GINE(kind, WIDTH, 3, kind, num_layers=2, **options)
    mean_log = degree(batch.edge_index[1], batch.num_nodes).log1p().mean().item()
    return PNA(kind, WIDTH, 3, kind, mean_log, num_layers=2, **options)


@pytest.mark.parametrize(
    ("kind", "pooling"), list(zip(KINDS, ["sum", "mean", "max", "sum"], strict=True))
)
@pytest.mark.parametrize("name", ["GIN", "GINE", "PNA"])
def test_values_and_gradients_are_those_of_pyg_layers(device, name, kind, pooling):
    batch = batch_of(KINDS[kind], device)
    model = build(name, KINDS[kind], batch, pooling=pooling).to(device, torch.float64)
    actual, expected = model(batch), by_pyg(model, KINDS[kind], batch)
    assert actual.shape == (4, 3)
    # PyG keeps the mean of the degrees' logarithms in float32.
    close = {"rtol": 1e-5, "atol": 1e-5} if name == "PNA" else {}
    torch.testing.assert_close(actual, expected, **close)
    upstream, parameters = torch.randn_like(actual), list(model.parameters())
    grads = [torch.autograd.grad(out, parameters, upstream) for out in (actual, expected)]
    torch.testing.assert_close(*grads, **close)


def test_pna_makes_no_vector_for_each_edge(device):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            for tensor in out if isinstance(out, tuple | list) else [out]:
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    self.largest = max(self.largest, tensor.numel())
            return out

    edges = 5000
    graph = Data(torch.randint(3, (20,)), torch.randint(20, (2, edges)), torch.randint(4, (edges,)))
    model, batch = PNA([3], WIDTH, 1, [4], 5.0).to(device), Batch.from_data_list([graph]).to(device)
    with Sizes() as sizes:
        model(batch).sum().backward()
    assert 20 * WIDTH <= sizes.largest < edges


@needs_cuda
@pytest.mark.parametrize("name", ["GIN", "GINE", "PNA"])
def test_a_step_on_checked_edges_never_syncs(name):
    batch = batch_of(KINDS["floats"], "cuda")
    model = build(name, KINDS["floats"], batch).cuda()
    model(batch).sum().backward()  # checks the edges
    with no_syncs():
        model(batch).sum().backward()


@pytest.mark.parametrize("name", ["GIN", "GINE", "PNA"])
def test_autocast_stays_near_and_a_single_node_trains(device, name):
    batch = batch_of([3, 2], device)
    model = build(name, [3, 2], batch, pooling="mean").to(device).eval()
    with torch.autocast(device, torch.bfloat16):
        rounded = model(batch)
    torch.testing.assert_close(rounded.float(), model(batch), rtol=0.05, atol=0.05)
    assert model.train()(Batch.from_data_list([batch[1]])).isfinite().all()


def test_bad_arguments():
    batch = batch_of([3, 2], "cpu")
    for make, message in [
        (lambda: GIN([], 4, 1), "in_channels must be a width"),
        (lambda: GINE(3, 4, 1, -1), "edge_channels must be a width"),
        (lambda: GIN(3, 4, 1, num_layers=0), "num_layers must"),
        (lambda: GIN(3, 4, 1, pooling="min"), "pooling"),
        (lambda: PNA(3, 4, 1, 0, 0.0), "mean_log_degree must"),
        (lambda: GIN(2, 4, 1)(batch), r"x must be floats of shape \[rows, 2\]"),
        (lambda: GINE([3, 2], 4, 1, [3])(batch), "edge_attr must be integers"),
        (lambda: GIN([3, 2], 4, 1)(batch[0]), "batch must be a PyG Batch"),
        (lambda: PNA([3, 2], 4, 1, [2, 2], 1.0)(batch), "edge_type must lie in"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
    with pytest.raises(IndexError):  # and not the next column's first embedding
        GIN([2, 2], 4, 1)(batch)
