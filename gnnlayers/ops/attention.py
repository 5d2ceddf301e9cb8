"""Attention over each node's incoming edges, without a message for each edge."""

from typing import Any

from torch import Tensor

from gnnlayers._backend import accumulator, as_factor, check_float, check_shape, wants_gradient
from gnnlayers._primitives import Operands, attention, check_rate
from gnnlayers.graph import Graph, as_csr, stated_size

__all__ = ["dot_attention", "gat_attention", "gatv2_attention"]

_ROWS = None, None, None


def _widened(name: str, value: Any, shape: tuple[int | None, ...], like: Tensor) -> Tensor:
    check_float(name, value, shape, like.device)
    return value.to(accumulator(like.dtype))


def _check_number(name: str, value: Any) -> None:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def _attend(
    graph: Any,
    names: tuple[str, str],
    score: str,
    operands: Operands,
    factor: float,
    dropout: float,
    return_weights: bool,
) -> Any:
    """`names` are those of the arguments that give the size, and of the edges' own."""
    check_rate(dropout)
    value, source, target, edge, att, *_ = operands
    targets = stated_size(graph)[1] if target is None else target.shape[0]
    size = value.shape[0], value.shape[0] if targets is None else targets
    sorts = 2 if wants_gradient(value, source, edge, att) else 1
    adj = as_csr("graph", graph, size, value.device, names[0], sorts=sorts)
    if edge is not None:
        check_shape(names[1], edge, (adj.num_edges, *edge.shape[1:]))
    heads = value.shape[1]
    result = attention(adj, score, operands, factor, heads, dropout, with_weights=return_weights)
    return (result.out, result.applied.to(value.dtype)) if return_weights else result.out


def gat_attention(
    graph: Graph | Tensor,
    value: Tensor,
    score_src: Tensor,
    score_dst: Tensor | None,
    *,
    score_edge: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Any:
    """GAT's attention. For each head, over the edges e = (j, i):

        out[i] = sum of softmax(leaky_relu(score_src[j] + score_dst[i] + score_edge[e])) * value[j]

    A node without edges, or whose scores are all -inf, gets 0. No self-loops are added.

    Args:
        graph: A `Graph` or an `edge_index`.
        value: [sources, H, C].
        score_src: [sources, H].
        score_dst: [targets, H], or None.
        score_edge: [E, H].
        negative_slope: The leaky ReLU's.
        dropout: The probability of zeroing a weight. The others are scaled up to make up for it.
        return_weights: Whether to return the weights [E, H] too, as they were applied.

    >>> edge_index, value = torch.tensor([[0, 1], [1, 1]]), torch.tensor([[[2.0]], [[4.0]]])
    >>> gat_attention(edge_index, value, torch.zeros(2, 1), torch.zeros(2, 1)).flatten().tolist()
    [0.0, 3.0]
    """
    _check_number("negative_slope", negative_slope)
    value = as_factor("value", value, _ROWS)
    shape = None, value.shape[1]
    operands = Operands(
        value,
        _widened("score_src", score_src, value.shape[:2], value),
        None if score_dst is None else _widened("score_dst", score_dst, shape, value),
        None if score_edge is None else _widened("score_edge", score_edge, shape, value),
    )
    names = "(value, score_dst)", "score_edge"
    return _attend(graph, names, "additive", operands, negative_slope, dropout, return_weights)


def gatv2_attention(
    graph: Graph | Tensor,
    x_src: Tensor,
    x_dst: Tensor,
    att: Tensor,
    *,
    edge_attr: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Any:
    """GATv2's attention. For each head, over the edges e = (j, i):

        out[i] = sum of softmax(att . leaky_relu(x_src[j] + x_dst[i] + edge_attr[e])) * x_src[j]

    Args:
        x_src: [sources, H, C].
        x_dst: [targets, H, C].
        att: [H, C] or [1, H, C].
        edge_attr: [E, H, C].

    The rest is as in `gat_attention`.

    >>> edge_index, x = torch.tensor([[0, 1], [1, 1]]), torch.tensor([[[2.0]], [[4.0]]])
    >>> gatv2_attention(edge_index, x, x, torch.zeros(1, 1)).flatten().tolist()
    [0.0, 3.0]
    """
    _check_number("negative_slope", negative_slope)
    value = as_factor("x_src", x_src, _ROWS)
    head, shape = value.shape[1:], (None, *value.shape[1:])
    att = _widened("att", att, (1, *head) if getattr(att, "ndim", 2) == 3 else head, value)
    operands = Operands(
        value,
        target=as_factor("x_dst", x_dst, shape, x_src),
        edge=None if edge_attr is None else as_factor("edge_attr", edge_attr, shape, x_src),
        att=att if att.dim() == 3 else att[None],
    )
    names = "(x_src, x_dst)", "edge_attr"
    return _attend(graph, names, "gatv2", operands, negative_slope, dropout, return_weights)


def dot_attention(
    graph: Graph | Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    edge_attr: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Any:
    """Scaled dot-product attention. For each head, over the edges e = (j, i):

        out[i] = sum of softmax(scale * query[i] . (key[j] + edge_attr[e]))
                 * (value[j] + edge_attr[e])

    Args:
        query: [targets, H, C].
        key: [sources, H, C].
        value: [sources, H, C]. Without `edge_attr`, it may have another width.
        edge_attr: [E, H, C].
        scale: By default, one over the root of C.

    The rest is as in `gat_attention`.

    >>> edge_index, x = torch.tensor([[0, 1], [1, 1]]), torch.tensor([[[2.0]], [[4.0]]])
    >>> dot_attention(edge_index, 0 * x, x, x).flatten().tolist()
    [0.0, 3.0]
    """
    queries = as_factor("query", query, _ROWS)
    _, heads, width = queries.shape
    keys = as_factor("key", key, (None, heads, width), query)
    value = as_factor(
        "value", value, (keys.shape[0], heads, None if edge_attr is None else width), query
    )
    if edge_attr is not None:
        edge_attr = as_factor("edge_attr", edge_attr, (None, heads, width), query)
    if scale is None:
        scale = max(width, 1) ** -0.5
    else:
        _check_number("scale", scale)
    operands, names = Operands(value, keys, queries, edge_attr), ("(key, query)", "edge_attr")
    return _attend(graph, names, "dot", operands, scale, dropout, return_weights)
