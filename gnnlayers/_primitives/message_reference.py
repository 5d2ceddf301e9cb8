"""SpMM and SDDMM in plain torch. Unlike the kernels, it stores a message for each edge."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import accumulator, modes
from gnnlayers._primitives.combines import COMBINES
from gnnlayers._primitives.matmul_reference import add_rows, spread, take_rows
from gnnlayers._primitives.message import BackwardMask, Message, Operand
from gnnlayers.graph import CSR, TARGET


class Messages:
    """`terms` are the edges' messages, `values` those without the weight, and `counts` says which
    edges count. `others` are the roles that the caller reads too."""

    def __init__(
        self, adj: CSR, message: Message, mask: BackwardMask, shape: Sequence[int], *others: int
    ) -> None:
        self._adj, counts = adj.check(), adj.mask
        if counts is None:
            counts = message.lhs.data.new_ones(adj.num_edges, dtype=torch.bool)
        for role in (message.lhs.by, message.rhs.by, message.weight.by, mask.extreme.by, *others):
            counts = counts if adj.index(role) is None else counts & (adj.index(role) >= 0)
        self.counts = passes = counts[:, None] if len(shape) == 1 else counts[:, None, None]
        terms, self.values = self._evaluate(message)
        if mask.derivative:
            combine = COMBINES[mask.message.combine]
            derivative: Any = combine.d_lhs if mask.derivative == "lhs" else combine.d_rhs
            slope = derivative.slope(self.gather(mask.message.lhs), self.gather(mask.message.rhs))
            terms, passes = terms * slope, passes & (slope != 0)
        if mask.extreme.data is not None:
            rival = self._evaluate(mask.message)[0].to(mask.extreme.data.dtype)
            extreme = self.gather(mask.extreme)
            passes = passes & ((rival == extreme) | (rival.isnan() & extreme.isnan()))
        self.terms = torch.where(passes, terms, 0).expand(-1, *shape)

    def gather(self, operand: Operand) -> Any:
        if operand.data is None:
            return None
        data = operand.data.to(accumulator(operand.data.dtype))
        data = data if data.dim() == self.counts.dim() else data[..., None]
        # A dropped edge's infinity must not reach a gradient.
        return torch.where(self.counts, take_rows(data, self._adj.index(operand.by)), 1)

    def _evaluate(self, message: Message) -> tuple[Tensor, Tensor]:
        values = COMBINES[message.combine].of(self.gather(message.lhs), self.gather(message.rhs))
        weight = self.gather(message.weight)
        return values if weight is None else weight * values, values

    def _rows(self) -> tuple[Tensor, int]:
        index = self._adj.index(TARGET)
        return torch.where(self.counts.reshape(index.shape), index, -1), self._adj.size(TARGET)

    def sum(self, terms: Tensor) -> Tensor:
        return add_rows(terms, *self._rows())

    def degrees(self) -> Tensor:
        return self.sum(self.counts.to(self.terms.dtype))

    def extreme(self, reduce: str, dtype: torch.dtype, bound: float, split_ties: bool) -> Tensor:
        (index, rows), terms = self._rows(), self.terms.to(dtype)
        # Starting from NaN, no starting value is ever taken for a tie. ONNX cannot leave it out.
        counted = modes.why_only_torch() is not None
        first = (torch.inf if reduce == "min" else -torch.inf) if counted else torch.nan
        start = terms.new_full((rows + 1, *terms.shape[1:]), first)
        places = spread(index, rows, terms)
        out = start.scatter_reduce(0, places, terms, f"a{reduce}", include_self=counted)
        out = out.reshape(start.shape)[:rows]  # ONNX's tracing exporter infers a wrong shape
        if not split_ties:
            ties = (terms == take_rows(out, index)) & terms.isfinite()
            out = out.detach() + self.sum(torch.where(ties, terms - terms.detach(), 0))
        return torch.where(self.degrees() > 0, out, bound if reduce == "min" else 0.0 - bound)
