"""The primitive that runs a program. Its backward is a program, so it has every derivative."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import ByName, Needs, Primitive, core, primitive
from gnnlayers._compiler import blocked, codegen
from gnnlayers._compiler import program as programs
from gnnlayers._compiler.formula import evaluate, steps
from gnnlayers._compiler.nvrtc import CompileError
from gnnlayers._compiler.program import SHARED, Derived, Wanted, from_text
from gnnlayers._primitives import gather, scatter
from gnnlayers.graph import CSR, EDGE, TARGET

_log = logging.getLogger("gnnlayers")


def wanted_of(
    number: int, size: Sequence[int], dtype: torch.dtype, by: int, shape: Sequence[int]
) -> Wanted:
    is_whole = by != SHARED and tuple(size[1:]) == tuple(shape)
    return Wanted(number, size[2] < shape[1], dtype if is_whole else None)


@primitive("edge_program")
class EdgeProgram(Primitive):
    adj: CSR
    operands: list[Tensor]
    program: str
    shape: Sequence[int]  # outer and inner
    dtypes: Sequence[str]  # of the operands, which backward needs of those that it has not kept

    def allocate(self) -> list[Tensor]:
        outer, inner = self.shape
        return [
            core.empty(
                self.operands[0],
                self.adj.size(onto),
                outer,
                1 if reduce == "inner" else inner,
                dtype=dtype,
            )
            for _, onto, reduce, dtype in from_text(self.program).outputs
        ]

    def kernel(self) -> list[Tensor]:
        outs, backend = self.allocate(), codegen if self.operands[0].is_cuda else blocked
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

    def _backward(self, given: tuple[bool, ...], needs: Needs) -> Derived:
        by, wanted = from_text(self.program).by, []
        for (number, _), size in needs.items():
            dtype = getattr(torch, self.dtypes[number])
            wanted.append(wanted_of(number, size, dtype, by[number], self.shape))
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
        results = [out.detach() for out in outputs] or [None] * len(grads)
        tensors = [*self.operands, *results]
        for number, output in enumerate(from_text(self.program).outputs):
            grad = grads[number]
            if grad is not None and output.is_extreme:
                with torch.no_grad():
                    (ties,) = self._run(programs.ties(self.program, number), tensors)
                grad = grad / ties.clamp(min=1)
            tensors.append(grad)
        derived, found = (
            self._backward(tuple(g is not None for g in grads), needs),
            dict.fromkeys(needs),
        )
        if derived.targets:
            for number, total in zip(derived.targets, self._run(derived, tensors), strict=True):
                found[number, ""] = total.sum_to_size(needs[number, ""]).to(
                    getattr(torch, self.dtypes[number])
                )
        return found


def call_of(adj: CSR, operands: list[Tensor], text: str, shape: Sequence[int]) -> EdgeProgram:
    dtypes = [str(operand.dtype).removeprefix("torch.") for operand in operands]
    return EdgeProgram(adj, operands, text, shape, dtypes)


def run(adj: CSR, operands: list[Tensor], text: str, shape: Sequence[int]) -> Sequence[Tensor]:
    if operands[0].is_cuda:  # a CPU takes the edges as they come
        program = from_text(text)
        roles = [
            by
            for by, t in zip(program.by, operands, strict=True)
            if t.requires_grad and by != SHARED
        ]
        adj.prepare(
            TARGET, *[output.onto for output in program.outputs], *roles * torch.is_grad_enabled()
        )
    return call_of(adj, operands, text, shape).run()
