"""Three ops, each beside the plain torch that it replaces."""

import torch

from gnnlayers import Graph
from gnnlayers.ops import gather_mm, gsddmm, gspmm


def main() -> None:
    torch.manual_seed(0)
    source, target = edge_index = torch.randint(100, (2, 1000))
    graph = Graph(edge_index, 100)  # checked and sorted once, for any number of calls
    x, weight = torch.randn(100, 8), torch.rand(1000, 1)
    types, matrices = torch.randint(3, (100,)), torch.randn(3, 8, 4)
    results = {
        "a weighted sum of neighbors": (
            gspmm(graph, "mul", "sum", x, weight),
            torch.zeros_like(x).index_add(0, target, x[source] * weight),
        ),
        "a dot product on each edge": (
            gsddmm(graph, "dot", x, x),
            (x[source] * x[target]).sum(1, keepdim=True),
        ),
        "a matrix for each type": (
            gather_mm(x, matrices, idx_b=types),
            torch.einsum("nk,nko->no", x, matrices[types]),
        ),
    }
    errors = {name: (ours - plain).abs().max().item() for name, (ours, plain) in results.items()}
    print(*(f"{name}: {error:.1e}" for name, error in errors.items()), sep="\n")
    print(f"largest difference {max(errors.values()):.1e}")


if __name__ == "__main__":
    main()
