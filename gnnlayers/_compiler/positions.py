"""Finds the edge that has each row's extreme, by a program that reads the edges' values once."""

import functools

import torch
from torch import Tensor

from gnnlayers._compiler import primitive
from gnnlayers._compiler.formula import call, input_of, where
from gnnlayers._compiler.program import Output, Program, to_text
from gnnlayers.graph import CSR, EDGE, TARGET

_EXACT_IN_FLOAT32 = 1 << 24


@functools.cache
def _text(dtype: torch.dtype) -> str:
    value, extreme, rank = map(input_of, range(3))
    is_nan_or_tied = where(call("eq", value, value), call("eq", value, extreme), 1)
    output = Output(is_nan_or_tied * rank, TARGET, "max", dtype)
    return to_text(Program((EDGE, TARGET, EDGE), (output,), dtype))


def first_extremes(adj: CSR, values: Tensor, extremes: Tensor) -> Tensor:
    """Of [edges, C] and [rows, C]. An empty row gets the number of edges."""
    edges, is_double = adj.num_edges, values.dtype == torch.float64
    dtype = torch.float64 if is_double or edges > _EXACT_IN_FLOAT32 else torch.float32
    ranks = torch.arange(edges, 0, -1, device=values.device).to(dtype)[:, None]
    tables = [table.detach()[:, None] for table in (values, extremes, ranks)]
    (best,) = primitive.run(adj, tables, _text(dtype), (1, values.shape[1]))
    return best[:, 0].neg_().add_(edges).long()
