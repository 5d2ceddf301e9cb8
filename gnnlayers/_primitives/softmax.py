"""The softmax over each row's edges: an SpMM for the rows' statistics, and an SDDMM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import ByName, FusedPrimitive, Needs, accumulator, core, primitive
from gnnlayers._primitives.broadcast import flat_rows
from gnnlayers._primitives.message import Message, Operand
from gnnlayers._primitives.sddmm import SDDMM, sddmm
from gnnlayers._primitives.spmm import SpMM, scatter
from gnnlayers.graph import CSR, EDGE, TARGET


def _with_row(combine: str, of_edges: Tensor, of_rows: Tensor) -> Message:
    return Message(combine, Operand(of_edges, EDGE), Operand(of_rows, TARGET))


@primitive("edge_softmax")
class Softmax(FusedPrimitive):
    adj: CSR
    scores: Tensor  # [E, columns], in float32 or float64

    def allocate(self) -> list[Tensor]:
        return [core.empty_like(self.scores)]

    def kernel(self) -> list[Tensor]:
        adj, scores, shape = self.adj, self.scores, self.scores.shape[1:]
        largest, share = outs = [scores.new_empty(adj.size(TARGET), *shape) for _ in range(2)]
        SpMM(adj, Message("copy", Operand(scores, EDGE)), shape, "softmax").kernel(outs)
        terms = SDDMM(adj, _with_row("sub_exp", scores, largest), shape)
        return terms.kernel(Operand(share, TARGET))

    def reference(self) -> list[Tensor]:
        adj, scores = self.adj, self.scores
        largest = scatter(adj, scores.detach(), "max").clamp(min=torch.finfo(scores.dtype).min)
        terms = sddmm(adj, _with_row("sub", scores, largest)).exp()
        total = scatter(adj, terms)
        return [sddmm(adj, _with_row("div", terms, torch.where(total == 0, 1, total)))]

    def keep(self, saved: ByName, needs: Needs, outputs: list[Tensor]) -> Sequence[Any]:
        return outputs

    def gradients(self, grad: Tensor, needs: Sequence[str], outputs: list[Tensor]) -> ByName:
        adj, weights, shape = self.adj, Operand(outputs[0], EDGE), grad.shape[1:]
        (mean,) = SpMM(adj, Message("mul", weights, Operand(grad, EDGE)), shape).kernel()
        return {"scores": SDDMM(adj, _with_row("sub", grad, mean), shape).kernel(weights)[0]}


def softmax(adj: CSR, scores: Tensor) -> Tensor:
    """Of `scores` [E, *]."""
    adj, wide = adj.prepare(TARGET), scores.to(accumulator(scores.dtype))
    return flat_rows(wide, lambda rows: Softmax(adj, rows).run()[0]).to(scores.dtype)
