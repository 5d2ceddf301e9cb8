"""Runs a program on a CPU with no compiler: by torch's ops, on blocks of edges that fit L2."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import core
from gnnlayers._compiler.formula import FUNCTIONS, steps
from gnnlayers._compiler.program import SHARED, from_text
from gnnlayers.graph import CSR, EDGE, TARGET

# Of one value, for each thread. A few of them fit L2, and each op is still long beside its call.
ELEMENTS = 1 << 16


@functools.lru_cache(1024)
def _schedule(text: str) -> tuple[list[tuple[str, list[int], list[int]]], list[int]]:
    """Each step's name, its arguments and the values that end with it; and the outputs' steps."""
    formulas = [output.formula for output in from_text(text).outputs]
    order = steps(formulas)
    place = {step: number for number, step in enumerate(order)}
    last = {
        place[argument]: number for number, step in enumerate(order) for argument in step.arguments
    }
    results = [place[formula] for formula in formulas]
    listed = [
        (
            step[0],
            [place[argument] for argument in step.arguments] or [step[1]],
            [value for value, user in last.items() if user == number and value not in results],
        )
        for number, step in enumerate(order)
    ]
    return listed, results


def run(
    text: str, adj: CSR, operands: list[Tensor], shape: Sequence[int], outs: list[Tensor]
) -> None:
    program, (listed, results) = from_text(text), _schedule(text)
    dtype, operands = program.dtype, [operand.detach() for operand in operands]
    numbers = {
        args[0]: torch.tensor(float(args[0]), dtype=dtype)
        for name, args, _ in listed
        if name == "number"
    }
    roles = {*program.by, *[output.onto for output in program.outputs]} - {EDGE, SHARED}
    indices = {role: adj.index(role).long() for role in roles}
    # Dropped edges are the rare case, and only then are the others looked up.
    is_kept = adj.index(TARGET) >= 0
    ids = None if is_kept.all() else is_kept.nonzero().view(-1)
    sums = [
        out
        if onto == EDGE
        else (out if out.dtype == dtype else torch.empty_like(out, dtype=dtype)).fill_(
            _START[reduce]
        )
        for out, (_, onto, reduce, _) in zip(outs, program.outputs, strict=True)
    ]

    step = max(ELEMENTS * torch.get_num_threads() // math.prod(shape), 1)
    for start in range(0, adj.num_edges if ids is None else len(ids), step):
        edges = slice(start, start + step) if ids is None else ids[start : start + step]
        rows = {role: index[edges] for role, index in indices.items()}
        size = (len(is_kept[edges]), *shape)
        values: list[Any] = []
        for name, arguments, ended in listed:
            if name == "input":
                table, by = operands[arguments[0]], program.by[arguments[0]]
                value = (
                    table
                    if by == SHARED
                    else table[edges]
                    if by == EDGE
                    else table.index_select(0, rows[by])
                )
                values.append(value.to(dtype))
            elif name == "number":
                values.append(numbers[arguments[0]])
            else:
                values.append(FUNCTIONS[name].in_torch(*[values[k] for k in arguments]))
            for k in ended:
                values[k] = None
        for total, result, (_, onto, reduce, _) in zip(sums, results, program.outputs, strict=True):
            _add(
                total,
                values[result].expand(size),
                edges if onto == EDGE else rows[onto],
                onto,
                reduce,
            )

    for out, total, output in zip(outs, sums, program.outputs, strict=True):
        if output.is_extreme:
            is_empty = torch.ones(len(total), dtype=torch.bool)
            is_empty[indices[output.onto][is_kept]] = False
            total[is_empty] = 0
        if total is not out:
            out.copy_(total)


_START = {"sum": 0.0, "max": -math.inf, "min": math.inf}


def _add(total: Tensor, terms: Tensor, rows: Any, onto: int, reduce: str) -> None:
    if onto == EDGE:
        total[rows] = (terms.sum(2, keepdim=True) if reduce else terms).to(total.dtype)
    elif reduce == "sum":
        core.add_rows(total, rows, terms)
    else:
        total.scatter_reduce_(0, rows.view(-1, 1, 1).expand_as(terms), terms, f"a{reduce}")
