"""Runs a program on a CPU, with no compiler: as instructions for csrc/cpu/edge_program.cpp."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import core
from gnnlayers._compiler.formula import Formula, steps
from gnnlayers._compiler.program import SHARED, Pass, from_text, passes
from gnnlayers._primitives import Operand
from gnnlayers.graph import CSR, EDGE


class _Instruction(NamedTuple):
    function: str
    result: int
    arguments: tuple[int, ...]


class _End(NamedTuple):
    output: int
    register: int
    reduce: str


class _Code(NamedTuple):
    """Of one pass. The first registers hold the operands that it reads, and then the numbers."""

    operands: list[int]
    numbers: list[float]
    instructions: list[_Instruction]
    ends: list[_End]
    registers: int


@functools.lru_cache(1024)
def _code(of: Pass) -> _Code:
    results = [output.formula for output in of.outputs]
    order = steps(results)
    operands, numbers = ([s for s in order if s[0] == kind] for kind in ("input", "number"))
    register = {step: number for number, step in enumerate(operands + numbers)}
    last_reader = {argument: step for step in order for argument in step.arguments}
    instructions, free, count = [], list[int](), len(register)
    for step in filter(lambda step: step.arguments, order):
        done: list[Formula] = [a for a in dict.fromkeys(step.arguments) if last_reader[a] == step]
        free += [register[each] for each in done if each.arguments and each not in results]
        register[step], count = (free.pop(), count) if free else (count, count + 1)
        arguments = tuple(register[argument] for argument in step.arguments)
        instructions.append(_Instruction(step[0], register[step], arguments))
    ends = [
        _End(number, register[output.formula], output.reduce)
        for number, output in zip(of.numbers, of.outputs, strict=True)
    ]
    return _Code(
        [s[1] for s in operands], [float(s[1]) for s in numbers], instructions, ends, count
    )


def run(
    text: str, adj: CSR, operands: list[Tensor], shape: Sequence[int], outs: list[Tensor]
) -> None:
    for each in passes(text):
        code, arrays = _code(each), adj.by(each.onto).arrays
        numbers = torch.tensor(code.numbers, dtype=from_text(text).dtype, device="cpu")
        # A table of one row broadcasts, whatever it is read by.
        roles = [EDGE if by == SHARED else by for by in each.by]
        inputs = [Operand(operands[number], roles[number]) for number in code.operands]
        inputs += [Operand(number, EDGE) for number in numbers.view(-1, 1, 1, 1)]
        core.on(numbers).edge_program(arrays, code, shape[0], shape[1], inputs, outs)
