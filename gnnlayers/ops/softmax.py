"""The softmax over each node's edges, and over each segment's rows."""

from torch import Tensor

from gnnlayers._backend import as_choice, as_rows, check_shape, snapshot
from gnnlayers._primitives import softmax
from gnnlayers.graph import Graph, as_csr, by_target, segments
from gnnlayers.ops._grouping import as_dim

__all__ = ["edge_softmax", "softmax_csr"]


def edge_softmax(
    graph: Graph | Tensor, logits: Tensor, eids: Tensor | None = None, norm_by: str = "dst"
) -> Tensor:
    """The softmax of `logits` over each node's edges, for each trailing position apart.

    A node whose logits are all -inf gives zeros, and so does a masked edge.

    Args:
        graph: A `Graph` or an `edge_index`.
        logits: [edges, *], or with `eids` one row for each of them.
        eids: Integers that pick the edges to normalize among; by default, all.
        norm_by: dst for a node's incoming edges, src for its outgoing ones.

    >>> edge_softmax(torch.tensor([[0, 1, 2], [2, 2, 0]]), torch.zeros(3)).tolist()
    [0.5, 0.5, 1.0]
    """
    norm_by = as_choice("norm_by", norm_by, ("dst", "src"))
    device = as_rows("logits", logits).device
    adj = as_csr("graph", graph, (None, None), device, "logits", reverse=norm_by == "src")
    adj = by_target(adj, eids)
    check_shape("logits", logits, (adj.num_edges, *logits.shape[1:]))
    return softmax(adj, snapshot(logits))


def softmax_csr(src: Tensor, ptr: Tensor, dim: int = 0) -> Tensor:
    """The softmax of `src` over each run `ptr[s]:ptr[s + 1]` of the axis `dim`.

    A run that is all -inf gives zeros. `ptr` is as `offsets` in `segment_reduce`.

    >>> softmax_csr(torch.zeros(1, 3), torch.tensor([0, 2, 3]), dim=1).tolist()
    [[0.5, 0.5, 1.0]]
    """
    dim = as_dim(dim, as_rows("src", src).dim())
    adj = segments("ptr", ptr, src.shape[dim], src.device)
    return softmax(adj, snapshot(src).movedim(dim, 0)).movedim(0, dim).contiguous()
