"""The primitive that runs a program. Its backward is a program, so it has every derivative."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import ByName, Needs, Primitive, cast, core, primitive, wants_gradient
from gnnlayers._compiler import codegen, interpreter
from gnnlayers._compiler import program as programs
from gnnlayers._compiler.formula import evaluate, steps
from gnnlayers._compiler.nvrtc import CompileError
from gnnlayers._compiler.program import SHARED, Derived, Wanted, from_text
from gnnlayers._primitives import column_sums, gather, scatter
from gnnlayers.graph import CSR, EDGE, TARGET

_log = logging.getLogger("gnnlayers")


@primitive("edge_program")
class EdgeProgram(Primitive):
    adj: CSR
    operands: list[Tensor]
    program: str
    shape: Sequence[int]  # outer and inner
    dtypes: Sequence[str]  # of the operands, which backward needs of those that it has not kept

    @staticmethod
    def of(adj: CSR, operands: list[Tensor], text: str, shape: Sequence[int]) -> "EdgeProgram":
        dtypes = [str(operand.dtype).removeprefix("torch.") for operand in operands]
        return EdgeProgram(adj, operands, text, shape, dtypes)

    def allocate(self) -> list[Tensor]:
        (outer, inner), outs = self.shape, []
        for _, onto, reduce, dtype in from_text(self.program).outputs:
            shape = self.adj.size(onto), outer, 1 if reduce == "inner" else inner
            outs.append(core.empty(self.operands[0], *shape, dtype=dtype))
        return outs

    def kernel(self) -> list[Tensor]:
        outs, backend = self.allocate(), codegen if self.operands[0].is_cuda else interpreter
        try:
            backend.run(self.program, self.adj, self.operands, self.shape, outs)
        except CompileError as error:
            _log.info("a message is stored, since its kernel is not to be had: %s", error)
            with torch.no_grad():
                outs = [out.contiguous() for out in self.reference()]
        self.adj.check()
        return outs

    def reference(self) -> list[Tensor]:
        """With stored messages."""
        program, adj = from_text(self.program), self.adj
        like, outs = self.operands[0].new_empty(0, dtype=program.dtype), []

        def read(number: int) -> Tensor:
            rows, by = self.operands[number].to(program.dtype), program.by[number]
            return rows if by in (EDGE, SHARED) else gather(adj, rows, by)

        values = evaluate(steps(output.formula for output in program.outputs), read, like)
        for formula, onto, reduce, dtype in program.outputs:
            out = values[formula].expand(adj.num_edges, *self.shape)
            if onto == EDGE:
                outs.append((out.sum(2, keepdim=True) if reduce else out.clone()).to(dtype))
            else:
                outs.append(scatter(adj.by(onto), out, reduce).to(dtype))
        return outs

    def _dtype(self, number: int) -> torch.dtype:
        return getattr(torch, self.dtypes[number])

    def _backward(self, given: tuple[bool, ...], needs: Needs) -> Derived:
        by, wanted = from_text(self.program).by, []
        for (number, _), size in needs.items():
            is_whole = by[number] != SHARED and size[1:] == tuple(self.shape)
            dtype = self._dtype(number) if is_whole else None
            wanted.append(Wanted(number, size[2] < self.shape[1], dtype))
        return programs.backward(self.program, given, tuple(wanted))

    def keep(self, saved: ByName, needs: Needs, outputs: list[Tensor]) -> Sequence[Any]:
        if any(output.is_extreme for output in from_text(self.program).outputs):
            return outputs
        picks = self._backward((True,) * len(outputs), needs).picks
        for number in {*range(len(self.operands))} - {*picks}:
            saved[number, ""] = None
        return ()

    def _run(self, derived: Derived, tensors: list[Any]) -> Sequence[Tensor]:
        return run(self.adj, [tensors[pick] for pick in derived.picks], derived.text, self.shape)

    def backward(self, grads: Sequence[Any], needs: Needs, outputs: Sequence[Any]) -> ByName:
        results = [out if out is None else out.detach() for out in outputs] or [None] * len(grads)
        tensors, grads = [*self.operands, *results], [*grads]
        given = tuple(grad is not None for grad in grads)
        if (ties := programs.ties(self.program, given)).targets:
            with torch.no_grad():
                counts = self._run(ties, tensors)
            for number, count in zip(ties.targets, counts, strict=True):
                grads[number] = grads[number] / count.clamp_(min=1)
        tensors += grads
        derived = self._backward(given, needs)
        totals, found = self._run(derived, tensors) if derived.targets else (), dict.fromkeys(needs)
        for number, total in zip(derived.targets, totals, strict=True):
            size = needs[number, ""]
            if size[0] != len(total):  # of an operand that all edges share
                total = column_sums(total.flatten(1)).view(1, *total.shape[1:])
            total = total if total.shape == size else total.sum_to_size(size)
            found[number, ""] = cast(total, self._dtype(number))
        return found


def run(adj: CSR, operands: list[Tensor], text: str, shape: Sequence[int]) -> Sequence[Tensor]:
    program = from_text(text)
    roles = [output.onto for output in program.outputs]
    roles += [by for by, each in zip(program.by, operands, strict=True) if wants_gradient(each)]
    adj.prepare(TARGET, *[role for role in roles if role != SHARED])
    return EdgeProgram.of(adj, operands, text, shape).run()
