"""A layer that is written on the ops alone: PyG's AGNNConv, with no message stored."""

import torch
from torch import Tensor
from torch_geometric.nn import AGNNConv

from gnnlayers import Graph
from gnnlayers.ops import edge_softmax, gsddmm, gspmm


class CosineAttention(torch.nn.Module):
    """`out[i] = sum over edges (j, i) of softmax(beta * cos(x[i], x[j])) * x[j]`."""

    def __init__(self) -> None:
        super().__init__()
        self.beta = torch.nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor, graph: Graph) -> Tensor:
        unit = torch.nn.functional.normalize(x, dim=1)
        weights = edge_softmax(graph, self.beta * gsddmm(graph, "dot", unit, unit))
        return gspmm(graph, "mul", "sum", x, weights)


def main() -> None:
    torch.manual_seed(0)
    x, edge_index = torch.randn(100, 16), torch.randint(100, (2, 1000))
    ours, stock = CosineAttention(), AGNNConv(add_self_loops=False)
    out, expected = ours(x, Graph(edge_index, 100)), stock(x, edge_index)
    (out.square().mean() + expected.square().mean()).backward()  # the ops bring their gradients
    differences = torch.cat([(out - expected).flatten(), ours.beta.grad - stock.beta.grad])
    print(f"largest difference {differences.abs().max():.1e}")


if __name__ == "__main__":
    main()
