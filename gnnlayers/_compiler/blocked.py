"""Runs a program on a CPU with no compiler: by torch's ops, on blocks of edges that fit L2."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import core
from gnnlayers._compiler.formula import FUNCTIONS, steps
from gnnlayers._compiler.program import SHARED, Output, from_text
from gnnlayers.graph import CSR, EDGE, TARGET

# Of one value, for each thread. A few of them fit L2, and each op is still long beside its call.
ELEMENTS = 1 << 16

_START = {"sum": 0.0, "max": -math.inf, "min": math.inf}


class _Step(NamedTuple):
    name: str
    arguments: list[Any]  # the places of earlier steps; or an input's number, or a number's value
    ends: list[int]  # the steps whose values no later one reads


@functools.lru_cache(1024)
def _schedule(text: str) -> tuple[list[_Step], list[int]]:
    """With the places of the outputs' steps."""
    program = from_text(text)
    order = steps(output.formula for output in program.outputs)
    place = {step: number for number, step in enumerate(order)}
    results = [place[output.formula] for output in program.outputs]
    listed, last = list[_Step](), dict[int, _Step]()
    for step in order:
        arguments: list[Any] = [place[argument] for argument in step.arguments]
        listed.append(_Step(step[0], arguments or [step[1]], []))
        last |= dict.fromkeys(arguments, listed[-1])
        if step[0] == "number":
            listed[-1].arguments[0] = torch.tensor(
                float(step[1]), dtype=program.dtype, device="cpu"
            )
    for value in last.keys() - {*results}:
        last[value].ends.append(value)
    return listed, results


def _block(text: str, operands: list[Tensor], edges: Any, rows: dict[int, Tensor]) -> list[Tensor]:
    """The outputs' terms of these edges, which read these rows by each role."""
    program, (listed, results), values = from_text(text), _schedule(text), list[Any]()
    for name, arguments, ends in listed:
        if name == "input":
            table, by = operands[arguments[0]], program.by[arguments[0]]
            if by != SHARED:
                table = table[edges] if by == EDGE else table.index_select(0, rows[by])
            values.append(table.to(program.dtype))
        elif name == "number":
            values.append(arguments[0])
        else:
            values.append(FUNCTIONS[name].in_torch(*[values[k] for k in arguments]))
        for k in ends:
            values[k] = None
    return [values[result] for result in results]


def _start(out: Tensor, output: Output, dtype: torch.dtype) -> Tensor:
    if output.onto == EDGE:
        return out
    total = out if out.dtype == dtype else torch.empty_like(out, dtype=dtype)
    return total.fill_(_START[output.reduce])


def _add(total: Tensor, terms: Tensor, rows: Any, output: Output) -> None:
    if output.onto == EDGE:
        total[rows] = (terms.sum(2, keepdim=True) if output.reduce else terms).to(total.dtype)
    elif output.reduce == "sum":
        core.add_rows(total, rows, terms)
    else:
        total.scatter_reduce_(0, rows.view(-1, 1, 1).expand_as(terms), terms, f"a{output.reduce}")


def run(
    text: str, adj: CSR, operands: list[Tensor], shape: Sequence[int], outs: list[Tensor]
) -> None:
    (by, outputs, dtype), operands = from_text(text), [operand.detach() for operand in operands]
    roles = {*by, *[output.onto for output in outputs]} - {EDGE, SHARED}
    indices = {role: adj.index(role).long() for role in roles}
    # Dropped edges are the rare case, and only then are the others looked up.
    is_kept = adj.index(TARGET) >= 0
    ids = None if is_kept.all() else is_kept.nonzero().view(-1)
    totals = [_start(out, output, dtype) for out, output in zip(outs, outputs, strict=True)]

    count = adj.num_edges if ids is None else len(ids)
    step = max(ELEMENTS * torch.get_num_threads() // math.prod(shape), 1)
    for start in range(0, count, step):
        edges = slice(start, start + step) if ids is None else ids[start : start + step]
        rows = {role: index[edges] for role, index in indices.items()}
        size, found = (min(step, count - start), *shape), _block(text, operands, edges, rows)
        for total, terms, output in zip(totals, found, outputs, strict=True):
            _add(total, terms.expand(size), rows.get(output.onto, edges), output)

    for out, total, output in zip(outs, totals, outputs, strict=True):
        if output.is_extreme:
            total[indices[output.onto][is_kept].bincount(minlength=len(total)) == 0] = 0
        if total is not out:
            out.copy_(total)
