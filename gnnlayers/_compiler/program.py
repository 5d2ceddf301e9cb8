"""A program: formulas of an edge's rows, and what becomes of each one's values."""

import functools
import json
from typing import Any, NamedTuple

import torch

from gnnlayers._compiler.formula import (
    Formula,
    call,
    gradients,
    input_of,
    inputs,
    steps,
    substituted,
    where,
)
from gnnlayers.graph import EDGE, RELATION, TARGET

# Beside a CSR's roles and EDGE: an operand of one row, which every edge reads.
SHARED = RELATION + 1


class Output(NamedTuple):
    """Of [rows, outer, inner]. For EDGE, `reduce` is "" or "inner", a sum over that axis."""

    formula: Formula
    onto: int
    reduce: str
    dtype: torch.dtype

    @property
    def is_extreme(self) -> bool:
        return self.reduce in ("min", "max")


class Program(NamedTuple):
    """An input is an operand's number. Each is [rows, outer, inner], and a size of 1 broadcasts."""

    by: tuple[int, ...]
    outputs: tuple[Output, ...]
    dtype: torch.dtype  # that it computes in


@functools.lru_cache(1024)
def to_text(program: Program) -> str:
    """As an op's argument."""
    order = steps(output.formula for output in program.outputs)
    place = {step: number for number, step in enumerate(order)}
    listed = [
        [step[0], *map(place.get, step.arguments)] if step.arguments else step for step in order
    ]
    outputs = [
        [place[formula], onto, reduce, str(dtype)]
        for formula, onto, reduce, dtype in program.outputs
    ]
    return json.dumps([program.by, listed, outputs, str(program.dtype)], separators=(",", ":"))


@functools.lru_cache(1024)
def from_text(text: str) -> Program:
    by, listed, outputs, dtype = json.loads(text)
    order: list[Formula] = []
    for name, *rest in listed:
        is_leaf = name in ("input", "number")
        order.append(Formula((name, *rest)) if is_leaf else call(name, *[order[k] for k in rest]))

    def dtype_of(name: str) -> torch.dtype:
        return getattr(torch, name.removeprefix("torch."))

    found = [Output(order[k], onto, reduce, dtype_of(kind)) for k, onto, reduce, kind in outputs]
    return Program(tuple(by), tuple(found), dtype_of(dtype))


class Pass(NamedTuple):
    """Over the edges in the order of `adj.by(onto)`."""

    onto: int
    by: tuple[int, ...]  # the operands' roles in that CSR, so TARGET is the pass's own row
    numbers: tuple[int, ...]  # of its outputs, the reduced ones first
    outputs: tuple[Output, ...]


@functools.lru_cache(1024)
def passes(text: str) -> list[Pass]:
    """One for each role that an output is reduced onto. The first also stores the edges' own."""
    program, found = from_text(text), []
    stored = [k for k, output in enumerate(program.outputs) if output.onto == EDGE]
    for onto in sorted({output.onto for output in program.outputs} - {EDGE}) or [TARGET]:
        reduced = [k for k, output in enumerate(program.outputs) if output.onto == onto]
        numbers, stored = (*reduced, *stored), []
        by = tuple({onto: TARGET, TARGET: onto}.get(role, role) for role in program.by)
        found.append(Pass(onto, by, numbers, tuple(program.outputs[k] for k in numbers)))
    return found


class Derived(NamedTuple):
    """A program whose operands are picked from a longer list."""

    text: str
    picks: tuple[int, ...]
    targets: tuple[int, ...]  # the operands whose gradients its outputs are, or the extremes


def _derived(by: list[int], outputs: dict[int, Output], dtype: torch.dtype) -> Derived:
    picks = inputs(output.formula for output in outputs.values())
    new = {pick: input_of(number) for number, pick in enumerate(picks)}
    found = [
        output._replace(formula=substituted(output.formula, new)) for output in outputs.values()
    ]
    program = Program(tuple(by[pick] for pick in picks), tuple(found), dtype)
    return Derived(to_text(program), tuple(picks), tuple(outputs))


def _is_tied(program: Program, number: int) -> Formula:
    """Whether an edge has its row's extreme, which is the operand behind the program's own."""
    return call("eq", program.outputs[number].formula, input_of(len(program.by) + number))


@functools.lru_cache(1024)
def ties(text: str, given: tuple[bool, ...]) -> Derived:
    """Counts the edges that share each extreme whose gradient is `given`. It picks from the
    operands and then the outputs."""
    program = from_text(text)
    counts = {
        number: Output(_is_tied(program, number), output.onto, "sum", program.dtype)
        for number, output in enumerate(program.outputs)
        if output.is_extreme and given[number]
    }
    return _derived([*program.by, *[out.onto for out in program.outputs]], counts, program.dtype)


class Wanted(NamedTuple):
    """An operand that needs a gradient."""

    number: int
    broadcasts_inner: bool
    dtype: torch.dtype | None  # None if its gradient is still to be summed over an axis


@functools.lru_cache(1024)
def backward(text: str, given: tuple[bool, ...], wanted: tuple[Wanted, ...]) -> Derived:
    """It picks from the operands, then the outputs, and then the gradients, of which some are
    `given`. An extreme's has been divided by its ties."""
    program, seeds = from_text(text), []
    first = len(program.by) + len(program.outputs)
    for number, output in enumerate(program.outputs):
        if given[number]:
            grad = input_of(first + number)
            seeds.append(
                (
                    output.formula,
                    where(_is_tied(program, number), grad) if output.is_extreme else grad,
                )
            )
    found: dict[Any, Formula] = gradients(seeds)
    outputs = {}
    for number, broadcasts_inner, dtype in wanted:
        if number in found:
            by = program.by[number]
            reduce = "sum" if by != EDGE else "inner" if broadcasts_inner else ""
            outputs[number] = Output(
                found[number], TARGET if by == SHARED else by, reduce, dtype or program.dtype
            )
    return _derived(
        [*program.by, *[out.onto for out in program.outputs] * 2], outputs, program.dtype
    )


@functools.lru_cache(1024)
def read_by_backward(text: str, *tracked: int) -> list[int]:
    """The operands of a program of one output, if these want a gradient."""
    by, (output,), _ = from_text(text)
    picks = backward(text, (True,), tuple(Wanted(k, False, None) for k in tracked)).picks
    return [number for number in range(len(by)) if output.is_extreme or number in picks]
