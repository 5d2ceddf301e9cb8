"""Runs a program of one output: by a kernel that exists if one matches, and else as it is."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import accumulator, cast, modes, strict, unasked
from gnnlayers._compiler import dense, primitive
from gnnlayers._compiler.formula import Formula
from gnnlayers._compiler.joint import Joint, Term
from gnnlayers._compiler.program import SHARED, Output, from_text, to_text
from gnnlayers._compiler.route import note
from gnnlayers._primitives import ABSENT, Message, Operand, sddmm, spmm
from gnnlayers.graph import CSR, EDGE, TARGET


class Launch(NamedTuple):
    """All of a call but its tables, which are [rows, outer, inner]."""

    adj: CSR
    text: str
    shape: tuple[int, int]
    dtype: torch.dtype

    def run(self, tables: Sequence[Tensor]) -> Tensor:
        if (message := self.message(tables)) is not None:
            return self.matched(message)
        note("generate")
        return cast(primitive.run(self.adj, [*tables], self.text, self.shape)[0], self.dtype)

    def matched(self, message: Message, averages: bool = False) -> Tensor:
        ((_, onto, reduce, _),), adj = from_text(self.text).outputs, self.adj
        note("match")
        if reduce == "inner":
            return sddmm(adj, Message("copy", message.lhs), message.rhs)[..., None].to(self.dtype)
        if onto == EDGE:
            return sddmm(adj, message)
        message = message if onto == TARGET else message.swapped(onto)
        return spmm(adj.by(onto), message, "mean" if averages else reduce)

    def message(self, tables: Sequence[Tensor]) -> Message | None:
        """Its kernels also take matrices, which saves a view of each in forward and in backward."""
        by, (output,), _ = from_text(self.text)
        operands = [
            Operand(table, role) if role != SHARED and table.dtype == self.dtype else None
            for table, role in zip(tables, by, strict=True)
        ]
        shape = self.shape[3 - tables[0].dim() :]
        if (message := _weighted(output.formula, operands, shape)) is None:
            return None
        if output.reduce == "inner":
            return message if message.combine == "mul" and message.weight is ABSENT else None
        # On a GPU the other combines share a kernel, which takes twice as long as a generated one.
        return None if tables[0].is_cuda and message.combine not in ("copy", "mul") else message

    def joint(self, tables: Sequence[Tensor]) -> Joint:
        """For any results of these tables. A result's key is its `Output`; an extreme is saved."""
        return Joint(tables, partial(_gradients, self), saves=True)

    def mapped(self, tables: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
        """A linear map of each edge's last axis, as [edges * outer, out]."""
        with_history = self.run(tables).flatten(0, 1)
        return _Recomputing.apply(self, with_history, weight, bias, *tables)


class _Recomputing(torch.autograd.Function):
    """Saves the tables, and computes the map's input again for the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, launch: Launch, x: Tensor, weight: Any, bias: Any, *tables: Any) -> Any:
        ctx.launch = launch
        ctx.save_for_backward(weight, *tables)
        return dense.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *tables), (_, needs_x, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        with strict(False), unasked(), modes.without_autocast():
            # In this order the input is gone before its gradient is made.
            d_weight, d_bias = dense.map_gradients(ctx.launch.run(tables).flatten(0, 1), grad)
            d_x = dense.linear(grad, weight.T) if needs_x else None
        return None, d_x, d_weight, d_bias if needs[1] else None, *[None] * len(tables)


def _gradients(first: Launch, terms: list[Term], tables: Sequence[Tensor]) -> list[Tensor | None]:
    distinct: dict[Output, Term] = {}  # a mean and a deviation both take the sum
    for term in terms:
        twin = distinct.get(term.key)
        distinct[term.key] = term if twin is None else term._replace(grad=twin.grad + term.grad)
    outputs, grads, results = zip(*distinct.values(), strict=True)
    text = to_text(from_text(first.text)._replace(outputs=outputs))
    needs = {(k, ""): table.shape for k, table in enumerate(tables) if table.requires_grad}
    call = primitive.EdgeProgram.of(first.adj, [*tables], text, first.shape)
    found = call.backward(grads, needs, results)
    return [found.get((k, "")) for k in range(len(tables))]


def _combined(
    formula: Formula, operands: list[Operand | None], shape: Sequence[int]
) -> Message | None:
    name = formula[0]
    if name == "relu" and formula[1][0] == "add":
        name, formula = "add_relu", formula[1]
    if name not in ("input", "add", "sub", "mul", "add_relu"):
        return None
    found: list[Any] = [_operand(part, operands) for part in formula.arguments or [formula]]
    if any(each is None or each.data.shape[1:] != shape for each in found):
        return None
    return Message("copy" if name == "input" else name, *found)


def _operand(formula: Formula, operands: list[Operand | None]) -> Any:
    return operands[formula[1]] if formula[0] == "input" else None


def _weighted(
    formula: Formula, operands: list[Operand | None], shape: Sequence[int]
) -> Message | None:
    """`weight * combine(lhs, rhs)`, which SpMM and SDDMM compute."""
    if (message := _combined(formula, operands, shape)) is not None or formula[0] != "mul":
        return message
    for factor, rest in (formula[1:], formula[:0:-1]):
        weight = _operand(factor, operands)
        is_weight = weight is not None and weight.data.shape[-1] == 1
        if is_weight and (message := _combined(rest, operands, shape)) is not None:
            scales = cast(weight.data.squeeze(-1), accumulator(weight.data.dtype))
            return message._replace(weight=Operand(scales, weight.by))
    return None
