"""Three layers with ReLUs between them, eager and compiled, beside PyG's."""

from functools import partial
from typing import Any

import torch
import torch_geometric.nn

from benchmarks import inputs
from benchmarks.cases.layers import layer_contest
from benchmarks.harness import Case, Contest
from gnnlayers import Graph, accelerate


def _model(model: str, name: str, device: torch.device, **options: Any) -> Contest:
    edges = inputs.graph(name, device)
    ours, stock = (getattr(torch_geometric.nn, model)(128, 128, 3, **options) for _ in range(2))
    stock.load_state_dict(ours.state_dict())
    models = accelerate(ours).to(device), stock.to(device)
    x, graph = inputs.leaf(edges.nodes, 128, device=device), Graph(edges.edge_index, edges.nodes)
    contest = layer_contest(models, x, (graph.prepare(),), (edges.edge_index,))
    contest.tolerance = 1e-2  # rounding flips a few ReLUs
    return contest


CASES = [
    Case("GCN arxiv 3 x 128", partial(_model, "GCN", "arxiv")),
    Case("GraphSAGE arxiv 3 x 128", partial(_model, "GraphSAGE", "arxiv")),
    Case("GAT arxiv 3 x 128", partial(_model, "GAT", "arxiv", heads=8)),
]
