"""The relate kernel, made of the reduce kernel's ops so that it has derivatives of any order.

It builds a message for each edge only for a rotation's min, max and PNA.
"""

import torch
from torch import Tensor

from gnnlayers._backend.kernels import accumulator
from gnnlayers.graph._groupings import Edges
from gnnlayers.ops._edges import edge_moments, reduce_edges
from gnnlayers.ops._message import EDGE, SOURCE, TARGET, Message, Operand

RELATION = 3

_LEAST_VARIANCE = 1e-6


def _terms(combine: str, input: Tensor, relation: Tensor) -> list[Message]:
    """Messages that add up to the edges' own."""
    if combine != "rotate":
        return [Message(combine, Operand(input, SOURCE), Operand(relation, RELATION))]
    half = input.shape[-1] // 2
    turned = torch.cat([-input[..., half:], input[..., :half]], -1)
    real, imaginary = relation[..., :half].tile(2), relation[..., half:].tile(2)
    return [*_terms("mul", input, real), *_terms("mul", turned, imaginary)]


def _summed(edges: Edges, terms: list[Message], weight: Operand | None, onto: int) -> Tensor:
    first, *rest = [reduce_edges(edges, term._replace(weight=weight), onto) for term in terms]
    return sum(rest, first)


def _extreme(reducer: str, extreme: Tensor, boundary: Tensor, degree: Tensor) -> Tensor:
    pick = torch.minimum if reducer == "min" else torch.maximum
    return torch.where(degree > 0, pick(extreme, boundary), boundary)


def relate(
    edges: Edges,
    degree: Tensor,
    combine: str,
    aggregate: str,
    empty_bound: float,
    input: Tensor,
    relation: Tensor,
    edge_weight: Tensor | None,
    boundary: Tensor | None,
) -> Tensor:
    dtype = input.dtype

    def by_row(tensor: Tensor) -> Tensor:
        return tensor.to(accumulator(dtype)).transpose(0, 1)

    terms = _terms(combine, by_row(input), by_row(relation))
    weight = None if edge_weight is None else Operand(edge_weight[:, None], EDGE)
    if aggregate != "sum":
        degree = degree.to(accumulator(dtype))[:, None, None]
    if aggregate in ("sum", "mean"):
        out = _summed(edges, terms, weight, TARGET)
        out = out if boundary is None else out + by_row(boundary)
        features = [out / (degree + 1) if aggregate == "mean" else out]
    else:
        if len(terms) > 1:
            terms = [Message("copy", Operand(_summed(edges, terms, None, EDGE), EDGE))]
        message = terms[0]._replace(weight=weight)
        if aggregate == "pna":
            assert boundary is not None
            features = _principal(edges, message, by_row(boundary), degree)
        else:
            out = reduce_edges(edges, message, TARGET, aggregate, split_ties=False)
            empty = empty_bound if aggregate == "min" else 0.0 - empty_bound
            if boundary is None:
                features = [torch.where(degree > 0, out, empty)]
            else:
                features = [_extreme(aggregate, out, by_row(boundary), degree)]
    features = [feature.transpose(0, 1).to(dtype) for feature in features]
    return torch.cat(features if boundary is None else [input, *features], -1).contiguous()


def _principal(edges: Edges, message: Message, boundary: Tensor, degree: Tensor) -> list[Tensor]:
    total, squares, least, most = edge_moments(edges, message, TARGET)
    mean = (total + boundary) / (degree + 1)
    variance = (squares + boundary.square()) / (degree + 1) - mean.square()
    return [
        mean,
        _extreme("max", most, boundary, degree),
        _extreme("min", least, boundary, degree),
        variance.clamp(min=_LEAST_VARIANCE).sqrt(),
    ]
