"""Every layer behind one `forward`, for tests of what all of them must do."""

from typing import NamedTuple

import pytest
import torch
import torch_geometric.nn

import gnnlayers.nn
from gnnlayers import Graph

from support import awkward_graph, leaf

WIDTH, RELATIONS, EDGE_TYPE = 8, 5, ("node", "to", "node")

_ARGUMENTS = {
    "GCNConv": (WIDTH, WIDTH),
    "SAGEConv": (WIDTH, WIDTH),
    "GINConv": (),
    "GINEConv": (),
    "GATConv": (WIDTH, WIDTH // 2, 2),
    "GATv2Conv": (WIDTH, WIDTH // 2, 2),
    "TransformerConv": (WIDTH, WIDTH // 2, 2),
    "RGCNConv": (WIDTH, WIDTH, RELATIONS),
    "FastRGCNConv": (WIDTH, WIDTH, RELATIONS),
    "RGATConv": (WIDTH, WIDTH, RELATIONS),
    "HGTConv": (WIDTH, WIDTH, (["node"], [EDGE_TYPE]), 2),
    "HeteroLinear": (WIDTH, WIDTH, RELATIONS),
    "HeteroDictLinear": (WIDTH, WIDTH, ["node"]),
    "GeneralizedRelationalConv": (WIDTH, WIDTH, RELATIONS, WIDTH),
}
LAYERS = list(_ARGUMENTS)
DROP_INS = LAYERS[:-1]
CONVS = [name for name in DROP_INS if name.endswith("Conv")]
TYPED = "RGCNConv", "FastRGCNConv", "RGATConv"

each_layer = pytest.mark.parametrize("name", LAYERS)
each_drop_in = pytest.mark.parametrize("name", DROP_INS)
each_conv = pytest.mark.parametrize("name", CONVS)


class Inputs(NamedTuple):
    x: object
    edges: object
    edge_type: object
    edge_attr: object
    node_type: object

    def prepared(self):
        graph = Graph(self.edges, len(self.x), self.edge_type, RELATIONS)
        return self._replace(edges=graph.prepare().prepare("loops"), edge_type=None)


def inputs(device, nodes=40, hub=9, dtype=torch.float64):
    edge_index, edge_type = awkward_graph(device, nodes, nodes, hub=hub)
    x, attr = (leaf(rows, WIDTH, device=device, dtype=dtype) for rows in (nodes, len(edge_type)))
    return Inputs(x, edge_index, edge_type, attr, torch.randint(RELATIONS, (nodes,)).to(device))


class Net(torch.nn.Module):
    """One layer, which takes what it needs of `Inputs`."""

    def __init__(self, name, family=gnnlayers.nn, **options):
        super().__init__()
        torch.manual_seed(1)
        arguments = _ARGUMENTS[name] or [torch.nn.Linear(WIDTH, WIDTH)]
        self.name, self.layer = name, getattr(family, name)(*arguments, **options)
        if name == "RGATConv":
            torch.nn.init.zeros_(self.layer.l2)  # PyG leaves it unwritten

    def arguments(self, x, edges, edge_type, edge_attr, node_type):
        if self.name == "HeteroLinear":
            return x, node_type
        if self.name == "HeteroDictLinear":
            return ({"node": x},)
        if self.name == "HGTConv":
            return {"node": x}, {EDGE_TYPE: edges}
        if self.name == "GeneralizedRelationalConv":
            return x[None], x[:1], x[None].cos(), edges, edge_type
        if self.name in TYPED:
            return x, edges, edge_type
        return (x, edges, edge_attr) if self.name == "GINEConv" else (x, edges)

    def forward(self, x, edges, edge_type, edge_attr, node_type):
        out = self.layer(*self.arguments(x, edges, edge_type, edge_attr, node_type))
        return out["node"] if isinstance(out, dict) else out.view(x.shape)


class Stack(torch.nn.ModuleList):
    """Several `Net`s, one after another."""

    def forward(self, x, edges, edge_type, edge_attr, node_type):
        for net in self:
            x = x + net(x, edges, edge_type, edge_attr, node_type).tanh()
        return x


def ours(name, device, dtype=torch.float64, **options):
    return Net(name, **options).to(device, dtype)


def pygs(name, device, dtype=torch.float64, **options):
    return Net(name, torch_geometric.nn, **options).to(device, dtype)
