"""Relational SpMM, made of SpMM and SDDMM so that it has derivatives of any order.

It builds a message for each edge only for a rotation's min, max and PNA.
"""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import accumulator
from gnnlayers._primitives.message import ABSENT, Message, Operand
from gnnlayers._primitives.sddmm import sddmm
from gnnlayers._primitives.spmm import SpMM, spmm
from gnnlayers.graph import CSR, EDGE, RELATION, SOURCE

_LEAST_VARIANCE = 1e-6


def _terms(combine: str, input: Tensor, relation: Tensor) -> list[Message]:
    """Messages that add up to the edges' own."""
    if combine != "rotate":
        return [Message(combine, Operand(input, SOURCE), Operand(relation, RELATION))]
    half = input.shape[-1] // 2
    turned = torch.cat([-input[..., half:], input[..., :half]], -1)
    real, imaginary = relation[..., :half].tile(2), relation[..., half:].tile(2)
    return [*_terms("mul", input, real), *_terms("mul", turned, imaginary)]


def _extreme(reduce: str, extreme: Tensor, boundary: Tensor, degree: Tensor) -> Tensor:
    pick = torch.minimum if reduce == "min" else torch.maximum
    return torch.where(degree > 0, pick(extreme, boundary), boundary)


def rspmm_reference(call: Any) -> Tensor:
    adj, input, boundary, degree = call.adj, call.input, call.boundary, call.degree
    dtype, aggregate = input.dtype, call.aggregate

    def by_row(tensor: Tensor) -> Tensor:
        return tensor.to(accumulator(dtype)).transpose(0, 1)

    terms = _terms(call.combine, by_row(input), by_row(call.relation))
    weight = ABSENT if call.weight is None else Operand(call.weight[:, None], EDGE)
    if aggregate != "sum":
        degree = degree.to(accumulator(dtype))[:, None, None]
    if aggregate in ("sum", "mean"):
        out, *rest = [spmm(adj, term._replace(weight=weight)) for term in terms]
        out = sum(rest, out)
        out = out if boundary is None else out + by_row(boundary)
        features = [out / (degree + 1) if aggregate == "mean" else out]
    else:
        if len(terms) > 1:
            terms = [Message("copy", Operand(sddmm(adj, terms[0]) + sddmm(adj, terms[1]), EDGE))]
        message = terms[0]._replace(weight=weight)
        if aggregate == "pna":
            features = _principal(adj, message, by_row(boundary), degree)
        else:
            out = spmm(adj, message, aggregate, split_ties=False)
            empty = call.empty_bound if aggregate == "min" else 0.0 - call.empty_bound
            if boundary is None:
                features = [torch.where(degree > 0, out, empty)]
            else:
                features = [_extreme(aggregate, out, by_row(boundary), degree)]
    features = [feature.transpose(0, 1).to(dtype) for feature in features]
    own = [] if boundary is None else [input[:, : boundary.shape[1]]]
    return torch.cat([*own, *features], -1).contiguous()


def _principal(adj: CSR, message: Message, boundary: Tensor, degree: Tensor) -> list[Tensor]:
    total, squares, least, most = SpMM(adj, message, message.lhs.data.shape[1:], "moments").run()
    mean = (total + boundary) / (degree + 1)
    variance = (squares + boundary.square()) / (degree + 1) - mean.square()
    return [
        mean,
        _extreme("max", most, boundary, degree),
        _extreme("min", least, boundary, degree),
        variance.clamp(min=_LEAST_VARIANCE).sqrt(),
    ]
